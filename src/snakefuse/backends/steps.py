"""The bookkeeping of a stream's step, for a back end that has kernels for it.

runtime/streaming/step.py defines it, as a hundred calls on tiny tensors. On a GPU those take as long as a small model.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from snakefuse.backends.device import Piece


class RowFacts(NamedTuple):
    """The rows of `Ledger.facts`, each with an entry for each row of the step."""

    is_wrong: Tensor
    is_taken: Tensor
    slots: Tensor  # the spare one, unless it is taken
    sources: Tensor  # the blank one, if it starts
    targets: Tensor  # the spare one, unless it went well
    frames_before: Tensor
    seed: Tensor
    had_nan: Tensor
    clock: Tensor
    frames: Tensor
    position: Tensor  # in quanta
    quanta: Tensor
    is_given_nan: Tensor
    is_too_quiet: Tensor
    is_spoilt: Tensor  # its audio or its histories are not finite
    holds_nan: Tensor  # the caller's to set


class Ledger(NamedTuple):
    """A step's tensors and numbers. A tensor is dense and int64 unless something is said of it."""

    # What was asked
    slots: Tensor
    start: Tensor
    frames: Tensor
    most_frames: int  # -1 in a flush
    most_quanta: int
    # The slots: see runtime/streaming/state.py
    counters: Tensor
    histories: Tensor
    is_stale: Tensor  # int32
    spare: int
    draws_noise: bool
    may_overflow: bool
    # See runtime/streaming/timeline.py
    first_frame: int
    quantum: int
    least_quanta: int
    first_sample: int
    rate: int
    # See runtime/streaming/positions.py
    length_rules: Tensor
    edge_rules: Tensor
    cursor_rules: Tensor
    end_rules: Tensor
    unplanned: Tensor
    # What the model's kernels read and write. Those in floats are (rows, channels, time), with adjacent channels.
    arena: Tensor  # bytes
    lengths: Tensor  # int32
    edges: Tensor | None  # fp32
    cursors: Tensor | None  # fp32
    result: Tensor  # floats
    # What is answered
    facts: Tensor
    any_wrong: Tensor  # a boolean
    audio: Tensor  # dense, with the result's dtype
    samples: Tensor


class Chunk(NamedTuple):
    values: Tensor  # (rows, channels, time), dense and fp32
    rate: int  # rows to a frame; 0 if it has no time axis
    least: Tensor | None  # of each channel's codes, in fp32
    most: Tensor | None
    floor: float  # a peak under this is too quiet


class History(NamedTuple):
    """One part of a slot's histories, which lie one after another."""

    first: Piece  # where it goes before the kernels
    last: Piece  # where it is after them
    dtype: torch.dtype
    channels: int
    pitch: int  # of a row, in elements


class Bookkeeper(Protocol):
    def begin(self, is_all_or_none: bool) -> None:
        """Checks the rows, zeroes each chunk past its frames, and loads the tables and the histories."""

    def store(self) -> None:
        """Cuts out the audio, and keeps the counters and histories of the rows that went well."""


Bookkeeping: TypeAlias = Callable[[Ledger, Sequence[Chunk], Sequence[History]], Bookkeeper]
