"""A model's last convolution, on its own kernel. With no GPU it is emulated."""

import pytest
import torch
from engines import accelerate, assert_agrees, no_warnings, snr
from harness import CUDA_BACKENDS
from runtime.claiming import assert_ragged_agrees
from runtime.networks import Layer
from torch import nn

from snakefuse.backends.cuda.narrow import NarrowKernel
from snakefuse.ir.length import Size

pytestmark = no_warnings

LAST = {
    "mono": lambda: nn.Sequential(nn.Conv1d(40, 1, 7, padding=3), nn.Tanh()),
    "stereo, causal and dilated": lambda: nn.Sequential(nn.ConstantPad1d((18, 0), 0), nn.Conv1d(40, 2, 7, dilation=3)),
    "with a skip": lambda: Layer(lambda x, last: last(x) + x[:, :1], nn.Conv1d(40, 1, 3, padding=1, bias=False)),
}


@pytest.mark.parametrize("on", CUDA_BACKENDS)
@pytest.mark.parametrize("name", LAST)
def test_around_its_tiles_edges(on, name):
    on, model = on.or_skip(), nn.Sequential(nn.Conv1d(8, 40, 3, padding=1), nn.ELU(), LAST[name]())
    fast = accelerate(on, model, torch.randn(1, 8, 30), precision="fp16")
    (nodes,) = fast._captured.runner.workspace.binding(Size(1, 30)).stages
    assert isinstance(nodes[-1].bound.kernel, NarrowKernel)

    kept = 256 - {"mono": 6, "with a skip": 2}.get(name, 18)
    lengths = [2 * kept + 1, 2, kept - 1, kept, kept + 1]
    assert_ragged_agrees(fast, model, torch.randn(len(lengths), 8, lengths[0], device=on.device), lengths)
    assert_agrees(fast, model, torch.randn(2, 8, 256, device=on.device))


@pytest.mark.parametrize("on", CUDA_BACKENDS)
def test_its_weight_is_not_rounded(on):
    on, model = on.or_skip(), nn.Conv1d(40, 1, 7, padding=3)
    x = torch.randn(1, 40, 100, device=on.device).half().float()
    got = accelerate(on, model, x, precision="fp16")(x)
    assert snr(got, model.double()(x.double())) > 95
