"""Convolutions of every channel by itself, in fp32, as which front ends write resampling."""

import torch
from torch import Tensor

from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.passes.fold import Builder


def filtered(build: Builder, x: Value, taps: Tensor, spec: ConvSpec) -> Value:
    weight = taps.to(build.device, torch.float32).repeat(x.channels, 1, 1)
    return build.conv(x, weight, None, spec._replace(groups=x.channels), is_exact=True)


def repeated(build: Builder, x: Value, factor: int) -> Value:
    return filtered(build, x, torch.ones(factor), ConvSpec(factor, transposed=True))


def every(build: Builder, x: Value, step: int) -> Value:
    """Its rows 0, step, 2 step and so on."""
    return x if step == 1 else filtered(build, x, torch.ones(1), ConvSpec(step))
