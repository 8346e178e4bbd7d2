"""Launches and copies for one submit, brought within the device's limits.

A grid is halved until each part is a legal dispatch and touches no more than its bindings hold. A binding is one range
of one buffer. If what it must hold lies otherwise, across two pages or in several memories, that is copied to scratch
memory and, if it is written, back. So no kernel knows of any limit.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.backends.webgpu.gpu import ALIGNMENT
from snakefuse.backends.webgpu.launch import Box, Launch, Pace
from snakefuse.backends.webgpu.memory import Memory, Scratch, Span, Triple, triple
from snakefuse.forks import cached_property
from snakefuse.geometry import ceil_div, round_up

Move = tuple[Span, Memory, int]  # the arguments of a copy


class _Copy(NamedTuple):
    source: Any
    source_offset: int
    target: Any
    target_offset: int
    size: int


class _Cutoff(NamedTuple):
    """How many of a dispatch's workgroups along the rows lie within an extent."""

    extent_offset: int
    pace: Pace
    first: int

    def count(self, lengths: Sequence[int]) -> int:
        return ceil_div(lengths[self.extent_offset], self.pace.rows) * self.pace.workgroups - self.first


class _Dispatch(NamedTuple):
    pipeline: Any
    workgroups: Triple
    tensors: Any  # their bind group
    parameters_start: int
    parameters_size: int
    cutoff: _Cutoff | None


