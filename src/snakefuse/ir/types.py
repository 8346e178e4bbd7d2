"""What is known of a value before any input arrives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from snakefuse.ir.length import ONE, Length


class UnsupportedError(Exception):
    """What was asked has no form in a graph. The message says why, in words fit for `report()`."""


class Type(NamedTuple):
    """A signal of (batch, channels, time), whatever the layout of its tensor. One time step is a row.

    One channel, or a length of ONE, broadcasts. Codes and positions are signals with an integer dtype. Attention heads
    lie side by side in the channels, and the operator that reads them says how many there are.
    """

    dtype: torch.dtype
    channels: int
    length: Length = ONE
    shape: tuple[int, ...] = ()  # only for a weight that is no signal, such as a convolution's

    @property
    def is_timed(self) -> bool:
        return self.length != ONE


def broadcast(types: Sequence[Type], dtype: torch.dtype) -> Type:
    """The type of a pointwise function of these."""
    lengths = {each.length for each in types} - {ONE} or {ONE}
    widths = {each.channels for each in types} - {1} or {1}
    require(len(lengths) == 1, "its arguments are equally long only for some inputs")
    require(len(widths) == 1 and not any(each.shape for each in types), "its arguments' channels do not broadcast")
    return Type(dtype, widths.pop(), lengths.pop())


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)
