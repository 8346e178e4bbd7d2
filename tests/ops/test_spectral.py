"""stft and istft against torch's own in float64, on each back end that takes them."""

from functools import partial
from unittest import mock

import pytest
import torch
from harness import AUDIO_BACKENDS, BFLOAT, FLOAT, HALF, NAN, REFERENCE, TRITON_BACKENDS, check
from hypothesis import given
from hypothesis import strategies as st

import snakefuse as sf
from snakefuse.ops import dispatch

pytestmark = pytest.mark.filterwarnings(
    "ignore:A window was not provided", "ignore:The length of signal is shorter", "ignore:ComplexHalf support"
)

# One kernel each way, and a kernel beside torch's FFT.
SIZES = pytest.mark.parametrize(("n_fft", "hop"), [(20, 5), (64, 16)])


@pytest.fixture(params=AUDIO_BACKENDS)
def on(request):
    return request.param.or_skip()


def window_of(on, length, dtype=FLOAT):
    """Not symmetric, and nowhere near zero."""
    return (torch.rand(length) + 0.5).to(on.device, dtype)


def spectrum_of(on, *shape):
    return torch.randn(shape, dtype=torch.complex64).to(on.device)


def widened(tensor):
    return tensor.float() if tensor is not None and tensor.dtype in (HALF, BFLOAT) else tensor


def torch_stft(x, window=None, **options):
    return torch.view_as_real(torch.stft(widened(x), window=widened(window), return_complex=True, **options))


def torch_istft(parts, window=None, **options):
    return torch.istft(torch.view_as_complex(widened(parts).contiguous()), window=widened(window), **options)


def on_cpu(*tensors):
    return [tensor.detach().cpu() for tensor in tensors if tensor is not None]


def check_stft(on, x, window, **options):
    with on.only():
        got = sf.stft(x, window=window, return_complex=True, **options)
    assert got.dtype == torch.complex64
    assert got.mT.is_contiguous()
    check(torch.view_as_real(got).cpu(), partial(torch_stft, **options), *on_cpu(widened(x), window))


def check_istft(on, spectrum, window, **options):
    with on.only():
        got = sf.istft(spectrum, window=window, **options)
    assert got.dtype == (spectrum.dtype.to_real() if window is None else window.dtype)
    assert got.is_contiguous()
    parts = widened(torch.view_as_real(spectrum.resolve_conj()))
    check(got.cpu(), partial(torch_istft, **options), *on_cpu(parts, window))