class Commands:
    """Recorded once, and then submitted any number of times."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.gpu = scratch, scratch.gpu
        self._commands: list[_Copy | _Dispatch] = []
        self._parameters = bytearray()
        self._parameter_groups: dict[tuple[Any, int], Any] = {}  # by page and size

    def copy(self, source: Span, target: Memory, target_start: int = 0) -> None:
        self._commands += _copies(source, target, target_start)

    def launch(self, launch: Launch) -> None:
        (items, rows, columns), limits = map(range, launch.grid), self.gpu.limits
        memories = [{launch.accesses[name].array.memory for name in names} for names in launch.bindings]
        wholes = [Span(memory, 0, memory.size) for each in memories for memory in each]
        fits = len(wholes) == len(memories) and all(span.size <= limits.binding_bytes for span in wholes)
        if fits and max(launch.grid) <= limits.workgroups:
            # The usual case, whose bind group serves every length.
            self._dispatch(launch, (items, rows, columns), wholes, dict.fromkeys(launch.accesses, 0))
        else:
            for workgroups in self._parts(launch, (items, rows, columns)):
                self._dispatch_part(launch, workgroups)

    def submit(
        self,
        data: Tensor,
        wanted: Sequence[tuple[Span, int]],
        before: Sequence[Move] = (),
        after: Sequence[Move] = (),
        lengths: Sequence[int] = (),
    ) -> None:
        """Runs the commands between these moves. Then each wanted span is read into `data`, from the given byte on.

        Ragged launches need `lengths`, the host's copy of the memory that theirs lie in, and stop at their extent.
        """
        # A new one each time: an interrupted wait would leave it mapped, and wgpu aborts on a submit with such a one.
        outbox = Memory(self.gpu, len(data), is_readable=True)
        after = [*after, *((span, outbox, start) for span, start in wanted)]
        arrivals, returns = ([copy for move in moves for copy in _copies(*move)] for moves in (before, after))
        self.gpu.submit(partial(self._encode, [*arrivals, *self._commands, *returns], lengths))
        outbox.read(data)

    def _parts(self, launch: Launch, workgroups: Box) -> Iterator[Box]:
        limits = self.gpu.limits
        axes = [axis for axis in range(3) if len(workgroups[axis]) > limits.workgroups]
        if not axes and (excess := self._excess(launch, workgroups)):
            axes = [axis for axis in range(3) if len(workgroups[axis]) > 1]
            if not axes:
                raise RuntimeError(
                    f"one tile of this {launch.template} kernel is {excess} bytes too large for a WebGPU binding, "
                    f"which holds {limits.binding_bytes} bytes"
                )
            axes.sort(key=lambda axis: max(self._excess(launch, half) for half in _halves(workgroups, axis)))
        if axes:
            for half in _halves(workgroups, axes[0]):
                yield from self._parts(launch, half)
        else:
            yield workgroups

    def _excess(self, launch: Launch, workgroups: Box) -> int:
        sizes = (sum(_span(launch, name, workgroups).size for name in names) for names in launch.bindings)
        return sum(max(0, size - self.gpu.limits.binding_bytes) for size in sizes)

    def _dispatch_part(self, launch: Launch, workgroups: Box) -> None:
        bound, returns, starts = [], [], dict[str, int]()
        for index, (names, binding) in enumerate(zip(launch.bindings, launch.shader.bindings, strict=True)):
            spans = [_span(launch, name, workgroups) for name in names]
            whole = _hull(spans)
            # Written bindings must not overlap, and another output may lie in a gap.
            is_direct = whole and whole.size <= self.gpu.limits.binding_bytes and whole.is_in_one_page
            if whole and is_direct and not (binding.is_written and len(spans) > 1):
                starts |= dict.fromkeys(names, whole.start)
                bound.append(whole)
                continue
            size = sum(span.size for span in spans)
            staging, offset = self.scratch.memory(("binding", index), size), 0
            for name, span in zip(names, spans, strict=True):
                self.copy(span, staging, offset)
                if binding.is_written:
                    returns.append((Span(staging, offset, span.size), span.memory, span.start))
                starts[name], offset = span.start - offset, offset + span.size
            bound.append(Span(staging, 0, size))
        self._dispatch(launch, workgroups, bound, starts)
        for each in returns:
            self.copy(*each)

    def _dispatch(self, launch: Launch, workgroups: Box, spans: Sequence[Span], starts: Mapping[str, int]) -> None:
        pipeline, parameters = self.gpu.pipeline(launch.shader), launch.parameters(workgroups, starts)
        size = max(ALIGNMENT, 1 << (len(parameters) - 1).bit_length())
        start = round_up(len(self._parameters), size)  # so they lie in one page
        self._parameters += bytes(start - len(self._parameters)) + parameters.ljust(size, b"\0")
        counts, tensors = triple([len(each) for each in workgroups]), self.scratch.bind_group(pipeline.layout, spans)
        cutoff = (
            launch.lengths and launch.pace and _Cutoff(launch.lengths.outputs.offset, launch.pace, workgroups[1][0])
        )
        self._commands.append(_Dispatch(pipeline.handle, counts, tensors, start, size, cutoff))

    @cached_property
    def _parameter_memory(self) -> Memory:
        memory = Memory(self.gpu, len(self._parameters))
        memory.write(torch.frombuffer(self._parameters, dtype=torch.uint8))
        return memory

    def _encode(self, commands: Sequence[Any], lengths: Sequence[int], encoder: Any) -> None:
        for kind, stretch in groupby(commands, type):
            if kind is _Copy:
                for copy in stretch:
                    encoder.copy_buffer_to_buffer(*copy)
                continue
            compute = encoder.begin_compute_pass()
            for pipeline, (items, rows, columns), tensors, start, size, cutoff in stretch:
                if cutoff and (rows := min(rows, cutoff.count(lengths))) <= 0:
                    continue
                page, offset = self._parameter_memory.locate(start)
                if (page, size) not in self._parameter_groups:
                    self._parameter_groups[page, size] = self.gpu.bind_group(
                        self.gpu.parameter_layout, [(page, 0, size)]
                    )
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, self._parameter_groups[page, size], [offset])
                compute.set_bind_group(1, tensors)
                compute.dispatch_workgroups(columns, rows, items)
            compute.end()


def _span(launch: Launch, name: str, workgroups: Box) -> Span:
    access = launch.accesses[name]
    first, end = access.bytes_touched(workgroups)
    start = first // ALIGNMENT * ALIGNMENT
    return Span(access.array.memory, start, round_up(end, ALIGNMENT) - start)


def _hull(spans: Sequence[Span]) -> Span | None:
    if any(span.memory is not spans[0].memory for span in spans):
        return None
    start = min(span.start for span in spans)
    return Span(spans[0].memory, start, max(span.start + span.size for span in spans) - start)


def _halves(box: Box, axis: int) -> Iterator[Box]:
    middle = len(box[axis]) // 2
    for half in box[axis][:middle], box[axis][middle:]:
        items, rows, columns = (half if each == axis else box[each] for each in range(3))
        yield items, rows, columns


def _copies(source: Span, target: Memory, target_start: int) -> Iterator[_Copy]:
    done = 0
    while done < source.size:
        places = (*source.memory.locate(source.start + done), *target.locate(target_start + done))
        size = min(source.size - done, target.page_bytes - max(places[1], places[3]))
        yield _Copy(*places, size)
        done += size
