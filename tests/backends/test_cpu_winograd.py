"""Winograd's own bounds, which docs/cpu.md states, and the switch that turns it off."""

import pytest
import torch
import torch.nn.functional as F
from harness import BFLOAT, CPU, FLOAT, HALF, check, conv1d, problem_of

import snakefuse as sf
from snakefuse.backends import BACKENDS
from snakefuse.backends.cpu import winograd

WORST_ERROR = 2e-5  # of the largest output
NAN_REACH = 10  # steps of the dilation, past the outputs that the taps reach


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


@pytest.mark.parametrize(("taps", "stride", "padding"), [(4, 2, 1), (10, 5, 3), (16, 8, 4), (7, 3, 0), (7, 1, 2)])
def test_transposed(taps, stride, padding):
    x, weight = torch.randn(2, 192, 211), torch.randn(192, 96, taps)
    got = with_winograd(lambda: sf.conv_transpose1d(x, sf.pack(weight), None, stride, padding))
    exact = F.conv_transpose1d(x.double(), weight.double(), None, stride, padding)
    assert (got - exact).abs().max() <= WORST_ERROR * exact.abs().max()


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_half_types_meet_the_shared_bound(dtype):
    x, weight, bias = CPU.layer(96, 96, 11, 300, dtype=dtype)
    check(with_winograd(lambda: sf.conv1d(x, sf.pack(weight), bias)), conv1d, x, weight, bias)


@pytest.mark.parametrize("taps", [3, 7, 11, 13])
@pytest.mark.parametrize("dilation", [1, 3])
def test_how_far_a_nan_reaches(taps, dilation):
    x, weight, _ = CPU.layer(96, 96, taps, 300, batch=13, dtype=FLOAT)
    for item in range(12):
        x[item, 5, 150 + item] = torch.nan
    spoiled = with_winograd(lambda: sf.conv1d(x, sf.pack(weight), dilation=dilation)).isnan().any(1)
    touched = conv1d(x, weight, dilation=dilation).isnan().any(1)
    allowed = conv1d(touched[:, None].float(), torch.ones(1, 1, 2 * NAN_REACH + 1), padding="same", dilation=dilation)
    assert spoiled[touched].all()
    assert not spoiled[allowed[:, 0] == 0].any()


def test_a_plain_weight_is_transformed_only_for_a_long_input():
    weight = torch.randn(256, 256, 7)
    short, long = (scheme_of(lambda n=n: sf.conv1d(torch.empty(1, 256, n), weight)) for n in (20, 4000))
    assert (short, bool(long)) == (None, True)


def spoils_only_what_it_touches(call):
    x = torch.randn(1, 96, 200)
    x[..., 101] = torch.nan
    with sf.record() as launches:
        spoiled = call(x).isnan().any(1).sum()
    assert {launch.backend for launch in launches} == {"cpu"}
    return spoiled == 7


def test_the_switch_holds_for_calls_that_are_remembered():
    weight = sf.pack(torch.randn(96, 96, 7))
    for is_on in (True, False, True, False):
        with sf.use_backend("cpu", winograd=is_on):
            assert spoils_only_what_it_touches(lambda x: sf.conv1d(x, weight)) != is_on


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_the_switch_stays_with_an_accelerated_model(backend):
    model, example = torch.nn.Conv1d(96, 96, 7), torch.randn(1, 96, 50)
    with sf.use_backend("cpu", winograd=False):
        direct = sf.accelerate(model, example, backend=backend)
    assert spoils_only_what_it_touches(direct)
    direct.refresh()
    assert spoils_only_what_it_touches(direct)
    assert not spoils_only_what_it_touches(sf.accelerate(model, example, backend=backend))
