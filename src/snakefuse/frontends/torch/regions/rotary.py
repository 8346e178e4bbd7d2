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


def is_sinusoidal(table: Tensor) -> bool:
    """Whether each column of a table turns at one rate to its end. Its rows lie along its longest axis."""
    table = torch.view_as_real(table) if table.is_complex() else table
    rows = table.movedim(max(range(table.dim()), key=table.size), 0).reshape(max(table.shape), -1).double()
    middle, around = rows[1:-1], rows[2:] + rows[:-2]  # which for a sinusoid are in proportion
    ratio = (middle * around).sum(0) / middle.square().sum(0).clamp(min=1e-30)
    return len(rows) > 2 and bool((around - ratio * middle).abs().max() <= 1e-4 + 4e-7 * len(rows))
