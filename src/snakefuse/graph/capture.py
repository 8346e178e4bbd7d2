"""Finds a trace of the model that holds at other lengths and batch sizes, and what each tensor looks like there.

torch.export would do this too, but takes up to 22 s where this takes one, and gives up on the whole model where here
one module stays in torch.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snakefuse.geometry import round_up
from snakefuse.graph.arguments import Arguments, Size
from snakefuse.graph.recorder import Recording, StatefulError, UnrecordableError, kind_of, record
from snakefuse.graph.trace import OtherPathError, Trace, with_last_uses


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


def capture(
    model: Callable[..., Any],
    example: Sequence[Any],
    time_dim: int | Sequence[int | None],
    opaque: dict[Hashable, str],
    tries_short: bool,
) -> Capture:
    """Draws random numbers if the model does."""
    failures: list[Exception] = []
    for is_batched in (True, False):
        arguments = Arguments(example, time_dim, is_batched)
        short, *others = _sizes_to_try(arguments)
        for sizes in (short, *others) if tries_short else others:
            try:
                return _capture(model, arguments, sizes, dict(opaque), is_short=sizes is short)
            except StatefulError as error:
                raise ValueError(
                    f"the model changes one of its own tensors at {error}, so one call is not like the next. "
                    "If it is in training mode, call model.eval()"
                ) from None
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                failures.append(error)
    model(*arguments.resized(arguments.size))  # if the example itself is wrong, this says how
    raise RuntimeError(
        f"the model cannot be captured for other lengths than the example's: {failures[tries_short]}. "
        "Check time_dim, or accelerate the part of the model that holds its convolutions"
    ) from failures[tries_short]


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
    model: Callable[..., Any], arguments: Arguments, sizes: Sequence[Size], opaque: dict[Hashable, str], is_short: bool
) -> Capture:
    while True:
        recording = None
        try:
            recording = record(model, arguments.resized(sizes[0]), opaque)
            seen: dict[int, Seen] = {}
            for size in sizes:
                _replay(recording, arguments.resized(size), seen)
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
    return Capture(recording.trace, arguments, sizes, seen, recording.modules, opaque)


def _replay(recording: Recording, args: Sequence[Any], seen: dict[int, Seen]) -> None:
    def note(index: int, value: Any) -> None:
        if isinstance(value, Tensor):
            order = tuple(sorted(range(value.dim()), key=lambda axis: -value.stride()[axis]))
            seen.setdefault(index, Seen([], value.dtype, value.device, order)).shapes.append(tuple(value.shape))

    values = dict(enumerate(args))
    for index, value in values.items():
        note(index, value)
    for index, call, dropped in with_last_uses(recording.trace.calls, ()):
        try:
            values[index] = call.run(values)
        except OtherPathError as error:
            raise UnrecordableError(recording.modules[index], str(error)) from None
        note(index, values[index])
        for each in dropped:
            del values[each]
