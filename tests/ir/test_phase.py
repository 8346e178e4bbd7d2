"""Oscillators: a running sum under a sine stays exact, however it is spelt and however long it runs."""

import math

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, poison, seeded
from harness import CPU, INTERPRETER, REFERENCE
from runtime.networks import Layer
from runtime.zoo_builds import streamed
from torch import nn

from snakefuse.ir.ops.phase import SUM_BITS, Phase

pytestmark = no_warnings
TAU = 2 * math.pi


def turns(*shape):
    return torch.rand(shape) * 0.1 - 0.02


def sine(x):
    return torch.sin(TAU * x.cumsum(-1))


def test_it_agrees_with_float64_where_fp32_does_not(audio):
    on = audio
    rows = 9000 if on == INTERPRETER else 70_000
    (x,) = moved(on, turns(2, 5, rows) + 3)
    fast, exact = accelerate(on, Layer(sine), x[:1, :, :40] - 3, strict=True), sine(x.double()).float()
    assert "phase" in ops_of(fast)
    assert (sine(x) - exact).abs().max() > 1e-3

    x[0, 1, 7000], x[1, :, 4099:] = torch.inf, torch.nan
    poison(fast)
    spoilt, _ = fast(x, lengths=[rows, 4099])
    assert spoilt.isnan().nonzero().tolist() == [[0, 1, row] for row in range(7000, rows)]
    x[0, 1, 7000] = 3
    result, _ = fast(x, lengths=[rows, 4099])
    assert (result[0, 2:] - exact[0, 2:]).abs().max() < 3e-6
    assert (result[1, :, :4099] - exact[1, :, :4099]).abs().max() < 3e-6
    assert not result[1, :, 4099:].any()


def test_a_stream_carries_the_sum_bit_for_bit(audio):
    (x,) = moved(audio, turns(2, 5, 900) + 3)
    fast = accelerate(audio, Layer(sine), x[:1, :, :40] - 3, strict=True)
    x[0, 1, 700] = torch.inf
    torch.testing.assert_close(torch.cat(streamed(fast, x, (1, 299)), -1), fast(x), rtol=0, atol=0, equal_nan=True)


def test_a_low_note_at_48_khz_is_summed_with_no_rounding():
    step, rows = torch.tensor(41.2 / 48000), 60 * 48000
    (phase,) = Phase().compose(step.expand(1, 1, rows), [])
    assert abs(phase[0, 0, -1].item() - step.item() * rows % 1) < 1e-7
    assert (step.double() * 2**SUM_BITS).frac() == 0  # so an hour is as exact as this minute


def with_shifts(x):
    """As RVC keeps its sum small."""
    wraps = (x.cumsum(-1) % 1).diff() < 0
    shifts = torch.zeros_like(x)
    shifts[..., 1:] = wraps * -1.0
    return torch.sin((x + shifts).cumsum(-1) * 2 * math.pi)


def by_frames(x):
    """As CosyVoice 2 sums once to a frame."""
    samples = F.interpolate(x, scale_factor=6)
    samples[..., 0] = samples[..., 0] + 0.3
    phase = F.interpolate(samples, scale_factor=1 / 6, mode="linear").cumsum(-1) * TAU
    return F.interpolate(phase * 6, scale_factor=6, mode="linear").sin()


def within_frames(x):
    """A ramp for each frame, on top of the sum of the frames before."""
    ramps = x[:, 0, :, None] * torch.arange(1, 5)
    ramps = ramps + F.pad(ramps[..., -1:].cumsum(1).fmod(1)[:, :-1], (0, 0, 1, 0))
    return torch.sin(TAU * ramps.reshape(len(x), 1, -1))


SPELLINGS = {
    "in radians": lambda x: torch.cos((TAU * x).cumsum(2) + 1),
    "a sawtooth": lambda x: torch.tanh(((x / 100).cumsum(-1) + 0.5) % 3),
    "harmonics of one sum": lambda x: (x[:, :1].cumsum(-1) * torch.arange(1.0, 4)[:, None] * TAU).sin(),
    "whole turns taken off": with_shifts,
    "summed by frames": by_frames,
    "ramps within frames": within_frames,
}


def before_a_layer(function):
    return nn.Sequential(Layer(function), nn.LazyConv1d(2, 3))


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_phase(name):
    model = before_a_layer(SPELLINGS[name])
    fast = accelerate(REFERENCE, model, turns(1, 3, 20), strict=True)
    assert ops_of(fast).count("phase") == 1
    assert_agrees(fast, model, turns(2, 3, 57))


LEFT_TO_TORCH = {
    "a plain sum": lambda x: x.cumsum(-1),
    "a sum over channels": lambda x: x.cumsum(1).sin(),
    "a chirp": lambda x: x.cumsum(-1).square().sin(),
    "overtones that are not whole": lambda x: (x.cumsum(-1) * torch.tensor([1, 1.5, 2.25])[:, None] * TAU).sin(),
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_any_other_sum_stays_in_torch(name):
    model = before_a_layer(LEFT_TO_TORCH[name])
    fast = accelerate(REFERENCE, model, turns(1, 3, 20))
    assert "phase" not in ops_of(fast)
    assert_agrees(fast, model, turns(2, 3, 157))


def test_half_turns_are_not_dropped():
    model = before_a_layer(lambda x: sine(x + 0.5 * (x > 0.05)))
    assert_agrees(accelerate(REFERENCE, model, turns(1, 3, 20), strict=True), model, turns(2, 3, 57))


def test_what_predicts_the_pitch_runs_in_fp32():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.Tanh(), nn.Conv1d(8, 2, 3), Layer(sine), nn.Conv1d(2, 2, 3))
    fast, x = accelerate(CPU, model, turns(1, 3, 20), precision="fp16"), torch.randn(1, 3, 3000)
    assert_close(fast(x), seeded(model, x), "fp16")
