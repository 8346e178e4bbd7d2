"""HiFi-GAN's generator (Kong, Kim and Bae, 2020), which is also the vocoder of VITS, Piper and SpeechT5.

Its blocks activate before they convolve, so each kernel also writes the activation that the next one reads.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleList

from snakefuse.expr.activations import leaky_relu
from snakefuse.models.config import Entries, read_stages
from snakefuse.models.frozen import on_packed_weights
from snakefuse.models.generator import Generator, as_operand, check_input
from snakefuse.models.layers import Conv, branch_convs, mean_of_branches, plus_skip, rounded_to, same_conv, upsampler
from snakefuse.ops.activation import FusedActivation
from snakefuse.ops.fusion import Chain, Pointwise

_LAST_SLOPE = 0.01


def _and_activated(x: Any, slope: float) -> tuple[Any, Any]:
    return x, leaky_relu(x, slope)


class _Branch(torch.nn.Module):
    """x + conv(activation(x)) for each dilation. Paired, each is followed by an undilated convolution."""

    def __init__(self, channels: int, taps: int, dilations: tuple[int, ...], is_paired: bool, slope: float) -> None:
        super().__init__()
        self._is_paired, self._slope, self._activation = is_paired, slope, FusedActivation.leaky_relu(slope)
        if is_paired:
            self.convs1 = branch_convs(channels, taps, dilations)
            self.convs2 = branch_convs(channels, taps, [1] * len(dilations))
        else:
            self.convs = branch_convs(channels, taps, dilations)

    def forward(self, x: Tensor, activated: Tensor, finish: Pointwise | None) -> Any:
        *steps, last = zip(self.convs1, self.convs2, strict=True) if self._is_paired else zip(self.convs, strict=True)
        for step in steps:
            x, activated = self._step(step, activated, plus_skip(x, Chain(_and_activated, self._slope)))
        return self._step(last, activated, plus_skip(x, finish))

    def _step(self, convs: tuple[torch.nn.Module, ...], activated: Tensor, epilogue: Pointwise | None) -> Any:
        if self._is_paired:
            activated = convs[0](activated, epilogue=self._activation)
        return convs[-1](activated, epilogue=epilogue)


class HiFiGAN(Generator):
    """HiFi-GAN's generator, from its authors' config or from transformers' for SpeechT5 or VITS."""

    _checkpoint_names = ("generator.pt", "model.safetensors", "pytorch_model.bin")
    _checkpoint_prefixes = ("generator.", "decoder.")
    mean: Tensor | None
    scale: Tensor | None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        entries = Entries(_in_the_authors_terms(config))
        stages, channels = read_stages(entries), entries.count("num_mels")
        is_paired = entries.choice("resblock", "1", "2") == "1"
        self._slope = entries.number("leaky_relu_slope", 0.1)
        self._activation = FusedActivation.leaky_relu(self._slope)

        self.conv_pre = same_conv(channels, stages[0].in_channels, 7)
        self.ups = ModuleList(map(upsampler, stages))
        self.resblocks = ModuleList(
            _Branch(stage.channels, *branch, is_paired, self._slope) for stage in stages for branch in stage.branches
        )
        self.conv_post = same_conv(stages[-1].channels, 1, 7, bias=entries.flag("use_bias_at_final", True))
        speaker_channels = entries.count("speaker_embedding_size", 0, least=0)
        self.cond = Conv(speaker_channels, stages[0].in_channels, 1) if speaker_channels else None
        standardises = entries.flag("normalize_before", False)
        self.register_buffer("mean", torch.zeros(channels) if standardises else None)
        self.register_buffer("scale", torch.ones(channels) if standardises else None)

    @on_packed_weights
    def forward(self, x: Tensor, speaker: Tensor | None = None) -> Tensor:
        """(batch, channels, frames) to audio of (batch, 1, samples), in x's dtype.

        `speaker` is the (batch, channels, 1) embedding of a VITS with several speakers.
        """
        check_input("x", x, self.conv_pre.bias, batch=None, channels=self.conv_pre.in_channels, frames=None)
        activated = self._start(x, speaker)
        for index, up in enumerate(self.ups):
            start = up(activated, epilogue=Chain(_and_activated, self._slope))
            finish = Chain(leaky_relu, _LAST_SLOPE if index == len(self.ups) - 1 else self._slope)
            activated = mean_of_branches(self._branches(index), *start, finish=finish)
        audio: Tensor = self.conv_post(activated, epilogue=rounded_to(x.dtype, torch.tanh))
        return audio.to(x.dtype)

    def _start(self, x: Tensor, speaker: Tensor | None) -> Any:
        parameter = self.conv_pre.bias
        if self.mean is not None and self.scale is not None:
            x = (x - self.mean[:, None]) / self.scale[:, None]
        if speaker is None:
            return self.conv_pre(as_operand(x, parameter), epilogue=self._activation)
        if self.cond is None:
            raise ValueError("speaker was given, but the config has no speaker_embedding_size")
        check_input("speaker", speaker, parameter, batch=x.shape[0], channels=self.cond.in_channels, time=1)
        offset = self.cond(as_operand(speaker, parameter))
        return self.conv_pre(as_operand(x, parameter), epilogue=plus_skip(offset, self._activation))

    def _translate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        unused = ("mean", "scale") if self.mean is None else ()  # SpeechT5 stores them either way
        return {name.replace("upsampler.", "ups."): each for name, each in tensors.items() if name not in unused}


def _in_the_authors_terms(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if "model_in_dim" in config:  # SpeechT5
        return {"num_mels": config["model_in_dim"], "resblock": "1", "normalize_before": True, **config}
    if "flow_size" in config:  # VITS
        return {"num_mels": config["flow_size"], "resblock": "1", "use_bias_at_final": False, **config}
    return config
