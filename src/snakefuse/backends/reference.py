"""The torch composition as a back end: any device, any dtype, no toolchain."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from snakefuse.backends.protocol import AudioProblem, Problem, Ragged, TensorInfo
from snakefuse.reference.contraction import compose
from snakefuse.reference.ragged import compose_ragged, zero_tails


class ReferenceBackend:
    name = "reference"

    def rejects_device(self, device: torch.device) -> None:
        return None

    def toolchain_fault(self) -> None:
        return None

    def declines(self, problem: Problem | AudioProblem) -> None:
        return None

    def is_default_on(self, device: torch.device) -> bool:
        return True

    def bind(self, problem: Problem) -> "ReferenceKernel":
        return ReferenceKernel(problem)

    def bind_audio(self, problem: AudioProblem) -> "ReferenceAudioKernel":
        return ReferenceAudioKernel(problem)


class ReferenceKernel:
    weight_format: Hashable | None = None

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def run(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor], ragged: Ragged | None = None
    ) -> list[Tensor]:
        infos = self._problem.operands
        operands = [tensor.as_strided(info.shape, info.strides) for tensor, info in zip(operands, infos, strict=True)]
        if ragged:
            values = compose(self._problem.operation, zero_tails(x, ragged.input_lengths[1:]), weight, bias, operands)
            return _written(ragged, [zero_tails(value, ragged.lengths[1:]) for value in values])
        return _laid_out(compose(self._problem.operation, x, weight, bias, operands), self._problem.outputs, operands)


class ReferenceAudioKernel:
    def __init__(self, problem: AudioProblem) -> None:
        self._problem = problem

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        operation = self._problem.operation
        if ragged:
            return _written(
                ragged, compose_ragged(operation, x, operands, ragged.input_lengths[1:], ragged.lengths[1:])
            )
        return _laid_out(operation.compose(x, operands), self._problem.outputs, [x, *operands])


def _written(ragged: Ragged, values: Sequence[Tensor]) -> list[Tensor]:
    return [output.copy_(value) for output, value in zip(ragged.outputs, values, strict=True)]


def _laid_out(values: Sequence[Tensor], infos: Sequence[TensorInfo], inputs: Sequence[Tensor]) -> list[Tensor]:
    """An operator's outputs have the strides that it declared, and alias neither its inputs nor one another."""
    taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    outputs = []
    for value, info in zip(values, infos, strict=True):
        if value.stride() != info.strides or value.storage_offset() or value.untyped_storage().data_ptr() in taken:
            value = info.allocate(value.device).copy_(value)
        taken.add(value.untyped_storage().data_ptr())
        outputs.append(value.detach())  # autograd would not let the caller change a view in place
    return outputs
