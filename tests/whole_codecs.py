"""Other people's codecs through the methods that a server calls, with random weights that carry a signal.

Each comes narrow, for the tests, and at its published size, for the benchmarks.
"""

import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn
from zoo import WEIGHTED_LAYERS, module_of, old_weight_norm, peer, randomise, seed_of

_TABLES = ("codebook.embed", "embed_sum", "embedding_sum", "code_embedding.weight", "codebook.weight")


class Calling(nn.Module):
    """For a method whose arguments do not begin with the batch."""

    def __init__(self, codec, call):
        super().__init__()
        self.codec, self.call = codec, call

    def forward(self, *args):
        return self.call(self.codec, *args)


class Codec(NamedTuple):
    construct: Callable  # takes whether to have the published size
    draw: Callable  # takes the batch and the frames, and gives the arguments
    frames_per_second: float
    time_dim: int | tuple = -1
    step: int = 1  # it takes only multiples of so many frames

    def build(self, full=False):
        with seed_of(0), old_weight_norm(), torch.no_grad():
            model = self.construct(full)
            module = module_of(model).eval().requires_grad_(False)
            for layer in module.modules():
                if isinstance(layer, WEIGHTED_LAYERS):
                    layer.reset_parameters()
            for name, tensor in randomise(module).state_dict().items():
                if name.endswith(_TABLES):
                    tensor.normal_(0, 0.5)
                elif name.endswith(("gamma", ".scale")):  # they start near zero, which mutes their block
                    tensor.fill_(0.3)
                elif name.endswith(("q_proj.weight", "k_proj.weight", "to_qkv.weight", "in_projs.0.weight")):
                    tensor.mul_(2)  # or attention would be a plain mean
        return model


def _codes(books, size):
    return lambda batch, frames: (torch.randint(size, (batch, books, frames)),)


def _codes_at(*rates):
    return lambda batch, frames: ([torch.randint(4096, (batch, frames * rate)) for rate in rates],)


def _latents(batch, frames):
    return (torch.randn(batch, 64, frames),)


def _audio(channels):
    """Loud, or the biases would pick the codes."""
    return lambda batch, samples: (10 * torch.randn(batch, channels, samples),)


def _pitch(batch, frames):
    pitch = torch.rand(batch, frames) * 200 + 80
    pitch[:, 1::7] = 0  # unvoiced
    return pitch


def _transformer(width):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": width // 2}
    return {"hidden_size": width, "intermediate_size": 48, "num_hidden_layers": 1, **heads}


def _qwen_tts(full):
    """As vllm-omni has it, since `qwen-tts` needs an older transformers."""
    activation = peer("vllm_omni.model_executor.models.common.snake_activation")
    activation.SnakeBeta._triton_kernel = False  # plain torch, as in `qwen-tts`
    qwen = peer("vllm_omni.model_executor.models.qwen3_tts.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2")
    small = _transformer(32) | {"latent_dim": 32, "codebook_dim": 16, "decoder_dim": 32, "sliding_window": 9}
    small |= {"upsample_rates": [4, 3], "upsampling_ratios": [2]}
    config = qwen.Qwen3TTSTokenizerV2DecoderConfig(**({"codebook_dim": 512, "head_dim": 64} if full else small))
    return qwen.Qwen3TTSTokenizerV2Decoder(config)._forward_exact


def omni_streaming():
    """vllm-omni's hand-written step for that decoder. Of vLLM it needs only Triton."""
    platform = SimpleNamespace(is_cuda=lambda: True, synchronize=torch.cuda.synchronize)
    sys.modules["vllm.triton_utils"] = SimpleNamespace(triton=peer("triton"), tl=peer("triton.language"))
    sys.modules["vllm_omni.platforms"] = SimpleNamespace(current_omni_platform=platform)
    return peer("vllm_omni.model_executor.models.qwen3_tts.tokenizer_12hz.streaming_decoder")


def _code2wav(full):
    """The zoo has a small one."""
    qwen = peer("transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe")
    return qwen.Qwen3OmniMoeCode2Wav(qwen.Qwen3OmniMoeCode2WavConfig())


