"""stft, istft and their gradients as convolutions, whose weight is the windowed matrix of the transform.

That is n_fft² work for a frame, which beats an FFT and its passes over memory only for the short frames of iSTFTNet.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from snakefuse.backends.audio import dft_matrix
from snakefuse.backends.cpu.convolution import Convolution
from snakefuse.backends.cpu.launch import CPU
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.expr.program import IDENTITY, parse
from snakefuse.geometry import ConvSpec, ceil_div
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.spectral import Framing, Istft, Stft
from snakefuse.ir.problem import Problem, TensorInfo

_FLOAT = torch.float32
_DIVIDED = "v1;input;load 0;div 0 1;store 2 same"
_SELECTED = "v1;input;load 0;const 0.0;where 1 0 2;store 3 same"
_matrix = lru_cache(maxsize=8)(dft_matrix)


class Analysis(Kernel):
    """One channel, to a column for the real and for the imaginary part of each bin."""

    def __init__(self, operation: Stft, problem: Problem, machine: Machine) -> None:
        self._operation, (self._output,) = operation, problem.outputs
        framing, pad, x = operation.framing, operation.pad, problem.x
        batch, length, frames, parts = math.prod(x.shape[:-1]), x.shape[-1], self._output.shape[-2], 2 * framing.bins
        spec = ConvSpec(framing.hop, pad.left, pad.right, padding_mode=pad.mode)
        # What is not fp32 yet is copied, and then dense.
        item, step = x.broadcast_strides(2) if x.dtype == _FLOAT else (length, 1)
        self._kernel = _bind(
            machine,
            Conv("conv1d", spec, parse(_DIVIDED if operation.is_gradient else IDENTITY), parse(IDENTITY)),
            x=TensorInfo((batch, 1, length), (item, 0, step), _FLOAT),
            weight=TensorInfo((parts, 1, framing.n_fft), (framing.n_fft, 0, 1), _FLOAT),
            operands=(TensorInfo((length,), (1,), _FLOAT),) * operation.is_gradient,
            output=TensorInfo((batch, parts, frames), (frames * parts, 1, parts), _FLOAT),
        )

    @property
    def tiling(self) -> str:
        return self._kernel.tiling

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        operation, framing, pad = self._operation, self._operation.framing, self._operation.pad
        window = framing.full_window(operands, _FLOAT, CPU).detach()
        matrix = _matrix(framing.n_fft, operation.is_gradient, operation.scale) * window
        envelope = [_envelope(framing, window, self._output.shape[-2], pad)] if operation.is_gradient else []
        signal = x.to(_FLOAT, memory_format=torch.contiguous_format) if x.dtype != _FLOAT else x
        output = self._output.allocate(CPU)
        self._kernel.write([output], self._kernel.pack([matrix]), signal, envelope)
        return [output]


class Synthesis(Kernel):
    """The transpose of that, over the window's envelope.

    Where a frame is a whole number of hops, a row of the result is a hop, whose samples fill the vectors as columns.
    """

    def __init__(self, operation: Istft, problem: Problem, machine: Machine) -> None:
        self._operation, (self._output,) = operation, problem.outputs
        framing, start, length = operation.framing, operation.start, self._output.shape[-1]
        batch, frames, parts = math.prod(problem.x.shape[:-2]), problem.x.shape[-1], 2 * framing.bins
        width = 1 if framing.n_fft % framing.hop else framing.hop
        first, self._skipped = divmod(start, width)
        rows = ceil_div(self._skipped + length, width)
        self._margins = Pad(first * width, framing.span(frames) - (first + rows) * width, "zeros")
        self._whole_rows = (*self._output.shape[:-1], rows * width)
        spec = ConvSpec(framing.hop // width, first, self._margins.right // width, transposed=True)
        envelope = (TensorInfo((width, rows), (1, width), _FLOAT),) * (not operation.is_gradient)
        self._kernel = _bind(
            machine,
            Conv("conv_transpose1d", spec, parse(_SELECTED), parse(_DIVIDED if envelope else IDENTITY)),
            x=TensorInfo((batch, parts, frames), (frames * parts, 1, parts), _FLOAT),
            weight=TensorInfo((parts, width, framing.n_fft // width), (framing.n_fft, 1, width), _FLOAT),
            operands=(TensorInfo((parts, 1), (1, 1), torch.bool), *envelope),
            output=TensorInfo((batch, width, rows), (rows * width, 1, width), self._output.dtype),
        )

    @property
    def tiling(self) -> str:
        return self._kernel.tiling

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        operation, framing = self._operation, self._operation.framing
        window = framing.full_window(operands, _FLOAT, CPU).detach()
        matrix = _matrix(framing.n_fft, not operation.is_gradient, operation.scale)
        # A model may put anything, even NaN, in the imaginary parts that no sample depends on.
        tensors = [matrix.any(1)]
        tensors += [] if operation.is_gradient else [_envelope(framing, window, x.shape[-1], self._margins)]
        spectra = x.detach().mT.to(torch.complex64).resolve_conj().contiguous()
        signal = torch.empty(self._whole_rows, dtype=self._output.dtype, device=CPU)
        self._kernel.write([signal], self._kernel.pack([matrix * window]), spectra, tensors)
        if signal.shape == self._output.shape:
            return [signal]
        return [self._output.allocate(CPU).copy_(signal.narrow(-1, self._skipped, self._output.shape[-1]))]


def _bind(
    machine: Machine,
    operation: Conv,
    x: TensorInfo,
    weight: TensorInfo,
    operands: tuple[TensorInfo, ...],
    output: TensorInfo,
) -> Convolution:
    problem = Problem(operation, CPU, x, operands, (output,), output.shape, (weight,))
    return Convolution(problem, machine, allows_winograd=False)


def _envelope(framing: Framing, window: Tensor, frames: int, margins: Pad) -> Tensor:
    """Without its margins, and 1 past the last frame. Between its two ends it repeats, so few frames are summed."""
    overlaps = ceil_div(framing.n_fft, framing.hop)
    envelope = framing.envelope(window, min(frames, overlaps))
    if frames > overlaps:
        cut = (overlaps - 1) * framing.hop
        middle = envelope[cut : cut + framing.hop].repeat(frames - overlaps)
        envelope = torch.cat([envelope[:cut], middle, envelope[cut:]])
    return Pad(-margins.left, -margins.right, "zeros", 1.0).apply(envelope)
