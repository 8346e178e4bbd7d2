"""A gated layer's two products as one kernel. With no GPU it is emulated."""

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, no_warnings
from harness import CUDA_BACKENDS, GPU_BACKENDS
from runtime.claiming import assert_ragged_agrees, check_every_use, claimed
from runtime.networks import Layer
from torch import nn

from snakefuse.backends.cuda.gates import GatedProduct

pytestmark = no_warnings
TARGETS = [CUDA_BACKENDS[0], *GPU_BACKENDS[:2]]


def gated(function, width=72, bias=False):
    products = (nn.Conv1d(40, width, 1, bias=bias) for _ in range(2))
    layer = Layer(lambda x, gate, up: function(gate(x), up(x)), *products)
    return nn.Sequential(nn.Conv1d(8, 40, 3, padding=1), nn.ELU(), layer, nn.Conv1d(width, 8, 3, padding=1))


@pytest.mark.parametrize("on", TARGETS)
def test_swiglu(on):
    on, model = on.or_skip(), gated(lambda gate, up: F.silu(gate) * up)
    fast = accelerate(on, model, torch.randn(1, 8, 30), precision="fp16")
    (bound,) = claimed(fast, GatedProduct)
    assert bound.launch.backend == on.backend
    if on.device == "cuda":
        check_every_use(fast, model)
    assert_ragged_agrees(fast, model, torch.randn(3, 8, 40, device=on.device), [40, 1, 17])

    x = torch.randn(1, 40, 9).half()
    (composed,) = bound.problem.operation.compose(x, [each.weight.detach().cpu() for each in model[2].parts][::-1])
    torch.testing.assert_close(composed.float(), model[2].cpu()(x.float()).detach(), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("on", TARGETS)
@pytest.mark.parametrize(
    ("model", "is_joined"),
    [
        pytest.param(lambda: gated(lambda gate, up: F.leaky_relu(gate, 0.3) * up.tanh() * 1.5), True, id="constants"),
        pytest.param(lambda: gated(lambda gate, up: gate.sigmoid() + up), False, id="not zero past the end"),
        pytest.param(lambda: gated(lambda gate, up: F.silu(gate) * up, bias=True), False, id="biases"),
    ],
)
def test_other_gates(on, model, is_joined):
    on, model = on.or_skip(is_heavy=not is_joined), model()
    fast = accelerate(on, model, torch.randn(1, 8, 30), precision="fp16")
    assert len(claimed(fast, GatedProduct)) == is_joined
    assert_agrees(fast, model, torch.randn(2, 8, 21, device=on.device))
