"""Self-attention over time, with its rotary positions and ALiBi. For query row i and key row j of one head:

    score = scale * rotated(q[i]) . rotated(k[j]) - slope * |i - j|       where  first - past <= j <= last + future

`first` and `last` are the ends of the block of rows that i lies in. In most models a block is one row, so both are i.

`rotated` turns channel c and channel c + width / 2 together, by the row times `frequencies[c]`. Only the distance
between two rows has any bearing, so kernels count rows from wherever suits them, and a stream needs no position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.ir.composition import without_autocast, zero_tails
from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, require

UNBOUNDED = 2**30
MAX_WIDTH = 128  # of a head, which a kernel keeps in registers
_QUERIES = 128  # that the composition takes at a time, so that a window's cost grows only as the length does


@dataclass(frozen=True)
class Attention(Operator):
    """x holds the queries' heads, then the keys' and then the values'. The frequencies and the slopes follow x."""

    heads: int
    key_heads: int  # each serves an equal run of the heads
    width: int
    scale: float
    past: int = UNBOUNDED
    future: int = UNBOUNDED
    has_rotary: bool = False
    has_slopes: bool = False
    block: int = 1
    is_unpadded: bool = False  # x's first `past` rows and its last `future` are keys only, as in a stream's step
    name = "attention"

    @property
    def first_query(self) -> int:
        """x's row that output row 0 belongs to."""
        return self.past * self.is_unpadded

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """The frequencies and the slopes, each None unless it has them."""
        return operands[0] if self.has_rotary else None, operands[-1] if self.has_slopes else None

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *operands = inputs
        require(self.width <= MAX_WIDTH, f"its heads have {self.width} channels, and kernels take {MAX_WIDTH}")
        require(min(self.past, self.future, self.block - 1) >= 0, "its window is empty")
        require(self.heads % self.key_heads == 0, "its keys do not serve equal groups of heads")
        require(x.channels == (self.heads + 2 * self.key_heads) * self.width, "x is not its queries, keys and values")
        expected = [self.width / 2] * self.has_rotary + [self.heads] * self.has_slopes
        require([each.channels for each in operands] == expected, "its frequencies or slopes do not fit its heads")
        return [Type(x.dtype, self.heads * self.width, x.length - (self.past + self.future) * self.is_unpadded)]

    def describe(self, inputs: Sequence[Type]) -> str:
        past, future = ("all" if each == UNBOUNDED else each for each in (self.past, self.future))
        extras = ", rotary" * self.has_rotary + ", ALiBi" * self.has_slopes
        blocks = f" blocks of {self.block}," * (self.block > 1)
        return f"attention {self.heads}x{self.width},{blocks} {past} back and {future} ahead{extras}"

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [self.apply(x, operands, None)]

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        return [zero_tails(self.apply(zero_tails(x, ends), operands, ends), output_ends)]

    def apply(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor | None) -> Tensor:
        """With `ends`, an item's keys stop there."""
        (frequencies, slopes), rows = self.split(operands), x.shape[2]
        heads = x.float().mT.unflatten(2, (-1, self.width)).transpose(1, 2)
        queries, keys, values = heads.split([self.heads, self.key_heads, self.key_heads], 1)
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": self.heads != self.key_heads}
        is_plain = self.past == UNBOUNDED and self.future in (0, UNBOUNDED) and self.block == 1
        if is_plain and slopes is None and ends is None:
            q, k = (_rotated(each, torch.arange(rows, device=x.device), frequencies) for each in (queries, keys))
            with without_autocast(x.device):  # with no mask to read, torch's kernel is twice as fast
                whole = F.scaled_dot_product_attention(q, k, values, is_causal=self.future == 0, **options)
            return whole.transpose(1, 2).flatten(2).mT.to(x.dtype)

        end, margin, results = rows - self.future * self.is_unpadded, self.block - 1, []
        for first in range(self.first_query, end, _QUERIES):
            asking = slice(first, min(first + _QUERIES, end))
            asked = slice(max(0, first - self.past - margin), min(asking.stop + margin + self.future, rows))
            i, j = (torch.arange(each.start - first, each.stop - first, device=x.device) for each in (asking, asked))
            ahead = j - i[:, None]
            in_block = ahead + (i[:, None] + first - self.first_query) % self.block
            is_seen = (in_block >= -self.past) & (in_block <= margin + self.future)
            if ends is not None:
                is_seen = is_seen & (j + first < ends[:, None, None, None])
            bias = torch.where(is_seen, 0.0 if slopes is None else -slopes.view(1, -1, 1, 1) * ahead.abs(), -math.inf)
            q, k = _rotated(queries[:, :, asking], i, frequencies), _rotated(keys[:, :, asked], j, frequencies)
            with without_autocast(x.device):
                results.append(F.scaled_dot_product_attention(q, k, values[:, :, asked], bias.float(), **options))
        return torch.cat([each.transpose(1, 2) for each in results], 1).flatten(2).mT.to(x.dtype)

    def cost(self, problem: Problem) -> int:
        return 4 * math.prod(problem.shape) * min(problem.x.shape[2], self.past + self.block + self.future)

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return True

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        if UNBOUNDED in (self.past, self.future):
            raise UnstreamableError(f"it attends to the whole {'future' if self.future == UNBOUNDED else 'past'}")
        if self.block > 1:
            raise UnstreamableError("it attends in blocks")
        return [Reach(self.past, self.future), *[Reach()] * (len(inputs) - 1)]

    def unpadded(self, inputs: Sequence[Type], skipped: int) -> "Attention":
        return replace(self, is_unpadded=True)


def _rotated(heads: Tensor, rows: Tensor, frequencies: Tensor | None) -> Tensor:
    if frequencies is None:
        return heads
    angles, (first, second) = rows[:, None] * frequencies.flatten(), heads.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([(first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)], -1)
