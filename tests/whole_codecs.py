"""transformers' codecs as a server calls them, from codes to audio, with random weights that carry a signal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from zoo import WEIGHTED_LAYERS, peer


class Decoding(nn.Module):
    def __init__(self, codec, decode):
        super().__init__()
        self.codec, self.decode = codec, decode

    def forward(self, codes):
        return self.decode(self.codec, codes)


class Codec(NamedTuple):
    construct: Callable  # takes transformers, and whether to have the published size
    books: int
    size: int
    frames_per_second: float

    def build(self, full=False):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = self.construct(peer("transformers"), full)
            for layer in model.modules():
                if isinstance(layer, WEIGHTED_LAYERS):
                    layer.reset_parameters()
            for name, tensor in model.state_dict().items():
                if name.endswith(("codebook.embed", "embed_sum", "code_embedding.weight", "codebook.weight")):
                    tensor.normal_(0, 0.5)
                elif name.endswith(("layer_scale.scale", "gamma")):
                    tensor.fill_(0.3)
                elif name.endswith(("q_proj.weight", "k_proj.weight")):
                    tensor.mul_(2)  # or attention would be a plain mean
        return model.eval().requires_grad_(False)

    def codes(self, batch, frames):
        return torch.randint(self.size, (batch, self.books, frames))


def _transformer(width):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": width // 2}
    return {"hidden_size": width, "intermediate_size": 48, "num_hidden_layers": 1, **heads}


def _dac(hf, full):
    widths = {} if full else {"decoder_hidden_size": 32, "encoder_hidden_size": 4}
    codec = hf.DacModel(hf.DacConfig(downsampling_ratios=[2, 4, 5, 8] if full else [2, 4], **widths))
    return Decoding(codec, lambda codec, codes: codec.decode(audio_codes=codes)[0])


def _mimi(hf, full):
    small = _transformer(32) | {"num_filters": 4, "upsample_groups": 32, "sliding_window": 10, "num_quantizers": 8}
    small |= {"upsampling_ratios": [4, 2], "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    small |= {"sampling_rate": 200}  # so that it still upsamples by two before its transformer
    return Decoding(hf.MimiModel(hf.MimiConfig(**({} if full else small))), lambda codec, codes: codec.decode(codes)[0])


def _xcodec2(hf, full):
    config = hf.Xcodec2Config(encoder_hidden_size=4, **({} if full else _transformer(64) | {"quantization_dim": 1088}))
    config.semantic_model_config.num_hidden_layers = 0  # the encoder's, which is never run
    return Decoding(hf.Xcodec2Model(config), lambda codec, codes: codec.decode(audio_codes=codes)[0])


def _code2wav(hf, full):
    """The zoo has a small one."""
    qwen = peer("transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe")
    return qwen.Qwen3OmniMoeCode2Wav(qwen.Qwen3OmniMoeCode2WavConfig())


CODECS = {
    "code2wav": Codec(_code2wav, 16, 2048, 12.5),
    "mimi": Codec(_mimi, 8, 2048, 12.5),
    "xcodec2": Codec(_xcodec2, 1, 65536, 50),
    "dac": Codec(_dac, 9, 1024, 75),
}
