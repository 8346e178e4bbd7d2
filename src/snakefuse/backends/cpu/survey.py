"""Judges a weight for Winograd: whether its values suit it, and the gains that the input's levels are taken with."""

import numpy
from numpy.typing import NDArray
from torch import Tensor

from snakefuse.backends.cpu.code.levels import LEAST_GAIN, MOST_LEVEL


def gains_of(
    weight: Tensor, peaks: NDArray[numpy.float32], zeros: NDArray[numpy.float32]
) -> NDArray[numpy.float32] | None:
    """By group and channel, or None if the whole layer must be computed directly.

    `weight` is (group, column, channel, tap). The others are its largest magnitudes and its counts of zeros, by group,
    strip and channel.
    """
    gains: NDArray[numpy.float32] = numpy.maximum(peaks.max(1), numpy.float32(LEAST_GAIN))
    # The transform would spread a NaN or an infinity over all taps, and could overflow.
    if not gains.max() <= MOST_LEVEL:
        return None
    # The exact test is slow, and cannot hold with fewer zeros than one tap of one column has.
    if zeros.sum(2).max() >= weight.shape[2] and _is_masked(weight):
        return None
    return gains


def _is_masked(weight: Tensor) -> bool:
    """Whether a column ignores a whole tap, as under a causal mask, or half the channels, as in a diagonal weight.

    Its output can then be silent where the rows that it reads are loud, so their levels say nothing about it.
    """
    is_used = weight != 0
    reads_tap, reads_channel = is_used.any(2), is_used.any(3)
    channels = reads_channel.any(1, keepdim=True).sum(2)  # those that nothing reads have no part in a level
    ignores_much = ~reads_tap.all(2) | (2 * reads_channel.sum(2) <= channels)
    return bool((ignores_much & reads_tap.any(2)).any())
