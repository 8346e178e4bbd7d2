"""Runs a part of a trace by itself, at any size and on made-up inputs, to find out what that part computes."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.closures import Lifted, numbers_in
from snakefuse.frontends.torch.sizes import Items, size_at
from snakefuse.frontends.torch.trace import NO_AUTOCAST, Call, leaves, mapped
from snakefuse.ir.length import Length, Size
from snakefuse.ir.types import UnsupportedError

_SHAPING = ("expand", "view", "reshape")
_HALVES = (torch.float16, torch.bfloat16)


class Excerpt:
    """The calls that lead from `given` values and the input's sizes to some `wanted` ones. It runs on the CPU in fp32.

    `sizes` are the results of the trace's calls for sizes, where they are known: see sizes.evaluate.
    """

    def __init__(
        self, calls: Mapping[int, Call], sizes: Mapping[int, Any], wanted: Iterable[int], given: Collection[int] = ()
    ) -> None:
        found: dict[int, Call] = {}
        self._sizes: dict[int, Any] = {}
        for index in (queue := [*wanted]):
            if index in sizes:
                self._sizes[index] = sizes[index]
            elif index not in found and index not in given:
                call = calls.get(index)
                if call is None or call.is_random or call.opaque:
                    raise UnsupportedError("it depends on more of the input than a kernel would see")
                found[index] = call
                queue += call.refs
        self._has_other_default = torch.get_default_device().type != "cpu"
        self.calls = {index: _plain_call(found[index]) for index in sorted(found)}

    def __call__(self, size: Size, given: Mapping[int, Any] | None = None) -> dict[int, Any]:
        """All its values."""
        values = {index: size_at(each, size) for index, each in self._sizes.items()} | dict(given or {})
        with torch.device("cpu") if self._has_other_default else nullcontext():
            for index, call in self.calls.items():
                try:
                    values[index] = call.run(values)
                except (RuntimeError, ValueError, IndexError, TypeError) as error:
                    raise UnsupportedError(f"`{call.name.strip('_')}` fails at {size.frames} frames") from error
        return values

    @property
    def varying_calls(self) -> list[Call]:
        """Those that follow from a given value or from the length."""
        fixed = {index for index, each in self._sizes.items() if not (isinstance(each, Length) or _is_timed(each))}
        for index, call in self.calls.items():
            fixed.update([index] if fixed.issuperset(call.refs) else ())
        return [call for index, call in self.calls.items() if index not in fixed]

    @property
    def counts_items(self) -> bool:
        """Whether the batch size is more to it than the size of an axis."""
        batches = {index for index, each in self._sizes.items() if isinstance(each, Items)}
        return any(batches.intersection(call.refs) and call.name not in _SHAPING for call in self.calls.values())

    @property
    def sliced_tables(self) -> list[Tensor]:
        """The constants of which it takes a part that follows from the length."""
        calls = (call for call in self.varying_calls if call.name in ("__getitem__", "narrow"))
        return [call.args[0] for call in calls if isinstance(call.args[0], Tensor)]

    def whole_numbers(self, names: Collection[str] | None = None) -> list[int]:
        """The magnitudes of its calls' constants. Any may be a length at which it changes. With `names`, only of those
        calls, and not of the tensor that they work on."""
        found: list[float] = []
        for call in (each for each in self.calls.values() if names is None or each.name in names):
            found += numbers_in(leaves((call.args[names is not None :], call.kwargs)))
            found += call.function.numbers or () if isinstance(call.function, Lifted) else ()
        # A larger float stands for a masked score.
        return [int(abs(each)) for each in found if isinstance(each, int) or (abs(each) < 1e4 and each % 1 == 0)]


def frames_for(length: Length, rows: int, block: int = 1) -> int:
    """The fewest at which a signal has at least so many rows, and whole blocks of them."""
    frames = max(1, (rows * length.divisor - max(length.offsets)) // length.slope)
    while length.at(frames) < rows:
        frames += 1
    for each in range(frames, frames + block * len(length.offsets)):
        if length.at(each) % block == 0:
            return each
    raise UnsupportedError(f"its rows are never whole blocks of {block}")


def _is_timed(size: Any) -> bool:
    return isinstance(size, Items) and size.each.slope > 0


def _plain_call(call: Call) -> Call:
    function = (
        Tensor.float if call.name in ("half", "bfloat16") else Tensor.cpu if call.name == "cuda" else call.function
    )
    return call._replace(
        function=function, args=mapped(_plain, call.args), kwargs=mapped(_plain, call.kwargs), autocast=NO_AUTOCAST
    )


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf.startswith("cuda")):
        return "cpu"
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", torch.float32 if leaf.dtype in _HALVES else leaf.dtype)
    return torch.float32 if isinstance(leaf, torch.dtype) and leaf in _HALVES else leaf
