"""BigVGAN's generator (Lee et al., 2023), with the options of its v2 releases."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleList

from snakefuse import nn
from snakefuse.models.config import Entries, read_stages
from snakefuse.models.frozen import on_packed_weights
from snakefuse.models.generator import Generator, as_operand, check_input
from snakefuse.models.layers import branch_convs, mean_of_branches, plus_skip, rounded_to, same_conv, upsampler
from snakefuse.ops.activation import FusedActivation
from snakefuse.ops.fusion import Pointwise


class _Branch(torch.nn.Module):
    """x + conv(activation(x)) for each dilation. Paired, each is followed by an undilated convolution."""

    def __init__(
        self,
        channels: int,
        taps: int,
        dilations: tuple[int, ...],
        is_paired: bool,
        activation: Callable[[int], torch.nn.Module],
    ) -> None:
        super().__init__()
        self._is_paired, self._depth = is_paired, len(dilations)
        if is_paired:
            self.convs1 = branch_convs(channels, taps, dilations)
            self.convs2 = branch_convs(channels, taps, [1] * len(dilations))
        else:
            self.convs = branch_convs(channels, taps, dilations)
        self.activations = ModuleList(activation(channels) for _ in range((1 + is_paired) * len(dilations)))

    def forward(self, x: Tensor, finish: Pointwise | None) -> Any:
        activations = iter(self.activations)
        steps = zip(self.convs1, self.convs2, strict=True) if self._is_paired else zip(self.convs, strict=True)
        for depth, convs in enumerate(steps, 1):
            y = convs[0](next(activations)(x)) if self._is_paired else x
            x = convs[-1](next(activations)(y), epilogue=plus_skip(x, finish if depth == self._depth else None))
        return x


class BigVGAN(Generator):
    """BigVGAN's generator, from the entries of NVIDIA's config.json."""

    _checkpoint_names = ("bigvgan_generator.pt",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        entries = Entries(config)
        stages, is_paired = read_stages(entries), entries.choice("resblock", "1", "2") == "1"
        periodic = nn.Snake if entries.choice("activation", "snake", "snakebeta") == "snake" else nn.SnakeBeta
        logscale = entries.flag("snake_logscale")

        def activation(channels: int) -> torch.nn.Module:
            return nn.AntiAliasedActivation(periodic(channels, alpha_logscale=logscale))

        self.conv_pre = same_conv(entries.count("num_mels"), stages[0].in_channels, 7)
        self.ups = ModuleList(ModuleList([upsampler(stage)]) for stage in stages)
        self.resblocks = ModuleList(
            _Branch(stage.channels, *branch, is_paired, activation) for stage in stages for branch in stage.branches
        )
        self.activation_post = activation(stages[-1].channels)
        self.conv_post = same_conv(stages[-1].channels, 1, 7, bias=entries.flag("use_bias_at_final", True))
        self._bound = (
            FusedActivation.tanh() if entries.flag("use_tanh_at_final", True) else FusedActivation.clamp(-1, 1)
        )

    @on_packed_weights
    def forward(self, x: Tensor) -> Tensor:
        """A log-mel spectrogram of (batch, num_mels, frames) to audio of (batch, 1, samples), in x's dtype."""
        check_input("x", x, self.conv_pre.bias, batch=None, num_mels=self.conv_pre.in_channels, frames=None)
        y = self.conv_pre(as_operand(x, self.conv_pre.bias))
        for index, stage in enumerate(self.ups):
            (up,) = stage.children()
            y = mean_of_branches(self._branches(index), up(y))
        audio: Tensor = self.conv_post(self.activation_post(y), epilogue=rounded_to(x.dtype, self._bound))
        return audio.to(x.dtype)
