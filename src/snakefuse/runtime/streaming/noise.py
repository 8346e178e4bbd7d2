"""A noisy model's draws in a stream. Each is a hash of the stream's seed and of its own place in the whole signal, so
it depends neither on the chunks nor on the other streams, and a CUDA graph needs no generator."""

import math

import torch
from torch import Tensor

from snakefuse.ir.length import ONE
from snakefuse.runtime.streaming.plan import StreamPlan

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed numbers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 23  # of a uniform number, so that fp32 holds the middle of each step
_DRAWS_APART = 2**52  # between two of a model's noises


def next_seed(seeds: Tensor) -> Tensor:
    """For a slot's next stream."""
    return _mixed(seeds + _GOLDEN)


def new_seeds(count: int) -> Tensor:
    """From torch's generator on the CPU."""
    return torch.randint(2**62, (count,), device="cpu")


class Noises:
    """All that so many quanta draw."""

    def __init__(self, plan: StreamPlan, quanta: int) -> None:
        self._plan, places, strides = plan, [], []
        for number, port in enumerate(plan.noises):
            rate = plan.timing.rate(port.length)
            first, rows = (0, 1) if port.length == ONE else (port.length.at(plan.timing.start), rate * quanta)
            places.append(torch.arange(rows * port.channels, device=plan.model.arguments.device))
            strides.append(torch.full_like(places[-1], rate * port.channels))
            places[-1] += first * port.channels + number * _DRAWS_APART
        self._places, self._strides = torch.cat(places) * _GOLDEN, torch.cat(strides) * _GOLDEN
        self._sizes = list(map(len, places))

    def draw(self, seeds: Tensor, positions: Tensor) -> dict[int, Tensor]:
        """By port, as (streams, channels, rows). `positions` are in quanta."""
        bits = _mixed(torch.addcmul(seeds[:, None] + self._places, positions[:, None], self._strides))
        uniform = (bits >> 64 - _BITS).float().add_(0.5).mul_(2.0 ** (1 - _BITS))  # between -1 and 1
        drawn = {}
        for (port, kind), part in zip(self._plan.noises.items(), uniform.split(self._sizes, 1), strict=True):
            part = part.erfinv().mul_(math.sqrt(2)) if kind == "randn" else part.add(1).mul_(0.5)
            drawn[port.index] = part.unflatten(1, (-1, port.channels)).mT
        return drawn


def _mixed(words: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        words = (words ^ (words >> shift) & (1 << 64 - shift) - 1) * factor
    return words
