"""How quiet an input may be before fp16 loses its digits.

In most models a bias drowns what is lost, and any level will do. So the level is measured, when the model is built.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

from torch import Tensor

# By an argument's index, the least peak that was right. An argument that has no such limit is left out.
Floors: TypeAlias = dict[int, float]

_HALVINGS = (1, 2, 4, 6, 8, 12, 16, 20, 24)  # of the example. At the last, fp16 has no digit left of a peak of one.


def floors_of(args: Sequence[Any], agrees: Callable[[Sequence[Any]], bool]) -> Floors:
    """It turns down each argument alone, and then all together."""
    floats = [index for index, each in enumerate(args) if isinstance(each, Tensor) and each.is_floating_point()]
    floors: Floors = {}
    for group in [[index] for index in floats] + [floats] * (len(floats) > 1):

        def is_right(halvings: int, group: list[int] = group) -> bool:
            return agrees([each * 2.0**-halvings if index in group else each for index, each in enumerate(args)])

        if not is_right(_HALVINGS[-1]):
            last = next(good for good, after in pairwise(_HALVINGS) if after == _HALVINGS[-1] or not is_right(after))
            floors |= {
                index: max(floors.get(index, 0), peaks(args[index]).max().item() * 2.0**-last) for index in group
            }
    return floors


def peaks(value: Tensor) -> Tensor:
    """Of each item."""
    items = value.reshape(len(value), -1) if value.dim() > 1 else value.reshape(1, -1)
    return items.abs().amax(1).float()


def is_too_quiet(peaks: Tensor, floor: float) -> Tensor:
    """A boolean on the device. Digital silence is exact."""
    return ((peaks > 0) & (peaks < floor)).any()
