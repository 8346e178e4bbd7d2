"""Ways in which models hand over their arguments, and spell the steps between their convolutions."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, no_warnings, seeded
from harness import REFERENCE
from runtime.networks import C, Layer
from torch import nn

import snakefuse as sf

pytestmark = no_warnings


def written_istft(x, limit=None):
    window = torch.hann_window(8) + 0.1
    frames = torch.fft.irfft(torch.complex(x[:, :5], x[:, 3:]).mT, 8).mT * window[:, None]
    fold = {"output_size": (1, (x.shape[2] - 1) * 2 + 8), "kernel_size": (1, 8), "stride": (1, 2)}
    envelope = F.fold(window.square().expand(1, x.shape[2], -1).mT, **fold)[:, 0, :, 3:-3]
    return F.fold(frames if limit is None else frames.clamp(-limit, limit), **fold)[:, 0, :, 3:-3] / envelope


IDIOMS = {
    "zeros joined in time": lambda x: torch.cat([x.new_zeros(x.shape[0], C, 3), x, torch.zeros(x.shape[0], C, 1)], -1),
    "the mean of a stack": lambda x: torch.stack([x.tanh(), x.sin(), x]).mean(0),
    "channels unbound and stacked": lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "channels repeated": lambda x: x[:, :4].repeat_interleave(2, 1),
    "an inverse STFT written out": written_istft,
}


def after_a_layer(function):
    return nn.Sequential(nn.Conv1d(C, C, 3, padding=1), Layer(function))


@pytest.mark.parametrize("name", IDIOMS)
def test_it_leaves_nothing_in_torch_and_streams(name):
    model, x = after_a_layer(IDIOMS[name]), torch.randn(2, C, 31)
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert_agrees(fast, model, x)
    stream = fast.stream()
    assert_close(torch.cat([*map(stream.push, x.split(9, -1)), stream.flush()], -1), seeded(model, x), "fp32")


LOOKALIKES = {
    "zeros as long as the signal": lambda x: torch.cat([x.new_zeros(x.shape), x], -1),
    "the largest of a stack": lambda x: torch.stack([x.tanh(), x]).amax(0),
    "a stack summed over time": lambda x: torch.stack([x.tanh(), x], 1).sum(-1)[..., None].flatten(1, 2),
    "an inverse STFT whose frames are clamped": lambda x: written_istft(x, limit=100),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_one_stays_in_torch(name):
    model = after_a_layer(LOOKALIKES[name])
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20))
    assert fast.report().in_torch
    assert_agrees(fast, model, 1000 * torch.randn(2, C, 31))


def test_strict_lets_random_draws_stay_in_torch():
    model = after_a_layer(lambda x: x + torch.randn(x.shape))
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert fast.report().in_torch == ("1: randn: it may draw random numbers",)
    assert_agrees(fast, model, torch.randn(2, C, 9))


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(C, C, 3)

    def forward(self, inputs, gain):
        return self.conv(inputs["mel"] + inputs["more"][0][:, None]) * gain


def conditioning(batch, frames):
    return {"mel": torch.randn(batch, C, frames), "more": (torch.randn(batch, frames),)}


def test_tensors_inside_a_dict():
    model = Conditioned()
    fast = accelerate(REFERENCE, model, (conditioning(1, 20), 2.0), time_dim=(-1, None), strict=True)
    inputs = conditioning(2, 33)
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), sf.accelerate(fast, (inputs, 2.0))):
        assert_close(each(inputs, gain=2.0), seeded(model, inputs, 2.0), "fp32")
    model.conv = nn.Conv1d(C, 4, 5)
    assert_close(fast(inputs, 2.0), seeded(model, inputs, 2.0), "fp32")
    with pytest.raises(ValueError, match="argument 0 must be like the example's"):
        fast({"mel": inputs["mel"]}, 2.0)


def test_a_model_that_changes_its_list_is_refused():
    conv = nn.Conv1d(C, C, 3)
    with pytest.raises(ValueError, match="changes a list or a dict that it is given"):
        sf.accelerate(lambda inputs: conv(inputs.pop()), ([torch.randn(1, C, 20)],))
