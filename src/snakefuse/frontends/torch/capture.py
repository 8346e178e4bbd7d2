"""Finds a trace of the model that holds at other lengths and batch sizes, and what each tensor looks like there.

torch.export would do this too, but takes up to 22 s where this takes one, and gives up on the whole model where here
one module stays in torch.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.recorder import WHOLE_MODEL, StatefulError, UnrecordableError, kind_of
from snakefuse.frontends.torch.recording import Recording, ResultError, record
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.snapshot import Snapshot
from snakefuse.frontends.torch.trace import Autocast, OtherPathError, Trace, expect, with_last_uses
from snakefuse.geometry import round_up
from snakefuse.ir.length import Size


class Seen(NamedTuple):
    """A tensor of the trace."""

    shapes: list[tuple[int, ...]]  # at each of the sizes
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # its axes as they lie in memory, outermost first


class Capture(NamedTuple):
    trace: Trace
    arguments: Arguments
    sizes: Sequence[Size]
    seen: dict[int, Seen]
    modules: dict[int, nn.Module | None]  # that made each call; None is the model itself
    opaque: dict[Hashable, str]  # the modules that run whole, and why
    snapshot: Snapshot
    undo: Callable[[], None]  # what later runs of the original do to it


class Example(NamedTuple):
    """A call of a model, to capture it by."""

    model: Callable[..., Any]
    args: Sequence[Any]
    time_dim: int | Sequence[int | None]
    autocast: Autocast


class _LoopError(UnrecordableError):
    """The model's own code loops over time."""


def capture(example: Example, opaque: dict[Hashable, str], tries_short: bool) -> Capture:
    """Where the model's own code cannot be followed, the whole model is one opaque call."""
    failures: list[Exception] = []
    for is_batched in (True, False):
        arguments = Arguments(example.args, example.time_dim, is_batched)
        short, *others = _sizes_to_try(arguments)
        for sizes in (short, *others) if tries_short else others:
            try:
                return _capture(example, arguments, sizes, dict(opaque), is_short=sizes is short)
            except (StatefulError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                failures.append(error)
    failure = failures[tries_short]
    if WHOLE_MODEL not in opaque and not isinstance(failure, (_LoopError, ResultError)):
        return capture(example, {WHOLE_MODEL: str(failure)}, tries_short)
    with example.autocast.entered(), Sandbox():
        example.model(*arguments.resized(arguments.size))  # if the example itself is wrong, this says how
    raise RuntimeError(
        f"the model cannot be captured for other lengths than the example's: {failure}. "
        "Check time_dim, or accelerate the part of the model that holds its convolutions"
    ) from failure


def _sizes_to_try(arguments: Arguments) -> Iterator[list[Size]]:
    """Far apart, so that every length differs among them, and irregular, so that none is a special case."""
    frames = arguments.size.frames
    batches = (2, 3, 1) if arguments.is_batched else (1, 1, 1)
    short = max(frames // 16, 12)
    for base in (short, 16 * short):
        lengths = (base | 1, 3 * base // 2 + 4, 2 * base + 7)
        yield [Size(batch, round_up(each, arguments.step)) for batch, each in zip(batches, lengths, strict=True)]
    yield [Size(batch, frames * factor) for batch, factor in zip(batches, (2, 1, 3), strict=True)]


def has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(each, (nn.Conv1d, nn.ConvTranspose1d)) for each in module.modules())


def _capture(
    example: Example, arguments: Arguments, sizes: Sequence[Size], opaque: dict[Hashable, str], is_short: bool
) -> Capture:
    while True:
        recording = None
        try:
            recording = record(example.model, lambda: arguments.resized(sizes[0]), opaque, example.autocast)
            seen = _replayed(recording, [arguments.resized(size) for size in sizes])
            break
        except UnrecordableError as error:
            if error.module is None or kind_of(error.module) in opaque:
                raise
            if is_short and recording and has_convolutions(error.module):
                raise  # short inputs are quick, but a layer may have a path of its own for them
            opaque[kind_of(error.module)] = str(error)

    convolved = (index for index, call in recording.trace.calls.items() if call.name == "conv1d")
    if is_short and any(len({shape[-1] for shape in seen[each].shapes}) < len(sizes) for each in convolved):
        raise ValueError("the input is too short to tell time from channels")
    snapshot = Snapshot(recording.reads)
    return Capture(recording.trace, arguments, sizes, seen, recording.modules, opaque, snapshot, recording.undo)


def _replayed(recording: Recording, inputs: Sequence[Sequence[Any]]) -> dict[int, Seen]:
    seen: dict[int, Seen] = {}
    draws = any(call.is_random for call in recording.trace.calls.values())
    try:
        with Sandbox() if draws else nullcontext():
            for args in inputs:
                _replay(recording, args, seen)
    finally:
        recording.undo()  # opaque modules have run
    return seen


def _replay(recording: Recording, args: Sequence[Any], seen: dict[int, Seen]) -> None:
    def note(index: int, value: Any) -> None:
        if isinstance(value, Tensor):
            order = tuple(sorted(range(value.dim()), key=lambda axis: -value.stride()[axis]))
            seen.setdefault(index, Seen([], value.dtype, value.device, order)).shapes.append(tuple(value.shape))

    calls, values = recording.trace.calls, dict(enumerate(args))
    for index, value in values.items():
        note(index, value)
    for index, call, dropped in with_last_uses(calls, ()):
        try:
            values[index] = call.run(values)
        except OtherPathError as error:
            is_loop = call.function is expect and calls[call.refs[0]].function is operator.index
            raise (_LoopError if is_loop else UnrecordableError)(recording.modules[index], str(error)) from None
        note(index, values[index])
        for each in dropped:
            del values[each]
