"""Where exact arithmetic on lengths and the model's own differ, because the model's rounds.

`math.floor(frames / 75 * 300)` is four times the frames, but not at 55, where Python gets 219.99999999999997. torch's
nearest upsampling finds each sample's frame in floats too. So each length is checked once, as it first comes.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.frontends.torch.trace import Call, filled, leaves, mapped
from snakefuse.ir.length import Condition, Length, Rounding

# torch picks alike for all shorter signals, so up to here one check at the build serves every length.
CHECKED_SAMPLES = 2**18


class SizeArithmetic:
    """The model's calls on sizes, each with the exact value that the graph takes for its result."""

    def __init__(self) -> None:
        self._calls: dict[int, Call] = {}
        self._exact: dict[int, Any] = {}  # also of the sizes and constants that those read
        self._inexact: set[int] = set()  # floats, and what follows from them

    def add(self, index: int, call: Call, values: Mapping[int, Any]) -> None:
        """`values` has the exact value of this call and of its arguments."""
        for each in (index, *call.refs):
            self._exact[each] = _on_cpu(values[each])
        self._calls[index] = call._replace(args=mapped(_on_cpu, call.args), kwargs=mapped(_on_cpu, call.kwargs))
        divides = "div" in call.name and "floor" not in call.name
        if (
            divides
            or any(map(_is_float, leaves(filled((call.args, call.kwargs), values))))
            or self._inexact.intersection(call.refs)
        ):
            self._inexact.add(index)

    def rounding(self) -> list[Rounding]:
        needed = set(self._inexact)
        for index, call in reversed(self._calls.items()):
            needed.update(call.refs if index in needed else ())
        self._calls = {index: call for index, call in self._calls.items() if index in needed}
        self._exact = {index: exact for index, exact in self._exact.items() if index in needed}
        return [Rounding(self._agrees, "it computes a size in floats, which round otherwise here")] if needed else []

    def _agrees(self, frames: int) -> bool:
        values = {index: _at(exact, frames) for index, exact in self._exact.items() if index not in self._calls}
        for index, call in self._calls.items():
            found = values[index] = call.run(values)
            # A float may be a little off. If that makes it round otherwise, it is off by at least a half.
            if index in self._inexact and abs(float(found) - _at(self._exact[index], frames)) >= 0.5:
                return False
        return True


def picks_whole_frames(frames: int, factor: int, settings: Mapping[str, Any]) -> bool:
    """Whether `F.interpolate` with these settings repeats each frame exactly `factor` times."""
    parity = (torch.arange(frames, device="cpu") % 2).to(torch.uint8)
    return torch.equal(F.interpolate(parity[None, None], **settings)[0, 0], parity.repeat_interleave(factor))


def _at(exact: Any, frames: int) -> Any:
    if isinstance(exact, Length):
        return _whole_or_float(exact.numerator(frames), exact.divisor)
    return exact.is_met(frames) if isinstance(exact, Condition) else exact


def _is_float(leaf: Any) -> bool:
    dtype = leaf.dtype if isinstance(leaf, Tensor) else leaf
    return isinstance(leaf, float) or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)


def _whole_or_float(numerator: int, divisor: int) -> float:
    return numerator / divisor if numerator % divisor else numerator // divisor


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf.startswith("cuda")):
        return "cpu"
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf
