"""The gated linear unit, as Demucs's decoder and a Conformer's convolution module use it."""

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, seeded
from harness import REFERENCE
from runtime.networks import Layer
from torch import nn

import snakefuse as sf
from snakefuse.ir.ops.glu import Glu

pytestmark = no_warnings


def demucs_layer():
    return nn.Sequential(nn.Conv1d(8, 32, 3, padding=1), nn.GLU(1), nn.ConvTranspose1d(16, 8, 8, 4, 2))


def test_it_runs_whole_ragged_and_streamed(on):
    model, (x,) = demucs_layer(), moved(on, torch.randn(2, 8, 30))
    fast = accelerate(on, model, x, strict=True)
    precision = fast.report().precision
    assert ops_of(fast) == ["pointwise", "conv1d", "pointwise", "conv_transpose1d"]
    assert_agrees(fast, model, x[:1, :, :21])

    audio, counts = fast(x, lengths=[30, 7])
    assert counts.tolist() == [120, 28]
    assert_close(audio[1:, :, :28], seeded(model, x[1:, :, :7]), precision)

    stream = fast.stream()
    assert_close(torch.cat([*map(stream.push, x.split(11, -1)), stream.flush()], -1), seeded(model, x), precision)


def test_with_the_channels_last():
    model = Layer(lambda x, conv, linear: linear(F.glu(conv(x).mT)), nn.Conv1d(8, 12, 3), nn.Linear(6, 4))
    assert_agrees(accelerate(REFERENCE, model, torch.randn(1, 8, 20), strict=True), model, torch.randn(3, 8, 9))


def test_over_time_it_stays_in_torch():
    model = nn.Sequential(nn.ConvTranspose1d(8, 8, 2, 2), nn.GLU(-1))
    fast = accelerate(REFERENCE, model, torch.randn(1, 8, 20))
    assert fast.report().in_torch == ("1: glu: only the channels can be halved",)
    assert_agrees(fast, model, torch.randn(2, 8, 13))
    with pytest.raises(RuntimeError, match="only the channels can be halved"):
        sf.accelerate(model, torch.randn(1, 8, 20), strict=True)


def test_its_composition_is_the_formula():
    x = torch.randn(2, 6, 5)
    torch.testing.assert_close(Glu().compose(x, [])[0], x[:, :3] / (1 + torch.exp(-x[:, 3:])))
