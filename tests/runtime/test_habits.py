"""Ways by which a value, a size or an effect might slip past the capture."""

import copy
import math
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_close, no_warnings, seeded
from harness import IS_EXHAUSTIVE, REFERENCE
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime.vocoders import C, Vocoder, assert_answers, counting_captures, latents, quietly
from torch import nn

import snakefuse as sf

pytestmark = no_warnings


# Each takes a module of its own, the signal, and a tensor of one element that is 0, 1 or 2.


def by_key(m, x, choice):
    return x * {"0": 1.0, "1": -1.0, "2": 0.5}[str(int(choice))]


def by_formatted_item(m, x, choice):
    return x * {"v0": 1.0, "v1": -1.0, "v2": 0.5}[f"v{choice.long().item()}"]


def by_printed_tensor(m, x, choice):
    return -x if "1" in repr(choice) else x


def by_printed_shape(m, x, choice):
    return x / len(str(x.shape))


def by_stride(m, x, choice):
    return x / x.contiguous().stride(1)


def by_rank(m, x, choice):
    return x * x[:, :2].squeeze().dim()


def squeezed(m, x, choice):
    return x * x[:, 0].squeeze(-1).dim()


def into_a_view_of_ones(m, x, choice):
    gains = torch.ones(C, 1)
    gains[:4].mul_(choice)
    return x * gains


def into_a_view_taken_before(m, x, choice):
    gains = torch.ones(C, 1)
    first = gains[:1]
    gains += choice
    return x * first


def constant_edited_after_use(m, x, choice):
    gains = torch.ones(C, 1)
    y = x * gains[:, :1]
    torch.mul(gains, 3, out=gains)
    return y + gains


@torch.inference_mode()
def view_in_inference_mode(m, x, choice):
    y = x * choice
    y[:, :4].clamp_(-1.01, 1.01)
    return y


def through_data(m, x, choice):
    y = x + 0
    y.data[:, 1:3] *= choice
    return y


def edited_slice(m, x, choice):
    y = x + 0
    y[..., -1:] *= choice
    return y


def as_a_parameter(m, x, choice):
    return x * nn.Parameter(choice + 1, requires_grad=False)


def float_size(m, x, choice):
    return F.pad(x, (0, 1))[..., : math.floor(x.shape[-1] / 49 * 49) + 1]


def float_comparison(m, x, choice):
    return x if x.shape[-1] / 49 * 49 >= x.shape[-1] else -x


def plain_size(m, x, choice):
    return x[..., : int(numpy.ceil(x.shape[-1] * 0.9))]


def pooled(m, x, choice):
    return F.avg_pool1d(x, 3, ceil_mode=True)


def stored(m, x, choice):
    m.last, m.frames = [x, choice * 2], x.shape[-1]
    return x


def remembered(m, x, choice):
    y = x + getattr(m, "level", 0)
    m.level = x.mean()
    return y


def calibrated(m, x, choice):
    if not hasattr(m, "peak"):
        m.peak = choice + 1
    return x / m.peak


def counted(m, x, choice):
    m.calls = getattr(m, "calls", 0) + 1
    return x if m.calls != 3 else -x


def first_call_differs(m, x, choice):
    is_first, m.has_begun = not hasattr(m, "has_begun"), True
    return x / 2 if is_first else x


def cached_constant(m, x, choice):
    if "window" not in m.cache:
        m.cache["window"] = torch.hann_window(C)[:, None] + 1
    return x * m.cache["window"]


def cached_by_length(m, x, choice):
    if getattr(m, "longest", 0) < x.shape[-1]:
        m.longest, m.ramp = x.shape[-1], torch.arange(x.shape[-1]).cos()
    return x * m.ramp[: x.shape[-1]]


def cached_under_its_length(m, x, choice):
    return x / m.cache.setdefault(x.shape[-1], x.shape[-1] ** 0.1)


def own_seed(m, x, choice):
    return x + torch.randn(x.shape, generator=torch.Generator().manual_seed(3))


def own_generators(m, x, choice):
    is_rare = m.python.random() < 0.1 or m.numpy.random() < 0.01
    return x + is_rare + torch.randn(x.shape, generator=m.torch)


def first_length(m, x, choice):
    if not hasattr(m, "frames"):
        m.frames = int(x.shape[-1])
    return x if m.frames == 20 else -x


def first_size(m, x, choice):
    if not hasattr(m, "size"):
        m.size = x.shape[-1]
    return x / m.size


def noise_then_branch(m, x, choice):
    x = x + torch.randn_like(x)
    return x if choice < 2 else -x


