"""A linear layer is folded into its neighbour where that is the same and saves work."""

import pytest
import torch
from engines import accelerate, assert_agrees, no_warnings, ops_of
from harness import REFERENCE
from torch import nn

pytestmark = no_warnings

# Each with how many convolutions are left of it.
CHAINS = {
    "through a wide middle": (lambda: [nn.Conv1d(8, 64, 1), nn.Conv1d(64, 8, 1), nn.Conv1d(8, 6, 1)], 1),
    "after a padded convolution": (lambda: [nn.Conv1d(8, 16, 3, 2, 2, 2), nn.Conv1d(16, 4, 1)], 1),
    "after an upsampler": (lambda: [nn.ConvTranspose1d(8, 16, 4, 2, 1), nn.Conv1d(16, 4, 1)], 1),
    "before one with no padding": (lambda: [nn.Conv1d(8, 16, 1), nn.Conv1d(16, 4, 3)], 1),
    "with no bias, before padding": (lambda: [nn.Conv1d(8, 16, 1, bias=False), nn.ConvTranspose1d(16, 4, 4, 2)], 1),
    "with a bias, before padding": (lambda: [nn.Conv1d(8, 16, 1), nn.Conv1d(16, 4, 3, padding=1)], 2),
    "with a bias, before an upsampler": (lambda: [nn.Conv1d(8, 16, 1), nn.ConvTranspose1d(16, 4, 4, 2)], 2),
    "through a narrow middle": (lambda: [nn.Conv1d(8, 2, 1), nn.Conv1d(2, 64, 1)], 2),
    "before a depthwise one": (lambda: [nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, groups=8)], 2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_folding(name):
    layers, left = CHAINS[name]
    model = nn.Sequential(*layers())
    fast = accelerate(REFERENCE, model, torch.randn(1, 8, 20), strict=True)
    assert sum(op.startswith("conv") for op in ops_of(fast)) == left
    assert_agrees(fast, model, torch.randn(2, 8, 33))
