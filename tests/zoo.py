"""Other people's decoders, unmodified and built by their own packages, with random weights that carry a signal.

Each is narrow enough to run in milliseconds on a CPU. Those in `FULL_SIZE` also come at their published size, which
the benchmarks time. A package is imported when its model is first built.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from torch import Tensor, nn

from snakefuse.cli.codecs.packaged import tolerating_scripts

Model = Callable[..., Tensor]  # a module, or a method of one

# What a package imports and its decoder never uses. torchaudio does not even load beside a CPU build of torch.
UNUSED_IMPORTS = {
    "vocos": ["encodec", "torchaudio", "torchaudio.functional", "torchaudio.functional.functional"],
    "dac": ["argbind", "audiotools", "audiotools.ml"],
    "kokoro": ["loguru"],
    "moshi": ["sentencepiece"],
    "vllm_omni": ["vllm", "vllm.logger"],
}
# Their __init__ files import a whole pipeline, and are not run.
PIPELINES = ("kokoro", "chatterbox", "infer_rvc_python", "voxcpm", "vllm_omni")
WEIGHTED_LAYERS = (nn.Conv1d, nn.ConvTranspose1d, nn.Linear)
# The RMS of a layer's output. Quieter layers inside residual blocks keep a deep model from amplifying rounding errors.
TRUNK_LEVEL, BRANCH_LEVEL = 1.0, 0.3


@dataclass(frozen=True)
class Entry:
    """A model, and what to feed it. A frame is one step of its first argument: for an encoder, a sample."""

    construct: Callable[[bool], Model]
    draw: Callable[[int, int, bool], tuple[Tensor, ...]]
    frames_per_second: float  # of the published model
    time_dim: int | tuple[int | None, ...] = -1
    draws_noise: bool = False
    has_full_size: bool = False
    hop: int = 1  # the frames that an encoder turns into one latent
    last_level: float = 0.25  # the RMS of the last layer's output

    def build(self, full: bool = False) -> Model:
        """A new model in eval mode, in fp32 on the CPU, with the same weights every time."""
        if full and not self.has_full_size:
            raise ValueError(f"only these come at full size: {', '.join(FULL_SIZE)}")
        with seed_of(0), old_weight_norm():
            model = self.construct(full)
            _randomise_the_rest(randomise(module_of(model).eval()))
            _set_levels(model, self.inputs(2, 8 * self.hop, full), self.last_level)
        return model

    def inputs(self, batch: int, frames: int, full: bool = False, *, seed: int = 0) -> tuple[Tensor, ...]:
        """The model's arguments. They depend on `seed` alone, and torch's generator is left as it was."""
        with seed_of(1000 + seed):
            return self.draw(batch, frames, full)


def module_of(model: Model) -> nn.Module:
    """What holds the weights, for `.to()` and `.state_dict()`."""
    return getattr(model, "__self__", model)


def peer(name):
    """A module of a package that we compare with. CI must have it."""
    package, *inner = name.split(".")
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"needs {package}; .ci/run shows how to install it")
    for depth in range(len(inner) if package in PIPELINES else 0):
        if (parent := ".".join([package, *inner[:depth]])) not in sys.modules:
            sys.modules[parent] = importlib.util.module_from_spec(importlib.util.find_spec(parent))
    with _stubs_for(UNUSED_IMPORTS.get(package, [])), tolerating_scripts():
        return importlib.import_module(name)


@contextmanager
def _stubs_for(names):
    """They last for one import only, or transformers would take them for the real packages."""
    stub = MagicMock(BaseModel=type("BaseModel", (nn.Module,), {"INTERN": [], "EXTERN": []}))
    stub.ml = stub  # descript's classes derive from audiotools.ml.BaseModel
    missing = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(missing, stub))
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


@contextmanager
def old_weight_norm():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm.*deprecated")
        yield


@contextmanager
def seed_of(seed):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@torch.no_grad()
def randomise(model):
    """Default values hide faults: every α is alike, and each weight's length equals its direction's."""
    for name, parameter in model.named_parameters():
        if name.endswith(("weight_g", "original0")):
            parameter.mul_(torch.empty_like(parameter).uniform_(0.7, 1.5))
        elif "alpha" in name or "beta" in name or ".norm." in name:
            parameter.add_(torch.empty_like(parameter).uniform_(-0.5, 0.5))
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
    return model


@torch.no_grad()
def _randomise_the_rest(model):
    for name, parameter in model.named_parameters():
        if name.endswith(("gamma", "layer_scale.scale")):  # they start near zero, which mutes their block
            parameter.uniform_(0.2, 0.6)
        elif name.endswith("norm.weight"):
            parameter.uniform_(0.5, 1.5)
        elif "alpha" in name:  # as in Kokoro's trained weights
            parameter.view(-1)[:2] = torch.tensor([-0.026, 9.5e-5])


@torch.no_grad()
def _set_levels(model, inputs, last_level):
    """Scale each layer's weight as the signal reaches it, so that none is silent and none saturates."""
    reached = []

    def scale(layer, level, output):
        bias = 0 if layer.bias is None else layer.bias if isinstance(layer, nn.Linear) else layer.bias[:, None]
        gain = level / (output - bias).square().mean().sqrt()
        parameters = dict(layer.named_parameters())
        name = next(each for each in ("weight_g", "parametrizations.weight.original0", "weight") if each in parameters)
        parameters[name].mul_(gain)
        return (output - bias) * gain + bias

    def on_output(layer, arguments, output):
        scaled = scale(layer, BRANCH_LEVEL if _keeps_shape(layer) else TRUNK_LEVEL, output)
        reached[:] = layer, scaled
        return scaled

    layers = [layer for layer in module_of(model).modules() if isinstance(layer, WEIGHTED_LAYERS)]
    hooks = [layer.register_forward_hook(on_output) for layer in layers]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    last_layer, output = reached
    scale(last_layer, last_level, output)


