"""Trainable modules on the fused operators.

Each has the constructor arguments and the state-dict keys of the torch or BigVGAN module that it replaces.
"""

from typing import Any

import torch
from torch import Tensor

from snakefuse.ir.ops.antialias import default_taps, kaiser_sinc
from snakefuse.ops.activation import FusedActivation
from snakefuse.ops.antialias import antialias
from snakefuse.ops.convolution import conv1d, conv_transpose1d
from snakefuse.ops.fusion import Pointwise, Weight
from snakefuse.ops.matmul import linear

__all__ = ["AntiAliasedActivation", "Conv1d", "ConvTranspose1d", "Linear", "Snake", "SnakeBeta"]


class _Periodic(torch.nn.Module):
    """What Snake and SnakeBeta share."""

    alpha: torch.nn.Parameter
    beta: torch.nn.Parameter
    _parameter_names: tuple[str, ...]

    def __init__(
        self, in_features: int, alpha: float = 1.0, alpha_trainable: bool = True, alpha_logscale: bool = False
    ) -> None:
        super().__init__()
        _check_positive(in_features=in_features)
        self.in_features = in_features
        self.alpha_logscale = alpha_logscale
        self.no_div_by_zero = 1e-9
        start = 0.0 if alpha_logscale else float(alpha)  # as in BigVGAN, whose logarithms start at 0 whatever alpha is
        for name in self._parameter_names:
            self.register_parameter(name, torch.nn.Parameter(torch.full((in_features,), start), alpha_trainable))

    def forward(self, x: Tensor) -> Tensor:
        return self._activation()(x)

    def extra_repr(self) -> str:
        return f"{self.in_features}, alpha_logscale={self.alpha_logscale}"

    def _activation(self) -> FusedActivation:
        beta = self.beta if "beta" in self._parameter_names else None
        return FusedActivation.snake(self.alpha, beta, eps=self.no_div_by_zero, logscale=self.alpha_logscale)


class Snake(_Periodic):
    """x + sin²(αx) / (α + 1e-9), with one α for each of the `in_features` channels along axis 1.

    α starts at `alpha`. With `alpha_logscale` the parameter is α's logarithm, and starts at 0.
    """

    _parameter_names = ("alpha",)


class SnakeBeta(_Periodic):
    """x + sin²(αx) / (β + 1e-9). It takes `Snake`'s arguments, which apply to α and β alike."""

    _parameter_names = ("alpha", "beta")


class AntiAliasedActivation(torch.nn.Module):
    """BigVGAN's `Activation1d` as one kernel: upsample, apply a pointwise module or function, and downsample.

    The two ratios must be equal. A kernel size of None is six times the ratio.
    """

    def __init__(
        self,
        activation: Pointwise,
        up_ratio: int = 2,
        down_ratio: int = 2,
        up_kernel_size: int | None = 12,
        down_kernel_size: int | None = 12,
    ) -> None:
        super().__init__()
        if not callable(activation) or isinstance(activation, type):
            raise TypeError(f"activation must be a module or a function, such as Snake(channels), got {activation!r}")
        _check_positive(up_ratio=up_ratio, down_ratio=down_ratio)
        if up_ratio != down_ratio:
            raise ValueError(f"up_ratio and down_ratio must be equal, got {up_ratio} and {down_ratio}")
        up_taps = default_taps(up_ratio) if up_kernel_size is None else up_kernel_size
        down_taps = default_taps(down_ratio) if down_kernel_size is None else down_kernel_size
        _check_positive(up_kernel_size=up_taps, down_kernel_size=down_taps)
        if up_taps < up_ratio:
            raise ValueError(f"up_kernel_size must be at least up_ratio, {up_ratio}, got {up_taps}")
        self.up_ratio, self.down_ratio = up_ratio, down_ratio
        self.act = activation
        self.upsample = _Filter(up_taps, up_ratio)
        self.downsample = torch.nn.ModuleDict({"lowpass": _Filter(down_taps, down_ratio)})

    def forward(self, x: Tensor) -> Tensor:
        down: Any = self.downsample["lowpass"]
        return antialias(
            x, _described(self.act), up_filter=self.upsample.filter, down_filter=down.filter, ratio=self.up_ratio
        )


class _Filter(torch.nn.Module):
    """Holds a filter where BigVGAN's checkpoints have it."""

    filter: Tensor

    def __init__(self, taps: int, ratio: int) -> None:
        super().__init__()
        self.register_buffer("filter", kaiser_sinc(taps, ratio, torch.get_default_dtype(), None).view(1, 1, taps))

    def extra_repr(self) -> str:
        return f"taps={self.filter.shape[-1]}"


class Conv1d(torch.nn.Conv1d):
    """`torch.nn.Conv1d` on `snakefuse.conv1d`. A call may pass a prologue and an epilogue."""

    def forward(self, input: Tensor, *, prologue: Pointwise | None = None, epilogue: Pointwise | None = None) -> Any:
        return conv1d(
            input,
            self._operator_weight(),
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            padding_mode=self.padding_mode,
            prologue=_described(prologue),
            epilogue=_described(epilogue),
        )

    def _operator_weight(self) -> Weight:
        return self.weight


class ConvTranspose1d(torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `snakefuse.conv_transpose1d`. A call may pass a prologue and an epilogue."""

    def forward(
        self,
        input: Tensor,
        output_size: list[int] | None = None,
        *,
        prologue: Pointwise | None = None,
        epilogue: Pointwise | None = None,
    ) -> Any:
        geometry: Any = self.stride, self.padding, self.kernel_size, 1, self.dilation
        output_padding = self._output_padding(input, output_size, *geometry)
        return conv_transpose1d(
            input,
            self._operator_weight(),
            self.bias,
            self.stride,
            geometry[1],
            output_padding,
            self.groups,
            self.dilation,
            prologue=_described(prologue),
            epilogue=_described(epilogue),
        )

    def _operator_weight(self) -> Weight:
        return self.weight


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `snakefuse.linear`. A call may pass an epilogue."""

    def forward(self, input: Tensor, *, epilogue: Pointwise | None = None) -> Any:
        return linear(input, self.weight, self.bias, epilogue=_described(epilogue))


def _described(function: Any) -> Any:
    """One of our activations as a FusedActivation, which needs no tracing.

    A subclass or a hook may change what the module computes, so those are traced like any other function.
    """
    if type(function) in (Snake, SnakeBeta) and not (function._forward_hooks or function._forward_pre_hooks):
        return function._activation()
    return function


def _check_positive(**arguments: object) -> None:
    for name, value in arguments.items():
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if value.__index__() < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
