"""What the kernels take of an ONNX model, and what they leave."""

import pytest
import torch
import torch.nn.functional as F
from engines import no_warnings
from onnx_models.exports import C, Model, assert_runs_alike, exported, feed_of
from torch import nn
from zoo import ZOO, peer

import snakefuse as sf

pytestmark = no_warnings


def gated(x):
    a, b = x[:, :8], x[:, 8:]
    return torch.cat([a.tanh() * b.sigmoid() + torch.zeros_like(a), b], 1).flip(1)


def snake_as_dac_has_it(x):
    shape = x.shape
    x = x.reshape(shape[0], shape[1], -1)
    return (x + x.sin().pow(2) / torch.linspace(1, 2, 16)[:, None]).reshape(shape)


def written_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt()


def with_statistics(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


WHOLE = {
    "a gate and a flip": lambda: Model(gated),
    "snake": lambda: Model(snake_as_dac_has_it),
    "activations": lambda: Model(lambda x: F.elu(F.gelu(x), 0.7) + F.softplus(x).clamp(0.2, 1.5) - F.hardsigmoid(x)),
    "a choice": lambda: Model(lambda x, prelu: torch.where(x > 0.1, 2**x, prelu(x)).maximum(-x), nn.PReLU(16)),
    "padding": lambda: Model(
        lambda x: F.pad(F.pad(F.pad(x, (2, 0), "reflect"), (0, 1), "replicate"), (1, -1), value=2)
    ),
    "crops": lambda: Model(lambda x: x[..., 1:-1:2].split([4, 12], 1)[1][:, ::3], channels=4),
    "upsampling": lambda: Model(lambda x: F.interpolate(x, scale_factor=3)),
    "instance norm": lambda: Model(lambda x, norm: norm(x) + written_norm(x.sin()), nn.InstanceNorm1d(16, affine=True)),
    "batch norm": lambda: Model(lambda x, norm: norm(x.sin()), with_statistics(nn.BatchNorm1d(16))),
    "a ConvNeXt block": lambda: Model(
        lambda x, conv, norm, linear: x + linear(norm(conv(x).transpose(1, 2))).transpose(1, 2),
        *(nn.Conv1d(16, 16, 3, padding=1, groups=16), nn.LayerNorm(16), nn.Linear(16, 16)),
    ),
    "2-D": lambda: Model(
        lambda x, wide, tall: tall(wide(x.unsqueeze(2)).transpose(2, 3)).squeeze(3),
        *(nn.Conv2d(16, 16, (1, 3), padding=(0, 1)), nn.ConvTranspose2d(16, 16, (4, 1), (2, 1))),
    ),
}


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize("name", WHOLE)
def test_all_of_it_is_one_region(name, opset):
    model = exported(WHOLE[name](), torch.randn(1, C, 20), opset=opset)
    session = sf.onnx.InferenceSession(model, backend="reference")
    assert session.report().in_onnxruntime == ()
    for shape in [(2, C, 31), (1, C, 5)]:
        assert_runs_alike(session, model, feed_of(torch.randn(shape)))


@pytest.mark.parametrize("name", ["hifigan", "dac", "oobleck"])
def test_other_people_s_vocoders(name):
    entry = ZOO[name]
    model = exported(entry.build(), *entry.inputs(1, 12))
    session = sf.onnx.InferenceSession(model)
    assert session.report().in_onnxruntime == ()
    assert {each.backend for each in session.report().launches} == {"cpu"}
    assert_runs_alike(session, model, feed_of(*entry.inputs(2, 17)))


def test_a_mask_and_a_speaker_come_from_onnxruntime():
    def conditioned(x, table, layer, speaker, lengths):
        mask = (torch.arange(x.shape[2]) < lengths[:, None]).unsqueeze(1).float()
        return (x + layer(table(speaker).unsqueeze(-1))[:, 4:20]) * mask

    network = Model(conditioned, nn.Embedding(5, 6), nn.Conv1d(6, 24, 1))
    model = exported(network, torch.randn(1, C, 9), torch.tensor([1]), torch.tensor([7]), free=[(0, 2), (0,), (0,)])
    session = sf.onnx.InferenceSession(model, backend="reference")
    assert_runs_alike(session, model, feed_of(torch.randn(2, C, 21), torch.tensor([4, 0]), torch.tensor([21, 13])))
    assert sum(": conv" in each for each in session.report().fused) >= 2


CUTTING = {
    "Softmax: there is no kernel for it": lambda x: x.softmax(-1),
    "Slice: it counts from the end": lambda x: x.flip(2),
    "ReduceMean: it mixes the items of a batch": lambda x: x - x.mean(0, keepdim=True) / 2,
    "Reshape: it rearranges channels or time": lambda x: x.reshape(x.shape[0], -1, 16).transpose(1, 2),
    "Add: it waits for nodes that onnxruntime runs": lambda x: x + x.softmax(1),
}


@pytest.mark.parametrize("line", CUTTING)
def test_a_node_with_no_kernel_ends_a_region(line):
    model = exported(Model(CUTTING[line]), torch.randn(2, C, 20))
    session = sf.onnx.InferenceSession(model, backend="reference")
    assert line in session.report().in_onnxruntime
    assert sum(": conv" in each for each in session.report().fused) == 3
    assert_runs_alike(session, model, feed_of(torch.randn(3, C, 11)))


def test_what_leads_to_a_running_sum_stays_as_it_was():
    model = exported(Model(lambda x: (100 * x.cumsum(-1)).sin()), torch.randn(1, C, 20))
    session = sf.onnx.InferenceSession(model, backend="reference")
    assert session.report().in_onnxruntime == ("Conv: a running sum would magnify any change in its rounding",)
    assert_runs_alike(session, model, feed_of(torch.randn(1, C, 4000)))


def test_the_body_of_an_if_reads_from_a_region():
    @torch.jit.script
    def either(x, is_loud):
        return x * 3 if bool(is_loud) else x.sin()

    model = exported(Model(either), torch.randn(1, C, 20), torch.tensor(True))
    session = sf.onnx.InferenceSession(model, backend="reference")
    assert sum(": conv" in each for each in session.report().fused) == 3
    for is_loud in (True, False):
        assert_runs_alike(session, model, feed_of(torch.randn(1, C, 9), torch.tensor(is_loud)))


def test_nodes_in_any_order():
    model = peer("onnx").load_from_string(exported(Model(gated), torch.randn(1, C, 20)))
    model.graph.node.reverse()
    session = sf.onnx.InferenceSession(model.SerializeToString(), backend="reference")
    assert session.report().in_onnxruntime == ()
    assert_runs_alike(session, model.SerializeToString(), feed_of(torch.randn(1, C, 9)))
