"""Self-attention over time, with its rotary positions and ALiBi. For query row i and key row j of one head:

    score = scale * rotated(q[i]) . rotated(k[j]) - slope * |i - j|       where  first - past <= j <= last + future

`first` and `last` are the ends of the block of rows that i lies in. In most models a block is one row, so both are i.

`rotated` turns channel c and channel c + width / 2 together, by the row times `frequencies[c]`. Only the distance
between two rows has any bearing, so kernels count rows from wherever suits them, and a stream needs no position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.ir.composition import without_autocast, zero_tails
from snakefuse.ir.graph import Value
from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.problem import Problem
from snakefuse.ir.step import StepBuilder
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
    name = "attention"

    @property
    def before(self) -> int:
        """The most rows that lie between a query and a key before it."""
        return self.past + self.block - 1

    @property
    def after(self) -> int:
        return self.future + self.block - 1

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """The frequencies and the slopes, each None unless it has them."""
        return operands[0] if self.has_rotary else None, operands[self.has_rotary] if self.has_slopes else None

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *operands = inputs
        require(self.width <= MAX_WIDTH, f"its heads have {self.width} channels, and kernels take {MAX_WIDTH}")
        require(min(self.past, self.future, self.block - 1) >= 0, "its window is empty")
        require(self.heads % self.key_heads == 0, "its keys do not serve equal groups of heads")
        require(x.channels == (self.heads + 2 * self.key_heads) * self.width, "x is not its queries, keys and values")
        expected = [self.width / 2] * self.has_rotary + [self.heads] * self.has_slopes
        require([each.channels for each in operands] == expected, "its frequencies or slopes do not fit its heads")
        return [Type(x.dtype, self.heads * self.width, x.length)]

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
        queries, keys, values = self.heads_of(x.mT).split([self.heads, self.key_heads, self.key_heads], 1)
        is_plain = self.past == UNBOUNDED and self.future in (0, UNBOUNDED) and self.block == 1
        if is_plain and not self.has_slopes and ends is None:
            rows, frequencies = torch.arange(x.shape[2], device=x.device), self.split(operands)[0]
            q, k = (_rotated(each, rows, frequencies) for each in (queries, keys))
            # With no mask to read, torch's kernel is twice as fast.
            return self._attended(q, k, values, is_causal=self.future == 0).flatten(2).mT.to(x.dtype)
        edges = None if ends is None else (0, ends[:, None, None, None])
        return self.in_runs(queries, keys, values, operands, edges).to(x.dtype)

    def heads_of(self, rows: Tensor) -> Tensor:
        """(batch, rows, channels) to (batch, heads, rows, width)"""
        return torch.unflatten(rows.float(), 2, (-1, self.width)).transpose(1, 2)

    def in_runs(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        operands: Sequence[Tensor],
        edges: tuple[Tensor | int, Tensor | int] | None,
        first_query: int = 0,
        place_in_block: Tensor | int = 0,
    ) -> Tensor:
        """(batch, channels, rows). The first query has that row among the keys, which count only between the edges."""
        (frequencies, slopes), results = self.split(operands), []
        for top in range(0, queries.shape[2], _QUERIES):
            asking, origin = slice(top, min(top + _QUERIES, queries.shape[2])), top + first_query
            asked = slice(max(0, origin - self.before), min(asking.stop + first_query + self.after, keys.shape[2]))
            i = torch.arange(asking.stop - top, device=keys.device)
            j = torch.arange(asked.start - origin, asked.stop - origin, device=keys.device)
            ahead = j - i[:, None]
            in_block = ahead + (i[:, None] + top + place_in_block) % self.block
            is_seen = (in_block >= -self.past) & (in_block <= self.after)
            if edges:
                is_seen = is_seen & (j + origin >= edges[0]) & (j + origin < edges[1])
            bias = torch.where(is_seen, 0.0 if slopes is None else -slopes.view(1, -1, 1, 1) * ahead.abs(), -math.inf)
            q, k = _rotated(queries[:, :, asking], i, frequencies), _rotated(keys[:, :, asked], j, frequencies)
            results.append(self._attended(q, k, values[:, :, asked], attn_mask=bias.float()))
        return torch.cat(results, 1).flatten(2).mT

    def _attended(self, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        """(batch, rows, heads, width)"""
        with without_autocast(keys.device):
            options |= {"scale": self.scale, "enable_gqa": self.heads != self.key_heads}
            return F.scaled_dot_product_attention(queries, keys, values, **options).transpose(1, 2)

    def cost(self, problem: Problem) -> int:
        return 4 * math.prod(problem.shape) * min(problem.x.shape[2], self.past + self.block + self.future)

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return True

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        if UNBOUNDED in (self.past, self.future):
            raise UnstreamableError(f"it attends to the whole {'future' if self.future == UNBOUNDED else 'past'}")
        return [Reach(self.before, self.after), *[Reach()] * (len(inputs) - 1)]

    def reach_in_step(self, inputs: Sequence[Type], has_rings: bool) -> Sequence[Reach]:
        return [Reach(0 if has_rings else self.before, self.after), *self.reach(inputs)[1:]]

    def add_to_step(self, step: StepBuilder, inputs: Sequence[Value]) -> Sequence[Value]:
        op, (x, *_) = AttentionStep(**vars(self), has_ring=step.has_rings), inputs
        state = [step.edges(self.before - op.first_query), step.cursor(self.before, self.block)]
        if step.has_rings:
            state.append(step.ring(2 * self.key_heads * self.width, x.type.dtype))
        return step.build.add_node(op, [*inputs, *state])


@dataclass(frozen=True)
class AttentionStep(Attention):
    """In a stream's step. Its last inputs are the edges of all the keys that it may read, the cursor and any ring.

    x ends with `after` rows that are keys only. The `before` rows ahead of the first query are x's first, or else
    their keys and values lie in the ring, to which it adds those of its queries' rows.
    """

    has_ring: bool = False

    @property
    def first_query(self) -> int:
        """x's row that output row 0 belongs to."""
        return 0 if self.has_ring else self.before

    def state_of(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The edges, the cursor and any ring."""
        return operands[self.has_rotary + self.has_slopes :]

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (y,) = super().types(inputs[: len(inputs) - 2 - self.has_ring])
        return [y._replace(length=y.length - (self.first_query + self.after))]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        ends = x.new_full((len(x),), x.shape[2], dtype=torch.int32)
        return self.compose_ragged(x, operands, ends, ends - self.first_query - self.after)

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        edges, cursor, *rings = self.state_of(operands)
        (first, end), (slot, head, size, place_in_block) = edges.long().unbind(1), cursor.long().unbind(1)
        queries, pairs = x.mT.tensor_split([self.heads * self.width], 2)
        queries = queries[:, self.first_query : x.shape[2] - self.after]
        for ring in rings:
            old, new = torch.arange(-self.before, 0, device=x.device), torch.arange(queries.shape[1], device=x.device)
            kept = ring.mT[slot, (head + old) % size]
            slots = torch.where(new < output_ends[:, None], slot, len(ring) - 1)  # the last is no stream's
            ring.mT[slots, (head + new) % size] = pairs[:, : len(new)]
            pairs = torch.cat([kept, pairs], 1)
        rows = torch.arange(pairs.shape[1], device=x.device)
        pairs = pairs.masked_fill(((rows < first) | (rows >= end))[..., None], 0)  # or a stale NaN would count
        first, end, place_in_block = (each[..., None, None] for each in (first, end, place_in_block))
        keys, values = self.heads_of(pairs).chunk(2, 1)
        y = self.in_runs(self.heads_of(queries), keys, values, operands, (first, end), self.before, place_in_block)
        return [zero_tails(y.to(x.dtype), output_ends)]

    def cost(self, problem: Problem) -> int:
        return 4 * math.prod(problem.shape) * (self.before + 1 + self.future)


def _rotated(heads: Tensor, rows: Tensor, frequencies: Tensor | None) -> Tensor:
    if frequencies is None:
        return heads
    angles, (first, second) = rows[:, None] * frequencies.flatten(), heads.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([(first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)], -1)
