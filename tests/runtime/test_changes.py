"""An accelerated model answers as its original would now, whatever has been changed in it."""

import copy
import gc
import os
import pickle
import threading
import weakref
from collections import UserDict
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_close, no_warnings, seeded
from harness import GPU_BACKENDS, REFERENCE
from runtime.vocoders import C, Vocoder, assert_answers, counting_captures, latents, quietly
from torch import nn
from zoo import old_weight_norm

import snakefuse as sf

pytestmark = no_warnings
TARGETS = [pytest.param(REFERENCE, id="reference"), *GPU_BACKENDS[:1]]
SLOPE, LOCAL = 0.1, threading.local()


class Limits:
    top = 5.0


@dataclass(slots=True)
class Slotted:
    offset: float = 0.0


def everything(model, hidden):
    hidden = F.leaky_relu(hidden + model.slotted.offset + model.config.levels["bass"][0], SLOPE)
    offsets = [each.get("offset", 0) for each in (model.config.more, model.config.overrides, vars(LOCAL))]
    hidden = hidden.clamp(max=model.config.limits.top) + sum(offsets) + int(os.getenv("VOCODER_OFFSET", "0"))
    return model.drop(hidden * model.speaker * torch.tensor(model.table).to(hidden)) * getattr(model, "extra", 1)


def configurable(device="cpu"):
    model = Vocoder(everything)
    model.slotted, model.config = (
        Slotted(),
        SimpleNamespace(levels={"bass": [0.1]}, limits=Limits(), more=UserDict(), overrides={}),
    )
    model.drop, model.table = nn.Dropout(0.5), numpy.ones((C, 1))
    model.register_buffer("speaker", torch.ones(C, 1))
    nn.init.constant_(model.last.bias, 0.1)
    return model.eval().to(device)


def optimiser_step(model, _):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    model(latents(device=model.speaker.device)).sum().backward()
    optimiser.step()


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "load_state_dict": lambda m, _: m.load_state_dict(configurable().state_dict()),
    "load_state_dict on a child": lambda m, _: m.up.load_state_dict(Vocoder().up.state_dict()),
    "assigning load_state_dict": lambda m, _: m.load_state_dict(
        configurable(m.speaker.device).state_dict(), assign=True
    ),
    "an optimiser": optimiser_step,
    "through data": lambda m, _: m.first.weight.data.add_(0.1),
    "one channel through data": lambda m, _: m.up.weight.data[:, 5].zero_(),
    "new data": lambda m, _: setattr(m.last.weight, "data", -m.last.weight.data),
    "a view in inference mode": torch.inference_mode()(lambda m, _: m.first.weight[2:4].zero_()),
    "a parameter": lambda m, _: setattr(m.last, "bias", nn.Parameter(m.last.bias + 1)),
    "no bias": lambda m, _: setattr(m.last, "bias", None),
    "a buffer": lambda m, _: setattr(m, "speaker", m.speaker / 2),
    "a layer": lambda m, _: setattr(m, "last", nn.Conv1d(C, 1, 5, padding=2).to(m.speaker.device)),
    "a parametrization": lambda m, _: nn.utils.parametrize.register_parametrization(m.last, "weight", Doubling()),
    "a layer's setting": lambda m, _: setattr(m.first, "padding", (3,)),
    "an attribute": lambda m, _: setattr(m, "gain", 2.0),
    "an attribute that was missing": lambda m, _: setattr(m, "extra", 0.5),
    "a class attribute": lambda m, patch: patch.setattr(Vocoder, "gain", 2.0),
    "a slot": lambda m, _: setattr(m.slotted, "offset", 1.0),
    "deep in a config": lambda m, _: m.config.levels["bass"].insert(0, 2.0),
    "an array": lambda m, _: m.table.fill(0.3),
    "a global": lambda m, patch: patch.setitem(globals(), "SLOPE", 0.9),
    "forward": lambda m, _: setattr(m.drop, "forward", torch.sin),
    "a class's forward": lambda m, patch: patch.setattr(nn.Dropout, "forward", lambda self, x: -x),
    "a class": lambda m, _: setattr(m.drop, "__class__", Doubling),
    "a hook": lambda m, _: m.up.register_forward_hook(lambda layer, inputs, output: -output),
    "a hook before": lambda m, _: m.register_forward_pre_hook(lambda layer, inputs: inputs[0] / 2),
    "a config's class": lambda m, patch: patch.setattr(Limits, "top", 0.1),
    "a UserDict": lambda m, _: m.config.more.update(offset=1),
    "an empty dict": lambda m, _: m.config.overrides.update({"offset": 1}),
    "a thread's own": lambda m, patch: patch.setattr(LOCAL, "offset", 1, raising=False),
    "the environment": lambda m, patch: patch.setenv("VOCODER_OFFSET", "1"),
    "train": lambda m, _: m.drop.train(),
}

