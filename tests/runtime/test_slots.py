"""The serving step, against each stream's full decode."""

import copy
import gc
import math

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from engines import accelerate, assert_close, moved, no_warnings, seeded
from harness import BACKENDS, CPU, CRAMPED, EMULATED, GPU_BACKENDS, INTERPRETER, REFERENCE, live_storages
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime.networks import C, Layer, networks
from runtime.serving import BOOKS, CODES, Codec, codes, served
from torch import nn

import snakefuse as sf
from snakefuse.runtime.streaming import check

pytestmark = no_warnings


@pytest.fixture(scope="module")
def causal():
    torch.manual_seed(0)
    model = Codec(is_causal=True)
    return model, accelerate(CPU, model, codes(1, 20), strict=True)


def upsampler():
    return nn.Sequential(nn.Conv1d(C, 16, 5, padding=2), nn.ELU(), nn.ConvTranspose1d(16, C, 4, 2, 1))


class Mixed(nn.Module):
    """Strided, transposed, depthwise and narrow layers, with a skip and an operand for each item."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.ConvTranspose1d(C, 16, 8, 4, 2), nn.Conv1d(16, 24, 4, 2, 1)
        self.depthwise, self.style = nn.Conv1d(24, 24, 3, padding=1, groups=24), nn.Linear(3, 24)
        self.last = nn.Conv1d(24, 1, 3, padding=2, dilation=2)

    def forward(self, x, speaker):
        x = self.down(self.up(x).tanh()) * self.style(speaker)[..., None]
        return self.last(x + self.depthwise(x))


def joined(*steps, row=0):
    return torch.cat([audio[row, None, :, : samples[row]] for audio, samples in steps], -1)


@pytest.mark.parametrize("target", [*BACKENDS[:-1], pytest.param(EMULATED, id="emulated")])
def test_streams_join_wait_and_leave(target):
    on, model = target.or_skip(is_heavy=target == CRAMPED), Codec()
    fast = accelerate(on, model, codes(1, 20), strict=True)
    inputs = moved(
        on, [codes(1, frames)[0] for frames in ((9, 1, 2) if on in (INTERPRETER, EMULATED) else (40, 1, 2, 17, 9, 23))]
    )
    slots = fast.slots(2 if on == INTERPRETER else 3, max_frames=4)
    assert slots.lookahead == 2
    with sf.record() as launches:
        heard = served(slots, inputs, 4, filler=-7)
    assert {each.backend for each in launches} == {each.backend for each in fast.report().launches}
    for audio, x in zip(heard, inputs, strict=True):
        assert_close(audio[None], seeded(model, x[None]), fast.report().precision)


def test_items_that_share_tiles_are_each_as_they_would_be_alone(on_kernels):
    on, model = on_kernels, Mixed()
    x, speakers = moved(on, (torch.randn(7, C, 9), torch.randn(7, 3)))
    fast = accelerate(on, model, (x[:1], speakers[:1]), time_dim=(-1, None), strict=True)
    slots, frames, index = fast.slots(7, max_frames=5), [4, 0, 1, 5, 5, 2, 3], [3, 6, 0, 1, 5, 4, 2]
    x[4] = math.nan
    steps = [slots.step((x[..., :4], speakers), index, start=[True] * 7)]
    steps += [slots.step((x[..., 4:], speakers), index, frames=frames), slots.flush(index)]
    for row in (0, 1, 2, 3, 5, 6):
        expected = seeded(model, x[row, None, :, : 4 + frames[row]], speakers[row, None])
        assert_close(joined(*steps, row=row), expected, fast.report().precision)


@settings(max_examples=8)
@given(networks(), st.integers(1, 16), st.integers(0, 99))
def test_random_networks(model, most_frames, seed):
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 90), strict=True)
    inputs = [torch.randn(C, frames) for frames in (70, 83, 76)]
    for audio, x in zip(served(fast.slots(2), inputs, most_frames, math.nan, seed), inputs, strict=True):
        assert_close(audio[None], seeded(model, x[None]), "fp32")


def test_the_first_step_is_like_any_other(causal):
    slots, launches = causal[1].slots(2), []
    for start in (True, False, False):
        with sf.record() as recorded:
            audio, samples = slots.step(codes(1, 2), [1], start=[start])
        assert (audio.shape, samples.tolist()) == ((1, 1, 6), [6])
        launches.append(list(recorded))
    assert launches[0] == launches[2]
    assert slots.lookahead == 0
    assert slots.flush([1])[1].tolist() == [0]


def test_a_start_takes_over_a_slot_that_is_in_use(causal):
    (model, fast), x = causal, codes(1, 9)
    slots = fast.slots(1)
    slots.step(codes(1, 16), [0], start=[True])
    assert_close(joined(slots.step(x, [0], start=[True])), seeded(model, x), "fp32")


WRONG = {
    r"index\[1\] is 3, but a slot is from 0 to 2": {"index": [0, 3]},
    r"index\[1\] is -2": {"index": [0, -2]},
    "slot 0 is in two rows": {"index": [0, 0]},
    "slot 2, in row 1, has no stream": {"index": [0, 2]},
    r"frames\[1\] is 3, but the chunk has 2": {"frames": [2, 3]},
    r"frames\[0\] is -1": {"frames": [-1, 2]},
    f"{CODES}": {"chunk": torch.tensor([0, CODES])[:, None, None].expand(2, BOOKS, 2)},
    "-1": {"chunk": torch.tensor([0, -1])[:, None, None].expand(2, BOOKS, 2)},
    "the chunk has 5 frames, and these slots have max_frames=4": {"chunk": torch.zeros(2, BOOKS, 5).long()},
    "one entry for each of the chunk's 2": {"index": [0]},
    "index must hold whole numbers": {"index": [0.0, 1.0]},
    "start must be a tensor or a list": {"start": "yes"},
    "takes 2 channels": {"chunk": torch.zeros(2, 3, 2).long()},
}


@pytest.mark.parametrize("target", [pytest.param(None, id="cpu"), *GPU_BACKENDS])
def test_a_wrong_step_is_named_and_changes_no_stream(target, causal):
    on = (target or CPU).or_skip()
    model = copy.deepcopy(causal[0])
    fast, (x,) = accelerate(on, model, codes(1, 20)) if target else causal[1], moved(on, codes(2, 6))
    slots = fast.slots(3, max_frames=4)
    first = slots.step(x[..., :4], [0, 1], start=[True, True])
    for message, wrong in WRONG.items():
        arguments = {"chunk": x[..., 4:], "index": [0, 1], "start": [True, False]} | wrong
        with pytest.raises((TypeError, ValueError), match=message):
            slots.step(arguments.pop("chunk").to(on.device), **arguments)
    for index, message in [([1, 2], "slot 2, in row 1, has no stream"), ([1, 1], "two rows"), ([0, 7], "is 7")]:
        with pytest.raises(ValueError, match=message):
            slots.flush(index)
    second = slots.step(x[..., 4:], [0, 1])
    assert_close(torch.cat([first[0], second[0]], -1), seeded(model, x), fast.report().precision)
    slots.flush([0])
    with pytest.raises(ValueError, match="has been flushed"):
        slots.step(x[:1, :, :1], [0])


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_the_count_is_a_positive_whole_number(causal, count, error):
    with pytest.raises(error, match="count must be"):
        causal[1].slots(count)


class FromFloats(Codec):
    def __init__(self):
        super().__init__()
        self.table = Layer(lambda x, linear: linear(x.mT)[:, None], nn.Linear(C, 16))


def test_nan_stays_in_its_stream(on):
    model, (x,) = FromFloats(), moved(on, torch.randn(2, C, 8))
    fast = accelerate(on, model, x[:1], strict=True)
    slots, expected, spoilt = fast.slots(2, max_frames=8), seeded(model, x), x.clone()
    spoilt[0, 3, 5] = math.nan
    steps = [slots.step(spoilt, [0, 1], start=[True, True]), slots.flush([0, 1])]
    assert joined(*steps)[0, 0, 11:].isnan().tolist() == [True] * 13
    assert_close(joined(*steps, row=1), expected[1:], fast.report().precision)
    steps = [slots.step(x, [0, 1], start=[True, True]), slots.flush([0, 1])]
    assert_close(joined(*steps), expected[:1], fast.report().precision)


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), *GPU_BACKENDS])
def test_a_row_that_overflows_answers_minus_one_and_can_go_on(target):
    model, (x,) = upsampler(), moved(target.or_skip(), torch.randn(2, C, 12))
    slots = accelerate(target, model, x, precision="fp16").slots(2)
    first = slots.step(x[..., :6], [0, 1], start=[True, True])
    audio, samples = loud = slots.step(x[..., 6:] * x.new_tensor([1e6, 1])[:, None, None], [0, 1])
    assert samples.tolist() == [-1, 12]
    assert not audio[0].any()
    again, rest = slots.step(x[:1, :, 6:], [0]), slots.flush([0, 1])
    assert_close(joined(first, again, rest), seeded(model, x[:1]), "fp16")
    assert_close(joined(first, loud, rest, row=1), seeded(model, x[1:]), "fp16")


def test_a_saved_stream_goes_on_in_other_slots(on):
    model, (x,) = Codec(), moved(on, codes(1, 12))
    fast = accelerate(on, model, codes(1, 20))
    slots, others = fast.slots(2, max_frames=8), fast.slots(1, max_frames=4)
    first = slots.step(x[..., :8], [1], start=[True])
    stored = safetensors.torch.save(slots.save(1))
    others.step(*moved(on, codes(1, 3)), [0], start=[True])  # so its rings stand elsewhere
    others.restore(0, safetensors.torch.load(stored))
    for each, slot in ((slots, 1), (others, 0)):
        audio = joined(first, each.step(x[..., 8:], [slot]), each.flush([slot]))
        assert_close(audio, seeded(model, x), fast.report().precision)


def test_a_saved_state_has_nothing_of_the_stream_before(causal):
    x, states = codes(1, 2), []
    for before in (codes(1, 16), codes(1, 11)):
        slots = causal[1].slots(1)
        slots.step(before, [0], start=[True])
        slots.step(x, [0], start=[True])
        states.append(slots.save(0))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_another_model_s_state_is_refused(causal):
    (model, fast), x = causal, codes(1, 8)
    slots = fast.slots(2)
    first, ours = slots.step(x[..., :4], [0], start=[True]), slots.save(0)
    for other in (Codec(is_causal=True), Codec()):
        theirs = accelerate(REFERENCE, other, x).slots(1)
        theirs.step(x, [0], start=[True])
        with pytest.raises(ValueError, match="this state is from another model"):
            slots.restore(0, theirs.save(0))
    for call, message in [
        (lambda: slots.restore(0, ours | {"frames": torch.tensor(-5)}), "damaged"),
        (lambda: slots.restore(0, [1]), "must be a dict of tensors"),
        (lambda: slots.restore(2, ours), "from 0 to 1, got 2"),
        (lambda: slots.save(1), "slot 1 has no stream to save"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_close(joined(first, slots.step(x[..., 4:], [0])), seeded(model, x), "fp32")


def test_ten_hours_in_it_is_as_exact(causal):
    """Attention is by distance, so where the stream stands must not matter."""
    slots, x = causal[1].slots(2), codes(1, 16)
    slots.step(codes(1, 16), [0], start=[True])
    slots.restore(1, slots.save(0) | {"frames": torch.tensor(10 * 3600 * 48000 + 1)})
    early, late = slots.step(x.expand(2, -1, -1), [0, 1])[0]
    assert_close(late, early, "fp32")


class Noisy(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.conv, self.draw = nn.Conv1d(C, C, 1), draw

    def forward(self, x):
        return self.conv(x).tanh() * 0.001 + self.draw(x)


@pytest.mark.parametrize(("draw", "mean", "std"), [(torch.randn_like, 0, 1), (torch.rand_like, 0.5, 12**-0.5)])
def test_each_stream_has_noise_of_its_own(draw, mean, std):
    fast, x = accelerate(REFERENCE, Noisy(draw), torch.randn(1, C, 9)), torch.zeros(2, C, 2000)
    slots = seeded(fast.slots, 3, max_frames=2000)
    together = slots.step(x, [2, 0], start=[True, True])[0]
    later = slots.step(x[:1], [0], start=[True])[0]
    slots = seeded(fast.slots, 3, max_frames=2000)
    alone = joined(slots.step(x[:1, :, :7], [0], start=[True]), slots.step(x[:1, :, 7:], [0]))
    assert torch.equal(alone[0], together[1])

    signals = torch.cat([together, later, later.roll(1, -1), later.roll(1, 1)]).flatten(1)
    assert (signals.mean(1) - mean).abs().max() < 0.03
    assert (signals.std(1) - std).abs().max() < 0.03
    assert (signals.corrcoef() - torch.eye(5)).abs().max() < 0.03


def test_streams_keep_their_weights_and_none_starts_on_old_ones():
    model, x = upsampler(), torch.randn(1, C, 12)
    fast, expected = accelerate(REFERENCE, model, x), seeded(model, x)
    slots = fast.slots(2)
    first = slots.step(x[..., :6], [0], start=[True])
    model[0].weight.data.neg_()
    with pytest.raises(RuntimeError, match=r"the model has changed .* new slots\(\)"):
        slots.step(x, [1], start=[True])
    assert_close(joined(first, slots.step(x[..., 6:], [0]), slots.flush([0])), expected, "fp32")
    slots = fast.slots(2)
    assert_close(joined(slots.step(x, [1], start=[True]), slots.flush([1])), seeded(model, x), "fp32")


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), GPU_BACKENDS[1]])
def test_a_stream_that_joins_after_a_change_takes_the_new_weights(target):
    """A GPU has begun the step by the time that the change is seen."""
    on, model = target.or_skip(), upsampler()
    (x,) = moved(on, torch.randn(1, C, 12))
    streams, before = accelerate(on, model, x).streams(), seeded(model, x)
    first = streams.push({"old": x[..., :6]})
    model[0].weight.data.neg_()
    second, rest = streams.push({"old": x[..., 6:], "new": x}), streams.flush("old", "new")
    assert_close(torch.cat([first["old"], second["old"], rest["old"]], -1), before, "fp32")
    assert_close(torch.cat([second["new"], rest["new"]], -1), seeded(model, x), "fp32")


def test_a_step_that_disagrees_with_the_full_decode_is_never_handed_out(monkeypatch):
    fast, decoded = accelerate(REFERENCE, upsampler(), torch.randn(1, C, 12)), check._decoded
    monkeypatch.setattr(check, "_decoded", lambda *args: decoded(*args).roll(1, -1))
    for build in (fast.stream, lambda: fast.slots(2)):
        with pytest.raises(RuntimeError, match="cannot stream exactly: a trial stream"):
            build()


def test_the_state_is_what_the_layers_reach():
    layers = [nn.Conv1d(64, 64, 7, dilation=dilation) for dilation in (1, 3, 9)]
    model = nn.Sequential(
        *(Layer(lambda x, conv: x + conv(F.pad(F.elu(x), (6 * conv.dilation[0], 0))), each) for each in layers)
    )
    needed = 6 * (1 + 3 + 9) * 64 * 4
    assert needed <= accelerate(CPU, model, torch.randn(1, 64, 20)).slots(1).bytes_per_slot <= 1.02 * needed


def test_memory_is_flat_under_churn(causal):
    slots = causal[1].slots(4)

    def held_after(steps):
        for step in range(steps):
            slots.step(codes(4, 1 + step % 3), [0, 1, 2, 3], start=[not step or row == step % 4 for row in range(4)])
        gc.collect()
        return sum(storage.nbytes() for storage in live_storages())

    assert held_after(6) == held_after(120)


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_a_caller_s_graph_holds_the_step(target):
    model, (x,) = Codec(is_causal=True), moved(target.or_skip(), codes(2, 12))
    fast = accelerate(target, model, x[:1], strict=True)
    slots, graph = fast.slots(4), torch.cuda.CUDAGraph()
    chunk, index = x.new_zeros(6, BOOKS, 1), x.new_full((6,), -1)
    start = torch.zeros_like(index, dtype=torch.bool)
    slots.step(chunk, index, start=start)
    with torch.cuda.graph(graph):
        audio, samples = slots.step(chunk, index, start=start)

    pieces = []
    index.copy_(torch.tensor([2, 0, 99, 1, 3, -1]))  # the third is no slot, and the fourth never starts
    for frame in range(12):
        chunk[:2], chunk[4] = x[..., frame, None], 10**6
        start.copy_(torch.tensor([frame == 0, frame == 0, True, False, True, False]))
        graph.replay()
        assert samples.tolist() == [3, 3, -1, -1, -1, 0]
        assert not audio[2:].any()
        pieces.append(audio[:2].clone())
    assert_close(torch.cat(pieces, -1), seeded(model, x), fast.report().precision)
