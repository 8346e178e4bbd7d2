"""Several layers as one of hopper's kernels: which are found, and that it is right where it is likeliest not to be."""

import re

import pytest
import torch
import torch.nn.functional as F
from engines import assert_agrees, assert_close, no_warnings, seeded
from harness import HOPPER, IS_EXHAUSTIVE, REFERENCE, needs_nvrtc
from runtime.claiming import TARGETS, ComposingBackend, accelerated, assert_ragged_agrees, check_every_use, claimed
from runtime.networks import Layer, snake, stage, unit
from torch import nn

from snakefuse import backends
from snakefuse.backends import hopper
from snakefuse.backends.cuda import nvrtc
from snakefuse.backends.hopper.chain import source, tiles
from snakefuse.backends.hopper.chain.operator import Chain

pytestmark = no_warnings


@pytest.fixture(autouse=True)
def composing(monkeypatch):
    monkeypatch.setitem(backends.FORCEABLE, "reference", ComposingBackend())


@pytest.fixture(params=TARGETS)
def on(request):
    return request.param.or_skip()


def conv(width, taps, dilation=1, **options):
    return nn.Conv1d(width, width, taps, padding="same", dilation=dilation, **options)


def residual(*layers):
    return Layer(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def pair(width, taps=7, dilation=1):
    """HiFi-GAN's."""
    return residual(nn.LeakyReLU(0.1), conv(width, taps, dilation), nn.LeakyReLU(0.1), conv(width, taps))


def causal(width, taps, dilation=1):
    return nn.Sequential(
        nn.ConstantPad1d(((taps - 1) * dilation, 0), 0), nn.Conv1d(width, width, taps, dilation=dilation)
    )


def normed(width, taps=7, dilation=1):
    """Kokoro's."""
    halves = ([nn.InstanceNorm1d(width, affine=True), snake(width), conv(width, taps, each)] for each in (dilation, 1))
    return residual(*(layer for half in halves for layer in half))


def mean_of(*branches):
    return Layer(lambda x, *parts: sum(each(x) for each in parts) / len(parts), *branches)


FOUND = {
    "three branches": (lambda: stage(64, mean_of(*(pair(64, taps, 3) for taps in (3, 7, 11)))), 3),
    "units in a row": (lambda: stage(96, unit(96), unit(96, dilation=3), unit(96, dilation=9)), 3),
    "depthwise": (lambda: stage(128, unit(128, groups=128, dilation=3)), 1),
    "grouped, with no bias": (lambda: stage(64, unit(64, groups=4, bias=False)), 1),
    "padded channels": (lambda: stage(40, pair(40, 5)), 1),
    "one tap twice": (lambda: stage(192, unit(192, taps=1)), 1),
    "an unusual halo": (lambda: stage(32, pair(32, 3, 45)), 1),
    "causal, and the padding is no activation's zero": (
        lambda: stage(32, residual(nn.Sigmoid(), causal(32, 4, 2), nn.Sigmoid(), causal(32, 6))),
        1,
    ),
    "nothing between": (lambda: stage(64, residual(nn.ELU(), conv(64, 2, 2, bias=False), conv(64, 3, bias=False))), 1),
}


@pytest.mark.parametrize("name", FOUND)
def test_chains(on, name):
    build, count = FOUND[name]
    model = build()
    check_every_use(accelerated(on, model, Chain, count), model)


def test_in_bf16(on):
    model = stage(64, pair(64), unit(64))
    check_every_use(accelerated(on, model, Chain, 2, "bf16"), model)


def test_a_signal_is_stored_in_one_form(on):
    fast = accelerated(on, stage(96, unit(96), unit(96)), Chain, 2)
    assert [len(node.types) for node in fast._captured.runner.workspace.executable.graph.nodes if node.is_kernel] == [
        1
    ] * 5


@pytest.mark.parametrize(("width", "mean"), [(128, 0), (40, 300)])
def test_a_norm_goes_with_the_convolutions_around_it(on, width, mean):
    model = stage(width, normed(width, dilation=3), normed(width))
    for block in model[1:3]:
        nn.init.constant_(block.parts[0][2].bias, mean)
    fast = accelerated(on, model, Chain, 4)
    assert [each.problem.operation.measured is not None for each in claimed(fast, Chain)] == [True, True, True, False]
    assert [launch.op for launch in fast.report().launches].count("moments") == 1
    check_every_use(fast, model, streams=False)


def test_moments_stay_apart_if_their_signal_is_read_before_them(on):
    def fork(x, first, aside):
        y = first(F.instance_norm(x).sin())
        return aside(y.relu()) + F.instance_norm(y)

    model = stage(64, Layer(fork, conv(64, 3), conv(64, 3, groups=2)))
    fast = accelerated(on, model, Chain, 1)
    assert claimed(fast, Chain)[0].problem.operation.measured is None
    check_every_use(fast, model, streams=False)


NOT_FOUND = {
    "too wide": lambda: stage(256, pair(256, 3)),
    "too many weights": lambda: stage(192, pair(192, 11)),
    "mostly halo": lambda: stage(64, pair(64, 7, 150)),
    "groups of several bands": lambda: stage(128, unit(128, groups=2)),
    "the activation reads a signal": lambda: stage(
        64,
        Layer(
            lambda x, gate, a, b: x + b(a(gate(x).sigmoid() * x).relu()),
            conv(64, 1, groups=2),
            conv(64, 3),
            conv(64, 3),
        ),
    ),
    "a long activation": lambda: stage(64, residual(nn.Mish(), conv(64, 3), nn.ReLU(), conv(64, 3))),
}


@pytest.mark.parametrize("name", NOT_FOUND)
def test_layers_that_stay_apart(on, name):
    model = NOT_FOUND[name]()
    assert_agrees(accelerated(on, model, Chain, 0), model, torch.randn(2, 8, 77, device=on.device))


def test_nan_reaches_what_it_reaches_in_torch_and_no_other_item(on):
    model = stage(64, pair(64, 5, 3), unit(64, dilation=9))
    fast, x = accelerated(on, model, Chain, 2, "bf16"), torch.randn(3, 8, 700, device=on.device)
    x[1, 2, [0, 350, -1]] = torch.nan
    with torch.backends.cudnn.flags(enabled=False):
        got, expected = fast(x), seeded(model, x)
    assert torch.equal(got.isnan(), expected.isnan())
    assert 0.1 < expected[1].isnan().float().mean() < 0.5
    assert_close(got.nan_to_num(), expected.nan_to_num(), "bf16")


# Between them they have every block count, weights that stay and that do not, and tiles with phases.
LAYERS = {
    "32": lambda: stage(32, pair(32, 11, 5)),
    "64": lambda: stage(64, pair(64, 11)),
    "96": lambda: stage(96, unit(96, dilation=9)),
    "128": lambda: stage(128, pair(128, 3, 5), pair(128, 3, 5)),
    "128, depthwise": lambda: stage(128, unit(128, dilation=3, groups=128)),
    "128, normed": lambda: stage(128, normed(128, 7, 3)),
    "192": lambda: stage(192, unit(192, dilation=3)),
}


def chains_of(on, name):
    model = LAYERS[name]()
    fast = accelerated(on, model, Chain, 2 if name in ("128", "128, normed") else 1)
    problem = claimed(fast, Chain)[0].problem
    variant = source.variant_of(problem.operation, problem)
    return model, problem, variant, source.layers_of(problem.operation, problem, variant)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_each_tile_around_its_edges(name, monkeypatch):
    """And with an item so long that the ring wraps, and that the last round leaves some warpgroups idle."""
    on, pick = HOPPER.or_skip(), tiles.pick
    model, _, _, layers = chains_of(on, name)
    options = tiles.candidates(layers)
    assert len(options) > 2
    for tile in (each for each in options if IS_EXHAUSTIVE or each.warpgroups > 1):
        monkeypatch.setattr(tiles, "pick", lambda it, *size, tile=tile: tile if it == layers else pick(it, *size))
        fast, span = accelerated(on, model, Chain, 2 if name in ("128", "128, normed") else 1), tile.rows * tile.phases
        lengths = [3 * span + 1, 9, span - 1, span, span + 1, span + layers.halos[0] // 2, 2 * span - 2]
        assert_ragged_agrees(fast, model, torch.randn(len(lengths), 8, lengths[0], device="cuda"), lengths)
        frames = (132 * tile.warpgroups + 77) * tile.rows + 11
        assert_agrees(fast, model, torch.randn(2, 8, frames, device="cuda"))
        tiling = claimed(fast, Chain, 2, frames)[0].kernel.tiling
        assert tiling.startswith(f"{tile.warpgroups} warpgroups of {64 * tile.blocks} rows")


@needs_nvrtc
@pytest.mark.parametrize("name", LAYERS)
def test_no_spills(name):
    """Unless all is asked for, of the kernel with the most accumulators."""
    _, _, variant, layers = chains_of(REFERENCE, name)
    forms = sorted({tile.form for tile in tiles.candidates(layers)})
    for form in forms if IS_EXHAUSTIVE else forms[-1:]:
        log = nvrtc.compile_now(source.chain_source(variant, layers, *form), "sm_90a").log
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
        assert not re.search("warning|serialized|ignored", log)


def test_every_length_takes_a_kernel_of_the_first_call():
    fast = accelerated(REFERENCE, LAYERS["64"](), Chain, 1)
    problems = [claimed(fast, Chain, 1, frames)[0].problem for frames in (5, 333, 20_000, 300_000)]
    assert len({frozenset(hopper.sources_of(each, 132)) for each in problems}) == 1
    assert len({hopper.sources_of(each, 132)[0] for each in problems}) > 1
