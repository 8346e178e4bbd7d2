"""The index arithmetic of 1-D convolutions: lengths, padding, and which taps meet which samples."""

import math
from typing import NamedTuple

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class ConvSpec(NamedTuple):
    """Everything about a convolution but its tensors. The defaults, with one tap, describe a matmul.

    `left` and `right` pad the input of a convolution, and crop the output of a transposed one, where output padding
    is a smaller crop on the right.
    """

    stride: int = 1
    left: int = 0
    right: int = 0
    dilation: int = 1
    groups: int = 1
    padding_mode: str = "zeros"
    transposed: bool = False

    def span(self, taps: int) -> int:
        """The samples that a dilated kernel covers."""
        return self.dilation * (taps - 1) + 1

    def output_length(self, length: int, taps: int) -> int:
        if self.transposed:
            return (length - 1) * self.stride + self.span(taps) - self.left - self.right
        return (length + self.left + self.right - self.span(taps)) // self.stride + 1


class TapRun(NamedTuple):
    """`length` taps from `first_tap` on, `Polyphase.tap_step` apart. Row 0 meets input sample `offset` first."""

    first_tap: int
    length: int
    offset: int


class Polyphase(NamedTuple):
    """Any convolution as a few whose taps are evenly spaced over evenly spaced samples.

    Output sample `row * len(phases) + phase` is the sum, over each run in `phases[phase]` and each j < `length`, of

        weight[first_tap + j * tap_step] * x[offset + (row + j * row_step) * input_step]

    A strided convolution has one phase with several runs; a transposed one has `stride` phases with one run each.
    No tap is padded with zeros, since zero times NaN would spread the NaN.
    """

    phases: tuple[tuple[TapRun, ...], ...]
    tap_step: int
    row_step: int
    input_step: int


def polyphase(spec: ConvSpec, taps: int) -> Polyphase:
    common = math.gcd(spec.stride, spec.dilation)
    period, row_step = spec.stride // common, spec.dilation // common
    residues = [range(first, taps, period) for first in range(min(period, taps))]
    if not spec.transposed:
        runs = tuple(TapRun(run[0], len(run), run[0] * spec.dilation - spec.left) for run in residues)
        return Polyphase((runs,), period, row_step, spec.stride)

    # Later taps of a transposed kernel meet earlier samples, so each run starts from its last tap.
    phases: list[tuple[TapRun, ...]] = [()] * spec.stride
    for run in residues:
        delay, phase = divmod(run[-1] * spec.dilation - spec.left, spec.stride)
        phases[phase] = (TapRun(run[-1], len(run), -delay),)
    return Polyphase(tuple(phases), -period, row_step, 1)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