# The original goes first, to show whether these keep state.
NEW_CODE = ["forward", "a class's forward", "a hook", "a hook before", "an array"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_follows_a_change_on_the_kernels(target, name, monkeypatch):
    on = target.or_skip()
    model, x = configurable(on.device), latents(device=on.device)
    fast = accelerate(on, model, x)
    before, precision = fast(x), fast.report().precision
    CHANGES[name](model, monkeypatch)
    with counting_captures() as captures:
        for is_fused in (None if name in NEW_CODE else True, True, True):
            assert_answers(fast, model, x, precision=precision, is_fused=is_fused)
    assert captures.call_count == 1
    after = fast(x)
    assert before.shape != after.shape or (before - after).abs().max() > 1e-2


@pytest.mark.parametrize("target", TARGETS)
def test_a_change_costs_no_noise(target):
    on = target.or_skip()
    model, x = Vocoder(lambda m, hidden: hidden + torch.randn_like(hidden)), latents(device=on.device)
    fast = accelerate(on, model, x)
    for change in (lambda: model.up.weight.data.neg_(), lambda: model.up.register_forward_hook(lambda *_: None)):
        change()
        assert_answers(fast, model, x, is_fused=None, precision=fast._follower.recipe.first_precision)


def test_a_global_hook_is_followed():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    with nn.modules.module.register_module_forward_hook(lambda layer, _, y: -y if layer is model.up else y):
        assert_answers(fast, model, x, is_fused=False)
        assert_answers(fast, model, x)
    assert_answers(fast, model, x)


def test_attributes_are_set_on_the_model():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    fast.gain, fast._private = 3.0, 1
    assert (model.gain, model._private, fast._private) == (3.0, 1, 1)
    assert_answers(fast, model, x)
    del fast.gain
    assert_answers(fast, model, x)
    model.eval()
    assert not fast.training


def test_the_stand_in_passes_for_its_model():
    class WithExtraState(nn.Sequential):
        def get_extra_state(self):
            return 7

    model, x = WithExtraState(nn.Tanh(), nn.ReLU(), nn.ConvTranspose1d(C, C, 3)), latents()
    fast = accelerate(REFERENCE, model, x)
    del model[1]
    assert isinstance(fast, WithExtraState)
    assert (len(fast), fast[-1]) == (2, model[1])
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(model).state_dict())
    fast(x)
    assert_answers(fast, model, x)


def test_layers_in_another_order():
    model, x = nn.Sequential(nn.Conv1d(C, C, 1), nn.ReLU(), nn.ConvTranspose1d(C, C, 3)), latents()
    fast = accelerate(REFERENCE, model, x)
    model._modules["1"] = model._modules.pop("1")
    for is_fused in (None, True):
        assert_answers(fast, model, x, is_fused=is_fused)


