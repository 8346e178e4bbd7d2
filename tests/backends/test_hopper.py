"""The Hopper kernel's tiles: how they are picked, and that each one is right."""

import pytest
import torch
import torch.nn.functional as F
from harness import HOPPER, check, conv1d, problem_of, snake
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import problems

import snakefuse as sf
from snakefuse.backends.contraction import lower
from snakefuse.backends.hopper import memory, plan, source, tiles
from snakefuse.ops import dispatch


@pytest.fixture(scope="module")
def at_each_length():
    return [problems(length=length) for length in (16, 17, 333, 4096, 99_999)]


@pytest.mark.parametrize("name", ["snake", "residual", "transposed", "prologue", "matmul"])
def test_every_length_takes_a_kernel_of_the_first_call(name, at_each_length):
    plans = [plan.make_plan(lower(each[name]), True, 132) for each in at_each_length]
    compiled = {source.conv_source(plans[0].variant, part) for part in plans[0].ladder}
    assert {source.conv_source(each.variant, each.tile.part) for each in plans} <= compiled
    assert len({each.tile for each in plans}) > 1


def test_a_new_constant_is_not_a_new_kernel():
    x, weight = torch.empty(8, 8, dtype=torch.half), torch.empty(8, 8, dtype=torch.half)
    works = [lower(problem_of(lambda gain=gain: sf.matmul(x, weight, lambda y: y * gain))) for gain in (0.3, 7.0)]
    first, second = (plan.make_plan(work, False, 132) for work in works)
    assert first.variant == second.variant
    assert works[0].constants != works[1].constants


@settings(max_examples=200)
@given(st.integers(5, 2000), st.integers(3, 2000), st.integers(1, 40), st.integers(1, 40), st.integers(1, 10**6))
def test_any_layer_fits_shared_memory(channels, columns, taps, dilation, length):
    x = torch.empty(1, length + taps * dilation, channels + -channels % 8, dtype=torch.half)[..., :channels].mT
    weight = torch.empty(columns, channels, taps, dtype=torch.half)
    activation = sf.FusedActivation.snake(torch.empty(columns))
    chosen = plan.make_plan(
        lower(problem_of(lambda: sf.conv1d(x, weight, dilation=dilation, epilogue=activation))), True, 114
    )
    layout = chosen.memory
    assert layout.size <= memory.SHARED_BYTES
    assert layout.inputs.stage_bytes % 1024 == layout.weights.offset % 1024 == layout.weights.stage_bytes % 1024 == 0
    reach = (max(run.length for run in chosen.runs[0]) - 1) * dilation
    assert chosen.tile.rows + reach <= layout.boxes * layout.box_rows
    assert layout.box_rows <= 256
    if layout.weights_stay:
        chunks = -(-channels // chosen.variant.chunk)
        assert chosen.column_tiles == 1
        assert layout.weights.stages == chunks * -(-taps // layout.taps_per_stage) >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("part", tiles.PARTS, ids=lambda part: f"{part.columns}x{part.blocks}")
@pytest.mark.parametrize("kind", ["conv", "prologue", "transposed", "matmul", "linear"])
def test_each_tile(part, kind, monkeypatch):
    """With ragged rows, columns and channels, and several tiles to a block, so that both rings wrap."""
    on = HOPPER.or_skip()
    x, weight, bias = on.layer(200, 216, 5, length=4200 * part.blocks + 11)
    alpha, matrix = on.randn(216).abs() + 0.5, weight[..., 0].contiguous()
    up, by_channel = weight.transpose(0, 1), matrix.T.contiguous()
    ours, formula = {
        "conv": (
            lambda: sf.conv1d(x, weight, bias, padding=6, dilation=3, epilogue=lambda y: sf.snake(y, alpha)),
            lambda x, w, b, a: snake(F.conv1d(x, w, b, padding=6, dilation=3), a[:, None]),
        ),
        "prologue": (
            lambda: sf.conv1d(x, weight, None, 2, 4, padding_mode="reflect", prologue=F.relu),
            lambda x, w, b, a: conv1d(F.relu(x), w, None, 2, 4, padding_mode="reflect"),
        ),
        "transposed": (
            lambda: sf.conv_transpose1d(x, up, None, 3, 1, epilogue=lambda y: (y, y.sum(-1))),
            lambda x, w, b, a: (y := F.conv_transpose1d(x, w.transpose(0, 1), None, 3, 1), y.sum(-1)),
        ),
        "matmul": (lambda: sf.matmul(x.mT, by_channel), lambda x, w, b, a: x.mT @ w[..., 0].T),
        "linear": (lambda: sf.linear(x.mT, matrix, bias), lambda x, w, b, a: F.linear(x.mT, w[..., 0], b)),
    }[kind]

    problem = problem_of(ours)
    variant = plan.variant_of(lower(problem), weight_is_snapshot=False)
    usable = [tile for tile in plan.candidates(variant, plan.layer_of(lower(problem), variant)) if tile.part == part]
    if not usable:
        pytest.skip("this part has no room for this epilogue")
    for tile in usable:
        monkeypatch.setattr(tiles, "ladder", lambda *arguments, tile=tile: (tile,))
        monkeypatch.setattr(dispatch, "bound_calls", {})
        with on.only():
            got = ours()
        assert {each.bound.kernel.plan.tile for each in dispatch.bound_calls.values()} == {tile}
        check(got, formula, x, weight, bias, alpha)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "taps"), [(24, 11), (48, 3), (96, 7), (128, 2)])
def test_weights_that_stay_in_shared_memory(channels, taps, monkeypatch):
    on = HOPPER.or_skip()
    x, weight, bias = on.layer(channels, channels, taps, length=150_001)
    monkeypatch.setattr(dispatch, "bound_calls", {})
    with on.only():
        got = sf.conv1d(x, weight, bias, dilation=3, epilogue=F.relu)
    assert [each.bound.kernel.plan.memory.weights_stay for each in dispatch.bound_calls.values()] == [True]
    check(got, lambda x, w, b: F.relu(F.conv1d(x, w, b, dilation=3)), x, weight, bias)


@pytest.mark.gpu
def test_the_largest_epilogue():
    on = HOPPER.or_skip()
    x, weight, bias = on.layer()
    operands = [on.randn(*((24, 1) if index % 2 else (2, 24, 38)), scale=0.1) for index in range(16)]

    def epilogue(y, *operands):
        outputs = []
        for step in range(112):
            y = torch.sin(y + operands[step % 16])
            outputs.append(y)
        return tuple(outputs[-8:])

    with on.only():
        got = sf.conv1d(x, weight, bias, epilogue=lambda y: epilogue(y, *operands))
    check(got, lambda x, w, b, *rest: epilogue(F.conv1d(x, w, b), *rest), x, weight, bias, *operands)