HABITS = [
    *(by_key, by_formatted_item, by_printed_tensor, by_printed_shape, by_stride, by_rank, squeezed),
    *(into_a_view_of_ones, into_a_view_taken_before, constant_edited_after_use, view_in_inference_mode, through_data),
    *(edited_slice, as_a_parameter, float_size, float_comparison, plain_size, pooled),
    *(stored, remembered, calibrated, counted, first_call_differs, first_length, first_size),
    *(cached_constant, cached_by_length, cached_under_its_length, own_seed, own_generators, noise_then_branch),
]
# Those that leave a module with no convolutions in torch, at most. The rest keep state, or give an unknown length.
KEEP_THE_KERNELS = set(HABITS) - {
    remembered,
    calibrated,
    counted,
    first_call_differs,
    first_length,
    first_size,
    plain_size,
}


class Habit(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.cache = habit, {}
        self.python, self.numpy, self.torch = random.Random(0), numpy.random.default_rng(0), torch.Generator()

    def extra_repr(self):
        return self.habit.__name__

    def forward(self, x, choice):
        return self.habit(self, x, choice)


class Habitual(nn.Module):
    """Each habit is in a module of its own, or in the model's own code."""

    def __init__(self, habits):
        super().__init__()
        self.are_inline = [is_inline for _, is_inline in habits]
        self.habits = nn.ModuleList(Habit(habit) for habit, _ in habits)
        self.convs = nn.ModuleList(nn.Conv1d(C, C, 3, padding=1) for _ in habits)
        self.up = nn.ConvTranspose1d(C, 2, 4, 2, 1)

    def forward(self, x, choice):
        for conv, habit, is_inline in zip(self.convs, self.habits, self.are_inline, strict=True):
            x = (habit.forward if is_inline else habit)(conv(x).tanh(), choice)
        return self.up(x)


def check_against_a_twin(habits, calls):
    """Returns how many calls reached the last kernel."""
    model = Habitual(habits)
    twin, fused = copy.deepcopy(model), 0
    with quietly():
        fast = sf.accelerate(model, (latents(), torch.tensor(0.0)), backend="reference")
        for frames, batch, choice in calls:
            args = latents(frames, batch), torch.tensor(float(choice))
            with sf.record() as launches:
                got = seeded(fast, *args)
            noise_after = torch.rand(3)
            assert_close(got, seeded(twin, *args), "fp32")
            assert torch.equal(noise_after, torch.rand(3))
            fused += any(each.op == "conv_transpose1d" for each in launches)
            for ours, theirs in zip(model.habits, twin.habits, strict=True):
                if ours.habit is stored:
                    torch.testing.assert_close((ours.last, ours.frames), (theirs.last, theirs.frames))
    return fused


@pytest.mark.parametrize("is_inline", [False, True], ids=["in_a_module", "inline"])
@pytest.mark.parametrize("habit", HABITS)
def test_each_habit(habit, is_inline):
    fused = check_against_a_twin([(habit, is_inline)], [(20, 1, 1), (1, 2, 2), (27, 1, 0), (120, 3, 2), (20, 1, 0)])
    if not is_inline:
        assert fused >= 3 or habit not in KEEP_THE_KERNELS


@settings(max_examples=(2 if IS_EXHAUSTIVE else 1) * settings.default.max_examples)
@given(
    st.lists(st.tuples(st.sampled_from(HABITS), st.booleans()), min_size=2, max_size=4),
    st.lists(st.tuples(st.integers(1, 130), st.integers(1, 3), st.integers(0, 2)), min_size=4, max_size=4),
)
def test_random_models_of_several_habits(habits, calls):
    check_against_a_twin(habits, calls)


@pytest.mark.parametrize("habit", [stored, cached_constant, constant_edited_after_use])
def test_habits_that_leave_nothing_in_torch(habit):
    model, choice = Habitual([(habit, True)]), torch.tensor(1.0)
    fast = accelerate(REFERENCE, model, (latents(), choice), strict=True)
    with counting_captures() as captures:
        for frames in (9, 33):
            assert_answers(fast, model, latents(frames), choice)
        stream, x = fast.stream(), latents()
        assert_close(torch.cat([stream.push(x, choice), stream.flush()], -1), seeded(model, x, choice), "fp32")
    assert not captures.called


def test_a_cache_that_grows_with_the_length_is_no_change():
    model, choice = Habitual([(cached_by_length, True)]), torch.tensor(1.0)
    fast = accelerate(REFERENCE, model, (latents(), choice))
    with counting_captures() as captures:
        for frames in (9, 33, 12):
            assert_answers(fast, model, latents(frames), choice)
    assert not captures.called


def test_a_rank_after_a_length_that_was_guessed():
    habits = [(pooled, False), (into_a_view_of_ones, False), (squeezed, True), (through_data, False)]
    check_against_a_twin(habits, [(2, 1, 0), (3, 1, 0), (31, 1, 0)])


def test_an_edited_slice_keeps_the_convolutions_fused():
    assert check_against_a_twin([(edited_slice, True)], [(9, 1, 1), (31, 2, 2)]) == 2


def test_a_count_outside_the_model_is_no_state():
    calls = []

    class Counting(Vocoder):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    model = Counting()
    fast = accelerate(REFERENCE, model, latents(), strict=True)
    with counting_captures() as captures:
        for _ in range(2):
            assert_answers(fast, model, latents())
    assert not captures.called


class Measuring(nn.Module):
    def forward(self, x):
        return x, len(x.tolist()[0][0]), SimpleNamespace(peak=x.amax())


class Unpacking(nn.Module):
    def forward(self, box):
        return box.x * len(box.x.tolist())


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, hidden: hidden / m.measure(hidden)[1],
        lambda m, hidden: hidden / m.measure(hidden)[2].peak,
        lambda m, hidden: m.unpack(SimpleNamespace(x=hidden)),
    ],
    ids=["a number comes out", "a tensor comes out in an object", "a tensor goes in in an object"],
)
def test_what_passes_a_module_that_runs_whole(middle):
    model = Vocoder(middle)
    model.measure, model.unpack = Measuring(), Unpacking()
    with quietly():
        assert_answers(sf.accelerate(model, latents()), model, 3 * latents(33, 2), is_fused=None)


