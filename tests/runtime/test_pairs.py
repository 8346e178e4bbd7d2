"""Two convolutions as one kernel of the `cuda` back end, where a tile's edge or an item's end could go wrong."""

import pytest
import torch
import torch.nn.functional as F
from engines import assert_agrees, assert_close, no_warnings, poison, seeded
from harness import CUDA_BACKENDS, EMULATED, SM_75
from runtime.networks import Layer, snake, stage, unit
from torch import nn

import snakefuse as sf
from snakefuse.backends.cuda import tiles

pytestmark = no_warnings


def pair(width, taps, dilation=1, second_dilation=1, left=None):
    """As in HiFi-GAN. `left` is the second convolution's padding there, if that is not the same on both sides."""
    reach = (taps - 1) * second_dilation
    sides = (reach // 2, reach - reach // 2) if left is None else (left, reach - left)
    first = nn.Conv1d(width, width, taps, padding="same", dilation=dilation)
    second = nn.Conv1d(width, width, taps, dilation=second_dilation)
    return Layer(lambda x, a, f, b: x + b(F.pad(f(a(F.leaky_relu(x))), sides)), first, snake(width), second)


MODELS = {
    "one tap": lambda: stage(96, unit(96, dilation=3)),
    "as in HiFi-GAN": lambda: stage(64, pair(64, 11, 5)),
    "causal": lambda: stage(32, pair(32, 3, second_dilation=9, left=18)),
    "wide": lambda: stage(128, pair(128, 3)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", CUDA_BACKENDS)
def test_each_tile_at_its_edges(target, name, monkeypatch):
    on, model = target.or_skip(is_heavy=(name, target) != ("as in HiFi-GAN", EMULATED)), MODELS[name]()
    if name in ("wide", "one tap") and on.options == SM_75.options:
        pytest.skip("its shared memory holds no such unit")
    model.to(on.device)
    ladder, unit_tiles = tiles.ladder, []

    def noting(layer, chip):
        unit_tiles.extend(
            each.tile for each in tiles.choices(layer, 0, chip) if layer.second_taps and each.tile not in unit_tiles
        )
        return (unit_tiles[number],) if layer.second_taps else ladder(layer, chip)

    monkeypatch.setattr(tiles, "ladder", noting)
    monkeypatch.setattr(tiles, "_on_the_ladder", tiles._on_the_ladder.__wrapped__)
    number = 0
    while number < (1 if on.is_spared else max(1, len(unit_tiles))):
        with on.forced():
            fast = sf.accelerate(model, torch.randn(1, 8, 20, device=on.device), precision="fp16")
        report = fast.report()
        assert [
            each.backend for each, line in zip(report.launches, report.fused, strict=True) if "; then " in line
        ] == ["cuda"]

        rows = unit_tiles[number].rows
        lengths = [2 * rows, 1, 4, *range(rows - 19, rows + 2, 5 if on.is_spared else 1)]
        x = torch.randn(len(lengths), 8, 2 * rows, device=on.device)
        for item, length in enumerate(lengths):
            x[item, :, length:] = torch.nan
        poison(fast)
        audio, _ = fast(x, lengths=lengths)
        for item, length in enumerate(lengths):
            assert_close(audio[item, None, :, :length], seeded(model, x[item, None, :, :length]), "fp16")
        assert_agrees(fast, model, x[:3, :, :1].repeat(3, 1, 7).normal_())  # items that may share tiles
        number += 1
