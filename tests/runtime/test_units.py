"""Residual units as one kernel: which pairs of convolutions are found, and that the kernel is right."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engines import assert_agrees, no_warnings
from harness import HOPPER
from runtime import claiming
from runtime.claiming import TARGETS, ComposingBackend, claimed
from runtime.networks import Layer, stage, unit
from torch import nn

from snakefuse import backends
from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda.units import ResidualUnit, claim_unit
from snakefuse.backends.hopper import HopperBackend, plan, tiles
from snakefuse.backends.hopper.units import ungrouped
from snakefuse.backends.hopper.variant import variant_of

pytestmark = no_warnings


@pytest.fixture(autouse=True)
def only_units(monkeypatch):
    """As in a stream's step, where no chain can take them."""
    for backend in (ComposingBackend, HopperBackend):
        monkeypatch.setattr(backend, "claims", (claim_unit,))


@pytest.fixture(params=TARGETS)
def on(request, monkeypatch):
    monkeypatch.setitem(backends.FORCEABLE, "reference", ComposingBackend())
    return request.param.or_skip()


def accelerated(on, model, units, *args, **options):
    return claiming.accelerated(on, model, ResidualUnit, units, *args, **options)


def check_every_use(on, model, units, precision="fp16"):
    claiming.check_every_use(accelerated(on, model, units, precision), model)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_units_in_a_row(on, precision):
    check_every_use(on, stage(96, unit(96), unit(96, dilation=3), unit(96, dilation=9)), 3, precision)


FOUND = {
    "depthwise": lambda: stage(128, unit(128, groups=128)),
    "grouped, with no bias": lambda: stage(64, unit(64, groups=4, bias=False)),
    "one tap twice": lambda: stage(192, unit(192, taps=1)),
    "a halo of several stages": lambda: stage(32, unit(32, taps=5, dilation=100)),
    "from another width": lambda: stage(
        128, nn.Conv1d(128, 96, 3, padding=1), nn.ELU(), nn.Conv1d(96, 96, 1), nn.ELU(), nn.Conv1d(96, 128, 1)
    ),
    "the skip is the input": lambda: stage(
        64, Layer(lambda x, a, b: x + b(F.relu(a(x))), nn.Conv1d(64, 64, 7, padding=3), nn.Conv1d(64, 64, 1))
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_other_units(on, name):
    check_every_use(on, FOUND[name](), 1)


def _pair(function, *, width=64, second=None, **options):
    return stage(
        width, Layer(function, nn.Conv1d(width, width, 3, padding=1, **options), second or nn.Conv1d(width, width, 1))
    )


NOT_FOUND = {
    "too wide": lambda: stage(256, unit(256)),
    "no tile's width": lambda: stage(40, unit(40)),
    "too deep to ungroup": lambda: stage(192, unit(192, groups=192)),
    "the first result is the skip": lambda: _pair(lambda x, a, b: (y := a(x).relu()) + b(y)),
    "the activation reads a signal": lambda: _pair(lambda x, a, b: b(a(x) * x)),
    "a long activation": lambda: _pair(lambda x, a, b: b(F.mish(a(x)))),
    "a strided first": lambda: _pair(lambda x, a, b: b(a(x)), stride=2),
    "a padded second": lambda: _pair(lambda x, a, b: b(F.pad(a(x), (0, 2)))),
    "a grouped second": lambda: _pair(lambda x, a, b: b(a(x)), second=nn.Conv1d(64, 64, 1, groups=2)),
}


@pytest.mark.parametrize("name", NOT_FOUND)
def test_pairs_that_stay_apart(on, name):
    model = NOT_FOUND[name]()
    assert_agrees(accelerated(on, model, 0), model, torch.randn(2, 8, 77, device=on.device))


def test_a_unit_saves_its_buffer(on):
    model = stage(64, unit(64, taps=3))
    fused = accelerated(on, model, 1, frames=512)._captured.runner.workspace.executable.storage.buffers
    with mock.patch.object(type(on.implementation), "claims", ()):
        apart = accelerated(on, model, 0, frames=512)._captured.runner.workspace.executable.storage.buffers
    assert len(fused) == len(apart) - 1


# The tiles whose registers hold a unit with a skip. Three warpgroups leave each fewer, so they take only the smallest.
ROOMY = [tile for tile in tiles.TILES if tile.part not in [(96, 3), (128, 2)]]
UNIT_TILES = [tile for tile in ROOMY if tile.warpgroups == 2 or (tile.blocks == 1 and tile.columns < 192)]


def two_units(width):
    return stage(width, unit(width, dilation=3), unit(width))


@pytest.mark.parametrize("width", sorted({part.columns for part in tiles.PARTS}))
def test_which_tiles_a_unit_may_take(on, width):
    found = set()
    for bound in claimed(accelerated(on, two_units(width), 2), ResidualUnit):
        work = lower(ungrouped(bound.problem))
        variant = variant_of(work, weight_is_snapshot=True)
        found.update(plan.candidates(variant, plan.layer_of(work, variant)))
    assert found == {tile for tile in UNIT_TILES if tile.columns == width}


@pytest.mark.gpu
@pytest.mark.parametrize("tile", UNIT_TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_each_tile(tile, monkeypatch):
    """With several tiles to a block, so that the rings wrap and the weights that stay are used again."""
    model, ladder, frames = two_units(tile.columns), tiles.ladder, 210 * tile.rows + 11

    def only(candidates, layer, processors):
        return (tile,) if layer.second_channels and tile in candidates else ladder(candidates, layer, processors)

    monkeypatch.setattr(plan.tiles, "ladder", only)
    fast = accelerated(HOPPER.or_skip(), model, 2)
    assert_agrees(fast, model, torch.randn(2, 8, frames, device="cuda"))
    assert tile in [bound.kernel.plan.tile for bound in claimed(fast, ResidualUnit, 2, frames)]
