"""Integer codes and their tables. The graph holds a code as a whole number in fp32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch.rules.table import fixed, rule
from snakefuse.frontends.torch.views import Stacked, View
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.lookup import LARGEST_CODE, MAX_TABLE_BYTES, Book, Lookup, as_tensor
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Input, Scalar, Weight
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

CODE_DTYPES = (torch.int64, torch.int32)
# What may be done to codes as to any signal.
MOVES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "mT", "contiguous"}
MOVES |= {"clone", "detach", "to", "long", "int", "__getitem__", "narrow", "select", "unbind", "split", "chunk"}
MOVES |= {"stack", "cat", "concat", "concatenate", "float", "half", "bfloat16", "type", "type_as"}


class _Outcomes(NamedTuple):
    """What one channel of a signal is, for each value of the one code that it is computed from."""

    code: tuple[Value, int] | None  # that code's signal and channel; None for a constant
    values: Tensor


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
        _limit(build, source, book)
        parts.append(build.add(Lookup(), source, held, build.weight("books", as_tensor([book], table.device))))
    return Stacked(parts, codes.axes.index("c"), len(codes.axes) + 1) if len(parts) > 1 else parts[0]


def _places(build: Builder, codes: Value) -> tuple[Value, list[tuple[int, int]]]:
    """A signal, and for each channel of the codes a channel of that and what is added to it."""
    op = codes.op
    if isinstance(op, ChannelSlice):
        source, places = _places(build, codes.inputs[0])
        return source, places[op.start : op.start + op.channels]
    for x, added in (codes.inputs, codes.inputs[::-1]) if op in (Primitive("add"), Primitive("sub")) else ():
        if (
            isinstance(added.op, (Scalar, Weight))
            and x.type == codes.type
            and (op.name == "add" or x == codes.inputs[0])
        ):
            (source, places), sign = _places(build, x), 1 if op.name == "add" else -1
            offsets = (sign * int(_outcomes(build, added, each).values) for each in range(len(places)))
            return source, [(channel, offset + more) for (channel, offset), more in zip(places, offsets, strict=True)]
    return codes, [(channel, 0) for channel in range(codes.channels)]


def _limit(build: Builder, source: Value, book: Book) -> None:
    """Notes which codes of the model's argument lead to a row of the table, for the runtime to check."""
    if isinstance(source.op, Input):
        (codes, channel), least, most = (source, book.channel), book.low, book.high - 1
    else:
        code, outcomes = _outcomes(build, source, book.channel)
        is_valid = (outcomes >= book.low) & (outcomes < book.high)
        if is_valid.all():
            return
        valid = is_valid.nonzero().flatten() - LARGEST_CODE
        is_range = len(valid) > 0 and len(valid) == valid[-1] - valid[0] + 1
        if not (code and isinstance(code[0].op, Input) and is_range):
            raise UnsupportedError("the codes that it can look up are not one range")
        (codes, channel), least, most = code, int(valid[0]), int(valid[-1])
    assert isinstance(codes.op, Input)
    build.code_limits.append((codes.op.port, channel, least, most))


def _outcomes(build: Builder, value: Value, channel: int) -> _Outcomes:
    op, channel = value.op, min(channel, value.channels - 1)
    if isinstance(op, (Input, Argmax)):
        span = (0, value.inputs[0].channels) if value.inputs else (-LARGEST_CODE, LARGEST_CODE + 1)
        return _Outcomes((value, channel), torch.arange(*span, dtype=torch.float32, device="cpu"))
    if isinstance(op, (Scalar, Weight)):
        number = op.value if isinstance(op, Scalar) else build.tensor_of(value).flatten()[channel].item()
        return _Outcomes(None, torch.tensor([number], dtype=torch.float32, device="cpu"))
    if isinstance(op, ChannelSlice):
        return _outcomes(build, value.inputs[0], op.start + channel)
    if isinstance(op, Concat):
        places = ((part, each) for part in value.inputs for each in range(part.channels))
        return _outcomes(build, *[*places][channel])
    require(isinstance(op, Primitive), "its codes are not computed from the model's own")
    codes, (x, *operands) = zip(*(_outcomes(build, each, channel) for each in value.inputs), strict=True)
    sources = set(codes) - {None}
    require(len(sources) == 1, "it computes a code from several")
    return _Outcomes(sources.pop(), op.compose(x, operands)[0])
