"""The generators as standard ONNX operators, at another length than they were exported with."""

import pytest
import torch
from harness import slow
from models.makers import CONFIGS, assert_same_audio, inputs_for, randomise, seeded
from zoo import peer

from snakefuse.models import ISTFTNet, excitation, fourier

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
SHALLOW = {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}


class WithoutPhases(torch.nn.Module):
    """In a quiet bin the source's phase is rounding noise."""

    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, f0):
        magnitudes, phases = self.source(f0).chunk(2, 1)
        return torch.cat([magnitudes, magnitudes * phases.cos()], 1)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("model_type", CONFIGS)
@torch.no_grad()
def test_a_generator(model_type, dynamo, tmp_path, monkeypatch):
    onnx, onnxruntime, path = peer("onnx"), peer("onnxruntime"), tmp_path / "model.onnx"
    model = randomise(model_type(CONFIGS[model_type] | SHALLOW)).eval()
    example, inputs = inputs_for(model_type), inputs_for(model_type, frames=13)
    if model_type is ISTFTNet:
        model.m_source = WithoutPhases(model.m_source)
        monkeypatch.setattr(excitation, "_VOICED_NOISE", 0)
        inputs[2].clamp_(min=80)
    axes = dict(zip(["x", "style", "f0"], [{2: "frames"}, {}, {1: "frames"}][: len(inputs)], strict=False))
    options = {"dynamic_shapes": tuple(axes.values())} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, example, path, input_names=list(axes), dynamo=dynamo, verbose=False, **options)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    feed = {name: each.numpy() for name, each in zip(axes, inputs, strict=True)}
    (got,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert_same_audio(torch.from_numpy(got), seeded(model, *inputs), 1e-3 if model_type is ISTFTNet else 1e-5)


def test_the_phases_are_torch_s_in_the_outer_bins_and_in_silence(monkeypatch):
    signal = torch.cat([torch.randn(1, 200, dtype=torch.float64), torch.zeros(1, 200, dtype=torch.float64)])
    expected = fourier.analysed(signal, 20, 5)
    monkeypatch.setattr(fourier, "is_exporting_to_onnx", lambda: True)
    for got, wanted in zip(fourier.analysed(signal, 20, 5), expected, strict=True):
        # The first frame is a mirror image of itself, so all its imaginary parts are rounding noise.
        torch.testing.assert_close(got[..., 1:], wanted[..., 1:], atol=1e-6, rtol=0)
    torch.testing.assert_close(fourier.synthesised(*expected, 20, 5), signal)