def test_the_stand_in_may_become_its_models_forward():
    model, x = Vocoder(), latents()
    expected = seeded(model, x)
    model.forward = accelerate(REFERENCE, model, x).forward
    model(x)
    with sf.record() as launches:
        assert_close(model(x), expected, "fp32")
    assert launches


def test_a_lazy_layer_gets_its_weights():
    model = nn.Sequential(nn.LazyConv1d(C, 3), nn.ConvTranspose1d(C, C, 3))
    assert_answers(accelerate(REFERENCE, model, latents()), model, latents())


def test_a_new_empty_list_for_an_empty_one_is_no_change_until_it_fills():
    model, x = Vocoder(lambda m, hidden: hidden + sum(m.offsets)), latents()
    model.offsets = []
    fast = accelerate(REFERENCE, model, x)
    with counting_captures() as captures:
        model.offsets = []
        assert_answers(fast, model, x)
        assert not captures.called
    model.offsets.append(1.0)
    assert_answers(fast, model, x)


def test_only_a_single_element_through_data_needs_refresh():
    model, x = nn.Conv1d(64, 64, 3), torch.randn(1, 64, 9)
    fast = accelerate(REFERENCE, model, x)
    model.weight.data[17, 23, 1] = 5
    fast.refresh()
    assert_close(fast(x), seeded(model, x), "fp32")


@pytest.mark.parametrize("owner", ["original", "accelerated"])
def test_to_moves_the_model(owner):
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    (model if owner == "original" else fast).to(torch.bfloat16)
    stream = fast.stream()
    assert stream.push(x.bfloat16()).dtype == torch.bfloat16
    assert_answers(fast, model, x.bfloat16(), precision="bf16")
    model.float()
    assert_answers(fast, model, x)


@pytest.mark.gpu
def test_to_moves_the_model_between_devices():
    model, x = Vocoder().cuda(), latents()
    fast = sf.accelerate(model, x.cuda())
    model.cpu()
    assert_answers(fast, model, x)
    fast.cuda()
    assert_answers(fast, model, x.cuda(), precision="fp16")


def test_outdated_captures_are_let_go():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    first = weakref.ref(fast._captured.runner.workspace)
    model.load_state_dict(Vocoder().state_dict())
    fast(x)
    gc.collect()
    assert first() is None


def test_what_the_model_does_not_read_is_no_change():
    model, x = Vocoder(), latents()
    model.encoder = nn.Conv1d(1, C, 3)
    with old_weight_norm():
        nn.utils.weight_norm(model.first)
    model.middle = lambda m, hidden: hidden.to(m.first.weight.dtype)
    model.up.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))
    with old_weight_norm():
        nn.utils.weight_norm(model.up)
    fast = accelerate(REFERENCE, model, x)
    with counting_captures() as captures:
        model.name, model.encoder.padding = "mine", 2
        model.encoder.weight.data.zero_()
        model.eval()
        model(x)  # weight norm's hook stores a new weight, with a gradient
        assert_answers(fast, model, x)
    assert not captures.called


def test_switching_back_and_forth_captures_each_state_once():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    with counting_captures() as captures:
        for gain in (2.0, 1.0, 3.0) * 3:
            model.gain = gain
            assert_answers(fast, model, x)
    assert captures.call_count == 2


def test_a_model_that_changes_for_every_call_is_captured_again_once_it_rests():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    with counting_captures() as captures, pytest.warns(UserWarning, match="changes too often"):  # noqa: PT031
        for step in range(12):
            model.gain = 2.0 + step
            assert_answers(fast, model, x, is_fused=step < 3)
    assert captures.call_count == 3
    for _ in range(16):
        fast(x)
    assert_answers(fast, model, x)


def test_a_moving_average_before_every_call_is_not_captured_each_time():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    with counting_captures() as captures, quietly():
        for _ in range(25):
            model.up.weight.data.mul_(0.99)
            assert_answers(fast, model, x, is_fused=None)
        assert captures.call_count == 3
        model.up.weight.data.neg_()
        assert_close(fast(x, lengths=[20])[0], seeded(model, x), "fp32")


