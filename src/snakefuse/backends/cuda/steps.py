"""The bookkeeping of a stream's step in four launches: see backends/steps.py, and kernels/ledger.cuh."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.source import Source, aliases, constants, counts, source_of
from snakefuse.backends.steps import Bookkeeping, Chunk, History, Ledger
from snakefuse.backends.torch_device import upload
from snakefuse.geometry import ceil_div

_THREADS = 256
_SEGMENT = 4 * _THREADS  # vectors of 16 bytes, or samples, that a block moves
_EXPONENTS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000}


def step_sources(chunks: int, audio: torch.dtype) -> list[Source]:
    config = [*counts(), *constants(kChunks=chunks)]
    return [source_of(f"step_{each}", config, aliases(Audio=audio)) for each in ("check", "place", "inspect", "store")]


class CudaBookkeeper:
    @classmethod
    def on(cls, gpu: Gpu) -> Bookkeeping:
        return partial(cls, gpu)

    def __init__(self, gpu: Gpu, ledger: Ledger, chunks: Sequence[Chunk], histories: Sequence[History]) -> None:
        segments = [*_segments(histories)]
        numbers = [each for segment in segments for each in segment]
        self._tensors = ledger, chunks, upload(numbers, ledger.slots.new_empty(len(numbers)))  # which must stay
        rows, samples = len(ledger.slots), ledger.audio.shape[1] * ledger.audio.shape[2]
        fields = [*ledger, self._tensors[2], len(segments), rows, *_sizes(ledger)]
        self._argument = b"".join([*map(_field, fields), *(_chunk(each) for each in chunks or [_NO_CHUNK])])

        sources = step_sources(max(1, len(chunks)), ledger.audio.dtype)
        gpu.load_all(sources)
        stored = (len(segments) if ledger.most_frames >= 0 else 0) + max(1, ceil_div(samples, _SEGMENT))
        grids = [Grid(rows * each, _THREADS) for each in (1 + len(segments), 1, stored, stored)]
        self._check, self._place, self._inspect, self._store = map(gpu.launcher, sources, grids)
        self._may_overflow = ledger.may_overflow

    def begin(self, is_all_or_none: bool) -> None:
        for launch in (self._check, self._place):
            launch(self._argument + _field(is_all_or_none))

    def store(self) -> None:
        for launch in (self._inspect, self._store)[not self._may_overflow :]:
            launch(self._argument + _field(False))


_NO_CHUNK = Chunk(torch.empty(0, 0, 0, device="cpu"), 0, None, None, 0.0)


def _field(value: Tensor | int | None) -> bytes:
    return struct.pack("=q", value.data_ptr() if isinstance(value, Tensor) else value or 0)


def _chunk(chunk: Chunk) -> bytes:
    fields = (chunk.values, *chunk.values.shape[1:], chunk.rate, chunk.least, chunk.most)
    return b"".join(map(_field, fields)) + struct.pack("=d", chunk.floor)


def _sizes(ledger: Ledger) -> list[int]:
    tables = ledger.length_rules, ledger.edge_rules, ledger.cursor_rules, ledger.unplanned
    by_row = ledger.histories, ledger.lengths, ledger.edges, ledger.cursors, ledger.result
    strides = [0 if each is None else each.stride(0) for each in by_row]
    return [*map(len, tables), *strides, ledger.result.stride(2), *ledger.audio.shape[1:]]


def _segments(histories: Sequence[History]) -> Iterator[list[int]]:
    """Each history in pieces that a block moves. All is counted in vectors."""
    place = 0
    for first, last, dtype, channels, pitch in histories:
        vectors = first.size // 16
        for start in range(0, vectors, _SEGMENT):
            yield [
                *(place + start, min(_SEGMENT, vectors - start)),
                *(first.start // 16 + start, first.item_stride // 16),
                *(last.start // 16 + start, last.item_stride // 16, last.step // 16),
                *(start, pitch * dtype.itemsize // 16, channels, dtype.itemsize, _EXPONENTS[dtype]),
            ]
        place += vectors
