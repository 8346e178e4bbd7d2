"""Finds which axis of each argument is time, by which other lengths the model runs at."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.geometry import round_up
from snakefuse.ir.length import Size

_MOST_GUESSES = 48


def inferred_time_dim(example: Example) -> tuple[int | None, ...] | None:
    """A short input is quick, and a wrong guess fails at the first layer. But a model may take only some lengths."""
    guesses = list(islice(_guesses(example.args), _MOST_GUESSES))
    return next((each for is_short in (True, False) for each in guesses if _runs(example, each, is_short)), None)


def _guesses(args: Sequence[Any]) -> Iterator[tuple[int | None, ...]]:
    """The first tensor's axes from its last, and then the next tensor's. One that may do without time is tried so."""
    axes = [_long_axes(each) for each in args]
    for leader, its_axes in enumerate(axes):
        yield from product(*[[None]] * leader, its_axes, *([None, *each] for each in axes[leader + 1 :]))


def _long_axes(value: Any) -> list[int]:
    shape = value.shape if isinstance(value, Tensor) and value.numel() else ()
    return [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]


def _runs(example: Example, time_dim: tuple[int | None, ...], is_short: bool) -> bool:
    with suppress(Exception):  # the model's own
        arguments = Arguments(example.args, time_dim)
        batch, frames = arguments.size
        other = round_up(48 if frames in range(17, 33) else 32, arguments.step) if is_short else 2 * frames
        with torch.no_grad(), example.autocast.entered(), Sandbox():
            example.model(*arguments.resized(Size(batch, other)))
        return other != frames
    return False