def _keeps_shape(layer):
    """As the layers inside residual blocks do."""
    if isinstance(layer, nn.Linear):
        return layer.in_features == layer.out_features
    return layer.in_channels == layer.out_channels and layer.stride == (1,)


def _features(small, full_size=None):
    return lambda batch, frames, full: (torch.randn(batch, full_size if full else small, frames),)


def _audio(batch, samples, full):
    return (0.2 * torch.randn(batch, 1, samples),)


def _dac(full, strides=(2, 4, 5, 8), rate=24000):
    transformers = peer("transformers")
    config = transformers.DacConfig(
        encoder_hidden_size=64 if full else 8,
        decoder_hidden_size=1536 if full else 128,
        downsampling_ratios=list(strides),
        n_codebooks=1,
        sampling_rate=rate,
    )
    return transformers.DacModel(config)


def _descript_dac(full):
    return peer("dac.model.dac").Decoder(input_channel=32, channels=128, rates=[8, 8, 4, 2])


def _bigvgan(full):
    """Six stages would need 512 channels to end on 8, so the small one has three."""
    rates = [4, 4, 2, 2, 2, 2] if full else [4, 2, 2]
    config = {
        "num_mels": 100 if full else 20,
        "upsample_initial_channel": 1536 if full else 64,
        "upsample_rates": rates,
        "upsample_kernel_sizes": [2 * rate for rate in rates],
        "resblock": "1",
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "activation": "snakebeta",
        "snake_logscale": True,
        "use_tanh_at_final": False,
        "use_bias_at_final": False,
    }
    return peer("bigvgan").BigVGAN(peer("bigvgan.env").AttrDict(config))


def _qwen_bigvgan(full):
    """Its first two stages, which have the odd strides."""
    qwen = peer("transformers.models.qwen2_5_omni.modeling_qwen2_5_omni")
    config = qwen.Qwen2_5OmniBigVGANConfig(
        mel_dim=20, upsample_initial_channel=32, upsample_rates=[5, 3], upsample_kernel_sizes=[11, 7]
    )
    return qwen.Qwen2_5OmniToken2WavBigVGANModel(config)


def _log_mel(batch, frames, full):
    """Mostly inside the range that Qwen's BigVGAN clamps to."""
    return (3 * torch.randn(batch, 20, frames) - 4,)


def _code2wav(full):
    """The transformer is small at either size: only what comes after it is timed."""
    qwen = peer("transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe")
    config = qwen.Qwen3OmniMoeCode2WavConfig(
        hidden_size=1024 if full else 32,
        decoder_dim=1536 if full else 128,
        codebook_size=64,
        num_quantizers=4,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        intermediate_size=64,
        sliding_window=6,
    )
    model = qwen.Qwen3OmniMoeCode2Wav(config)
    nn.init.normal_(model.code_embedding.weight)
    return model


def _codes(batch, frames, full):
    return (torch.randint(64, (batch, 4, frames)),)


class AfterTransformer(nn.Module):
    """The end of `Qwen3OmniMoeCode2Wav.forward`, from (batch, channels, frames)."""

    def __init__(self, code2wav):
        super().__init__()
        self.upsample, self.decoder = code2wav.upsample, code2wav.decoder

    def forward(self, hidden):
        for blocks in (*self.upsample, self.decoder):
            for block in blocks:
                hidden = block(hidden)
        return hidden.clamp(min=-1, max=1)


