"""stft and istft."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakefuse.geometry import PADDING_MODES
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.spectral import COMPLEX, Framing, Istft, IstftBackward, Stft, StftBackward, precision
from snakefuse.ir.problem import TensorInfo
from snakefuse.ops.audio import AudioOp
from snakefuse.ops.gradients import Backward, Gradients, Mask
from snakefuse.ops.shapes import FLOATS, as_integer, check_dense, check_padding_fits, dense_strides


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """torch.stft, for half types too: (B, T) or (T,) to (B, bins, frames) or (bins, frames), with the bins adjacent.

    The spectrum is complex64, or complex128 if the signal or the window has double precision. With
    `return_complex=False` its real and imaginary parts are a last axis.
    """
    n_fft, hop, win_length, operands = _shared_arguments("stft", input, n_fft, hop_length, win_length, window)
    if pad_mode != "constant" and pad_mode not in PADDING_MODES:
        raise ValueError(f"pad_mode must be one of constant, {', '.join(PADDING_MODES)}, got {pad_mode!r}")
    if center and align_to_window is not None:
        raise ValueError(f"align_to_window={align_to_window} needs center=False")
    left, right, mode = 0, 0, "zeros"
    if center:
        left, right, mode = n_fft // 2, n_fft // 2, "zeros" if pad_mode == "constant" else pad_mode
    elif align_to_window:
        left, right = (n_fft - win_length) // 2, (n_fft - win_length + 1) // 2
    if onesided is None:
        onesided = not (input.is_complex() or (window is not None and window.is_complex()))
    settings = (n_fft, hop, win_length, bool(normalized), left, right, mode, bool(onesided))
    spectrum = _stft(input, operands, *settings)[0].mT
    return spectrum if return_complex is None or return_complex else torch.view_as_real(spectrum)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """torch.istft, for half types too: (B, bins, frames) or (bins, frames) to (B, T) or (T,), in the window's dtype.

    It divides by max(Σ window², 1e-11), where torch waits for the device and refuses a sum that small.
    """
    n_fft, hop, win_length, operands = _shared_arguments("istft", input, n_fft, hop_length, win_length, window)
    if input.dim() not in (2, 3):
        raise _not_a_spectrum(input)
    bins = input.shape[-2]
    if onesided is None:
        onesided = bins != n_fft and (not return_complex or bins == n_fft // 2 + 1)
    if onesided and return_complex:
        raise ValueError(f"return_complex=True needs a two-sided spectrum of n_fft={n_fft} bins")
    if not onesided and not return_complex:
        if bins != n_fft:
            raise _wrong_bins(bins, n_fft, onesided=False)
        input = input.narrow(-2, 0, n_fft // 2 + 1)  # a real signal's other bins mirror these
    start = n_fft // 2 if center else 0
    length = None if length is None else as_integer(length, "length")
    return _istft(input, operands, n_fft, hop, win_length, bool(normalized), start, length, not return_complex)[0]


def _shared_arguments(
    name: str, x: Tensor, n_fft: int, hop: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, int, int, list[Tensor]]:
    check_dense(x, name)
    if window is not None and not (isinstance(window, Tensor) and window.layout == torch.strided):
        raise TypeError(f"window must be a dense tensor or None, got {type(window).__name__}")
    n_fft = as_integer(n_fft, "n_fft")
    hop = n_fft // 4 if hop is None else as_integer(hop, "hop_length")
    win_length = n_fft if win_length is None else as_integer(win_length, "win_length")
    return n_fft, hop, win_length, [] if window is None else [window]


def _not_a_spectrum(x: Tensor) -> ValueError:
    return ValueError(f"the spectrum must be (batch, bins, frames) or (bins, frames), got the shape {tuple(x.shape)}")


def _wrong_bins(bins: int, n_fft: int, onesided: bool) -> ValueError:
    kind, wanted = ("one-sided", n_fft // 2 + 1) if onesided else ("two-sided", n_fft)
    return ValueError(f"a {kind} spectrum of n_fft={n_fft} has {wanted} bins, but this one has {bins}")


def _check_framing(framing: Framing, x: Tensor, operands: Sequence[Tensor]) -> None:
    n_fft, hop, win_length, _ = framing
    if n_fft < 1 or hop < 1 or win_length < 1:
        raise ValueError(f"n_fft, hop_length and win_length must be positive, got {n_fft}, {hop} and {win_length}")
    if win_length > n_fft:
        raise ValueError(f"the window is longer than n_fft: win_length is {win_length}, and can be at most {n_fft}")
    if len(operands) > 1:
        raise ValueError(f"the only operand is the window, got {len(operands)} tensors")
    for window in operands:
        if window.dtype not in FLOATS and not window.is_complex():
            raise TypeError(f"window must hold floats, got the dtype {window.dtype}")
        if window.device != x.device:
            raise ValueError(f"window is on the device {window.device}, but the input is on {x.device}")
        if window.dim() == 1 and window.shape[0] > n_fft:
            raise ValueError(f"the window is longer than n_fft: it has {window.shape[0]} samples, and n_fft is {n_fft}")
        if window.shape != (win_length,):
            raise ValueError(
                f"window must have the shape (win_length,), which is ({win_length},), got {tuple(window.shape)}"
            )


def _describe_stft(operation: Stft, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    framing, pad = operation.framing, operation.pad
    if x.dtype not in FLOATS and not x.is_complex():
        raise TypeError(f"stft needs a signal of real or complex floats, got the dtype {x.dtype}")
    if x.dim() not in (1, 2):
        raise ValueError(f"the signal must be (batch, time) or (time,), got the shape {tuple(x.shape)}")
    _check_framing(framing, x, operands)
    if operation.onesided and any(tensor.is_complex() for tensor in (x, *operands)):
        raise ValueError("onesided=True needs a real signal and a real window")
    if pad.mode not in PADDING_MODES or pad.left < 0:
        raise ValueError(f"a signal cannot be padded by ({pad.left}, {pad.right}) in the mode {pad.mode!r}")
    check_padding_fits(pad.mode, pad.left, pad.right, x.shape[-1])
    padded = x.shape[-1] + pad.left + pad.right
    if padded < framing.n_fft:
        raise ValueError(f"the signal is shorter than n_fft={framing.n_fft}: it has {padded} samples with its padding")
    frames = (padded - framing.n_fft) // framing.hop + 1
    shape = (*x.shape[:-1], frames, framing.bins if operation.onesided else framing.n_fft)
    return (TensorInfo(shape, dense_strides(shape, False), COMPLEX[precision(x, *operands)]),)


def _describe_istft(operation: Istft, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    framing = operation.framing
    if not x.is_complex():
        raise TypeError(f"istft needs a complex spectrum, got the dtype {x.dtype}: see torch.view_as_complex")
    if x.dim() not in (2, 3):
        raise _not_a_spectrum(x)
    _check_framing(framing, x, operands)
    if x.shape[-2] != (framing.bins if operation.onesided else framing.n_fft):
        raise _wrong_bins(x.shape[-2], framing.n_fft, operation.onesided)
    if x.shape[-1] == 0:
        raise ValueError(f"the spectrum has no frames: its shape is {tuple(x.shape)}")
    if operation.onesided and operands and operands[0].is_complex():
        raise ValueError("a complex window needs return_complex=True")
    if framing.hop > framing.win_length and not operation.is_gradient:
        raise ValueError(
            f"hop_length={framing.hop} leaves gaps between windows: it can be at most win_length={framing.win_length}"
        )
    length = operation.samples(x.shape[-1])
    if length < 0:
        raise ValueError(f"length must not be negative, got {length}")
    if not 0 <= operation.start <= framing.n_fft:
        raise ValueError(f"the signal must start within the first frame, got the sample {operation.start}")
    shape = (*x.shape[:-2], length)
    return (TensorInfo(shape, dense_strides(shape, False), operation.output_dtype(x, operands)),)


def _plan(
    gradients: Callable[..., Gradients], settings: Sequence[Any], inputs: Sequence[Tensor], live: Mask, needed: Mask
) -> Backward | None:
    """A window that is being trained, or a two-sided spectrum, takes the composition."""
    *_, onesided = settings
    return partial(gradients, settings) if onesided and not any(needed[1:]) else None


def _stft_gradients(settings: Sequence[Any], inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Gradients:
    (*framing, left, right, mode, _), (x, *window), (seed,) = settings, inputs, seeds
    (padded,) = _stft_backward(seed.mT, window, *framing, 0, left + x.shape[-1] + right, True)
    return [Pad(left, right, mode).adjoint(padded).to(x.dtype), *[None] * len(window)]


def _istft_gradients(settings: Sequence[Any], inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Gradients:
    (*framing, start, _, _), (x, *window), (seed,) = settings, inputs, seeds
    if x.dtype == torch.complex128:
        seed = seed.double()
    right = Framing(*framing).span(x.shape[-1]) - start - seed.shape[-1]
    (spectra,) = _istft_backward(seed, window, *framing, start, right, "zeros", True)
    return [spectra.mT.to(x.dtype), *[None] * len(window)]


def _analysis(kind: type[Stft], *settings: Any) -> Stft:
    *framing, left, right, mode, onesided = settings
    return kind(Framing(*framing), Pad(left, right, mode), onesided)


def _synthesis(kind: type[Istft], *settings: Any) -> Istft:
    *framing, start, length, onesided = settings
    return kind(Framing(*framing), start, length, onesided)


_FRAMING = "int n_fft, int hop_length, int win_length, bool normalized"
_ANALYSIS = f"{_FRAMING}, int left, SymInt right, str mode, bool onesided"
_SYNTHESIS = f"{_FRAMING}, int start, SymInt? length, bool onesided"
_stft = AudioOp("stft", _ANALYSIS, partial(_analysis, Stft), _describe_stft, backward=partial(_plan, _stft_gradients))
_istft = AudioOp(
    "istft", _SYNTHESIS, partial(_synthesis, Istft), _describe_istft, backward=partial(_plan, _istft_gradients)
)
_stft_backward = AudioOp("stft_backward", _SYNTHESIS, partial(_synthesis, StftBackward), _describe_istft)
_istft_backward = AudioOp("istft_backward", _ANALYSIS, partial(_analysis, IstftBackward), _describe_stft)
