"""The torch composition as a back end: any device, any dtype, no toolchain."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from snakefuse.backends.protocol import Problem
from snakefuse.reference import compose


class ReferenceBackend:
    name = "reference"

    def rejects_device(self, device: torch.device) -> None:
        return None

    def toolchain_fault(self) -> None:
        return None

    def declines(self, problem: Problem) -> None:
        return None

    def is_default_on(self, device: torch.device) -> bool:
        return True

    def bind(self, problem: Problem) -> "ReferenceKernel":
        return ReferenceKernel(problem)


class ReferenceKernel:
    weight_format: Hashable | None = None

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> list[Tensor]:
        infos = self._problem.operands
        operands = [tensor.as_strided(info.shape, info.strides) for tensor, info in zip(operands, infos, strict=True)]
        values = compose(self._problem.operation, x, weight, bias, operands)
        # An operator's outputs may alias neither its inputs nor one another.
        taken = {operand.data_ptr() for operand in operands}
        outputs = []
        for value, info in zip(values, self._problem.outputs, strict=True):
            if value.stride() != info.strides or value.data_ptr() in taken:
                value = info.allocate(value.device).copy_(value)
            taken.add(value.data_ptr())
            outputs.append(value)
        return outputs
