"""How near the kernels' results are to the original's, and how near they have to be."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The least SNR in dB. Trained vocoders reach about 60 in fp16 and tf32, 42 in bf16 and over 95 in fp32.
LEAST_SNR = {"fp16": 45, "bf16": 27, "tf32": 45, "fp32": 60}
# An original that itself runs in a half type is no better a judge than this.
_JUDGES = {torch.float16: 35, torch.bfloat16: 17}
# How far the worst sample's error may stand above the error that the SNR allows on average, as a share of the peak.
_WORST_SAMPLE = 3


class Agreement(NamedTuple):
    snr: float
    worst: float  # sample's error, as a share of the peak

    def reaches(self, snr: float) -> bool:
        return self.snr >= snr and self.worst <= _WORST_SAMPLE * 10 ** (-snr / 20)

    def __str__(self) -> str:
        if not math.isfinite(self.worst):
            return "overflows, or gives another shape"
        return f"gives an SNR of {self.snr:.1f} dB and a worst error of {self.worst:.1e} of the peak"


def judged_by(dtypes: Iterable[torch.dtype]) -> float:
    """The best SNR that an original with tensors of these dtypes can vouch for."""
    return min((_JUDGES.get(each, math.inf) for each in dtypes), default=math.inf)


def agreement_of(results: Sequence[Any], expected: Sequence[Any]) -> Agreement:
    return worst_of([*map(_compare, results, expected)])


def worst_of(found: Sequence[Agreement]) -> Agreement:
    return Agreement(min(each.snr for each in found), max(each.worst for each in found))


def _compare(got: Any, expected: Any) -> Agreement:
    if not isinstance(expected, Tensor):
        return Agreement(math.inf, 0) if got == expected else Agreement(-math.inf, math.inf)
    if got.shape != expected.shape or not got.isfinite().all():
        return Agreement(-math.inf, math.inf)
    if torch.equal(got, expected):
        return Agreement(math.inf, 0)
    dtype = torch.promote_types(expected.dtype, torch.float32)
    signal, error = expected.to(dtype).abs(), (got.to(dtype) - expected.to(dtype)).abs()
    return Agreement(20 * (signal.norm() / error.norm()).log10().item(), (error.max() / signal.max()).item())
