"""iSTFTNet (Kaneko et al., 2022) as StyleTTS 2 and Kokoro have it: with a style vector and a harmonic source."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import ModuleList

from snakefuse.expr.evaluate import working_dtype
from snakefuse.models.adain import Measured, StyledBranch
from snakefuse.models.config import Entries, Stage, read_stages
from snakefuse.models.excitation import Excitation
from snakefuse.models.fourier import synthesised
from snakefuse.models.frozen import on_packed_weights
from snakefuse.models.generator import Generator, as_operand, check_input
from snakefuse.models.layers import Conv, mean_of_branches, plus_skip, rounded_to, same_conv, upsampler
from snakefuse.ops.activation import FusedActivation
from snakefuse.ops.padding import pad1d

_ACTIVATION, _LAST_ACTIVATION = FusedActivation.leaky_relu(0.1), FusedActivation.leaky_relu(0.01)


class ISTFTNet(Generator):
    """Kokoro's generator, from its config.json or from the arguments of `kokoro.istftnet.Generator` as a mapping."""

    _checkpoint_names = ("generator.pt", "kokoro-v1_0.pth", "kokoro-v1_1-zh.pth")
    _checkpoint_prefixes = ("generator.", "decoder.generator.")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        nested = config.get("istftnet")
        entries = Entries({**config, **nested} if isinstance(nested, Mapping) else config)
        stages, self._style_channels = read_stages(entries), entries.count("style_dim")
        self._n_fft, self._hop = entries.count("gen_istft_n_fft"), entries.count("gen_istft_hop_size")
        _check_lengths_agree(stages, self._n_fft, self._hop)
        strides = [stage.stride for stage in stages]

        self.m_source = Excitation(math.prod(strides) * self._hop, self._n_fft, self._hop)
        self.noise_convs = ModuleList(
            _source_conv(self._n_fft + 2, stage.channels, math.prod(strides[index + 1 :]))
            for index, stage in enumerate(stages)
        )
        self.noise_res = ModuleList(
            StyledBranch(stage.channels, 11 if stage is stages[-1] else 7, (1, 3, 5), self._style_channels)
            for stage in stages
        )
        self.ups = ModuleList(map(upsampler, stages))
        self.resblocks = ModuleList(
            StyledBranch(stage.channels, *branch, self._style_channels) for stage in stages for branch in stage.branches
        )
        self.conv_post = same_conv(stages[-1].channels, self._n_fft + 2, 7)
        self._in_channels = stages[0].in_channels

    @on_packed_weights
    def forward(self, x: Tensor, style: Tensor, f0: Tensor) -> Tensor:
        """(batch, channels, frames) to audio of (batch, 1, samples), in x's dtype. It draws noise.

        `style` is (batch, style_dim), and `f0` is (batch, frames) in Hz, with 0 where there is no voice.
        """
        parameter = self.conv_post.bias
        check_input("x", x, parameter, batch=None, channels=self._in_channels, frames=None)
        check_input("style", style, parameter, batch=x.shape[0], style_dim=self._style_channels)
        check_input("f0", f0, parameter, batch=x.shape[0], frames=x.shape[-1])
        if x.shape[0] == 0:
            raise ValueError(f"x must have at least one item, got the shape {tuple(x.shape)}")
        return self._from_source(x, style, self.m_source(f0))

    def _from_source(self, x: Tensor, style: Tensor, source: Tensor) -> Tensor:
        source, activated = (as_operand(each, self.conv_post.bias) for each in (source, x))
        for index in range(len(self.ups)):
            activated = self._stage(index, activated, source, style)

        # These are logarithms and angles of up to 56, so storing them in fp16 would cost the trained vocoder 17 dB.
        wide = working_dtype(activated.dtype)
        logarithms, angles = self.conv_post(activated, epilogue=rounded_to(wide)).chunk(2, 1)
        return synthesised(logarithms.exp(), angles.sin(), self._n_fft, self._hop)[:, None].to(x.dtype)

    def _stage(self, index: int, x: Tensor, source: Tensor, style: Tensor) -> Any:
        """Each stage activates its result for the next."""
        is_last, measure = index == len(self.ups) - 1, Measured.epilogue(x.dtype)
        prologue = _ACTIVATION if index == 0 else None
        upsampled = self.ups[index](x, prologue=prologue, epilogue=rounded_to(working_dtype(x.dtype)))
        if is_last:
            upsampled = pad1d(upsampled, (1, 0), "reflect")  # a centred transform has one more frame
        excited = Measured.of(self.noise_convs[index](source, epilogue=measure))
        start = Measured.of(self.noise_res[index](excited, style, finish=plus_skip(upsampled, measure)))
        finish = _LAST_ACTIVATION if is_last else _ACTIVATION
        return mean_of_branches(self._branches(index), start, style, finish=finish)

    def _translate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # Kokoro was trained with no affine map in its norms. Its code added one later, and leaves that the identity.
        identities = {name: each for name, each in self.state_dict().items() if ".norm." in name}
        return identities | tensors if identities.keys().isdisjoint(tensors) else tensors


def _source_conv(in_channels: int, channels: int, stride: int) -> Conv:
    """Brings the source's spectrum down to a stage's rate."""
    if stride == 1:
        return Conv(in_channels, channels, 1)
    return Conv(in_channels, channels, 2 * stride, stride, (stride + 1) // 2)


def _check_lengths_agree(stages: list[Stage], n_fft: int, hop: int) -> None:
    """The source is added to each stage, so both must come out equally long."""
    for stage in stages:
        if stage.stride < 2 or (stage.taps - stage.stride) % 2:
            raise ValueError(
                "each of the config's upsample_rates must be at least 2, and differ from its kernel size by an even "
                f"number, got {stage.stride} and {stage.taps}"
            )
    if n_fft % 2 or hop >= n_fft:
        raise ValueError(f"the config's gen_istft_n_fft must be even and above gen_istft_hop_size {hop}, got {n_fft}")