@pytest.mark.parametrize(
    ("n_fft", "hop", "length"), [(16, 4, 333), (20, 5, 703), (32, 4, 90), (33, 8, 700), (1024, 256, 2100)]
)
def test_both_ways(on, n_fft, hop, length):
    for dtype in [FLOAT] if n_fft > 1000 and on.is_spared else on.dtypes:
        window = torch.hann_window(n_fft).to(on.device, dtype)
        check_stft(on, on.randn(2, length, dtype=dtype), window, n_fft=n_fft, hop_length=hop)
        check_istft(on, spectrum_of(on, 2, n_fft // 2 + 1, length // hop), window, n_fft=n_fft, hop_length=hop)


@SIZES
def test_defaults(on, n_fft, hop):
    x = on.randn(100, dtype=FLOAT)
    check_stft(on, x, None, n_fft=n_fft)
    check_istft(on, spectrum_of(on, n_fft // 2 + 1, 9), None, n_fft=n_fft)
    with on.only(2):
        assert torch.equal(torch.view_as_real(sf.stft(x, n_fft)), sf.stft(x, n_fft, hop, return_complex=False))


@st.composite
def framings(draw):
    n_fft = draw(st.integers(2, 32) | st.integers(33, 140))
    win_length = draw(st.just(n_fft) | st.integers(1, n_fft))
    return {"n_fft": n_fft, "win_length": win_length, "normalized": draw(st.booleans())}


BATCHES = st.sampled_from([(), (1,), (3,)])


@given(options=framings(), batch=BATCHES, data=st.data())
def test_stft_with_any_arguments(on, options, batch, data):
    n_fft, dtype = options["n_fft"], data.draw(st.sampled_from(on.dtypes))
    mode = data.draw(st.sampled_from(["reflect", "constant", "replicate", "circular", None]))
    shortest = {"reflect": n_fft // 2 + 1, "circular": n_fft // 2 + 1, None: n_fft}.get(mode, 1)
    x = on.randn(*batch, shortest + data.draw(st.integers(0, 60)), dtype=dtype)
    window = window_of(on, options["win_length"], dtype) if data.draw(st.booleans()) else None
    hop = data.draw(st.integers(1 + n_fft // 32, n_fft + 3))
    check_stft(on, x, window, hop_length=hop, center=mode is not None, pad_mode=mode or "reflect", **options)


@given(options=framings(), batch=BATCHES, data=st.data())
def test_istft_with_any_arguments(on, options, batch, data):
    n_fft, win_length, frames = options["n_fft"], options["win_length"], data.draw(st.integers(2, 12))
    hop = data.draw(st.integers(min(win_length, 1 + n_fft // 32), win_length))
    # Torch refuses to make a sample that lies in a frame but under no window.
    center = win_length < n_fft or data.draw(st.booleans())
    longest = (frames - 1) * hop + (0 if win_length < n_fft else 2 * n_fft)
    length = data.draw(st.none() | st.integers(1, longest))
    window = window_of(on, win_length, data.draw(st.sampled_from(on.dtypes))) if data.draw(st.booleans()) else None
    spectrum = spectrum_of(on, *batch, n_fft // 2 + 1, frames)
    check_istft(on, spectrum, window, hop_length=hop, center=center, length=length, **options)


@SIZES
def test_align_to_window(on, n_fft, hop):
    x, options = on.randn(2, 150, dtype=FLOAT), {"hop_length": hop, "center": False, "align_to_window": True}
    check_stft(on, x, window_of(on, n_fft - 6), n_fft=n_fft, win_length=n_fft - 6, **options)
    # With an odd margin, which torch can fail on, the last window still reaches the last sample.
    with on.only():
        sums = sf.stft(x, n_fft, 1, n_fft - 5, center=False, align_to_window=True)[:, 0].real
    check(sums.cpu(), lambda x: x.unfold(-1, n_fft - 5, 1).sum(-1), x.cpu())


@SIZES
def test_any_strides(on, n_fft, hop):
    options, bins = {"n_fft": n_fft, "hop_length": hop}, n_fft // 2 + 1
    window, signal = window_of(on, 2 * n_fft + 1)[1::2], on.randn(101, 6, dtype=FLOAT)
    for x in (signal.T[::2, 1:], signal[:, 0].expand(2, -1), torch.complex(signal, signal).conj().imag.T):
        check_stft(on, x, window, **options)
    spectra = spectrum_of(on, 2, 2 * bins, 2 * bins)
    cut = spectra[:, 1::2, 1::3]
    for spectrum in (sf.channels_last(cut), cut, cut.conj(), cut[:1, :, :1].expand(2, -1, 5)):
        before = spectrum.clone()
        check_istft(on, spectrum, window, **options)
        assert torch.equal(spectrum, before)


@SIZES
def test_half_and_two_sided_spectra_give_a_real_signal(on, n_fft, hop):
    parts = on.randn(2, n_fft // 2 + 1, 7, 2, dtype=HALF)
    check_istft(on, torch.view_as_complex(parts), None, n_fft=n_fft, hop_length=hop)
    check_istft(on, spectrum_of(on, 2, n_fft, 7), window_of(on, n_fft), n_fft=n_fft, hop_length=hop)


@pytest.mark.parametrize("window_dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_complex_signals_and_windows(dtype, window_dtype):
    x, window = torch.randn(2, 50, dtype=dtype), torch.rand(8, dtype=window_dtype) + 1
    with REFERENCE.only(2):
        spectrum = sf.stft(x, 10, 3, 8, window, onesided=False)
        signal = sf.istft(spectrum, 10, 3, 8, window, return_complex=True)
    torch.testing.assert_close(spectrum, torch.stft(x, 10, 3, 8, window, onesided=False, return_complex=True))
    torch.testing.assert_close(signal, torch.istft(spectrum, 10, 3, 8, window, return_complex=True))


@SIZES
def test_nan_stays_in_the_frames_that_touch_it(on, n_fft, hop):
    x, window = on.randn(2, 20 * hop, dtype=FLOAT), window_of(on, n_fft)
    x[1, 10 * hop] = NAN
    with on.only(2):
        spectrum = sf.stft(x, n_fft, hop, window=window, center=False)
        signal = sf.istft(spectrum, n_fft, hop, window=window, center=False)
    frames, samples = torch.zeros(spectrum.shape, dtype=torch.bool), torch.zeros(x.shape, dtype=torch.bool)
    frames[1, :, 7:11], samples[1, 7 * hop : 14 * hop] = True, True
    assert torch.equal(spectrum.isnan().cpu(), frames)
    assert torch.equal(signal.isnan().cpu(), samples)


@SIZES
def test_samples_under_no_window_are_zero(on, n_fft, hop):
    x = on.randn(n_fft + 3 * hop, dtype=FLOAT)
    options = {"win_length": n_fft - 4, "center": False}
    with on.only(2):
        signal = sf.istft(sf.stft(x, n_fft, hop, **options), n_fft, hop, **options)
    assert signal[[0, 1, -2, -1]].tolist() == [0] * 4
    check(signal[2:-2], lambda x: x[2:-2], x)


@SIZES
def test_an_empty_batch_launches_nothing(on, n_fft, hop):
    x = on.randn(0, 100, dtype=FLOAT).requires_grad_()
    with on.only(0):
        spectrum = sf.stft(x, n_fft, hop)
        signal = sf.istft(spectrum, n_fft, hop, length=100)
        signal.sum().backward()
    assert (spectrum.shape, spectrum.dtype) == ((0, n_fft // 2 + 1, 100 // hop + 1), torch.complex64)
    assert signal.shape == x.grad.shape == (0, 100)


@SIZES
@pytest.mark.parametrize("on", TRITON_BACKENDS, indirect=True)
def test_64_bit_offsets(on, n_fft, hop):
    from snakefuse.backends.triton.audio import spectral

    options, window = {"n_fft": n_fft, "hop_length": hop}, window_of(on, n_fft)
    is_wide = mock.Mock(return_value=True)
    with mock.patch.object(spectral, "needs_64_bits", is_wide), mock.patch.object(dispatch, "bound_calls", {}):
        check_stft(on, on.randn(2, 100, dtype=FLOAT), window, **options)
        check_istft(on, spectrum_of(on, 2, n_fft // 2 + 1, 9), window, **options)
    assert is_wide.call_count == 2


def round_trip(on, x, n_fft, hop, center=True, length=None):
    window = torch.hann_window(n_fft).to(on.device, x.dtype)
    with on.only(2):
        spectrum = sf.stft(x, n_fft, hop, window=window, center=center, return_complex=True)
        signal = sf.istft(spectrum, n_fft, hop, window=window, center=center, length=length)
    assert (spectrum.dtype, signal.dtype) == (torch.complex64, x.dtype)
    return signal


def test_the_envelope_does_not_underflow_in_half(on):
    x = on.randn(4096, dtype=HALF)
    signal = round_trip(on, x, 1024, 256, center=False)
    assert signal.isfinite().all()
    assert (signal - x)[256:-256].abs().max() <= 2e-2


@pytest.mark.parametrize(("length", "tail"), [(None, []), (22, [15, 14, 13, 12, 0, 0])])
def test_round_trip_of_a_ramp(on, length, tail):
    signal = round_trip(on, on.tensor(range(1, 17), FLOAT), 8, 2, length=length)
    check(signal, lambda expected: expected, on.tensor([*range(1, 17), *tail], FLOAT))
    assert signal[20:].tolist() == tail[4:]


def test_one_centred_frame_is_an_empty_signal(on):
    with on.only(0):
        signal = sf.istft(spectrum_of(on, 5, 1), 8, 2, window=torch.hann_window(8, device=on.device))
    assert (signal.shape, signal.dtype) == ((0,), FLOAT)


@pytest.mark.parametrize(("n_fft", "hop"), [(8, 2), (20, 5)])
def test_half_types_make_the_round_trip(on, n_fft, hop):
    for dtype in {HALF, BFLOAT} & set(on.dtypes):
        x = on.tensor(range(1, 17), dtype)
        assert torch.equal(round_trip(on, x, n_fft, hop, length=16), x)


def gradient(function, x, *others):
    """Of a sum with fixed, uneven weights."""
    x = x.detach().requires_grad_()
    y = function(x, *others)
    weights = (torch.arange(y.numel(), device=y.device) * 7 % 16 - 8).reshape(y.shape) / 8
    return torch.autograd.grad(y, x, weights.to(y.dtype))[0]


@pytest.mark.parametrize(
    ("options", "mode", "length"),
    [
        ({"n_fft": 20, "hop_length": 5}, "reflect", None),
        ({"n_fft": 15, "hop_length": 4, "win_length": 12, "normalized": True}, "replicate", 21),
        ({"n_fft": 8, "hop_length": 8, "center": False}, "reflect", 99),
        ({"n_fft": 64, "hop_length": 16}, "circular", 200),
        ({"n_fft": 45, "hop_length": 10, "win_length": 40, "normalized": True}, "constant", 31),
    ],
)
def test_gradients(on, options, mode, length):
    for dtype in on.dtypes:
        window = window_of(on, options.get("win_length", options["n_fft"]), dtype)
        x, parts = on.randn(2, 83, dtype=dtype), on.randn(2, options["n_fft"] // 2 + 1, 9, 2, dtype=FLOAT)
        forward, inverse = {"pad_mode": mode, **options}, {"length": length, **options}
        with on.exactly("stft", "stft_backward", "istft", "istft_backward"):
            of_x = gradient(partial(sf.stft, window=window, return_complex=False, **forward), x)
            of_spectrum = gradient(partial(sf.istft, window=window, **inverse), torch.view_as_complex(parts))
        assert of_x.dtype == dtype
        check(of_x.cpu(), partial(gradient, partial(torch_stft, **forward)), *on_cpu(x, window))
        of_parts = torch.view_as_real(of_spectrum).cpu()
        check(of_parts, partial(gradient, partial(torch_istft, **inverse)), *on_cpu(parts, window))


@pytest.mark.parametrize("hop", [11, 40])
def test_gradients_skip_the_gaps_between_frames(on, hop):
    x, options = on.randn(2, 130, dtype=FLOAT), {"n_fft": 8, "hop_length": hop}
    with on.exactly("stft", "stft_backward"):
        got = gradient(partial(sf.stft, return_complex=False, **options), x)
    check(got.cpu(), partial(gradient, partial(torch_stft, **options)), x.cpu())
