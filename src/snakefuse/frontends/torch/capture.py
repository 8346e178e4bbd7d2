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
from snakefuse.frontends.torch.trace import (
    Answers,
    Autocast,
    OtherPathError,
    Trace,
    calls_on_values,
    expect,
    with_last_uses,
)
from snakefuse.geometry import round_up
from snakefuse.ir.length import Size

_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)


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
    branches: set[int]  # the expectations that the sizes need not all meet: see paths.py
    guards: set[int]  # those at which the model would raise
    snapshot: Snapshot
    undo: Callable[[], None]  # what later runs of the original do to it


class Example(NamedTuple):
    """A call of a model, to capture it by."""

    model: Callable[..., Any]
    args: Sequence[Any]
    time_dim: int | Sequence[int | None]
    autocast: Autocast


class OtherLengthsError(RuntimeError):
    """The model takes its example, and nothing that is longer or shorter along the time axes that were given."""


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
    raise OtherLengthsError(
        f"the model cannot be captured for other lengths than the example's: {failure}. "
        "Check time_dim, or accelerate the part of the model that holds its convolutions"
    ) from failure


def capture_path(example: Example, first: Capture, answers: Answers) -> Capture:
    """The path that the model takes with these answers. It is only compared with `first`, so shorter inputs will do."""
    arguments, failure = first.arguments, None
    shorter = [
        Size(batch, round_up(frames // 3 + 1 + 2 * at, arguments.step))
        for at, (batch, frames) in enumerate(first.sizes)
    ]
    for sizes in (shorter, first.sizes):
        try:
            recording = record(example.model, arguments, sizes, first.opaque, example.autocast, answers)
            captured = _replayed(recording, arguments, sizes, first.opaque)
            if sizes is first.sizes or _tells_time_apart(captured):
                return captured
        except Exception as error:  # the model's own, on a path that was not meant for these sizes
            failure = error
    raise RuntimeError("the path cannot be followed") from failure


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
            recording = record(example.model, arguments, sizes, opaque, example.autocast, {})
            captured = _replayed(recording, arguments, sizes, opaque)
            break
        except UnrecordableError as error:
            if error.module is None or kind_of(error.module) in opaque:
                raise
            if is_short and recording and has_convolutions(error.module):
                raise  # short inputs are quick, but a layer may have a path of its own for them
            opaque[kind_of(error.module)] = str(error)

    if is_short and not _tells_time_apart(captured):
        raise ValueError("the input is too short to tell time from channels")
    return captured


def _tells_time_apart(captured: Capture) -> bool:
    """Behind an encoder's strides, short inputs all come to the same few rows."""
    convolved = (captured.seen[index] for index, call in captured.trace.calls.items() if call.name == "conv1d")
    return all(len({shape[-1] for shape in each.shapes}) == len(captured.sizes) for each in convolved)


def _replayed(
    recording: Recording, arguments: Arguments, sizes: Sequence[Size], opaque: dict[Hashable, str]
) -> Capture:
    seen: dict[int, Seen] = {}
    draws, branches = any(call.is_random for call in recording.trace.calls.values()), _branches(recording, arguments)
    try:
        with Sandbox() if draws else nullcontext():
            for size in sizes:
                _replay(recording, arguments.resized(size), seen, branches)
    finally:
        recording.undo()  # opaque modules have run
    trace, modules, reads, guards, *_ = recording
    return Capture(trace, arguments, sizes, seen, modules, opaque, branches, guards, Snapshot(reads), recording.undo)


def _branches(recording: Recording, arguments: Arguments) -> set[int]:
    """In a model with attention, the comparisons of sizes in modules that can run whole at no loss."""
    calls = recording.trace.calls
    if not any(call.name in ("scaled_dot_product_attention", "softmax") for call in calls.values()):
        return set()
    on_values = calls_on_values(calls, len(arguments.each))
    return {
        index
        for index, call in calls.items()
        if call.function is expect
        and index not in on_values
        and index not in recording.guards
        and calls[call.refs[0]].function in _COMPARISONS
        and (module := recording.modules[index]) is not None
        and not has_convolutions(module)
    }


def _replay(recording: Recording, args: Sequence[Any], seen: dict[int, Seen], branches: set[int]) -> None:
    def note(index: int, value: Any) -> None:
        if isinstance(value, Tensor):
            order = tuple(sorted(range(value.dim()), key=lambda axis: -value.stride()[axis]))
            seen.setdefault(index, Seen([], value.dtype, value.device, order)).shapes.append(tuple(value.shape))

    calls, values = recording.trace.calls, dict(enumerate(args))
    for index, value in values.items():
        note(index, value)
    for index, call, dropped in with_last_uses(calls, ()):
        try:
            values[index] = None if index in branches else call.run(values)
        except OtherPathError as error:
            is_loop = call.function is expect and calls[call.refs[0]].function is operator.index
            raise (_LoopError if is_loop and not recording.keeps_symbols else UnrecordableError)(
                recording.modules[index], str(error)
            ) from None
        note(index, values[index])
        for each in dropped:
            del values[each]
