"""A planned kernel that reads its tensors where they lie, and its argument. Planning needs no device."""

import copy
import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from snakefuse.backends.contraction import View
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.source import Source
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.problem import Problem, TensorInfo


class Plan(NamedTuple):
    """Its launches all take one argument: the tensors, which are the problem's and then `scratch`, and `numbers`."""

    launches: Sequence[tuple[Source, Grid]]
    numbers: Sequence[int | float]
    constants: Sequence[float] = ()  # its program's
    scratch: Sequence[TensorInfo] = ()
    clears_scratch: bool = False
    spare_sources: Sequence[Source] = ()  # that it takes at other lengths
    is_reversible: bool = False  # if so, one more number says whether it starts from the last row
    tiling: str = ""

    @property
    def sources(self) -> list[Source]:
        return [*(source for source, _ in self.launches), *self.spare_sources]


class PlannedKernel(Kernel):
    """Of a ragged problem."""

    def __init__(self, problem: Problem, plan: Plan, gpu: Gpu) -> None:
        gpu.load_all(plan.sources)
        self._plan, self._launches = plan, [gpu.launcher(*each) for each in plan.launches]
        # A sum has no time axis.
        outputs = (
            each._replace(shape=(*each.shape, 1)[:3], strides=(*each.strides, 0)[:3]) for each in problem.outputs
        )
        views = [*map(view_of, (problem.x, *problem.weights, *problem.operands, *outputs, *plan.scratch))]
        self._addresses = struct.Struct(f"={2 + len(views)}Q")
        self._tensors = strides_and_constants(views, plan.constants)
        self._fixed = self._tensors + words([*plan.numbers, *[False] * plan.is_reversible])

    def reversed(self) -> Kernel | None:
        if not self._plan.is_reversible:
            return None
        twin = copy.copy(self)
        twin._fixed = self._tensors + words([*self._plan.numbers, True])
        return twin

    @property
    def tiling(self) -> str:
        grid = self._plan.launches[0][1]
        return self._plan.tiling or f"{grid.blocks} blocks of {grid.threads} threads"

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged is not None
        scratch = [info.allocate(x.device) for info in self._plan.scratch]
        for each in scratch if self._plan.clears_scratch else ():
            each.zero_()
        tensors = (ragged.lengths, ragged.input_lengths, x, *operands, *ragged.outputs, *scratch)
        argument = self._addresses.pack(*map(Tensor.data_ptr, tensors)) + self._fixed
        for launch in self._launches:
            launch(argument)
        return [*ragged.outputs]


def view_of(info: TensorInfo) -> View:
    """Of a (batch, channels, rows) tensor."""
    batch, column, row = info.broadcast_strides(3)
    return View(batch, row, column, info.dtype, info.is_aligned)


def strides_and_constants(views: Sequence[View], constants: Sequence[float]) -> bytes:
    """What follows the addresses in kernels/tensors.cuh."""
    strides = [stride for view in views for stride in (view.batch, view.row, view.column)]
    return struct.pack(f"={len(strides)}q", *strides) + words([*map(float, constants), 0.0])


def words(numbers: Sequence[int | float]) -> bytes:
    """Each as an int or a float, up to a whole number of 8 bytes."""
    packed = (ctypes.c_float(each) if isinstance(each, float) else ctypes.c_int32(each) for each in numbers)
    return b"".join(map(bytes, packed)) + bytes(len(numbers) % 2 * 4)
