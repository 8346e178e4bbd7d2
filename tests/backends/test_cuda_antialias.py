"""The anti-aliased activation on tensor cores, which accelerated models take."""

import pytest
import torch
import torch.nn.functional as F
from harness import BFLOAT, CUDA, FLOAT, HALF, problem_of
from hypothesis import given, settings
from hypothesis import strategies as st

import snakefuse as sf
from snakefuse.backends import cuda
from snakefuse.backends.cuda import antialias
from snakefuse.backends.cuda.gpu import Chip
from snakefuse.backends.protocol import Ragged

UNTOUCHED = 7.0


def ragged_problem(x, activation=torch.sin, **options):
    return problem_of(lambda: sf.antialias(x, activation, **options))._replace(is_ragged=True)


def signal(batch, channels, length, dtype=HALF):
    return torch.empty(batch, length, channels, dtype=dtype).mT


def run(x, activation, operands, lengths, extent):
    """Each item's result, once what lies past it has been checked."""
    problem, backend = ragged_problem(x, activation), CUDA.or_skip().implementation
    assert backend.declines(problem) is None
    for item, length in enumerate(lengths):
        x[item, :, length:] = torch.nan
    table, y = torch.tensor([extent, *lengths], dtype=torch.int32, device="cuda"), torch.full_like(x, UNTOUCHED)
    backend.bind(problem).run(x, operands, Ragged([y], table, table))
    assert (y[..., extent:] == UNTOUCHED).all()
    assert not any(y[item, :, length:extent].any() for item, length in enumerate(lengths))
    return [y[item : item + 1, :, :length] for item, length in enumerate(lengths)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize(
    ("channels", "capacity", "lengths"),
    [
        (8, 12, [1, 2, 3, 4, 5, 6, 7, 11]),
        (24, 60_000, [50_001]),
        (768, 900, [777, 31, 890]),
        (200, 40_000, [39_990, 20_011, 9]),  # several waves
    ],
)
def test_it_rounds_once(channels, capacity, lengths, dtype):
    x = sf.channels_last(CUDA.randn(len(lengths), channels, capacity, dtype=dtype, scale=3))
    alpha, gain = torch.rand(channels, 1, device="cuda") + 0.5, torch.rand(len(lengths), channels, 1, device="cuda")

    def snake(gain):
        return lambda v: v + torch.sin(v * alpha) ** 2 * gain

    for item, got in enumerate(run(x, snake(gain), [alpha, gain], lengths, max(lengths) + 1)):
        expected = sf.antialias(x[item : item + 1, :, : lengths[item]].double(), snake(gain[item]))
        # Beside the last rounding, only an error 200 times smaller than a second one would add.
        epsilon = torch.finfo(dtype).eps
        assert ((got - expected).abs() <= epsilon / 2 * (expected.abs() + expected.abs().max() / 200)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [F.silu, torch.tanh, lambda v: torch.where(v > 0, v, 0.0)])
def test_what_is_not_finite_reaches_only_as_far_as_the_filters(activation):
    x = sf.channels_last(CUDA.randn(1, 16, 30_000))
    x[0, 3, [0, 1000, 29_999]], x[0, 9, 2013] = torch.nan, torch.inf
    (got,) = run(x, activation, [], [30_000], 30_000)
    with sf.use_backend("reference"):
        expected = sf.antialias(x.cpu().double(), activation)
    assert torch.equal(got.isfinite().cpu(), expected.isfinite())
    assert (got.cpu() - expected).nan_to_num(0, 0, 0).abs().max() < 3e-3


@pytest.mark.gpu
def test_only_the_result_has_to_fit_fp16():
    def loud(v):
        return v * v * 85_000  # 66,800 at the pulse, which the second filter brings down to 60,500

    x = sf.channels_last(CUDA.tensor([[[0.0] * 200 + [1.0] + [0.0] * 199] * 8]))
    (got,) = run(x, loud, [], [400], 400)
    torch.testing.assert_close(got.double(), sf.antialias(x.double(), loud), rtol=1e-3, atol=1e-3)


@settings(max_examples=200)
@given(st.integers(1, 300), st.integers(1, 200), st.integers(2, 10**4), st.sampled_from([1, 114, 132]))
def test_the_grid_holds_every_run_and_no_run_is_too_long(batch, octets, length, processors):
    example = ragged_problem(signal(2, 8, 2))
    info = example.x._replace(shape=(batch, 8 * octets, length), strides=(8 * octets * length, 1, 8 * octets))
    problem = example._replace(x=info, outputs=(info,))
    plan = antialias.plan_antialias(problem.operation, problem, Chip(90, processors))
    ((_, grid),), (*_, runs, edge_blocks) = plan.launches, plan.numbers
    assert edge_blocks * antialias.THREADS >= batch * 8 * octets * 6
    assert (grid.blocks - edge_blocks) * antialias.THREADS >= 4 * batch * octets * runs
    assert length <= 123 * runs


@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        (lambda: ragged_problem(signal(1, 16, 9)), "antialias"),
        (lambda: ragged_problem(signal(1, 16, 9), ratio=3), "resample"),
        (lambda: ragged_problem(signal(1, 16, 9), up_filter=torch.ones(12)), "resample"),
        (lambda: ragged_problem(signal(1, 16, 9, FLOAT)), "resample"),
        (lambda: ragged_problem(signal(1, 12, 9)), "resample"),
        (lambda: ragged_problem(signal(1, 16, 9), F.mish), "resample"),
    ],
)
def test_what_runs_on_tensor_cores(problem, kernel):
    assert [each.kernel for each in cuda.sources_of(problem(), Chip(86, 68))] == [kernel]
