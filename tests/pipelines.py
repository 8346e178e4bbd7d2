"""Other people's whole pipelines, with random weights: narrow for the tests, and at their sizes for the benchmarks."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from whole_codecs import DECODERS, ENCODERS, Codec
from zoo import module_of, peer


class Pipeline(NamedTuple):
    model: Callable
    draw: Callable  # takes a length, and gives the example
    part: str  # the method that one would swap by hand


def _built(construct):
    return Codec(lambda full: construct(), None, 0).build()


def _vits(full):
    small = {"hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 16, "upsample_initial_channel": 64}
    small |= {"prior_encoder_num_flows": 1, "duration_predictor_num_flows": 1, "upsample_rates": [8, 4]}
    small |= {"upsample_kernel_sizes": [16, 8], "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]}
    config = peer("transformers").VitsConfig(use_stochastic_duration_prediction=False, **({} if full else small))
    return Pipeline(_built(lambda: peer("transformers").VitsModel(config)), _ids(38), "decoder")


class SpeechT5(nn.Module):
    def __init__(self, full):
        super().__init__()
        library, small = peer("transformers"), {"upsample_initial_channel": 64, "resblock_kernel_sizes": [3]}
        widths = {"hidden_size": 24, "encoder_layers": 1, "decoder_layers": 1, "speech_decoder_postnet_units": 8}
        widths |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "speech_decoder_prenet_units": 8}
        self.tts = library.SpeechT5ForTextToSpeech(library.SpeechT5Config(**({} if full else widths)))
        self.vocoder = library.SpeechT5HifiGan(library.SpeechT5HifiGanConfig(**({} if full else small)))

    def forward(self, ids):
        speaker = torch.ones(1, 512, device=ids.device)
        return self.tts.generate_speech(ids, speaker, minlenratio=2, maxlenratio=2, vocoder=self.vocoder)


def _kokoro(full):
    """Its decoder has one width."""
    config = {"n_token": 178, "hidden_dim": 512, "style_dim": 128, "n_layer": 3 if full else 1, "max_dur": 4}
    config |= {"vocab": {}, "dropout": 0.2, "text_encoder_kernel_size": 5, "n_mels": 80}
    config["plbert"] = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 2048}
    config["plbert"] |= {"max_position_embeddings": 512, "num_hidden_layers": 12 if full else 1}
    config["istftnet"] = {"upsample_kernel_sizes": [20, 12], "upsample_rates": [10, 6], "upsample_initial_channel": 512}
    config["istftnet"] |= {"resblock_kernel_sizes": [3, 7, 11], "resblock_dilation_sizes": [[1, 3, 5]] * 3}
    config["istftnet"] |= {"gen_istft_n_fft": 20, "gen_istft_hop_size": 5}
    with mock.patch.object(torch, "load", return_value={}):
        model = _built(lambda: peer("kokoro.model").KModel("hexgrad/Kokoro-82M", config, "no file"))
    return Pipeline(model.forward_with_tokens, lambda count: (*_ids(178)(count), torch.randn(1, 256)), "decoder")


def _orpheus(full):
    snac = module_of(DECODERS["snac_24k"].build(full))

    def speak(tokens):
        """Seven tokens are a frame. Each new one is decoded with the three before it."""
        frames, pieces = tokens.view(-1, 7), []
        for end in range(4, len(frames) + 1):
            codes = [frames[end - 4 : end, columns].reshape(1, -1) for columns in ([0], [1, 4], [2, 3, 5, 6])]
            pieces.append(snac.decode(codes).chunk(4, -1)[1])
        return torch.cat(pieces, -1)

    return Pipeline(speak, lambda count: (torch.randint(4096, (7 * count,)),), "SNAC.decode")


def _hift(full):
    hift = module_of(DECODERS["hift"].build(full))

    def speak(mel):
        return hift.inference(speech_feat=mel, cache_source=mel.new_zeros(1, 1, 0))[0]

    return Pipeline(speak, lambda count: (torch.randn(1, 80, 4 * count),), "HiFTGenerator.inference")


def _qwen_tts(full):
    decoder = module_of(DECODERS["qwen_tts"].build(full))
    return Pipeline(
        decoder.chunked_decode, lambda count: DECODERS["qwen_tts"].draw(1, count), "Qwen3TTSTokenizerV2Decoder"
    )


def _stable_audio(full):
    vae = module_of(ENCODERS["oobleck"].build(full))
    channels = vae.config.decoder_input_channels
    return Pipeline(
        lambda x: vae.decode(x).sample, lambda count: (torch.randn(1, channels, count),), "AutoencoderOobleck.decode"
    )


def _ids(vocabulary):
    return lambda count: (torch.randint(4, vocabulary, (1, count)),)


PIPELINES = {
    "vits": _vits,
    "speecht5": lambda full: Pipeline(_built(lambda: SpeechT5(full)), _ids(81), "vocoder"),
    "kokoro": _kokoro,
    "orpheus": _orpheus,
    "hift": _hift,
    "qwen_tts": _qwen_tts,
    "stable_audio": _stable_audio,
}
