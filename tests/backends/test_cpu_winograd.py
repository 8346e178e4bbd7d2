"""Winograd's own bounds, which docs/cpu.md states, the rows that it leaves to the direct path, and its switch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import BFLOAT, CPU, FLOAT, HALF, INF, NAN, check, conv1d, problem_of

import snakefuse as sf
from snakefuse.backends import BACKENDS
from snakefuse.backends.cpu import winograd

WORST_ERROR = 2e-5  # of the largest output
WORST_LOCAL_ERROR = 1e-4  # of the largest output of the same frame


def scheme_of(call):
    return BACKENDS["cpu"].bind(problem_of(call)).scheme


def with_winograd(call):
    assert scheme_of(call)
    with sf.use_backend("cpu"), sf.record() as launches:
        result = call()
    assert [launch.backend for launch in launches] == ["cpu"]
    return result


@pytest.mark.parametrize("scheme", winograd.SCHEMES, ids=str)
def test_each_scheme_is_a_convolution(scheme):
    for taps in filter(scheme.fits, range(1, 16)):
        weight, x = torch.randn(taps).double(), torch.randn(40).double()
        spread, collect = (torch.tensor(each(scheme), dtype=x.dtype) for each in (winograd.spread, winograd.collect))
        sums = x.new_zeros(scheme.points)
        for point, chunk, mix in winograd.terms(scheme, taps):
            sums[point] += x.new_tensor(mix) @ weight * (spread[point] @ x[chunk * scheme.outputs :][: scheme.points])
        torch.testing.assert_close(collect @ sums, x.unfold(0, taps, 1)[: scheme.outputs] @ weight, rtol=0, atol=1e-11)
        assert torch.equal(spread.float().double(), spread)
        assert torch.equal(collect.float().double(), collect)


@pytest.mark.parametrize(("channels", "dilation"), [(96, 1), (96, 5), (512, 3)])
@pytest.mark.parametrize("taps", [3, 4, 5, 7, 8, 11, 17])
def test_the_worst_sample(taps, channels, dilation):
    x, weight, bias = CPU.layer(channels, 128, taps, 401, dtype=FLOAT)
    options = {"padding": "same", "dilation": dilation}
    got = with_winograd(lambda: sf.conv1d(x, sf.pack(weight), bias, **options))
    exact = conv1d(x.double(), weight.double(), bias.double(), **options)
    assert (got - exact).abs().max() <= WORST_ERROR * exact.abs().max()


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "channels"),  # a wide layer takes a smaller tile
    [
        (4, 2, 1, 192),
        (10, 5, 3, 192),
        (16, 8, 4, 192),
        (7, 3, 0, 192),
        (7, 1, 2, 192),
        (10, 5, 3, 768),
        (16, 8, 4, 768),
    ],
)
def test_transposed(taps, stride, padding, channels):
    x, weight = torch.randn(2, channels, 211), torch.randn(channels, channels // 2, taps)
    got = with_winograd(lambda: sf.conv_transpose1d(x, sf.pack(weight), None, stride, padding))
    exact = F.conv_transpose1d(x.double(), weight.double(), None, stride, padding)
    assert (got - exact).abs().max() <= WORST_ERROR * exact.abs().max()


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_half_types_meet_the_shared_bound(dtype):
    x, weight, bias = CPU.layer(96, 96, 11, 300, dtype=dtype)
    check(with_winograd(lambda: sf.conv1d(x, sf.pack(weight), bias)), conv1d, x, weight, bias)


def assert_right_in_each_frame(got, exact, tolerance=WORST_LOCAL_ERROR):
    """NaN and infinities are where they belong, and a silent frame is exactly zero."""
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got), kind(exact))
    error, level = (each.nan_to_num(0, 0, 0).abs().amax(1) for each in (got - exact, exact))
    assert (error <= tolerance * level).all()


def disturbed(channels, length=170, dtype=FLOAT):
    """Each item has one kind of trouble. It starts at 12 places, which are all that a tile has, and at either end."""
    items = []
    for place in (0, *range(90, 102), length - 1):
        x = torch.randn(12, channels, length)
        x[0, 3, place], x[1, -1, place], x[2, 0, place], x[3, 5, place] = NAN, INF, -1e4, 1e12
        x[4, :, :place], x[5, :, place:], x[6, :, :place], x[6, :, place + 1 :] = 0, 0, 0, 0
        for item, gain in enumerate((7, 15, 100, 1e-3), 7):
            x[item, :, place:] *= gain
        x[11, :, :place] = 0
        x[11] *= 1e-30
        items.append(x)
    return torch.cat(items).to(dtype)


@pytest.mark.parametrize(
    ("taps", "dilation", "groups"),
    [(2, 1, 1), (3, 1, 1), (3, 9, 1), (4, 2, 1), (5, 1, 2), (7, 3, 1), (11, 1, 1), (13, 5, 1)],
)
def test_trouble_stays_within_the_taps(taps, dilation, groups):
    x, weight = disturbed(100 * groups), torch.randn(70 * groups, 100, taps)
    options = {"padding": ((taps - 1) * dilation, 0), "dilation": dilation, "groups": groups}
    got = with_winograd(lambda: sf.conv1d(x, sf.pack(weight), **options))
    assert_right_in_each_frame(got, conv1d(x.double(), weight.double(), **options))


@pytest.mark.parametrize(("taps", "stride", "padding"), [(4, 2, 1), (10, 5, 3), (7, 3, 0), (7, 1, 2)])
def test_trouble_stays_within_the_taps_of_each_phase(taps, stride, padding):
    x, weight = disturbed(128, length=110), torch.randn(128, 48, taps)
    got = with_winograd(lambda: sf.conv_transpose1d(x, sf.pack(weight), None, stride, padding))
    assert_right_in_each_frame(got, F.conv_transpose1d(x.double(), weight.double(), None, stride, padding))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_trouble_that_comes_from_a_prologue_or_the_padding(mode):
    x, weight = -torch.rand(1, 64, 3000), torch.randn(7, 64, 64).permute(1, 2, 0)
    x[..., 2:2000:97], x[..., 2500:] = 1, 1
    call = partial(sf.conv1d, weight=weight, padding=20, padding_mode=mode)
    got = with_winograd(lambda: call(x, prologue=torch.relu))
    assert_right_in_each_frame(got, call(x.relu().double(), weight=weight.double()))


def test_a_half_weight_is_read_again_in_its_own_dtype():
    x, weight = disturbed(64, dtype=BFLOAT), torch.randn(64, 64, 7).bfloat16()
    got = with_winograd(lambda: sf.conv1d(x, sf.pack(weight), epilogue=lambda y: y.float()))
    assert_right_in_each_frame(got, conv1d(x.double(), weight.double()))


@pytest.mark.parametrize(("level", "gain"), [(5e37, 1e-3), (5e37, 1e-30), (1e18, 1e18), (1e-3, 5e37)])
def test_what_only_the_transforms_would_overflow(level, gain):
    x, weight = torch.randn(1, 64, 100) * level, torch.randn(64, 64, 11) * gain
    got = with_winograd(lambda: sf.conv1d(x, sf.pack(weight)))
    assert_right_in_each_frame(got, conv1d(x.double(), weight.double()))


@pytest.mark.parametrize("gain", [1e-6, 0])
def test_a_loud_channel_that_counts_for_little_hides_no_trouble(gain):
    x, weight = disturbed(64)[4::12], torch.randn(64, 64, 7)
    x[:, 9], weight[:, 9] = 1000, weight[:, 9] * gain
    got = with_winograd(lambda: sf.conv1d(x, sf.pack(weight)))
    assert_right_in_each_frame(got, conv1d(x.double(), weight.double()))


@pytest.mark.parametrize("kind", ["nan", "inf", "causal mask", "diagonal"])
def test_a_weight_that_does_not_suit_winograd_is_multiplied_directly(kind):
    x, weight = torch.randn(2, 64, 3000), torch.randn(64, 64, 7)
    if kind == "causal mask":
        weight[..., 4:] = 0
    elif kind == "diagonal":
        weight *= torch.eye(64)[..., None]
    else:
        weight[3, 4, 5] = float(kind)
    with CPU.only():
        expected = sf.conv1d(x, weight)
    for each in (weight, sf.pack(weight)):
        got = with_winograd(partial(sf.conv1d, x, each))
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", [sf.conv1d, partial(sf.conv_transpose1d, stride=3)], ids=["conv", "transposed"])
def test_edges_and_scattered_zeros_leave_every_row_to_winograd(op):
    x, weight = torch.randn(1, 128, 101).relu(), torch.randn(128, 128, 7) * (torch.rand(128, 128, 7) < 0.5)
    got = with_winograd(lambda: op(x, sf.pack(weight), padding=3))
    kernel = BACKENDS["cpu"].bind(problem_of(lambda: op(x, sf.pack(weight), padding=3)))
    packed = kernel.pack([weight])
    # Only a row that is computed directly reads the original.
    (poisoned,) = kernel.run(x, [packed._replace(original=torch.full_like(weight, NAN))])
    assert packed.gains is not None
    assert torch.equal(poisoned, got)


def test_the_number_of_threads_changes_no_bit_of_the_direct_rows():
    x, weight = disturbed(64).transpose(0, 1).reshape(1, 64, -1), sf.pack(torch.randn(300, 64, 7))
    call = partial(with_winograd, lambda: sf.conv1d(x, weight).view(torch.int32))
    expected = call()
    try:
        torch.set_num_threads(3)
        assert torch.equal(call(), expected)
    finally:
        torch.set_num_threads(1)


@torch.no_grad()
def test_a_ragged_batch_and_a_stream():
    model = torch.nn.Conv1d(64, 64, 7, padding=3, bias=False)
    fast, x = sf.accelerate(model, torch.randn(1, 64, 50)), disturbed(64)[12:24]
    lengths = [88 + 2 * item for item in reversed(range(12))]
    with sf.record() as launches:
        batch, _ = fast(x, lengths=lengths)
        for item, length in enumerate(lengths):
            signal, stream = x[item : item + 1, :, :length], fast.stream()
            streamed = torch.cat([*map(stream.push, signal.split(23, -1)), stream.flush()], -1)
            for got in (batch[item : item + 1, :, :length], streamed):
                assert_right_in_each_frame(got, conv1d(signal.double(), model.weight.double(), padding=3))
    assert {launch.backend for launch in launches} == {"cpu"}


def test_a_plain_weight_is_transformed_only_for_a_long_input():
    weight = torch.randn(256, 256, 7)
    short, long = (scheme_of(lambda n=n: sf.conv1d(torch.empty(1, 256, n), weight)) for n in (20, 4000))
    assert (short, bool(long)) == (None, True)


def rounds_as_the_direct_path(call, weight):
    x = torch.randn(1, 96, 200)
    with sf.record() as launches:
        got = call(x)
    assert {launch.backend for launch in launches} == {"cpu"}
    with CPU.only():
        return torch.equal(got, sf.conv1d(x, weight))


def test_the_switch_holds_for_calls_that_are_remembered():
    weight = sf.pack(torch.randn(96, 96, 7))
    for is_on in (True, False, True, False):
        with sf.use_backend("cpu", winograd=is_on):
            assert rounds_as_the_direct_path(lambda x: sf.conv1d(x, weight), weight) != is_on


@pytest.mark.parametrize("backend", [None, "cpu"])
@torch.no_grad()
def test_the_switch_stays_with_an_accelerated_model(backend):
    model, example = torch.nn.Conv1d(96, 96, 7, bias=False), torch.randn(1, 96, 50)
    with sf.use_backend("cpu", winograd=False):
        direct = sf.accelerate(model, example, backend=backend)
    assert rounds_as_the_direct_path(direct, model.weight)
    direct.refresh()
    assert rounds_as_the_direct_path(direct, model.weight)
    assert not rounds_as_the_direct_path(sf.accelerate(model, example, backend=backend), model.weight)
