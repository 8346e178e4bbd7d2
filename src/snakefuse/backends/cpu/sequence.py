"""The operators that only an accelerated model has, through torch's own CPU kernels: flash attention, the FFT, BLAS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.problem import Problem

_SHORTEST_FFT = 128  # under which a product is as fast


class ItemByItem(Kernel):
    """The operator's composition, on just the rows that each item has."""

    def __init__(self, problem: Problem) -> None:
        self._operation = problem.operation

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        (y,), (extent, *lengths) = ragged.outputs, ragged.lengths.tolist()
        for item, (rows, input_rows) in enumerate(zip(lengths, ragged.input_lengths.tolist()[1:], strict=True)):
            self.write(x[item, :, :input_rows].T, operands, y[item, :, :rows].T)
            y[item, :, rows:extent] = 0
        return [y]

    def write(self, x: Tensor, operands: Sequence[Tensor], y: Tensor) -> None:
        """One item. x and y are (rows, channels)."""
        y.copy_(self._operation.compose(x.T[None], operands)[0][0].T)


class InverseFft(ItemByItem):
    """For a convolution that `is_inverse_dft`."""

    _operation: Conv

    @staticmethod
    def takes(conv: Conv, problem: Problem) -> bool:
        if not (conv.is_inverse_dft and len(conv.epilogue.nodes) == len(problem.outputs) == 1):
            return False
        _, hop, taps = problem.weights[0].shape
        return hop * taps >= _SHORTEST_FFT and problem.outputs[0].dtype == torch.float32

    def write(self, x: Tensor, operands: Sequence[Tensor], y: Tensor) -> None:
        window = operands[0][0].T  # by hops, with its scale: it is what the bin of 0 Hz gives
        frames = torch.fft.irfft(torch.complex(*x.chunk(2, 1)), window.numel(), norm="forward")
        frames = frames.unflatten(1, window.shape)
        y.zero_()
        for tap, weights in enumerate(window):
            shift = tap - self._operation.spec.left  # from a frame to the row that this hop of it adds to
            first, end = max(0, -shift), max(0, -shift, min(len(x), len(y) - shift))
            y[first + shift : end + shift].addcmul_(frames[first:end, tap], weights)


class AllItems(Kernel):
    """The composition, up to the longest item. A recurrence is bound by reading its weight, which then serves all."""

    def __init__(self, problem: Problem) -> None:
        self._operation = problem.operation

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        extent, ends = max(1, int(ragged.lengths[0])), ragged.lengths[1:]
        results = self._operation.compose_ragged(x[..., :extent], operands, ends, ends)
        for output, result in zip(ragged.outputs, results, strict=True):
            output[..., :extent] = result
        return [*ragged.outputs]
