"""Small models that spell things in their own ways."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, poison, seeded
from harness import INTERPRETER, REFERENCE
from models.makers import CONFIGS, inputs_for
from torch import nn
from zoo import randomise

import snakefuse as sf
from snakefuse.ir.ops.antialias import kaiser_sinc

pytestmark = no_warnings
C = 8


class Around(nn.Module):
    """conv, `body`, conv"""

    def __init__(self, body, channels=C):
        super().__init__()
        self.body, self.first, self.last = body, nn.Conv1d(C, C, 3, padding=1), nn.Conv1d(channels, C, 3, padding=1)
        self.alpha, self.weight = nn.Parameter(torch.rand(C, 1) + 0.5), nn.Parameter(torch.randn(C, C, 4) / 4)

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


@getattr(torch.jit, "script", lambda function: function)
def scripted_snake(x, alpha):
    shape = x.shape
    x = x.reshape(shape[0], shape[1], -1)
    return (x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)).reshape(shape)


class SnakeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        return x + torch.sin(alpha * x) ** 2 / alpha


def in_place_snake(m, x):
    y = (x * m.alpha).sin_()
    y *= y
    y /= m.alpha
    x += y
    return x


def accumulated(m, x):
    total = torch.zeros_like(x)
    for slope in (0.1, 0.2):
        total += F.leaky_relu(x.clone(), slope, inplace=True)
    return total / 2


POINTWISE = {
    "square": lambda m, x: x + torch.sin(m.alpha * x).square() / m.alpha,
    "cosine": lambda m, x: x + (1 - torch.cos(2 * m.alpha * x)) / (2 * m.alpha),
    "addcmul": lambda m, x: torch.addcmul(x, m.alpha.reciprocal(), torch.sin(x * m.alpha) * torch.sin(x * m.alpha)),
    "where": lambda m, x: x.where(x > 0.1, x + (m.alpha * x).sin() ** 2),
    "time first": lambda m, x: (x.mT + (x.transpose(1, 2) * m.alpha[:, 0]).sin() ** 2).permute(0, 2, 1),
    "cast": lambda m, x: (x.float() + (m.alpha.exp() * x.float()).sin() ** 2).type_as(x),
    "expanded": lambda m, x: x + (m.alpha.expand(x.size(1), 1) * x).sin() ** 2,
    "script": lambda m, x: scripted_snake(x, m.alpha),
    "autograd function": lambda m, x: SnakeFunction.apply(x, m.alpha),
    "in place": in_place_snake,
    "accumulated": accumulated,
    "prelu": lambda m, x: F.prelu(F.dropout(x, 0.5, training=False), m.alpha[:, 0]),
    "like": lambda m, x: x * m.alpha.double().to(x) + x.new_ones(1),
    "data": lambda m, x: x.data.clamp_(-1, 1),
    "ours": lambda m, x: sf.snake(x, m.alpha[:, 0]),
    "batch norm": lambda m, x: F.batch_norm(x, m.alpha[:, 0], m.alpha[:, 0] + 1),
}


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_chain_is_an_epilogue_however_it_is_spelt(name):
    model = Around(POINTWISE[name])
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert ops_of(fast) == ["pointwise", "conv1d", "conv1d"]
    assert_agrees(fast, model, torch.randn(3, C, 7))


def antialiased(m, x, taps=12, ratio=2, is_default=True):
    kernel = kaiser_sinc(taps, ratio, x.dtype, x.device) if is_default else m.weight.flatten()[:taps]
    kernel, margin = kernel.expand(C, 1, -1), taps // ratio - 1
    crop = margin * ratio + (taps - ratio) // 2
    up = F.conv_transpose1d(F.pad(x, (margin, margin), "replicate"), ratio * kernel, stride=ratio, groups=C)
    activated = POINTWISE["square"](m, up[:, :, crop : -crop - (taps - ratio) % 2])
    return F.conv1d(F.pad(activated, ((taps - 1) // 2, taps // 2), "replicate"), kernel, stride=ratio, groups=C)


def padded_to_whole_frames(m, x):
    frames = math.ceil((x.shape[-1] - 1) / 3) + 1
    return F.conv1d(F.pad(x, (2, 3 * frames - x.shape[-1]), "replicate"), m.weight, stride=3)


def gated(m, x):
    a, b = x.chunk(2, dim=1)
    return torch.cat([torch.tanh(a) * torch.sigmoid(b), x[:, 1:5], x[:, -1:]], 1)


def spectral(m, x):
    spectrum = torch.polar(x[:, :4].exp(), x[:, 4:])
    return torch.istft(spectrum, 6, 2, window=m.alpha[:6, 0])[:, None]


def long_chain(m, x):
    for step in range(40):
        x = x + 0.02 * torch.sin(x * m.alpha + (m.alpha + step))
    return x


def many_readers(m, x):
    return sum(F.conv1d(F.leaky_relu(x, slope / 8), m.weight, padding="same") for slope in range(6))


# Each with its output channels, and an op that must be among its launches.
STRUCTURES = {
    "antialias": (antialiased, C, "antialias"),
    "antialias, own filter": (lambda m, x: antialiased(m, x, 9, 3, is_default=False), C, "antialias"),
    "reflect": (lambda m, x: F.pad(x, (2, 3), "reflect"), C, "pad1d"),
    "circular": (lambda m, x: F.pad(x, (3, 1), "circular"), C, "pad1d"),
    "constant": (lambda m, x: F.pad(x, (1, 2), value=0.5), C, "pad1d"),
    "crop": (lambda m, x: x[..., 1:-2] + x.narrow(2, 3, x.size(2) - 3), C, "pad1d"),
    "computed padding": (padded_to_whole_frames, C, "pad1d"),
    "strided": (lambda m, x: F.conv1d(x, m.weight, stride=2, padding=3, dilation=2), C, "conv1d"),
    "transposed": (lambda m, x: F.conv_transpose1d(x, m.weight, None, 3, 1, 2).tanh()[..., :-3], C, "conv_transpose1d"),
    "depthwise": (lambda m, x: F.conv1d(x, m.weight[:, :1], padding=3, groups=C), C, "conv1d"),
    "nearest": (lambda m, x: F.interpolate(x, scale_factor=2).repeat_interleave(3, -1), C, "conv_transpose1d"),
    "gate and join": (gated, 9, "pointwise"),
    "instance norm": (lambda m, x: F.instance_norm(x + 30, weight=m.alpha[:, 0]), C, "moments"),
    "norm by hand": (lambda m, x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True), C, "moments"),
    "layer norm": (lambda m, x: F.layer_norm(x.mT, (C,), m.alpha[:, 0], m.alpha[:, 0]).mT, C, "norm"),
    "rms norm": (lambda m, x: F.rms_norm(x.mT, (C,), eps=1e-5).mT, C, "norm"),
    "group norm": (lambda m, x: F.group_norm(x, 2), C, "moments"),
    "linear": (lambda m, x: m.weight[..., 1] @ (F.linear(x.mT, m.weight[..., 0]) @ m.weight[..., 2]).mT, C, "conv1d"),
    "istft": (spectral, 1, "conv_transpose1d"),
    "long chain": (long_chain, C, "pointwise"),
    "many readers": (many_readers, C, "pointwise"),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", STRUCTURES)
def test_each_item_of_a_ragged_batch_is_as_it_would_be_alone(on, name):
    on.or_skip(is_heavy=on == INTERPRETER and name not in ("antialias", "depthwise", "instance norm", "transposed"))
    body, channels, op = STRUCTURES[name]
    model = Around(body, channels)
    fast = accelerate(on, model, torch.randn(1, C, 13), strict=True)
    kernels = [node.op.name for node in fast._captured.runner.plan.graph.nodes if node.is_kernel]  # before any claim
    assert op in kernels[1:]

    # Ends at, before and after the edges of tiles, and well short of the capacity.
    lengths = [5, 33, 18] if on.device == "cpu" else [5, 1100, 128, 127, 513, 384]
    (x,) = moved(on, torch.randn(len(lengths), C, max(lengths) + 2))
    alone = [seeded(model, x[item : item + 1, :, :frames]) for item, frames in enumerate(lengths)]
    for item, frames in enumerate(lengths):
        x[item, :, frames:] = torch.inf
    for _ in range(1 if on.device == "cpu" else 3):  # launched, captured and replayed
        poison(fast)
        y, counts = fast(x, lengths=torch.tensor(lengths))
        assert counts.tolist() == [each.shape[-1] for each in alone]
        for item, count, expected in zip(y, counts, alone, strict=True):
            assert_close(item[None, :, :count], expected, fast.report().precision)
            assert not item[:, count:].any()


def test_padding_to_a_batch_does_not_change_the_tail(on):
    def ones():
        layer = nn.Conv1d(C, C, 3, padding=1)
        layer.weight.data, layer.bias.data = torch.eye(C)[:, :, None].repeat(1, 1, 3), torch.ones(C)
        return layer

    fast = accelerate(on, nn.Sequential(ones(), ones()), torch.randn(1, C, 5))
    (x,) = moved(on, torch.tensor([1.0, 2, 3, 0, 0]).expand(2, C, 5))
    y, _ = fast(x, lengths=[3, 5])
    assert y[0, 0].tolist() == [12, 18, 14, 0, 0]
    assert y[1, 0, :3].tolist() == [12, 18, 18]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_our_own_models(model_type):
    model, inputs = randomise(model_type(CONFIGS[model_type])).eval(), inputs_for(model_type)
    time_dim = (-1, None, -1) if len(inputs) == 3 else -1
    fast = accelerate(REFERENCE, model, inputs, time_dim=time_dim, strict=len(inputs) == 1)
    assert not any("conv" in line.rpartition(":")[0] or "istft" in line for line in fast.report().in_torch)
    inputs = inputs_for(model_type, 3, 5)
    assert_close(seeded(fast, *inputs), seeded(model, *inputs), "fp32")


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, owner, x):
        return self.function(x)


def through_a_view(x):
    x = x.clone()
    x[:, :2].mul_(2)
    return x + 1


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x.mT @ torch.eye(C)).mT.float()


# Each with what the report must say.
UNKNOWN = {
    "cumsum": (lambda x: x.cumsum(-1) / x.shape[-1], "cumsum: there is no kernel"),
    "attention": (lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT).mT, "scaled_dot_product_attention"),
    "positions": (lambda x: x + torch.arange(x.shape[-1]).sin(), "arange: it makes a tensor from sizes"),
    "reshape": (lambda x: x.reshape(x.shape[0], -1, C).mT, "reshape: it rearranges"),
    "numpy": (lambda x: torch.from_numpy(x.numpy()[..., ::-1].copy()), "`numpy` at test_structures.py"),
    "loop": (lambda x: torch.stack([x[..., t] * t for t in range(x.shape[-1])], -1), "depends on the input"),
    "data": (lambda x: x if x.abs().max() < 50 else x / x.abs().max(), "depends on the input"),
    "long inputs": (lambda x: x if x.shape[-1] < 200 else x.flip(-1), "depends on the input"),
    "windows": (lambda x: x.unfold(-1, 4, 2).median(-1).values, "unfold"),
    "view": (through_a_view, "changed through another view"),
    "autocast": (under_autocast, "it turns autocast on"),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_is_unknown_runs_in_torch_between_the_kernels(name):
    function, reason = UNKNOWN[name]
    model = Around(Through(function))
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20))
    assert ops_of(fast).count("conv1d") == 2
    assert reason in str(fast.report())
    for x in (torch.randn(2, C, 9), 100 * torch.randn(1, C, 211)):
        assert_agrees(fast, model, x)
    x = torch.randn(2, C, 9)
    y, counts = fast(x, lengths=[6, 9])
    assert_close(y[:1, :, : counts[0]], seeded(model, x[:1, :, :6]), "fp32")
    with pytest.raises(RuntimeError, match="strict=True") as raised:
        sf.accelerate(model, x, strict=True)
    assert reason in str(raised.value)


LOOK_ALIKE_WHEN_SHORT = {
    "a length": lambda m, x: x[..., :100].cumsum(-1),
    "a size in arithmetic": lambda m, x: x / x[..., :100].tanh().shape[-1],
    "a size in an if": lambda m, x: x if F.pad(x.cumsum(-1), (0, 0, 0, 1))[..., ::100].shape[-1] == 1 else -x,
    "a number of results": lambda m, x: torch.cat([each.flip(-1) for each in x.split(100, -1)], -1),
}


@pytest.mark.parametrize("name", LOOK_ALIKE_WHEN_SHORT)
def test_a_wrong_guess_is_found_out(name):
    model = Around(LOOK_ALIKE_WHEN_SHORT[name])
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20))
    assert_agrees(fast, model, torch.randn(1, C, 57))
    x = torch.randn(1, C, 101)
    with pytest.warns(UserWarning, match="the original model ran"):
        assert torch.equal(fast(x), seeded(model, x))


def test_the_path_of_long_inputs_is_the_one_captured():
    model = Around(lambda m, x: x.tanh() if x.shape[-1] > 60 else x)
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 100), strict=True)
    for frames in (61, 100, 900):
        assert_agrees(fast, model, torch.randn(1, C, frames))


def test_a_model_with_a_path_for_one_item_runs_other_batches_in_the_original():
    model = Around(lambda m, x: x.tanh() if len(x) == 1 else x)
    fast, x = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True), torch.randn(2, C, 9)
    assert_agrees(fast, model, x[:1])
    with pytest.warns(UserWarning, match="another batch size"):
        assert torch.equal(fast(x), seeded(model, x))


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y[:, 0], lambda y: y[:, :1], lambda y: y[:, 0].squeeze()])
def test_a_model_with_a_path_for_one_item_decodes_a_ragged_batch(finish):
    conv, lengths = nn.Conv1d(C, C, 3, padding=1), [9, 4, 7]

    def model(x):
        return finish(conv(x.tanh() if len(x) == 1 else x))

    fast, x = sf.accelerate(model, torch.randn(1, C, 20), backend="reference"), torch.randn(3, C, 11)
    x[1, :, 4:] = torch.nan
    with sf.record() as launches:
        audio, counts = fast(x, lengths=lengths)
    assert launches.count(("conv1d", "reference")) == 3
    assert counts.tolist() == lengths
    assert audio.shape == model(x[..., :9]).shape
    for item, count in enumerate(lengths):
        expected = seeded(model, x[item : item + 1, :, :count])
        assert_close(audio[item, ..., :count].reshape(expected.shape), expected, "fp32")
        assert not audio[item, ..., count:].any()


def test_a_model_with_a_path_for_one_item_names_it_in_errors():
    model = Around(lambda m, x: x.tanh() if len(x) == 1 else x)
    with pytest.warns(UserWarning, match="whole model stays in torch"):
        fast = sf.accelerate(model, torch.randn(2, C, 20))
    with pytest.raises(ValueError, match="an example of one item"):
        fast(torch.randn(2, C, 9), lengths=[9, 4])
    with pytest.raises(ValueError, match="chunks must have the example's batch size"):
        accelerate(REFERENCE, model, torch.randn(1, C, 20)).stream().push(torch.randn(2, C, 9))


def test_an_argument_may_be_a_multiple_of_the_first_plus_a_constant():
    conv = nn.Conv1d(C, C, 3)

    def model(x, source):
        return conv(source[..., 1:] * x.repeat_interleave(6, -1))

    fast = sf.accelerate(model, (torch.randn(1, C, 20), torch.randn(1, C, 121)), strict=True)
    assert_agrees(fast, model, torch.randn(2, C, 7), torch.randn(2, C, 43))


@pytest.mark.parametrize(
    "last", [partial(nn.Conv1d, C, 2, 7), partial(nn.ConvTranspose1d, C, 1, 4, 2)], ids=["plain", "up"]
)
def test_the_audios_layers_keep_their_weights_in_fp32_beside_fp16(on, last):
    model = nn.Sequential(nn.Conv1d(C, C, 3), nn.ELU(), last(), nn.ELU())
    model.append(nn.Conv1d(model[2].out_channels, 1, 3))
    (x,) = moved(on, torch.randn(2, C, 40))
    fast = accelerate(on, model, x, precision="fp16")
    weights = [each.dtype for key, each in fast._captured.runner.plan.graph.weights.items() if "weight" in key]
    assert weights == [torch.float16, torch.float32, torch.float32]
    assert_agrees(fast, model, x)
    assert_close(torch.cat([(stream := fast.stream()).push(x), stream.flush()], -1), seeded(model, x), "fp16")
