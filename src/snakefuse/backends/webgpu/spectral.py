"""stft and istft. The transform is a matmul with the DFT's matrix, so one kernel serves every n_fft."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from snakefuse.backends.audio import dft_matrix
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.elementwise import record_program
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.launch import COPY, Access, Box, Launch, scaled
from snakefuse.backends.webgpu.layer import Layer, Shape
from snakefuse.backends.webgpu.memory import Array
from snakefuse.backends.webgpu.round_trip import round_trip
from snakefuse.expr.program import parse
from snakefuse.geometry import ConvSpec, ceil_div, round_up
from snakefuse.ir.ops.spectral import SMALLEST_ENVELOPE, Istft, Stft
from snakefuse.ir.problem import Problem

MAX_N_FFT = 4096  # whose matrix takes 67 MB

_CPU = torch.device("cpu")
_THREADS = 128
_TIMES_WINDOW = parse("v1;input;load 0;mul 0 1;store 2 float32")
_OVER_ENVELOPE = parse("v1;input;load 0;mul 0 1;load 1;div 2 3;store 4 float32")


@lru_cache(maxsize=4)
def _transform(gpu: Gpu, n_fft: int, is_inverse: bool, doubles_mirrored: bool) -> tuple[Layer, Array]:
    """Between a frame and its bins, each a real part and then an imaginary one."""
    matrix = dft_matrix(n_fft, doubles_mirrored)
    weight = matrix.T if is_inverse else matrix
    layer = Layer(ConvSpec(), Shape(1, 1, *weight.shape))
    return layer, layer.pack(gpu, weight[None, None, None])


class Analysis(Kernel):
    def __init__(self, gpu: Gpu, operation: Stft, problem: Problem) -> None:
        self._gpu, self._operation, self._output = gpu, operation, problem.outputs[0]

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        operation, spectra = self._operation, self._output.allocate(_CPU)
        frames, window = spectra.shape[-2], operation.framing.full_window(operands, torch.float32, _CPU)
        inputs = [x.reshape(-1, x.shape[-1], 1), (window * operation.scale).view(1, 1, -1)]
        if operation.is_gradient:
            inputs.append(operation.framing.envelope(window, frames).view(1, 1, -1))
        round_trip(self._gpu, self._record, inputs, [torch.view_as_real(spectra).view(len(inputs[0]), frames, -1)])
        return [spectra]

    def _record(self, commands: Commands, x: Array, operands: Sequence[Array], outputs: Sequence[Array]) -> None:
        operation, (n_fft, hop, *_), (items, frames, _) = self._operation, self._operation.framing, outputs[0].shape
        shape, length = (items, frames, n_fft), operation.framing.span(frames)
        # Each item starts on a quad, or the shaders would depend on the length.
        padded = commands.scratch.array("padded", (items, round_up(length, 4), 1))
        record_program(commands, COPY, x, (), [padded.rows(0, length)], pad=operation.pad)

        def framed(signal: Array) -> Array:
            return signal._replace(shape=shape, strides=(signal.strides[0], hop, 1))

        (window, *envelope), windowed = operands, commands.scratch.array("frames", shape)
        program = _OVER_ENVELOPE if envelope else _TIMES_WINDOW
        record_program(commands, program, framed(padded), [window, *map(framed, envelope)], [windowed])
        layer, matrix = _transform(self._gpu, n_fft, False, operation.is_gradient)
        layer.record(commands, windowed, matrix, outputs)


class Synthesis(Kernel):
    def __init__(self, gpu: Gpu, operation: Istft, problem: Problem) -> None:
        self._gpu, self._operation, self._output = gpu, operation, problem.outputs[0]

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        framing, signal = self._operation.framing, self._output.allocate(_CPU)
        spectra = x.detach().mT.to(torch.complex64, copy=True, memory_format=torch.contiguous_format)
        spectra.imag[..., :: (framing.n_fft + 1) // 2] = 0  # a model may put anything there, even NaN
        inputs = [
            torch.view_as_real(spectra).view(-1, x.shape[-1], 2 * framing.bins),
            framing.full_window(operands, torch.float32, _CPU).view(1, 1, -1),
        ]
        round_trip(self._gpu, self._record, inputs, [signal.view(len(inputs[0]), -1, 1)])
        return [signal]

    def _record(self, commands: Commands, x: Array, operands: Sequence[Array], outputs: Sequence[Array]) -> None:
        operation, (n_fft, hop, *_), (items, count, _) = self._operation, self._operation.framing, x.shape
        frames, length = commands.scratch.array("frames", (items, count, n_fft)), outputs[0].shape[1]
        layer, matrix = _transform(self._gpu, n_fft, True, not operation.is_gradient)
        layer.record(commands, x, matrix, [frames])

        def written(box: Box) -> Box:
            return box[0], scaled(box[1], _THREADS), range(1)

        def read(box: Box) -> Box:
            samples = scaled(box[1], _THREADS, n_fft - operation.start, operation.start)
            return box[0], range(samples.start // hop, ceil_div(samples.stop, hop)), range(n_fft)

        numbers = {"rows": length, "input_rows": count, "n_fft": n_fft, "hop": hop, "start": operation.start}
        commands.launch(
            Launch(
                "overlap_add",
                {"threads": _THREADS, "divides": not operation.is_gradient},
                (items, ceil_div(length, _THREADS), 1),
                numbers | {"scale": operation.scale, "smallest_envelope": SMALLEST_ENVELOPE},
                {"x": Access(frames, read, 1), "window": Access.whole(operands[0], 1)},
                [Access(outputs[0], written)],
            )
        )
