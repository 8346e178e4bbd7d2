"""The generators' convolutions: `snakefuse.nn`'s, with weight norm for training and a packed weight for inference.

Weight norm is written here since neither of torch's forms survives copying: the hook breaks `deepcopy`, and the
parametrization breaks `pickle`. The keys are the hook's, which the makers' code reads.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from typing_extensions import Self

from snakefuse import nn
from snakefuse.expr.evaluate import working_dtype
from snakefuse.models.config import Stage
from snakefuse.models.frozen import packed_if_frozen
from snakefuse.ops.fusion import Chain, Pointwise, Weight


class Layer(torch.nn.Module):
    """Holds either `weight`, or `weight_g` and `weight_v`."""

    weight: Tensor

    @property
    def is_normalised(self) -> bool:
        return "weight_v" in self._parameters

    def __getattr__(self, name: str) -> Any:
        parameters = self.__dict__.get("_parameters", {})
        if name in parameters:
            return parameters[name]
        if name == "weight" and "weight_v" in parameters:
            return torch._weight_norm(parameters["weight_v"], parameters["weight_g"], 0)
        return super().__getattr__(name)

    def normalise(self) -> Self:
        length, direction = _split(self.weight.detach())
        del self.weight
        self.weight_g, self.weight_v = Parameter(length), Parameter(direction)
        return self

    def fold(self) -> None:
        if self.is_normalised:
            with torch.inference_mode(False):  # an inference tensor could never be trained
                weight = Parameter(self.weight.detach(), self.weight_v.requires_grad)
            del self.weight_g, self.weight_v
            self.weight = weight

    def _operator_weight(self) -> Weight:
        return packed_if_frozen(self.weight)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take a weight in any of the three forms."""
        plain, length, direction = (prefix + name for name in ("weight", "weight_g", "weight_v"))
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[hook_style(key)] = state_dict.pop(key)
        if self.is_normalised and plain in state_dict:
            state_dict[length], state_dict[direction] = _split(state_dict.pop(plain))
        elif not self.is_normalised and length in state_dict and direction in state_dict:
            state_dict[plain] = torch._weight_norm(state_dict.pop(direction), state_dict.pop(length), 0)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Conv(Layer, nn.Conv1d):
    pass


class Upsampler(Layer, nn.ConvTranspose1d):
    pass


def hook_style(key: str) -> str:
    """A state-dict key of torch's weight-norm parametrization, as its hook would have it."""
    return key.replace("parametrizations.weight.original0", "weight_g").replace(
        "parametrizations.weight.original1", "weight_v"
    )


def _split(weight: Tensor) -> tuple[Tensor, Tensor]:
    length = torch.norm_except_dim(weight, 2, 0)
    return length, torch.where(length == 0, 1.0, weight)  # a pruned filter needs some direction, or it is 0 / 0


def same_conv(in_channels: int, out_channels: int, taps: int, dilation: int = 1, bias: bool = True) -> Conv:
    """It keeps the length."""
    return Conv(in_channels, out_channels, taps, padding=taps // 2 * dilation, dilation=dilation, bias=bias).normalise()


def branch_convs(channels: int, taps: int, dilations: Iterable[int]) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(same_conv(channels, channels, taps, dilation) for dilation in dilations)


def upsampler(stage: Stage) -> Upsampler:
    padding = (stage.taps - stage.stride) // 2
    return Upsampler(stage.in_channels, stage.channels, stage.taps, stage.stride, padding).normalise()


def mean_of_branches(branches: Sequence[Callable[..., Any]], *inputs: Any, finish: Pointwise | None = None) -> Any:
    """`finish` of the mean of each `branch(*inputs)`, with no pass of its own.

    A branch fuses its keyword `finish` into its last convolution, so each adds itself to the total so far.
    """
    total = None
    for branch in branches[:-1]:
        total = branch(*inputs, finish=plus_skip(total))
    return branches[-1](*inputs, finish=plus_skip(total, Chain(operator.mul, 1 / len(branches), finish)))


def plus_skip(skip: Tensor | None, finish: Pointwise | None = None) -> Pointwise | None:
    return finish if skip is None else Chain(operator.add, skip, finish)


def rounded_to(dtype: torch.dtype, finish: Pointwise | None = None) -> Pointwise | None:
    """An epilogue whose result is stored in `dtype`. None can ask for float64, which only a float64 input gives."""
    return finish if dtype == torch.float64 else lambda y: (y if finish is None else finish(y)).to(dtype)


@contextmanager
def full_precision(parameter: Tensor) -> Iterator[torch.dtype]:
    """Turn autocast off, and yield fp32, or float64 in a float64 model."""
    with torch.autocast(parameter.device.type, enabled=False):
        yield working_dtype(parameter.dtype)
