"""Inputs that fp16 cannot hold, though it held the example."""

import pytest
import torch
from engines import WITHOUT_INTERPRETER, accelerate, assert_close, moved, no_warnings, seeded
from harness import GPU_BACKENDS, REFERENCE
from runtime.vocoders import C, Vocoder, latents, quietly
from torch import nn
from zoo import ZOO

import snakefuse as sf

pytestmark = no_warnings
LEVELS = [pytest.param(1e5, id="loud"), pytest.param(1e-7, id="quiet")]
TARGETS = [each for each in WITHOUT_INTERPRETER if "webgpu" not in each.id]


def without_bias():
    """Its output is as loud as its input."""
    first, last = nn.Conv1d(C, 16, 5, padding=2, bias=False), nn.ConvTranspose1d(16, C, 4, 2, 1, bias=False)
    return nn.Sequential(first, nn.LeakyReLU(0.1), last)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_call_and_each_item_of_a_ragged_batch(target, level):
    on, model = target.or_skip(), without_bias()
    fast, (x,) = accelerate(on, model, latents(), precision="fp16"), moved(on, latents(batch=2))
    x[1] *= level
    with pytest.warns(UserWarning, match="too loud or too quiet for fp16"):
        whole = fast(x)
    x[1, :, 12:] = 1
    ragged, _ = fast(x, lengths=[20, 12])
    assert_close(whole[1:, :, :18] / level, seeded(model, x[1:, :, :12])[..., :18] / level, "fp16")
    assert_close(ragged[1:, :, :24] / level, seeded(model, x[1:, :, :12]) / level, "fp16")
    assert_close(ragged[:1], seeded(model, x[:1]), "fp16")


@pytest.mark.parametrize("level", [0, 0.01, 100])
def test_ordinary_levels_stay_on_the_kernels(level):
    model, x = without_bias(), level * latents()
    got = accelerate(REFERENCE, model, latents(), precision="fp16")(x)
    torch.testing.assert_close(got, seeded(model, x), rtol=0, atol=3e-3 * level)


def test_no_level_is_too_quiet_where_a_bias_drowns_the_loss():
    model, x = Vocoder(), 1e-7 * latents()
    assert_close(accelerate(REFERENCE, model, latents(), precision="fp16")(x), seeded(model, x), "fp16")


@pytest.mark.parametrize("finish", [nn.Tanh(), nn.Hardtanh(), nn.Sigmoid()])
@pytest.mark.parametrize("target", TARGETS)
def test_an_overflow_that_the_last_function_would_hide(target, finish):
    on, model = target.or_skip(), nn.Sequential(nn.Conv1d(C, C, 1, bias=False), nn.ELU(), nn.Conv1d(C, C, 3), finish)
    model[0].weight.data = 1000 * torch.eye(C)[:, :, None]
    model[2].weight.data = torch.full((C, C, 3), 2.0**-17) * torch.randn(C, C, 3).sign()
    fast, (x,) = accelerate(on, model, latents(), precision="fp16"), moved(on, latents())
    x[0, 0, 9] = 70
    with pytest.warns(UserWarning, match="too loud"):
        assert_close(fast(x), seeded(model, x), "fp16")


def test_nan_in_the_input_is_answered_as_by_the_original_with_no_warning():
    model, x = without_bias(), latents()
    fast = accelerate(REFERENCE, model, x, precision="fp16")
    x[0, 0, 9] = torch.nan
    stream = fast.stream()
    for got in (fast(x), torch.cat([stream.push(x), stream.flush()], -1)):
        torch.testing.assert_close(got, seeded(model, x), rtol=0, atol=3e-3, equal_nan=True)
    assert "wide" not in vars(fast._captured)


@pytest.mark.parametrize("loud_from", [0, 17, 58])
@pytest.mark.parametrize("target", TARGETS)
def test_a_stream_that_turns_loud_beside_one_that_does_not(target, loud_from):
    on, model = target.or_skip(), without_bias()
    fast, (x,) = accelerate(on, model, latents(), precision="fp16"), moved(on, latents(60, 3))
    x[1, :, loud_from:] *= 1e5
    x[2] *= 1e-7
    streams = fast.streams()
    pieces = [streams.push(dict(enumerate(chunk.split(1)))) for chunk in x.split(7, -1)]
    pieces.append(streams.flush(0, 1, 2))
    for key, (item, level) in enumerate(zip(x.split(1), (1, 1, 1e-7), strict=True)):
        assert_close(torch.cat([each[key] for each in pieces], -1) / level, seeded(model, item) / level, "fp16")
    with sf.record() as launches:
        streams.push({"next": x[:1]})
    assert {each.backend for each in launches} == {each.backend for each in fast.report().launches}


def test_a_stream_that_turns_quiet():
    model, x = without_bias(), latents(40)
    stream = accelerate(REFERENCE, model, x, precision="fp16").stream()
    x[..., 20:] *= 1e-7
    audio = torch.cat([*map(stream.push, x.split(10, -1)), stream.flush()], -1)
    assert_close(1e7 * audio[..., 50:], 1e7 * seeded(model, x)[..., 50:], "fp16")


def test_a_noisy_stream_keeps_the_noise_that_it_drew():
    def middle(model, hidden):
        return hidden + torch.randn_like(hidden)

    model, x = Vocoder(middle), latents(40)
    x[..., 25:] *= 1e6

    def streamed(precision):
        stream = accelerate(REFERENCE, model, latents(), precision=precision).stream()
        return seeded(lambda: torch.cat([*map(stream.push, x.split(6, -1)), stream.flush()], -1))

    assert_close(streamed("fp16"), streamed("fp32"), "fp16")


def test_a_stream_never_moves_to_other_weights():
    model = without_bias()
    stream = accelerate(REFERENCE, model, latents(), precision="fp16").stream()
    x = torch.cat([latents(), 1e5 * latents()], -1)
    first, expected = stream.push(x[..., :20]), seeded(model, x)
    model[0].weight.data.neg_()
    assert_close(torch.cat([first, stream.push(x[..., 20:]), stream.flush()], -1), expected, "fp16")


@pytest.mark.parametrize("name", ["dac", "bigvgan", "hifigan", "code2wav_stack"])
@pytest.mark.parametrize("target", GPU_BACKENDS[:1])
def test_other_peoples_models(target, name):
    on, entry = target.or_skip(), ZOO[name]
    model = entry.build()
    fast, (x,) = accelerate(on, model, entry.inputs(1, 20)), moved(on, entry.inputs(1, 30))
    with quietly():
        assert_close(fast(3e4 * x), seeded(model, 3e4 * x), "fp16")


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_inside_the_callers_graph_a_fault_is_flagged_and_raised_at_the_next_call(target):
    model = without_bias()
    fast, x = accelerate(target.or_skip(), model, latents(), precision="fp16"), latents(device="cuda")
    given, graph = x.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        audio = fast(given)
    for level in (1e5, 1e-7):
        given.copy_(x * level)
        graph.replay()
        assert fast.graph_fault.item() == 1
        with pytest.raises(RuntimeError, match="left fp16's range"):
            fast(x)
    given.copy_(x)
    graph.replay()
    assert fast.graph_fault.item() == 0
    assert torch.equal(fast(x), audio)

    model[0].weight.data.neg_()
    graph.replay()
    assert fast.graph_fault.item() == 2
    with pytest.raises(RuntimeError, match="weights had changed"):
        fast(x)
    assert_close(fast(x), seeded(model, x), "fp16")