def _mimi(full):
    small = _transformer(32) | {"num_filters": 4, "upsample_groups": 32, "sliding_window": 10, "num_quantizers": 8}
    small |= {"upsampling_ratios": [4, 2], "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    small |= {"sampling_rate": 200}  # so that it still upsamples by two before its transformer
    return peer("transformers").MimiModel(peer("transformers").MimiConfig(**({} if full else small)))


def _moshi(full):
    os.environ["NO_TORCH_COMPILE"] = "1"
    loaders = peer("moshi.models.loaders")
    config = copy.deepcopy(loaders._mimi_config)
    if not full:
        config["sample_rate"] = 200
        config["seanet"] |= {"dimension": 32, "n_filters": 4, "ratios": [4, 2]}
        config["quantizer"] |= {"dimension": 16, "n_q": 8, "input_dimension": 32, "output_dimension": 32}
        config["transformer"] |= {"d_model": 32, "num_heads": 2, "num_layers": 1, "context": 10}
        config["transformer"] |= {"dim_feedforward": 48, "input_dimension": 32, "output_dimensions": [32]}
    return loaders.get_mimi(None, config)


def _encodec(full, call=lambda codec, codes: codec.decode(codes[None], [None])):
    small = {"num_filters": 4, "hidden_size": 16, "upsampling_ratios": [4, 2], "sampling_rate": 600}
    return Calling(
        peer("transformers").EncodecModel(peer("transformers").EncodecConfig(**({} if full else small))), call
    )


def _dac(full):
    widths = {} if full else {"decoder_hidden_size": 32, "encoder_hidden_size": 4}
    config = peer("transformers").DacConfig(downsampling_ratios=[2, 4, 5, 8] if full else [2, 4], **widths)
    return peer("transformers").DacModel(config)


def _dac_from_codes(full):
    return Calling(_dac(full), lambda codec, codes: codec.decode(audio_codes=codes))


def _snac_24k(full):
    sizes = (48, [2, 4, 8, 8], None, 1024, [8, 8, 4, 2]) if full else (4, [2, 4], None, 32, [4, 2])
    return peer("snac").SNAC(24000, *sizes, attn_window_size=None, vq_strides=[4, 2, 1])


def _snac_44k(full):
    sizes = (64, [2, 3, 8, 8], None, 1536, [8, 8, 3, 2]) if full else (32, [2], None, 64, [3, 2])
    return peer("snac").SNAC(44100, *sizes, attn_window_size=32, vq_strides=[8, 4, 2, 1])


def _with_fsq(name, full):
    small = _transformer(64) | {"quantization_dim": 1088}
    config = getattr(peer("transformers"), f"{name}Config")(encoder_hidden_size=4, **({} if full else small))
    config.semantic_model_config.num_hidden_layers = 0  # the encoder's, which is never run
    return getattr(peer("transformers"), f"{name}Model")(config).decode


def _vibevoice(full):
    small = {"num_filters": 2, "depths": [1, 1, 1], "downsampling_ratios": [2, 4]}
    config = peer("transformers").VibeVoiceAcousticTokenizerConfig(**({} if full else small))
    return peer("transformers").VibeVoiceAcousticTokenizerModel(config).decode


def _voxcpm(full):
    vae = peer("voxcpm.modules.audiovae.audio_vae_v2")
    small = {"decoder_dim": 32, "decoder_rates": [4, 3]}
    return vae.AudioVAE(vae.AudioVAEConfig(encoder_dim=2, **({} if full else small))).decode


def _vocos(full, padding):
    backbone = peer("vocos.models").VocosBackbone(100, *((512, 1536, 8) if full else (32, 96, 2)))
    head = peer("vocos.heads").ISTFTHead(512 if full else 32, n_fft=1024, hop_length=256, padding=padding)
    return peer("vocos").Vocos(feature_extractor=None, backbone=backbone, head=head).decode


def _hift(full):
    """As Chatterbox sets it up."""
    pitch = peer("chatterbox.models.s3gen.f0_predictor").ConvRNNF0Predictor(cond_channels=512 if full else 16)
    pitch.classifier.register_forward_hook(lambda layer, inputs, output: 100 + 400 * output)  # in hertz
    rates, kernels = ([8, 5, 3], [3, 7, 11]) if full else ([4, 3], [3])
    return (
        peer("chatterbox.models.s3gen.hifigan")
        .HiFTGenerator(
            base_channels=512 if full else 32,
            sampling_rate=24000,
            upsample_rates=rates,
            upsample_kernel_sizes=[2 * rate + rate % 2 for rate in rates],
            resblock_kernel_sizes=kernels,
            source_resblock_kernel_sizes=[7, 7, 11][-len(rates) :],
            source_resblock_dilation_sizes=[[1, 3, 5]] * len(rates),
            f0_predictor=pitch,
        )
        .inference
    )


def _rvc(full):
    sizes = ([3, 7, 11], [10, 10, 2, 2], 512, [16, 16, 4, 4]) if full else ([3], [10, 2], 32, [16, 4])
    generator = peer("infer_rvc_python.lib.infer_pack.models").GeneratorNSF
    return generator(192, "1", sizes[0], [[1, 3, 5]] * 3, *sizes[1:], gin_channels=256, sr=40000)


def _features_pitch_and_speaker(batch, frames):
    return torch.randn(batch, 192, frames), _pitch(batch, frames), torch.randn(batch, 256, 1)


def _oobleck(full):
    small = {"encoder_hidden_size": 8, "downsampling_ratios": [2, 4], "channel_multiples": [1, 2]}
    small |= {"decoder_channels": 4, "decoder_input_channels": 4}
    return peer("diffusers").AutoencoderOobleck(**({} if full else small))


def _mel(bins):
    return lambda batch, frames: (torch.randn(batch, bins, frames),)


DECODERS = {
    "qwen_tts": Codec(_qwen_tts, _codes(16, 2048), 12.5),
    "code2wav": Codec(_code2wav, _codes(16, 2048), 12.5),
    "mimi": Codec(lambda full: _mimi(full).decode, _codes(8, 2048), 12.5),
    "moshi": Codec(lambda full: _moshi(full).decode, _codes(8, 2048), 12.5),
    "encodec": Codec(_encodec, _codes(8, 1024), 75),
    "dac": Codec(_dac_from_codes, _codes(9, 1024), 75),
    "snac_24k": Codec(lambda full: _snac_24k(full).decode, _codes_at(1, 2, 4), 24000 / 2048),
    "snac_44k": Codec(lambda full: _snac_44k(full).decode, _codes_at(1, 2, 4, 8), 44100 / 3072, step=4),
    "xcodec2": Codec(partial(_with_fsq, "Xcodec2"), _codes(1, 65536), 50),
    "neucodec": Codec(partial(_with_fsq, "NeuCodec"), _codes(1, 65536), 50),
    "vibevoice": Codec(_vibevoice, lambda batch, frames: (torch.randn(batch, frames, 64),), 7.5, time_dim=1),
    "voxcpm": Codec(_voxcpm, _latents, 25),
    "vocos_center": Codec(partial(_vocos, padding="center"), _mel(100), 24000 / 256),
    "vocos_same": Codec(partial(_vocos, padding="same"), _mel(100), 24000 / 256),
    "hift": Codec(_hift, lambda batch, frames: (torch.randn(batch, 80, frames), torch.zeros(1, 1, 0)), 50),
    "rvc": Codec(_rvc, _features_pitch_and_speaker, 100),
}
ENCODERS = {
    "dac": Codec(lambda full: _dac(full).encode, _audio(1), 24000),
    "encodec": Codec(partial(_encodec, call=lambda codec, x: codec.encode(x, bandwidth=3.0)[0][0]), _audio(1), 24000),
    "mimi": Codec(lambda full: _mimi(full).encode, _audio(1), 24000),
    "moshi": Codec(lambda full: _moshi(full).encode, _audio(1), 24000, step=16),
    "snac_24k": Codec(lambda full: _snac_24k(full).encode, _audio(1), 24000),
    "snac_44k": Codec(lambda full: _snac_44k(full).encode, _audio(1), 44100),
    "oobleck": Codec(lambda full: _oobleck(full).encode, _audio(2), 44100),
}