def _snac(full):
    channels = (768, 1024) if full else (32, 128)
    return peer("snac.layers").Decoder(*channels, [8, 8, 4, 2], noise=True, depthwise=True, attn_window_size=None)


def _oobleck(full):
    return peer("diffusers.models.autoencoders.autoencoder_oobleck").OobleckDecoder(
        channels=8,
        input_channels=16,
        audio_channels=2,
        upsampling_ratios=[8, 8, 4, 4, 2],
        channel_multiples=[1, 2, 4, 8, 16],
    )


def _vits_hifigan(full):
    vits = peer("transformers.models.vits.modeling_vits")
    return vits.VitsHifiGan(vits.VitsConfig() if full else vits.VitsConfig(flow_size=24, upsample_initial_channel=128))


def _speecht5_hifigan(full):
    transformers = peer("transformers")
    config = transformers.SpeechT5HifiGanConfig(model_in_dim=20, upsample_initial_channel=128)
    model = transformers.SpeechT5HifiGan(config)
    model.mean.normal_()
    model.scale.uniform_(0.5, 1.5)
    return model


def _time_first_mel(batch, frames, full):
    return (torch.randn(batch, frames, 20),)


def _kokoro(full):
    style, channels = (128, 512) if full else (16, 32)
    return peer("kokoro.istftnet").Generator(style, [3, 7, 11], [10, 6], channels, [[1, 3, 5]] * 3, [20, 12], 20, 5)


def _features_style_and_pitch(batch, frames, full):
    style, channels = (128, 512) if full else (16, 32)
    pitch = torch.rand(batch, frames) * 200 + 80
    pitch[:, 1::7] = 0  # unvoiced
    return torch.randn(batch, channels, frames), torch.randn(batch, style), pitch


def _vocos(full, padding):
    backbone = peer("vocos.models").VocosBackbone(input_channels=20, dim=32, intermediate_dim=96, num_layers=8)
    head = peer("vocos.heads").ISTFTHead(dim=32, n_fft=1024, hop_length=256, padding=padding)
    return peer("vocos").Vocos(feature_extractor=None, backbone=backbone, head=head).decode


def _encodec(full):
    transformers = peer("transformers")
    return transformers.EncodecModel(transformers.EncodecConfig(hidden_size=32, num_filters=8, codebook_size=16))


ZOO = {
    "dac": Entry(lambda full: _dac(full).decoder, _features(128, 1024), 75, has_full_size=True),
    "dac_44k": Entry(
        lambda full: _dac(full, (2, 4, 8, 8), 44100).decoder, _features(128, 1024), 44100 / 512, has_full_size=True
    ),
    "dac_encoder": Entry(lambda full: _dac(full).encoder, _audio, 24000, hop=320),
    "dac_descript": Entry(_descript_dac, _features(32), 44100 / 512),
    "bigvgan": Entry(_bigvgan, _features(20, 100), 24000 / 256, has_full_size=True),
    "bigvgan_qwen": Entry(_qwen_bigvgan, _log_mel, 100),
    "code2wav": Entry(_code2wav, _codes, 12.5),
    "code2wav_stack": Entry(
        lambda full: AfterTransformer(_code2wav(full)), _features(32, 1024), 12.5, has_full_size=True
    ),
    "snac": Entry(_snac, _features(32, 768), 24000 / 512, draws_noise=True, has_full_size=True),
    "oobleck": Entry(_oobleck, _features(16), 44100 / 2048),
    "hifigan": Entry(_vits_hifigan, _features(24, 192), 22050 / 256, has_full_size=True),
    "hifigan_speecht5": Entry(_speecht5_hifigan, _time_first_mel, 16000 / 256, time_dim=1),
    "kokoro": Entry(
        _kokoro,
        _features_style_and_pitch,
        80,
        time_dim=(-1, None, -1),
        draws_noise=True,
        has_full_size=True,
        last_level=0.7,
    ),
    "vocos_center": Entry(partial(_vocos, padding="center"), _features(20), 24000 / 256, last_level=1.2),
    "vocos_same": Entry(partial(_vocos, padding="same"), _features(20), 24000 / 256, last_level=1.2),
    "encodec": Entry(lambda full: _encodec(full).decoder, _features(32), 75),
    "encodec_encoder": Entry(lambda full: _encodec(full).encoder, _audio, 24000, hop=320),
}
FULL_SIZE = [name for name, entry in ZOO.items() if entry.has_full_size]
