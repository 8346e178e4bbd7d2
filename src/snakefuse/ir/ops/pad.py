"""Padding of the last axis, and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.geometry import PADDING_MODES
from snakefuse.ir.composition import zero_tails
from snakefuse.ir.graph import Value
from snakefuse.ir.length import ZERO, Length
from snakefuse.ir.operator import Reach, Resizing, UnstreamableError
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem
from snakefuse.ir.step import StepBuilder
from snakefuse.ir.types import Type, require


@dataclass(frozen=True)
class Pad(Resizing):
    """A negative amount crops, once the other side is padded. `mode` is one of geometry.PADDING_MODES."""

    left: int
    right: int
    mode: str
    value: float = 0.0
    extra_rows: Length = ZERO
    name = "pad1d"

    @property
    def all_right(self) -> Length:
        """The rows that it adds on the right."""
        return self.extra_rows + self.right

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(self.mode in PADDING_MODES, f"there is no padding mode {self.mode!r}")
        require(x.is_timed and not self.extra_rows.slope, "it changes the length by more than a bounded amount")
        return [x._replace(length=x.length + self.left + self.all_right)]

    def describe(self, inputs: Sequence[Type]) -> str:
        return f"{self.name} {self.mode}"

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        if self.mode == "circular":
            raise UnstreamableError("it pads the signal's start with its end")
        if self.mode == "zeros":
            return [Reach(self.left, -self.left)]
        start_rows = 0 if self.left <= 0 else self.left + 1 if self.mode == "reflect" else 1
        right = int(self.all_right.bounds[1])
        return [Reach(self.left, -self.left, start_rows=start_rows, end_rows=right + 1 if right > 0 else 0)]

    def reach_in_step(self, inputs: Sequence[Type], has_rings: bool) -> Sequence[Reach]:
        """The rows that the padding at the end copies may lie before the last step's."""
        (reach,) = self.reach(inputs)
        return [Reach(reach.past + reach.end_rows, reach.future)]

    def add_to_step(self, step: StepBuilder, inputs: Sequence[Value]) -> Sequence[Value]:
        (x,) = inputs
        kept = (x.length - step.rows).at(0)
        window = Window(step.rows, kept, self.mode, self.value, farthest=2 * (max(self.left, 0) + kept))
        return [step.build.add(window, x, step.edges(), step.output_edges())]

    def fit(self, problem: Problem) -> Problem:
        """With as much padding on the right as fills the output."""
        right = problem.shape[2] - problem.x.shape[2] - self.left
        return problem._replace(operation=replace(self, right=right, extra_rows=ZERO))

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [self.apply(x)]

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        return [zero_tails(self.apply_ragged(x, ends), output_ends)]

    def apply_ragged(self, x: Tensor, ends: Tensor) -> Tensor:
        """Each item is padded from its own end on."""
        times = torch.arange(x.shape[2] + self.left + self.right, device=x.device) - self.left
        last = ends[:, None, None] - 1
        if self.mode == "reflect":
            times = last - (last - times.abs()).abs()
        elif self.mode == "circular":
            times = times % (last + 1)
        padded = x.gather(2, times.minimum(last).clamp(min=0).expand(*x.shape[:2], -1))
        return padded.masked_fill((times < 0) | (times > last), self.value) if self.mode == "zeros" else padded

    def apply(self, x: Tensor) -> Tensor:
        left, right = torch.sym_max(self.left, 0), torch.sym_max(self.right, 0)
        if self.mode == "zeros":
            padded = F.pad(x, (left, right), value=self.value)
        else:
            # torch wants a channel axis for these.
            rows = x if x.dim() == 3 and x.shape[1] else x.reshape(math.prod(x.shape[:-1]), 1, x.shape[-1])
            padded = F.pad(rows, (left, right), self.mode).reshape(*x.shape[:-1], x.shape[-1] + left + right)
        return padded.narrow(-1, left - self.left, x.shape[-1] + self.left + self.right)

    def adjoint(self, gradient: Tensor) -> Tensor:
        """x's gradient: each padded sample's goes to the sample that it copies. It keeps the layout."""
        left, right = torch.sym_max(self.left, 0), torch.sym_max(self.right, 0)
        if self.left < 0 or self.right < 0:
            gradient = F.pad(gradient, (left - self.left, right - self.right))
        length = gradient.shape[-1] - left - right
        before, inner, after = torch.split(gradient, [left, length, right], -1)
        if self.mode == "zeros":
            return inner
        if self.mode == "replicate":
            margins = [(0, before.sum(-1, keepdim=True)), (length - 1, after.sum(-1, keepdim=True))]
        elif self.mode == "reflect":
            margins = [(1, before.flip(-1)), (length - 1 - right, after.flip(-1))]
        else:
            margins = [(length - left, before), (0, after)]
        inner = inner.clone()
        for start, margin in margins:
            inner.narrow(-1, start, margin.shape[-1]).add_(margin)
        return inner
