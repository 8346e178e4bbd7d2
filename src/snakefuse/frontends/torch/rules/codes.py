"""Integer codes. They reach a table only through views and constant offsets, so fp32 holds every valid one exactly."""

from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.rules.table import fixed, rule
from snakefuse.frontends.torch.views import Stacked, View
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.lookup import MAX_TABLE_BYTES, Book, Lookup, as_tensor
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Input, Scalar, Weight
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

CODE_DTYPES = (torch.int64, torch.int32)
# What may be done to codes as to any signal.
MOVES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "mT", "contiguous"}
MOVES |= {"clone", "detach", "to", "long", "int", "__getitem__", "narrow", "select", "unbind", "split", "chunk"}
_LARGEST_OFFSET = 2**22


def add_offset(build: Builder, *args: Any) -> Value:
    codes, offset = sorted(args, key=lambda each: not isinstance(each, View))
    fixed(offset)
    offset = torch.as_tensor(offset)
    require(bool(offset.abs().max() <= _LARGEST_OFFSET), "it adds too much to a code")
    return build.apply("add", codes.signal, build.constant(offset))


@rule("embedding")
def embedding(
    build: Builder, input: View, weight: Tensor, max_norm: Any = None, **training_options: Any
) -> Value | Stacked:
    require(max_norm is None, "it changes its table")
    return look_up(build, weight, input, wraps=False)


def look_up(build: Builder, table: Tensor, codes: View, wraps: bool = True) -> Value | Stacked:
    """`table[codes]`. If it `wraps`, a negative code counts from the table's end."""
    fixed(table)
    require(table.dim() == 2 and table.is_floating_point(), "its table is not one matrix")
    require(4 * table.numel() * (1 + wraps) <= MAX_TABLE_BYTES, "its table is too large")
    rows, (source, places) = len(table), _places(build, codes.signal)
    held = build.weight("table", torch.cat([table.float()] * (1 + wraps)).T)
    parts = []
    for channel, offset in places:
        book = Book(channel, -offset - rows * wraps, rows - offset, offset + rows * wraps)
        parts.append(build.add(Lookup(), source, held, build.weight("books", as_tensor([book], table.device))))
    return Stacked(parts, codes.axes.index("c"), len(codes.axes) + 1) if len(parts) > 1 else parts[0]


def _places(build: Builder, codes: Value) -> tuple[Value, list[tuple[int, int]]]:
    """The argument that they come from, and for each of their channels its channel there and its offset."""
    if isinstance(op := codes.op, Input):
        return codes, [(channel, 0) for channel in range(codes.channels)]
    source, places = _places(build, codes.inputs[0])
    if isinstance(op, ChannelSlice):
        return source, places[op.start : op.start + op.channels]
    if op == Primitive("add") and len(places) == codes.channels:
        added = codes.inputs[1]
        assert isinstance(added.op, (Scalar, Weight))
        offsets = (
            [added.op.value] * len(places)
            if isinstance(added.op, Scalar)
            else build.tensor_of(added).flatten().tolist()
        )
        return source, [(channel, offset + int(more)) for (channel, offset), more in zip(places, offsets, strict=True)]
    raise UnsupportedError("its codes are not the model's own, plus a constant")
