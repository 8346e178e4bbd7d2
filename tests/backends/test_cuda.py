"""The portable kernel's tiles: how they are picked, and that each one is right. With no GPU they are emulated."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    BFLOAT,
    CUDA_BACKENDS,
    FLOAT,
    HALF,
    IS_EXHAUSTIVE,
    check,
    conv1d,
    problem_of,
    snake,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import problems

import snakefuse as sf
from snakefuse.backends import cuda
from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda import conv, tiles
from snakefuse.backends.cuda.gpu import SHARED_KIB, Chip
from snakefuse.ops import dispatch


@pytest.mark.parametrize("name", ["snake", "residual", "transposed", "prologue", "matmul"])
def test_every_length_takes_a_kernel_of_the_first_call(name):
    chip, at_each_length = Chip(86, 68), [problems(length=length)[name] for length in (16, 17, 333, 4096, 99_999)]
    assert len({frozenset(cuda.sources_of(each, chip)) for each in at_each_length}) == 1
    assert len({conv.plan_conv(each, chip).choice.tile for each in at_each_length}) > 1


@settings(max_examples=100)
@given(
    *(st.integers(5, 2000), st.integers(3, 2000), st.integers(1, 40), st.integers(1, 40), st.integers(1, 10**5)),
    *(st.integers(1, 3), st.sampled_from([*SHARED_KIB])),
)
def test_any_layer_fits_shared_memory(channels, columns, taps, dilation, length, batch, architecture):
    x = torch.empty(batch, length + taps * dilation, channels + -channels % 8, dtype=HALF)[..., :channels].mT
    weight, activation = (
        torch.empty(columns, channels, taps, dtype=HALF),
        sf.FusedActivation.snake(torch.empty(columns)),
    )
    problem, chip = (
        problem_of(lambda: sf.conv1d(x, weight, dilation=dilation, epilogue=activation)),
        Chip(architecture, 40),
    )
    plan = conv.plan_conv(problem._replace(is_step=True), chip)
    tile, _, layout, resident = plan.choice
    assert resident * (layout.size + 1024 * (architecture >= 80)) <= SHARED_KIB[architecture] * 1024
    assert layout.staged_rows >= tile.rows + plan.layer.halo
    assert layout.weights_offset % 512 == layout.team_bytes % 512 == 0  # or the swizzle would differ


def check_tiles(on, kind, dtype, wanted, monkeypatch):
    """With ragged rows, columns and channels, and enough chunks for both rings to wrap. Returns the tiles."""
    x, weight, bias = on.layer(
        *((104, 136, 3) if on.is_emulated else (328, 216, 5)), 150 if on.is_emulated else 1111, dtype=dtype
    )
    x = sf.channels_last(x[:1].repeat(9, 1, 1)[..., :23].normal_()) if kind == "shared" else x
    alpha, matrix = on.randn(len(bias), dtype=dtype).abs() + 0.5, weight[..., 0].contiguous()
    ours, formula = {
        "conv": (
            lambda: sf.conv1d(x, weight, bias, padding=6, dilation=3, epilogue=lambda y: sf.snake(y, alpha)),
            lambda x, w, b, a: snake(F.conv1d(x, w, b, padding=6, dilation=3), a[:, None]),
        ),
        "shared": (lambda: sf.conv1d(x, weight, bias, padding=1), lambda x, w, b, a: F.conv1d(x, w, b, padding=1)),
        "prologue": (
            lambda: sf.conv1d(x, weight, None, 2, 4, padding_mode="reflect", prologue=F.relu),
            lambda x, w, b, a: conv1d(F.relu(x), w, None, 2, 4, padding_mode="reflect"),
        ),
        "transposed": (
            lambda: sf.conv_transpose1d(x, weight.transpose(0, 1), None, 2, 1, epilogue=lambda y: (y, y.sum(-1))),
            lambda x, w, b, a: (y := F.conv_transpose1d(x, w.transpose(0, 1), None, 2, 1), y.sum(-1)),
        ),
        "linear": (lambda: sf.linear(x.mT, matrix, bias), lambda x, w, b, a: F.linear(x.mT, w[..., 0], b)),
    }[kind]

    problem, gpu = problem_of(ours), on.implementation.gpu_of(x.device)
    options = tiles.choices(conv.plan_conv(problem, gpu.chip).layer, conv.shared_rows(lower(problem)), gpu.chip)
    usable = wanted([each for each in options if each.shares_tiles == (kind == "shared")])
    for choice in usable:
        monkeypatch.setattr(tiles, "pick", lambda *arguments, choice=choice: choice)
        monkeypatch.setattr(tiles, "ladder", lambda *arguments, choice=choice: (choice.tile,))
        monkeypatch.setattr(dispatch, "bound_calls", {})
        with on.only():
            got = ours()
        assert {each.bound.kernel.plan.choice for each in dispatch.bound_calls.values()} == {choice}
        check(got, formula, x, weight, bias, alpha)
    return usable


KINDS = ["conv", "shared", "prologue", "transposed", "linear"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", CUDA_BACKENDS)
def test_each_tile(target, kind, monkeypatch):
    """Unless all is asked for, the kinds share out the tiles, and the emulator takes only a few."""
    on = target.or_skip()
    apart = 1 if IS_EXHAUSTIVE and not on.is_emulated else len(KINDS) * (3 if on.is_spared else 1)
    assert check_tiles(on, kind, HALF, lambda options: options[KINDS.index(kind) % apart :: apart], monkeypatch)


@pytest.mark.parametrize("dtype", [BFLOAT, FLOAT])
@pytest.mark.parametrize("target", CUDA_BACKENDS)
def test_other_numbers(target, dtype, monkeypatch):
    assert check_tiles(target.or_skip(), "conv", dtype, lambda options: options[-1:], monkeypatch)
