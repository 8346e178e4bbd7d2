"""Fused conv1d and matmul kernels for neural vocoders and audio codecs.

One rule explains the operators: `op(..., prologue=g, epilogue=f)` equals `f(op(g(x), ...))`.

The names exported here are the public API. Every other submodule is private.
"""

from snakefuse import models, nn, onnx
from snakefuse.ops.activation import FusedActivation, clamp, snake
from snakefuse.ops.antialias import antialias
from snakefuse.ops.context import record, use_backend
from snakefuse.ops.convolution import conv1d, conv_transpose1d
from snakefuse.ops.cutlass import get_include, to_cutlass
from snakefuse.ops.layout import channels_last
from snakefuse.ops.matmul import linear, matmul
from snakefuse.ops.packing import pack
from snakefuse.ops.padding import pad1d
from snakefuse.ops.spectral import istft, stft
from snakefuse.runtime.accelerate import accelerate
from snakefuse.runtime.inside.swaps import report, restore
from snakefuse.runtime.loading import load

__version__ = "0.1.0"

__all__ = [
    "FusedActivation",
    "accelerate",
    "antialias",
    "channels_last",
    "clamp",
    "conv1d",
    "conv_transpose1d",
    "get_include",
    "istft",
    "linear",
    "load",
    "matmul",
    "models",
    "nn",
    "onnx",
    "pack",
    "pad1d",
    "record",
    "report",
    "restore",
    "snake",
    "stft",
    "to_cutlass",
    "use_backend",
]