def test_a_model_that_cannot_be_captured_for_a_while():
    model, x = Vocoder(), latents()
    fast, good = accelerate(REFERENCE, model, x), copy.deepcopy(model.state_dict())
    model.last.bias.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="itself gives NaN"):
        assert fast(x).isnan().all()
    model.load_state_dict(good)
    for _ in range(17):
        assert_answers(fast, model, x, is_fused=None)
    assert_answers(fast, model, x)


class Causal(nn.Module):
    """With a codec's own streaming mode."""

    def __init__(self):
        super().__init__()
        self.conv, self.state = nn.ConvTranspose1d(C, C, 3, padding=2), None

    def forward(self, x):
        if self.state is None:
            return self.conv(F.pad(x, (2, 0)))
        x = torch.cat([self.state.history, x], -1)
        self.state.history[:] = x[..., -2:]
        return self.conv(x)


@contextmanager
def streaming(codec, how):
    (layer,) = (each for each in codec.children() if isinstance(each, Causal))
    past, forward = [layer.conv.weight.new_zeros(1, C, 2)], layer.conv.forward

    def with_history(padded):
        past.append(torch.cat([past[-1][..., -2:], padded[..., 2:]], -1))
        return forward(past[-1])

    if how == "state":
        layer.state = SimpleNamespace(history=past[0])
        yield
        layer.state = None
    elif how == "forward":
        layer.conv.forward = with_history
        yield
        layer.conv.forward = forward
    else:
        with layer.conv.register_forward_hook(lambda _, inputs, output: with_history(*inputs)):
            yield


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("how", ["state", "forward", "hook"])
def test_the_models_own_streaming_mode(target, how):
    on = target.or_skip()
    model, x = Causal(), latents(24, device=on.device)
    codec = nn.Sequential(accelerate(on, model, x))
    whole, precision = seeded(model, x), codec[0].report().precision
    with counting_captures() as captures, quietly():
        for _ in range(3):
            with streaming(codec, how):
                assert_close(torch.cat([codec(chunk) for chunk in x.split(5, -1)], -1), whole, "fp32")
            assert_answers(codec, model, x, precision=precision)
    assert not captures.called
    with streaming(codec, how), pytest.raises(RuntimeError, match="cannot stream exactly as it is now"):
        codec[0].stream()


def test_accelerating_in_the_models_own_streaming_mode():
    codec, x = nn.Sequential(Causal()), latents(24)
    model, whole = codec[0], seeded(codec, x)
    with streaming(codec, "hook"), quietly():
        fast = sf.accelerate(model, x)
        assert "keeps values of one call in `conv._forward_hooks`" in str(fast.report())
        assert_close(torch.cat([fast(chunk) for chunk in x.split(5, -1)], -1), whole, "fp32")
    assert_answers(fast, model, x, is_fused=None)
    assert_answers(fast, model, x)


@pytest.mark.parametrize("is_early", [False, True])
def test_a_hook_that_collects_sees_each_call_once(is_early):
    model, seen, inputs = Vocoder(), [], [latents(5 + each) for each in range(4)]
    with quietly():
        fast = None if is_early else sf.accelerate(model, latents())
        with model.first.register_forward_hook(lambda layer, args, output: seen.append(args[0])):
            fast = fast or sf.accelerate(model, latents())
            for x in inputs:
                fast(x)
    assert len(seen) == len(inputs)
    assert all(map(torch.equal, seen, inputs))
    assert_answers(fast, model, inputs[0], is_fused=None)
    assert_answers(fast, model, inputs[0])


def test_state_that_is_written_in_inference_mode_advances_once_for_each_call():
    model, x = Causal(), latents(24)
    codec, whole = nn.Sequential(accelerate(REFERENCE, model, x)), seeded(model, x)
    with torch.inference_mode(), streaming(codec, "state"), quietly():
        assert_close(torch.cat([codec(chunk) for chunk in x.split(3, -1)], -1), whole, "fp32")


