"""A convolution's plan bound to its generated module."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.triton.launcher import Launcher, target_of
from snakefuse.backends.triton.plan import make_plan
from snakefuse.ir.problem import Problem


class TritonKernel(Kernel):
    def __init__(self, problem: Problem) -> None:
        self.plan = plan = make_plan(problem, target_of(problem.device))
        self.weight_format: Hashable | None = plan.packing
        self._launch = Launcher(plan.text, plan.grid, plan.blocks.warps, plan.blocks.stages, problem.device)

    @property
    def tiling(self) -> str:
        return f"{self.plan.blocks}, {self.plan.grid} blocks"

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        (weight,), packing = weights, self.plan.packing
        assert packing
        packed = weight.new_empty_strided(packing.shape, packing.strides, dtype=packing.dtype)
        packed.copy_(weight.as_strided(packing.shape, packing.source_strides))
        if packing.rounds_to_tf32:
            rounded = (packed.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)
            packed.copy_(torch.where(packed.isnan(), packed, rounded))
        return packed

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        plan = self.plan
        outputs, lengths = ([*ragged.outputs], [ragged.lengths]) if ragged else (plan.outputs.allocate(), [])
        self._launch(x, *operands, *outputs, *lengths, *plan.scalars)
        return plan.outputs.finish(outputs)