def test_a_cache_that_the_caller_passes_is_written_to():
    def middle(model, hidden, cache):
        shifted = hidden + cache
        cache.copy_(hidden.mean(-1, keepdim=True))
        return shifted

    model, ours, theirs = Vocoder(middle), torch.zeros(1, C, 1), torch.zeros(1, C, 1)
    fast = accelerate(REFERENCE, model, (latents(), ours))
    assert not ours.any()
    for x in latents(30).split(10, -1):
        assert_close(fast(x, ours), seeded(model, x, theirs), "fp32")
    assert_close(ours, theirs, "fp32")


def test_a_list_that_the_caller_changes_is_not_the_example():
    model, gains = Vocoder(lambda m, hidden, gains: hidden * gains[0]), [1.0]
    fast = accelerate(REFERENCE, model, (latents(), gains))
    gains[0] = 2.0
    with pytest.raises(ValueError, match="cannot change"):
        fast(latents(), gains)


def test_a_rare_draw_from_pythons_generator_is_made_on_every_call():
    model = Habitual([(lambda m, x, choice: -x if random.random() < 1e-3 else x, False)])
    random.seed(0)
    fast, args = accelerate(REFERENCE, model, (latents(), torch.tensor(0.0))), (latents(), torch.tensor(0.0))
    unlucky = next(seed for seed in range(10**5) if random.Random(seed).random() < 1e-3)
    random.seed(unlucky)
    got = fast(*args)
    random.seed(unlucky)
    assert_close(got, seeded(model, *args), "fp32")


@pytest.mark.parametrize(("factor", "is_fused"), [(3, True), (41, False)])
def test_nearest_upsampling_takes_the_frames_that_torch_takes(factor, is_fused):
    model = Vocoder(lambda m, hidden: F.interpolate(hidden, scale_factor=factor))
    fast = accelerate(REFERENCE, model, latents())
    assert bool(fast.report().in_torch) != is_fused
    assert_answers(fast, model, latents(100))


def test_a_size_that_floats_round_another_way():
    model = Vocoder(lambda m, hidden: hidden[..., : math.floor(hidden.shape[-1] / 49 * 49)])
    fast = accelerate(REFERENCE, model, latents(), strict=True)
    assert_answers(fast, model, latents(26))
    with pytest.warns(UserWarning, match="computes a size in floats"):
        assert_answers(fast, model, latents(27), is_fused=False)
    with pytest.raises(RuntimeError, match="computes a size in floats"):
        fast.stream()


def test_squeezing_a_single_sample():
    conv = nn.Conv1d(C, 1, 3, padding=1)
    fast = sf.accelerate(lambda x: conv(x).squeeze(-1), latents())
    with pytest.warns(UserWarning, match="too short"):
        assert fast(latents(1)).shape == (1, 1)


def test_a_model_keeps_its_own_argument_named_lengths():
    class Masking(Vocoder):
        def forward(self, x, lengths):
            return super().forward(x * (torch.arange(x.shape[-1]) < lengths[:, None, None]))

    model, x, lengths = Masking(), latents(batch=2), torch.tensor([20, 7])
    fast = accelerate(REFERENCE, model, (x, torch.tensor([3, 4])), time_dim=(-1, None))
    assert_close(fast(x, lengths=lengths), seeded(model, x, lengths), "fp32")