@pytest.mark.parametrize("is_early", [False, True])
def test_a_hook_that_prints_does_so_once_for_each_call(is_early, capsys):
    model, x = Vocoder(), latents()
    with quietly():
        fast = None if is_early else sf.accelerate(model, x)
        model.first.register_forward_hook(lambda *_: print("called"))
        fast = fast or sf.accelerate(model, x)
        capsys.readouterr()
        for _ in range(5):
            fast(x)
    assert capsys.readouterr().out == "called\n" * 5


def test_a_stream_keeps_the_weights_that_it_began_with():
    model, x = Vocoder(), latents(30)
    fast, old = accelerate(REFERENCE, model, x), seeded(model, x)
    stream, streams = fast.stream(), fast.streams()
    pieces, early = [stream.push(x[..., :9])], [streams.push({"early": x[..., :9]})["early"]]
    model.load_state_dict(Vocoder().state_dict())
    assert_close(torch.cat([*pieces, stream.push(x[..., 9:]), stream.flush()], -1), old, "fp32")

    pushed, rests = streams.push({"early": x[..., 9:], "late": x}), streams.flush("early", "late")
    assert_close(torch.cat([*early, pushed["early"], rests["early"]], -1), old, "fp32")
    assert_close(torch.cat([pushed["late"], rests["late"]], -1), seeded(model, x), "fp32")
    stream.reset()
    assert_close(torch.cat([stream.push(x), stream.flush()], -1), seeded(model, x), "fp32")


def test_a_short_stream_never_ends_on_other_weights():
    model = Vocoder(lambda m, hidden: hidden if hidden.shape[-1] > 3 else -hidden)
    stream = accelerate(REFERENCE, model, latents()).stream()
    stream.push(latents(2))
    model.last.bias.data += 1
    with pytest.raises(RuntimeError, match="has changed since it began"):
        stream.flush()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("is_method", [False, True])
def test_copying_a_model_whose_hook_holds_a_weight_with_a_gradient(clone, is_method):
    model, x = nn.Sequential(nn.ConvTranspose1d(C, C, 3), nn.Conv1d(C, C, 3)), latents()
    with old_weight_norm():
        nn.utils.weight_norm(model[0])
    fast = sf.accelerate(model.forward if is_method else model, x)
    model(x)
    assert_answers(clone(fast), model, x)


@pytest.mark.parametrize("target", TARGETS)
def test_autocast_gives_the_originals_dtype(target):
    on = target.or_skip()
    model, x = Vocoder(lambda m, hidden: hidden @ hidden.mT @ hidden / 20), latents(device=on.device)
    fast = accelerate(on, model, x)
    with counting_captures() as captures:
        for _ in range(2):
            with torch.autocast(on.device, torch.bfloat16):
                assert_answers(fast, model, x, precision="bf16")
                assert_answers(fast, model, x.bfloat16(), precision="bf16")
            assert_answers(fast, model, x, precision=fast.report().precision)
    assert captures.call_count == 2


def test_a_stream_under_autocast():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    with torch.autocast("cpu", torch.bfloat16):
        stream = fast.stream()
        assert_close(torch.cat([stream.push(x), stream.flush()], -1), seeded(model, x), "bf16")


def test_accelerating_under_autocast():
    def in_fp32(model, hidden):
        with torch.autocast("cpu", enabled=False):
            return hidden.float() @ torch.eye(hidden.shape[-1])

    model, x = Vocoder(in_fp32), latents()
    with torch.autocast("cpu", torch.bfloat16):
        fast = sf.accelerate(model, x.bfloat16())
        assert_answers(fast, model, x.bfloat16(), precision="bf16")
    assert_answers(fast, model, x)
