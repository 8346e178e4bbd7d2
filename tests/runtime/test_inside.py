"""Whole pipelines, whose heavy parts are swapped in place."""

import copy
import inspect
import pickle

import pytest
import torch
from engines import assert_close, moved, no_warnings, seeded
from harness import CUDA, slow
from pipelines import PIPELINES
from torch import nn

import snakefuse as sf
from snakefuse.frontends.torch.results import flatten

pytestmark = no_warnings


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name in ("kokoro", "qwen_tts"))) for name in PIPELINES]
)
def test_other_people_s_pipelines(name):
    model, draw, part = PIPELINES[name](False)
    args = draw(9)
    expected = flatten(seeded(model, *args))[0][0]
    assert sf.accelerate(model, draw(6), inside=True) is model
    assert part in [each.path for each in sf.report(model)]
    with sf.record() as launches:
        assert_close(flatten(seeded(model, *args))[0][0], expected, "fp32")
    assert {each.backend for each in launches} == {"cpu"}
    sf.restore(model)
    with sf.record() as launches:
        assert torch.equal(flatten(seeded(model, *args))[0][0], expected)
    assert (launches, str(sf.report(model))) == ([], "No part is accelerated")


@pytest.mark.gpu
def test_on_a_gpu():
    model, draw, part = PIPELINES["vits"](False)
    example, args = (moved(CUDA, draw(size)) for size in (6, 9))
    expected = flatten(seeded(model.cuda(), *args))[0][0]
    sf.accelerate(model, example, inside=True)
    assert part in [each.path for each in sf.report(model)]
    with sf.record() as launches:
        assert_close(flatten(seeded(model, *args))[0][0], expected, "fp16")
    assert "cuda" in {each.backend for each in launches} <= {"hopper", "cuda"}


def stack(channels):
    return nn.Sequential(nn.Conv1d(channels, 32, 5, padding=2), nn.Tanh(), nn.Conv1d(32, channels, 5, padding=2))


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack(8)

    def decode(self, frames, *, gain=1.0, offset=None):
        return self.layers(frames.mT) * gain + offset


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.durations, self.pitch, self.vocoder = nn.Embedding(9, 8), nn.Linear(8, 1), stack(8), Vocoder()

    def forward(self, ids, gain=1.0):
        x = self.table(ids)
        x = x.repeat_interleave(self.durations(x).abs().mul(4).ceil().long().flatten(), 1)
        tone = (100 * self.pitch(x.mT)).cumsum(-1).sin()
        return self.vocoder.decode(x, offset=tone, gain=gain)


IDS = torch.arange(9)[None]


@pytest.fixture
def swapped():
    model = Speaker().eval()
    original = copy.deepcopy(model)
    return sf.accelerate(model, {"ids": IDS}, inside=True), original


def launches_of(model, original, *args):
    with sf.record() as launches:
        assert_close(seeded(model, *args), seeded(original, *args), "fp32")
    return tuple(launches)


def test_only_what_is_safe_is_taken_and_the_model_looks_the_same(swapped):
    model, original = swapped
    (part,) = sf.report(model)
    assert part.path == "vocoder.decode"
    assert 0 < part.share < 1
    assert launches_of(model, original, IDS.repeat(1, 3)) == part.report.launches
    assert model.state_dict().keys() == original.state_dict().keys()
    assert inspect.signature(model.vocoder.decode) == inspect.signature(original.vocoder.decode)
    sf.accelerate(model, IDS, inside=True)
    sf.restore(model)
    assert "decode" not in vars(model.vocoder)


def test_a_call_unlike_the_example_runs_as_it_did(swapped):
    model, original = swapped
    assert launches_of(model, original, IDS, 0.5) == ()
    with pytest.raises(TypeError, match="unexpected keyword argument 'speed'"):
        model.vocoder.decode(torch.randn(1, 5, 8), speed=2)
    with pytest.warns(UserWarning, match=r"`vocoder\.decode` ran as it was, for its gradients"):
        model(IDS).sum().backward()
    assert model.vocoder.layers[0].weight.grad.any()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_swaps_of_its_own(swapped, clone):
    (model, original), twin = swapped, clone(swapped[0])
    model.load_state_dict(Speaker().state_dict())
    assert launches_of(twin, original, IDS)
    original.load_state_dict(model.state_dict())
    sf.restore(twin)
    assert launches_of(model, original, IDS)
    assert not sf.report(twin)


def test_it_says_so_if_nothing_pays():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with pytest.warns(UserWarning, match="nothing in the pipeline was accelerated: none of its modules"):
        assert sf.accelerate(model, torch.randn(1, 4), inside=True) is model
    with pytest.raises(ValueError, match="leave time_dim out"):
        sf.accelerate(model, torch.randn(1, 4), inside=True, time_dim=1)
