"""What all the generators do alike."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from harness import AUDIO_BACKENDS, CPU, slow
from models.makers import CONFIGS, assert_same_audio, assert_same_gradients, inputs_for, randomise, seeded

import snakefuse as sf
from snakefuse.models import BigVGAN, HiFiGAN, ISTFTNet, frozen

each_model = pytest.mark.parametrize("model_type", CONFIGS)

SHALLOW = {"upsample_rates": [2], "upsample_kernel_sizes": [4]}
SHALLOW |= {"resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [[2], [1]]}


def build(model_type, **changes):
    return randomise(model_type(CONFIGS[model_type] | changes))


def with_fixed_source(model, inputs):
    """Another device or dtype draws other noise."""
    if isinstance(model, ISTFTNet):
        source = model.m_source(inputs[2])
        model.m_source.register_forward_hook(lambda module, arguments, drawn: source.to(drawn))
    return model


@pytest.mark.parametrize("target", AUDIO_BACKENDS[1:])
@each_model
def test_on_the_kernels(model_type, target):
    on, inputs = target.or_skip(is_heavy=model_type is not BigVGAN), inputs_for(model_type, frames=4)
    exact = with_fixed_source(build(model_type, **SHALLOW), inputs)
    model, expected = copy.deepcopy(exact).to(on.device), exact.double()(*[each.double() for each in inputs])
    x, *others = (each.to(on.device) for each in inputs)
    with sf.use_backend("cpu") if on == CPU else on.forced(), sf.record() as launches:  # with Winograd
        got = model(sf.channels_last(x), *others)
    assert {launch.backend for launch in launches} == {on.backend}
    assert_same_audio(got, expected, 1e-4)

    seed = torch.randn(expected.shape)
    got.backward(seed.to(on.device))
    expected.backward(seed.double())
    assert_same_gradients(model, exact, 1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@each_model
def test_training_under_autocast(model_type, device):
    inputs = inputs_for(model_type)
    exact = with_fixed_source(build(model_type), inputs)
    model, expected, saved = copy.deepcopy(exact).to(device), exact(*inputs), []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with torch.autocast(device, torch.float16), hooks, sf.record() as launches:
        got = model(*[each.to(device) for each in inputs])
    assert launches
    assert {launch.backend for launch in launches} <= (
        {"cpu", "reference"} if device == "cpu" else {"hopper", "cuda", "triton"}
    )
    assert got.dtype == torch.float32
    assert_same_audio(got, expected, 1e-2)
    # The first stage is 16 channels by 36 samples. ISTFTNet alone keeps one tensor there in fp32.
    dtypes = [tensor.dtype for tensor in saved if tensor.shape == (2, 16, 36)]
    assert dtypes.count(torch.float16) >= 18
    assert dtypes.count(torch.float32) <= (model_type is ISTFTNet)

    got.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradients(model, exact, 0.1)


@each_model
def test_audio_has_the_inputs_dtype(model_type):
    inputs = inputs_for(model_type)
    model, (x, *others) = with_fixed_source(build(model_type, **SHALLOW), inputs), inputs
    expected = model(*inputs)
    for weights in (torch.float64, torch.float16):
        for dtype in (torch.float16, torch.float32, torch.float64):
            got = model.to(weights)(x.to(dtype), *others)
            assert got.dtype == dtype
            assert_same_audio(got, expected, 1e-2)


@each_model
def test_a_frozen_model_follows_its_weights(model_type):
    model, other, inputs = build(model_type, **SHALLOW), build(model_type, **SHALLOW), inputs_for(model_type)
    expected = seeded(model, *inputs)
    with torch.inference_mode():
        assert torch.equal(seeded(model.freeze(), *inputs), expected)
    assert not seeded(model, *inputs).requires_grad

    model.load_state_dict(other.state_dict())
    assert torch.equal(seeded(model, *inputs), seeded(other, *inputs))
    assert torch.equal(seeded(model.half(), *inputs), seeded(other.remove_weight_norm().half(), *inputs))

    before = seeded(model, *inputs)
    halved = {"conv_post.weight": model.conv_post.weight / 2}
    assert not torch.equal(seeded(torch.func.functional_call, model, halved, inputs), before)
    model.conv_post.weight.data.mul_(0.5)
    assert not torch.equal(seeded(model, *inputs), before)
    assert torch.equal(seeded(model, *inputs), seeded(copy.deepcopy(model).requires_grad_(), *inputs))
    with mock.patch.object(frozen, "pack", wraps=frozen.pack) as pack:
        seeded(model, *inputs)
        assert not pack.called
        model.conv_post.weight.neg_()
        seeded(model, *inputs)
        assert pack.called

    seeded(model.requires_grad_(), *inputs).sum().backward()
    # DistributedDataParallel would wait for any that is left out.
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    assert model.conv_post.weight.grad.abs().max() > 0


@each_model
def test_copies_are_independent(model_type):
    model, inputs = build(model_type, **SHALLOW), inputs_for(model_type)
    expected = seeded(model, *inputs)
    for _ in ("with weight norm", "frozen"):
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(seeded(twin, *inputs), expected)
            twin.freeze().half()
        assert torch.equal(seeded(model, *inputs), expected)
        model.freeze()


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=[slow] * (each is sf.models.ISTFTNet)) for each in CONFIGS]
)
def test_compiles_into_one_graph(model_type):
    model, inputs = build(model_type, **SHALLOW), inputs_for(model_type)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same_audio(seeded(compiled, *inputs), seeded(model, *inputs))
    model.freeze()
    assert_same_audio(seeded(compiled, *inputs), seeded(model, *inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.mT, ValueError, r"x must have the shape \(batch, \w+=\d+, frames\), got \(2, 9, \d+\)"),
        (lambda x: x[0], ValueError, "x must have the shape"),
        (lambda x: x[..., :0], ValueError, "at least one frame"),
        (lambda x: x.long(), TypeError, "x must be a floating-point tensor, got torch.int64"),
        (lambda x: x.numpy(), TypeError, "got ndarray"),
        (lambda x: x.to("meta"), ValueError, "x is on the device meta, but the model is on cpu"),
    ],
)
@each_model
def test_bad_input(model_type, change, error, message):
    x, *others = inputs_for(model_type)
    with pytest.raises(error, match=message):
        build(model_type, **SHALLOW)(change(x), *others)


def test_bad_conditioning():
    x, style, f0 = inputs_for(ISTFTNet)
    with pytest.raises(ValueError, match=r"style must have the shape \(batch=2, style_dim=6\), got \(1, 6\)"):
        build(ISTFTNet)(x, style[:1], f0)
    with pytest.raises(ValueError, match=r"f0 must have the shape \(batch=2, frames=9\), got \(2, 8\)"):
        build(ISTFTNet)(x, style, f0[:, 1:])
    with pytest.raises(ValueError, match="speaker was given, but the config has no speaker_embedding_size"):
        build(HiFiGAN)(*inputs_for(HiFiGAN), torch.randn(2, 4, 1))
