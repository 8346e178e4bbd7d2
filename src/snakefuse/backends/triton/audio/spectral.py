"""stft, istft and their gradients: one kernel for a small transform, and one beside torch's FFT for any other."""

import math

import torch

from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.blocks import Target, cover, least_padding
from snakefuse.backends.triton.device.spectral import Options
from snakefuse.backends.triton.source import Signature, as_tuple
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.spectral import Istft, Stft
from snakefuse.ir.problem import Problem, TensorInfo

# A direct transform is unrolled, so its work and its time to compile grow with the square of this.
MAX_DIRECT = 32
# A direct inverse loads every bin of each frame that covers a sample. With many more than this it spills.
_MAX_LOADS = 80
_WARPS = 4
_BLOCK = 512  # elements, for framing and overlap-add

_IMPORTS = """\
from snakefuse.backends.triton.device import spectral, spectral_direct
from snakefuse.backends.triton.device.spectral import Options, Sizes"""


def is_direct(operation: Stft | Istft) -> bool:
    n_fft, hop, *_ = operation.framing
    loads = ceil_div(n_fft, hop) * (n_fft // 2 + 1)
    return n_fft <= MAX_DIRECT and (isinstance(operation, Stft) or (loads <= _MAX_LOADS and hop <= MAX_DIRECT))


def plan_spectral(operation: Stft | Istft, problem: Problem, target: Target) -> AudioPlan:
    """Unless the transform is direct, the kernel has dense fp32 frames in place of the spectrum."""
    x, (output,), (n_fft, hop, *_) = problem.x, problem.outputs, operation.framing
    if isinstance(operation, Stft):
        batch, frames, length = math.prod(x.shape[:-1]), output.shape[-2], x.shape[-1]
    else:
        batch, frames, length = math.prod(x.shape[:-2]), x.shape[-1], output.shape[-1]

    lanes = _WARPS * target.warp_size
    if isinstance(operation, Stft) and is_direct(operation):
        kernel, runs, height, width = "spectral_direct.analyse", frames, lanes, cover(output.shape[-1], MAX_DIRECT)
        grid = ceil_div(batch * runs, height)
    elif isinstance(operation, Stft):
        kernel, runs, width = "spectral.cut_frames", frames, least_padding(n_fft, (_BLOCK, 256, 128, 64))
        height, strides = _BLOCK // width, (frames * n_fft, n_fft, 1)[-len(output.shape) :]
        output = TensorInfo((*output.shape[:-1], n_fft), strides, torch.float32)
        grid = ceil_div(batch * runs, height) * ceil_div(n_fft, width)
    elif is_direct(operation):
        kernel, runs = "spectral_direct.synthesise", ceil_div(operation.start % hop + length, hop)
        height, width = lanes, cover(hop, MAX_DIRECT)
        grid = ceil_div(batch * runs, height)
    else:
        kernel, runs, height, width = "spectral.overlap_add", ceil_div(length, _BLOCK), 1, _BLOCK
        grid = batch * runs

    # A reflection doubles an index.
    is_long = max(length, frames * hop) + n_fft >= 2**29 or batch * frames * n_fft >= 2**31 - 2**24
    signature = Signature(is_long or needs_64_bits([x, output, *problem.operands]))
    arguments = [
        signature.tensor("frames") if kernel == "spectral.overlap_add" else _view(operation, x, signature),
        as_tuple(
            each
            for info in problem.operands
            for each in (signature.tensor("window"), signature.stride(info.strides[-1]))
        ),
        signature.tensor("output"),
        f"Sizes{as_tuple(map(signature.integer, (batch, frames, length, runs)))}",
        f"Options{tuple(_options(operation, height, width, signature.is_wide))}",
        *(_twiddles(n_fft) if is_direct(operation) else ()),
    ]
    text = signature.module(f"fused_{operation.name}", [_IMPORTS], [f"{kernel}({', '.join(arguments)})"])
    return AudioPlan(text, grid, signature.values, [Buffer(output)], _WARPS)


def _options(operation: Stft | Istft, height: int, width: int, is_wide: bool) -> Options:
    framing = operation.framing
    start, mode = (operation.pad.left, operation.pad.mode) if isinstance(operation, Stft) else (operation.start, None)
    is_of_istft = isinstance(operation, Istft) != operation.is_gradient
    return Options(
        n_fft=framing.n_fft,
        hop=framing.hop,
        overlaps=ceil_div(framing.n_fft, framing.hop),
        window_start=framing.window_start,
        win_length=framing.win_length,
        start=start,
        reflects=mode == "reflect",
        replicates=mode == "replicate",
        wraps=mode == "circular",
        divides=is_of_istft,
        scale=operation.scale,
        mirror_gain=2.0 if is_of_istft else 1.0,
        height=height,
        width=width,
        is_wide=is_wide,
    )


def _view(operation: Stft | Istft, x: TensorInfo, signature: Signature) -> str:
    """Rows are samples or frames, and columns are bins."""
    rank = 2 if isinstance(operation, Stft) else 3
    batch = signature.integer(x.broadcast_strides(rank)[0])
    bins = "0" if isinstance(operation, Stft) else signature.stride(x.strides[-2])
    return f"View({signature.tensor('x')}, {batch}, {signature.stride(x.strides[-1])}, {bins})"


def _twiddles(n_fft: int) -> list[str]:
    """Rounded, so that the zeros are exact."""
    angles = [2 * math.pi * step / n_fft for step in range(n_fft)]
    return [as_tuple(repr(round(wave(angle), 12)) for angle in angles) for wave in (math.cos, math.sin)]
