"""Models that have been compiled, scripted, traced or exported, before `accelerate` and after it."""

import io

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, no_warnings, seeded
from harness import CPU, REFERENCE
from onnx_models.exports import exported as in_onnx
from torch import nn
from zoo import ZOO, peer

import snakefuse as sf

pytestmark = [no_warnings, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")]
C = 8


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout = nn.Conv1d(C, 16, 5, padding=2, padding_mode="reflect"), nn.Dropout(1.0)
        self.ups = nn.ModuleList([nn.ConvTranspose1d(16, 16, 4, 2), nn.Conv1d(16, 16, 3, padding=1)])
        self.norm, self.last, self.gain = nn.LayerNorm(16), nn.Conv1d(8, 1, 1), 1.5

    def forward(self, x):
        x = self.first(x)
        for layer in self.ups:
            x = F.leaky_relu(layer(x), 0.1)
        x = x[:, :, 1 : x.shape[-1] - 2]
        x = self.norm((x + self.dropout(x.sin() ** 2)).transpose(1, 2)).transpose(1, 2)
        value, gate = x.chunk(2, 1)
        return torch.tanh(self.last(value * torch.sigmoid(gate) * self.gain)).view(x.shape[0], -1)


def latents(batch=1, frames=20):
    return torch.randn(batch, C, frames)


def exported(model, x):
    shapes = torch.export.ShapesCollection()
    shapes[x] = {2: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, (x,), dynamic_shapes=shapes).module()


def through_a_file(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


CONVERSIONS = {
    "compiled": lambda model, x: torch.compile(model, backend="eager"),
    "scripted": through_a_file,
    "traced": torch.jit.trace,
    "exported": exported,
}


@pytest.mark.usefixtures("_fresh_dynamo")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_model_becomes_the_same_kernels(name):
    if name == "exported" and torch.__version__ < "2.9":
        pytest.skip("its hook that checks sizes cannot be followed")
    model = Vocoder().eval()
    fast = sf.accelerate(CONVERSIONS[name](model, latents()), latents(), backend="reference", strict=True)
    assert fast.report().launches == accelerate(REFERENCE, model, latents()).report().launches
    assert_agrees(fast, model, latents(1, 33))


@pytest.mark.parametrize("name", ["traced", "exported"])
@pytest.mark.parametrize("vocoder", ["hifigan", "dac"])
def test_other_people_s_converted_vocoders(vocoder, name):
    model, (x,) = ZOO[vocoder].build(), ZOO[vocoder].inputs(1, 14)
    fast = sf.accelerate(CONVERSIONS[name](model, x), x, backend="reference", strict=True)
    assert_agrees(fast, model, *ZOO[vocoder].inputs(1, 9))


@pytest.mark.usefixtures("_fresh_dynamo")
@pytest.mark.parametrize("is_in_place", [False, True])
def test_the_compiler_rests_during_a_build_and_works_after_it(is_in_place):
    model, graphs = Vocoder().eval(), []
    options = {"fullgraph": True, "backend": lambda graph, inputs: graphs.append(graph) or graph}
    compiled = model.compile(**options) or model if is_in_place else torch.compile(model, **options)
    fast = sf.accelerate(compiled, latents(), backend="reference", strict=True)
    x = latents(2, 9)
    got = fast(x)
    assert not graphs
    assert_close(got, seeded(compiled, x), "fp32")
    assert len(graphs) == 1
    with sf.record() as launches:
        fast(x)
    assert tuple(launches) == fast.report().launches


def test_a_scripted_model_s_changes_are_followed():
    model, x = torch.jit.script(Vocoder().eval()), latents()
    fast = accelerate(REFERENCE, model, x)
    assert not fast.report().in_torch
    for change in (
        lambda: model.last.weight.data.neg_(),
        lambda: setattr(model, "gain", 0.5),
        lambda: setattr(model.first, "bias", nn.Parameter(torch.randn(16))),
        lambda: setattr(model, "last", torch.jit.script(nn.Conv1d(8, 1, 1))),
        model.train,
    ):
        before = seeded(model, x)
        change()
        assert not torch.allclose(seeded(model, x), before)
        assert_close(seeded(fast, x), seeded(model, x), "fp32")


def test_script_that_cannot_be_followed_runs_whole():
    class Counting(nn.Module):
        def forward(self, x):
            return x * {"a": 2, "b": 3}["a" if x.dim() == 3 else "b"]

    model = nn.Sequential(nn.Conv1d(C, C, 3), torch.jit.script(Counting()), nn.Conv1d(C, C, 3))
    fast = accelerate(REFERENCE, model, latents())
    assert "TorchScript's `DictConstruct` cannot be followed" in str(fast.report())
    assert_agrees(fast, model, latents(2, 31))


@pytest.mark.usefixtures("_fresh_dynamo")
def test_one_graph_of_torch_compile_s_holds_the_kernels():
    model = Vocoder().eval()
    fast = accelerate(CPU, model, latents())
    compiled = torch.compile(lambda x: fast(2 * x)[:, 1:] + 1, fullgraph=True, backend="aot_eager")
    for x in (latents(), latents(2, 31), latents(3, 7)):
        model.last.weight.data.neg_()
        fast(x)
        with sf.record() as launches:
            assert_close(compiled(x), seeded(model, 2 * x)[:, 1:] + 1, "fp32")
        assert tuple(launches) == fast.report().launches
    model.register_forward_hook(lambda module, args, result: result[:, 2:])
    with pytest.raises(RuntimeError, match=r"no longer like those that torch\.compile saw"):
        compiled(x)


@pytest.mark.parametrize("name", ["traced", "exported"])
def test_a_graph_that_leaves_the_process_has_the_original(name):
    model, x = Vocoder().eval(), latents(1, 33)
    converted = CONVERSIONS[name](nn.Sequential(accelerate(CPU, model, latents())), latents())
    with sf.record() as launches:
        assert_close(seeded(converted, x), seeded(model, x), "fp32")
    assert not launches


@pytest.mark.parametrize("is_traced", [True, False])
def test_our_modules_export_to_onnx_as_standard_operators(is_traced):
    layers = sf.nn.Conv1d(C, 4, 3), sf.nn.AntiAliasedActivation(sf.nn.SnakeBeta(4)), sf.nn.ConvTranspose1d(4, 4, 8, 4)
    model, x = nn.Sequential(*layers, sf.nn.Snake(4)).eval(), latents(1, 31)
    if is_traced:
        file = in_onnx(model, latents())
    else:
        peer("onnxscript")
        options = {"input_names": ["in0"], "dynamic_shapes": [{2: "n"}], "dynamo": True, "verbose": False}
        program = torch.onnx.export(model, (latents(),), **options)
        file = program.model_proto.SerializeToString()
    assert {node.domain for node in peer("onnx").load_from_string(file).graph.node} == {""}
    (got,) = peer("onnxruntime").InferenceSession(file).run(None, {"in0": x.numpy()})
    assert_close(torch.from_numpy(got), seeded(model, x), "fp32")


class Chunked(Vocoder):
    def forward(self, x, gain=1.0):
        return super().forward(x) * gain

    def in_chunks(self, x, **options):
        return torch.cat([self(chunk, **options) for chunk in x.split(10, -1)], -1)

    @torch.no_grad()
    def speak(self, x):
        self.spoken = self.in_chunks(x)
        return self.forward(x)

    def kind(self):
        return type(self)


def test_other_methods_reach_the_kernels():
    model, x = Chunked().eval(), latents(1, 30)
    fast = accelerate(CPU, model, latents())
    for name, options, calls in [("in_chunks", {}, 3), ("speak", {}, 4), ("in_chunks", {"gain": 2.0}, 0)]:
        with sf.record() as launches:
            got = seeded(getattr(fast, name), x, **options)
        assert tuple(launches) == calls * fast.report().launches
        assert_close(got, seeded(getattr(model, name), x, **options), "fp32")
    assert fast.spoken is model.spoken
    assert fast.kind() is Chunked


class TimeInTheMiddle(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.style = nn.Conv1d(C, C, 3, padding=1), nn.Linear(20, C)

    def forward(self, speaker, x, pitch):
        return self.conv((x + self.style(speaker)[:, None]).mT) * pitch[:, None, ::2]


def test_the_time_axes_are_worked_out():
    model = TimeInTheMiddle()
    fast = accelerate(REFERENCE, model, (torch.randn(1, 20), torch.randn(1, 20, C), torch.randn(1, 40)))
    assert_agrees(fast, model, torch.randn(2, 20), torch.randn(2, 7, C), torch.randn(2, 14))
    with pytest.raises(RuntimeError, match="Check time_dim"):
        sf.accelerate(nn.Sequential(nn.Flatten(), nn.Linear(20 * C, 1)), latents())
