"""Finds which channels of a head turn together from row to row, and how fast, whichever layout the model has."""

from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.types import require


class Rotary(NamedTuple):
    order: list[int]  # of a head's channels, such that c and c + width / 2 turn together
    frequencies: Tensor


def find_rotary(first: Tensor, second: Tensor) -> Rotary | None:
    """They are the linear maps, (width, channels), that make one head at row 0 and at row 1."""
    if torch.equal(first, second):
        return None
    step, width = second.double() @ torch.linalg.pinv(first.double()), len(first)
    mixing = (step - step.diag().diag()).abs()
    pairs = [(each, int(row.argmax())) for each, row in enumerate(mixing) if row.max() > 1e-9 and row.argmax() > each]
    turning = {each for pair in pairs for each in pair}
    still = [each for each in range(width) if each not in turning]
    require(len(turning) == 2 * len(pairs) and len(still) % 2 == 0, "its positions are not rotary")
    pairs += zip(still[::2], still[1::2], strict=True)
    firsts, seconds = (list(each) for each in zip(*pairs, strict=True))
    return Rotary(firsts + seconds, torch.atan2(step[seconds, firsts], step[firsts, firsts]).float())
