"""A back end's memory and queue, as the runtime sees them: it allocates, copies, records and replays.

The runtime lays a model's buffers out in blocks, and records each stage's commands once for a batch size and a
capacity. A call then sets the lengths, fills the stage's inputs, replays it, and reads its outputs.

The lengths are a table with one row for each length in the graph: first its extent, then each item's (see `Ragged`).
Commands name a length by its row.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from snakefuse.backends.bound import BoundKernel
from snakefuse.ir.problem import TensorInfo
from snakefuse.passes.overlap import Assignment

Block: TypeAlias = Any  # what `Device.allocate` returns


class Region(NamedTuple):
    """A (batch, channels, rows) tensor in a block."""

    block: Block
    offset: int  # in elements
    info: TensorInfo
    length: int | None = None  # the table's row that says how many of its rows are in use; None if all are


class Counts(NamedTuple):
    """An operand that is each item's entry in one row of the table."""

    length: int


class KernelCall(NamedTuple):
    bound: BoundKernel
    label: str
    x: Region
    weights: Sequence[Any]  # packed, if the kernel has a format for them
    operands: Sequence[Region | Counts | Tensor]  # a Tensor never changes
    outputs: Sequence[Region]
    length: int  # of the outputs, before any sum
    assignment: Assignment


class Piece(NamedTuple):
    """Some bytes of each item: item i's begin at `start + i * item_stride + step * its length`. All are whole words."""

    block: Block
    start: int
    item_stride: int
    size: int
    step: int = 0


class Copy(NamedTuple):
    """Between many pieces and one dense region of int64 words, in which each item has its pieces one after another."""

    pieces: Sequence[Piece]
    packed: Region
    packs: bool  # or else it unpacks
    length: int  # that the pieces' steps count


class Commands(NamedTuple):
    """One stage. Its inputs are filled before it runs, and its outputs are read after."""

    inputs: Sequence[Region]
    steps: Sequence[KernelCall | Copy]  # in an order in which they can run
    outputs: Sequence[Region]


class Recording(ABC):
    """A model's stages, ready to run any number of times at any lengths up to their capacity."""

    @abstractmethod
    def set_lengths(self, table: Sequence[Sequence[int]] | Tensor) -> None:
        """It also ends the life of the tensors that `inputs` and `outputs` have returned."""

    @property
    def table(self) -> Tensor:
        """The lengths themselves, in int32, for kernels to write. Only a device that `shares_memory` has them."""
        raise TypeError(f"the lengths of a {type(self).__name__} are no tensor")

    @abstractmethod
    def inputs(self, stage: int) -> Sequence[Tensor]:
        """Tensors to fill before a replay, one for each input region. Each has at least the rows that are in use."""

    @abstractmethod
    def outputs(self, stage: int) -> Sequence[Tensor]:
        """Tensors that hold the outputs from a replay until the next one."""

    @abstractmethod
    def replay(self, stage: int) -> None: ...

    @property
    def is_warm(self) -> bool:
        """Whether later replays have nothing left to prepare."""
        return True


class Device(ABC):
    """It serves one model, and one call at a time."""

    is_host = False  # its kernels run on the caller's own threads
    has_arena = True  # one launch may read and write the same block, so one block can hold every buffer
    shares_memory = True  # its kernels can read and write torch's own tensors
    skips_unused_rows = True  # a kernel's time follows the lengths and not the capacity, so a few capacities will do
    # Nonzero if recording costs as much as a call. Then a recording serves all shorter calls too, and while the blocks
    # are smaller than this, a new one has at least twice the capacity of the last.
    doubling_bytes = 0
    overlap_bytes = 0  # kernels whose buffers are no larger may run side by side

    @abstractmethod
    def allocate(self, size: int) -> Block:
        """So many bytes, which are freed with the last reference to them."""

    @abstractmethod
    def record(self, stages: Sequence[Commands], lengths: int, batch: int) -> Recording:
        """The table has so many lengths, each for so many items."""

    def begin_call(self) -> bool:
        """Puts this call's work after the last call's. False if it is to be replayed by the caller at times unknown to
        us, as in a CUDA graph of theirs: then it needs blocks and a recording of its own."""
        return True

    def forget_blocks(self) -> None:  # noqa: B027 - most devices keep none
        """Drop whatever it has cached of the blocks so far, so that they can be freed."""
