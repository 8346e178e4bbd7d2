"""Each operator's torch composition as a back end: any device, any dtype, no toolchain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.backends.device import Device
from snakefuse.backends.protocol import Backend, Kernel, Ragged
from snakefuse.backends.torch_device import torch_device
from snakefuse.ir.problem import Problem, TensorInfo


class ReferenceBackend(Backend):
    name = "reference"

    def rejects_device(self, device: torch.device) -> None:
        return None

    def toolchain_fault(self) -> None:
        return None

    def declines(self, problem: Problem) -> str | None:
        return None

    def bind(self, problem: Problem) -> Kernel:
        return Composition(problem)

    def open(self, device: torch.device) -> Device:
        return torch_device(device, skips_unused_rows=False)


class Composition(Kernel):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        problem = self._problem
        infos = (*problem.weights, *problem.operands)
        operands = [tensor.as_strided(info.shape, info.strides) for tensor, info in zip(operands, infos, strict=True)]
        if ragged:
            values = problem.operation.compose_ragged(x, operands, ragged.input_lengths[1:], ragged.lengths[1:])
            return [output.copy_(value) for output, value in zip(ragged.outputs, values, strict=True)]
        return _laid_out(problem.operation.compose(x, operands), problem.outputs, [x, *operands])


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
