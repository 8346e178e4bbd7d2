"""A kernel on its tensors, apart from any limit: its shader, its grid, and what each part of the grid touches."""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from snakefuse.backends.webgpu.memory import Array, Triple
from snakefuse.backends.webgpu.source import (
    MAX_BINDINGS,
    Binding,
    BoundTensor,
    Shader,
    constant_quads,
    print_program,
)
from snakefuse.expr.program import DTYPE_NAMES, IDENTITY, Program, parse
from snakefuse.forks import cached_property

COPY = parse(IDENTITY)
_READ_BINDINGS = 5  # that the outputs cannot take

Box = tuple[range, range, range]  # of workgroups, or of a tensor's items, rows and columns
Reach = Callable[[Box], Box]  # from the first to the second


def scaled(blocks: range, size: int, before: int = 0, after: int = 0) -> range:
    """The indices in these blocks, with a margin."""
    return range(blocks.start * size - before, blocks.stop * size + after)


class Access(NamedTuple):
    array: Array
    reach: Reach  # it may overshoot the tensor
    quad_step: int = 4  # quads start at multiples of this, or of 4 past one

    @classmethod
    def whole(cls, tensor: Array, quad_step: int = 4) -> "Access":
        items, rows, columns = map(range, tensor.shape)
        return cls(tensor, lambda _: (items, rows, columns), quad_step)

    @property
    def has_aligned_quads(self) -> bool:
        _, offset, (_, _, columns), (item, row, column), _ = self.array
        return column == 1 and not any(each % 4 for each in (offset, item, row, columns, self.quad_step))

    def bytes_touched(self, workgroups: Box) -> tuple[int, int]:
        """The first, and the one past the last."""
        first = last = self.array.offset
        for indices, size, stride in zip(self.reach(workgroups), self.array.shape, self.array.strides, strict=True):
            first += min(max(indices.start, 0), size - 1) * stride
            last += min(max(indices.stop - 1, 0), size - 1) * stride
        return first * self.array.dtype.itemsize, (last + 1) * self.array.dtype.itemsize


class Lengths(NamedTuple):
    """Those of protocol.Ragged, each with its entries along the items."""

    outputs: Array
    inputs: Array


class Pace(NamedTuple):
    """Along the grid's rows, each so many rows of the output take so many workgroups."""

    rows: int
    workgroups: int = 1


@dataclass
class Launch:
    template: str
    settings: Mapping[str, Hashable]  # of the template
    grid: Triple
    numbers: Mapping[str, int | float]  # among them `rows` and `input_rows`, which `lengths` overrides
    inputs: Mapping[str, Access]
    outputs: Sequence[Access]
    program: Program = COPY
    operands: Sequence[Access | None] = ()  # None for a seed: see source.print_program
    lengths: Lengths | None = None
    table: Sequence[tuple[int, int, int, int]] = ()
    pace: Pace | None = None  # None if the workgroups past the extent have work too

    @cached_property
    def accesses(self) -> dict[str, Access]:
        operands = {f"operand{slot}": each for slot, each in enumerate(self.operands) if each}
        lengths = dict(zip(("lengths", "input_lengths"), map(Access.whole, self.lengths or ()), strict=False))
        return {**self.inputs, **operands, **lengths, **self._written}

    @cached_property
    def _written(self) -> dict[str, Access]:
        return {f"output{index}": each for index, each in enumerate(self.outputs)}

    @cached_property
    def bindings(self) -> list[list[str]]:
        """The tensors in each. Those with one row share it if they lie together, and any must once bindings run out."""
        reads, small = [], dict[object, list[str]]()
        for name, access in self.accesses.items():
            if name in self._written:
                continue
            if access.array.strides[1] or name in ("x", "weight"):
                reads.append([name])
            else:
                small.setdefault(access.array.memory, []).append(name)
        reads += small.values()
        writes = [[name] for name in self._written]
        while len(reads) + len(writes) > MAX_BINDINGS:
            crowded = reads if len(reads) > _READ_BINDINGS else writes
            crowded[-2:] = [crowded[-2] + crowded[-1]]
        return reads + writes

    @cached_property
    def shader(self) -> Shader:
        tensors, bindings = [], []
        for index, names in enumerate(self.bindings):
            is_written = names[0] in self._written
            is_vector = len(names) == 1 and self.accesses[names[0]].has_aligned_quads
            for name in names:
                _, _, _, strides, dtype = self.accesses[name].array
                is_half = dtype.itemsize == 2
                tensors.append(
                    BoundTensor(name, DTYPE_NAMES[dtype], is_half, is_vector, not strides[2], is_written, index)
                )
            word = "atomic<u32>" if is_written else "u32"
            bindings.append(Binding(is_written, ("vec2u" if is_half else "vec4u") if is_vector else word))
        varying = {slot for slot, each in enumerate(self.operands) if each is None or each.array.strides[1]}
        return Shader(
            template=self.template,
            settings=tuple(self.settings.items()),
            program=print_program(self.program, frozenset(varying), takes_seed=None in self.operands),
            tensors=tuple(tensors),
            bindings=tuple(bindings),
            numbers=tuple((name, "f32" if type(value) is float else "i32") for name, value in self.numbers.items()),
            constant_quads=constant_quads(self.program),
            table_rows=max(16, 1 << (len(self.table) - 1).bit_length()) if self.table else 0,
            is_ragged=self.lengths is not None,
        )

    def parameters(self, workgroups: Box, starts: Mapping[str, int]) -> bytes:
        """tensors.wgsl's Params. `starts` says which byte of each tensor's memory its binding begins with."""
        words = [*(each.start for each in workgroups), 0]
        for tensor in self.shader.tensors:
            _, offset, _, strides, dtype = self.accesses[tensor.name].array
            words += [*strides, offset - starts[tensor.name] // dtype.itemsize]
        constants = array("f", self.program.constants).tobytes().ljust(16 * self.shader.constant_quads, b"\0")
        table = array("i", chain(*self.table)).tobytes().ljust(16 * self.shader.table_rows, b"\0")
        numbers = (array("f" if type(value) is float else "i", [value]) for value in self.numbers.values())
        return b"".join([array("I", [word % 2**32 for word in words]), constants, table, *numbers])
