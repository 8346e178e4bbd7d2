"""stft and istft with the rest of torch, at sizes that only a GPU holds, and with bad input."""

import io

import pytest
import torch
from harness import AUDIO_BACKENDS, FLOAT, HALF, REFERENCE, TRITON, TRITON_BACKENDS, check
from torch.utils._python_dispatch import TorchDispatchMode

import snakefuse as sf

pytestmark = pytest.mark.usefixtures("_fresh_dynamo")

SIZES = pytest.mark.parametrize(("n_fft", "hop"), [(20, 5), (64, 16)])


@pytest.fixture(params=AUDIO_BACKENDS)
def on(request):
    return request.param.or_skip()


def filtered(x, window, n_fft=8, hop=2, ops=sf):
    spectrum = ops.stft(x, n_fft, hop, window=window, return_complex=True)
    return ops.istft(spectrum * spectrum.real, n_fft, hop, window=window, length=x.shape[-1])


@pytest.mark.parametrize("trains_window", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x, w: sf.stft(x, 6, 2, 5, w), (2, 7), torch.float64),
        (lambda x, w: sf.stft(x, 5, 3, 5, w, pad_mode="circular", normalized=True), (7,), torch.complex128),
        (lambda x, w: sf.istft(x, 6, 2, 5, w, length=9), (4, 3), torch.complex128),
        (lambda x, w: sf.istft(x, 5, 2, 5, w, center=False), (2, 5, 2), torch.complex128),
        (lambda x, w: sf.istft(x, 5, 2, 5, w, return_complex=True), (5, 2), torch.complex128),
    ],
)
def test_first_and_second_derivatives(function, shape, dtype, trains_window):
    window = (torch.rand(5, dtype=torch.float64) + 0.5).requires_grad_(trains_window)
    inputs = torch.randn(shape, dtype=dtype, requires_grad=True), window
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_a_gradient_penalty(on):
    def penalty_gradient(x, window, ops):
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(filtered(x, window, ops=ops).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x, window = on.randn(2, 30, dtype=FLOAT), torch.hann_window(8, device=on.device)
    with on.forced(), sf.record() as launches:
        got = penalty_gradient(x, window, sf)
    assert launches[:2] == [("stft", on.backend), ("istft", on.backend)]
    assert launches[2:4] == [("istft_backward", "reference"), ("stft_backward", "reference")]
    check(got.cpu(), lambda x, window: penalty_gradient(x, window, torch), x.cpu(), window.cpu())


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # as with torch.stft, vmap loops over unfold
def test_torch_func():
    x, window = torch.randn(3, 30, dtype=torch.float64), torch.hann_window(8, dtype=torch.float64)
    got = torch.func.vmap(torch.func.grad(lambda x: filtered(x, window).sum()))(x)
    x.requires_grad_()
    torch.testing.assert_close(got, torch.autograd.grad(filtered(x, window, ops=torch).sum(), x)[0])


@SIZES
def test_autocast_changes_nothing_and_runs_repeat(on, n_fft, hop):
    x, window = on.randn(2, 100, dtype=FLOAT), torch.hann_window(n_fft, device=on.device)
    with on.only(4):
        plain = filtered(x, window, n_fft, hop)
        with torch.autocast(on.device, HALF):
            cast = filtered(x, window, n_fft, hop)
    assert cast.dtype == FLOAT
    assert torch.equal(cast, plain)


def test_results_can_be_changed_in_place(on):
    x = on.randn(2, 100, dtype=FLOAT).requires_grad_()
    with on.only(4):
        sf.istft(sf.stft(x, 64).mul_(2), 64, length=100).mul_(3).sum().backward()
    check(x.grad, lambda x: torch.full_like(x, 6), x)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "settings"),
    [
        ("stft", (2, 30), FLOAT, (4, 4, "reflect", True)),
        ("stft", (30,), torch.complex64, (0, 0, "zeros", False)),
        ("istft", (2, 5, 6), torch.complex64, (4, 11, True)),
        ("istft", (8, 6), torch.complex64, (0, 30, False)),
    ],
)
def test_opcheck(name, shape, dtype, settings):
    x, window = torch.randn(shape, dtype=dtype, requires_grad=True), torch.rand(8) + 0.5
    results = torch.library.opcheck(
        getattr(torch.ops.snakefuse, name).default, (x, [window], 8, 2, 8, False, *settings)
    )
    assert set(results.values()) == {"SUCCESS"}


@SIZES
def test_compile_with_any_length(on, n_fft, hop):
    on.or_skip(is_heavy=True)  # the graph is the same for every back end
    compiled = torch.compile(filtered, fullgraph=True, dynamic=True, backend="aot_eager")
    window = torch.hann_window(n_fft, device=on.device)
    for index, shape in enumerate([(2, 100), (3, 133), (4, 160)]):
        x = on.randn(*shape, dtype=FLOAT).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), on.only(2):
            got = compiled(x, window, n_fft, hop)
        with on.only(4):
            expected = filtered(x, window, n_fft, hop)
            (expected_gradient,) = torch.autograd.grad(expected.sum(), x)
        assert torch.equal(got, expected)
        torch.testing.assert_close(torch.autograd.grad(got.sum(), x)[0], expected_gradient, atol=1e-4, rtol=1e-5)


def test_export_with_any_length():
    class Model(torch.nn.Module):
        def forward(self, x):
            return sf.istft(sf.stft(x, 20, 5).conj(), 20, 5)

    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (torch.randn(2, 100),), dynamic_shapes=(sizes,)), file)
    file.seek(0)
    x = torch.randn(3, 57)
    with REFERENCE.only(4):
        assert torch.equal(torch.export.load(file).module()(x), Model()(x))


def test_the_composition_needs_no_value_on_the_host():
    """Meta tensors have no values to wait for. The mode sees any tensor that is made elsewhere, to be uploaded."""
    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            devices.update([result.device.type] if isinstance(result, torch.Tensor) else [])
            return result

    x = torch.empty(2, 100, device="meta")
    with Watch(), REFERENCE.only(2):
        assert torch.func.grad(lambda x: filtered(x, None).sum())(x).shape == x.shape
    assert devices == {"meta"}


@pytest.mark.gpu
@pytest.mark.parametrize(("n_fft", "hop"), [(24, 6), (512, 128)])  # which no other test has bound
def test_a_graph_holds_the_first_call(n_fft, hop):
    on, graph = TRITON.or_skip(), torch.cuda.CUDAGraph()
    x, window = on.randn(2, 3000, dtype=FLOAT), torch.hann_window(n_fft, device="cuda")
    if n_fft > 32:
        with sf.use_backend("reference"):
            filtered(x, window, n_fft, hop)  # cuFFT makes its plans
    with on.only(2), torch.cuda.graph(graph):
        captured = filtered(x, window, n_fft, hop)
    x.copy_(on.randn(2, 3000, dtype=FLOAT))
    graph.replay()
    check(captured.cpu(), lambda x, window: filtered(x, window, n_fft, hop, torch), x.cpu(), window.cpu())


@pytest.mark.gpu
@SIZES
def test_a_batch_over_65535(n_fft, hop):
    on = TRITON.or_skip()
    x, window = on.randn(65540, 4 * hop, dtype=FLOAT), torch.hann_window(n_fft, device="cuda")
    with on.only(2):
        got = filtered(x, window, n_fft, hop)
    check(got[-9:].cpu(), lambda x, window: filtered(x, window, n_fft, hop, torch), x[-9:].cpu(), window.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize(("n_fft", "gigabytes"), [(16, 24), (64, 70)])
def test_over_2_to_the_31_samples(n_fft, gigabytes):
    on, ending = TRITON.or_skip(), 64 * n_fft
    # Frames that do not overlap keep the spectrum as small as it can be.
    options = {"n_fft": n_fft, "hop_length": n_fft, "center": False}
    tail, window = on.randn(ending), on.randn(n_fft).abs() + 0.5
    with on.room_for(gigabytes * 2**30), on.only(2):
        x = torch.zeros(2**31 + ending, dtype=HALF, device="cuda")
        x[-ending:] = tail
        x = sf.stft(x, window=window, **options)
        spectrum = torch.view_as_real(x[:, -64:]).cpu()
        x = sf.istft(x, window=window, **options)
        first, last, x = x[:ending].cpu(), x[-ending:].cpu(), None
    tail = tail.float().cpu()
    check(
        spectrum,
        lambda x, window: torch.view_as_real(torch.stft(x, window=window, return_complex=True, **options)),
        *(tail, window.cpu()),
    )
    check(last, lambda x: x, tail)
    assert not first.any()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_traced_inverse_follows_the_length():
    def inverse(spectrum):
        return sf.istft(spectrum, 8, 2)

    short, long = (torch.randn(1, 5, frames, dtype=torch.complex64) for frames in (9, 17))
    assert torch.equal(torch.jit.trace(inverse, short)(long), inverse(long))


SIGNAL, SPECTRUM = torch.zeros(2, 16), torch.zeros(2, 5, 4, dtype=torch.complex64)


@pytest.mark.parametrize(("function", "x"), [(sf.stft, SIGNAL), (sf.istft, SPECTRUM)])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": torch.ones(9)}, ValueError, "longer than n_fft: it has 9 samples"),
        ({"win_length": 9}, ValueError, "longer than n_fft: win_length is 9"),
        ({"window": torch.ones(6)}, ValueError, r"\(8,\), got \(6,\)"),
        ({"window": torch.ones(1, 8)}, ValueError, r"\(8,\), got \(1, 8\)"),
        ({"window": torch.ones(8, device="meta")}, ValueError, "window is on the device meta"),
        ({"window": torch.ones(8, dtype=torch.int32)}, TypeError, "window must hold floats"),
        ({"window": "hann"}, TypeError, "window must be a dense tensor or None, got str"),
        ({"hop_length": 0}, ValueError, "must be positive, got 8, 0 and 8"),
        ({"hop_length": 2.0}, TypeError, "hop_length must be an integer"),
        ({"n_fft": -8}, ValueError, "must be positive, got -8"),
        ({"input": [1.0]}, TypeError, "needs a tensor, got list"),
    ],
)
def test_bad_framing(function, x, options, error, message):
    with REFERENCE.only(0), pytest.raises(error, match=message):
        function(**{"input": x, "n_fft": 8, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sf.stft(SIGNAL, 8, pad_mode="mirror"), ValueError, "pad_mode must be one of .*'mirror'"),
        (lambda: sf.stft(SIGNAL, 32), ValueError, r"reflect padding of \(16, 16\) is too wide"),
        (lambda: sf.stft(SIGNAL, 17, center=False), ValueError, "shorter than n_fft=17: it has 16"),
        (lambda: sf.stft(SIGNAL, 8, align_to_window=True), ValueError, "needs center=False"),
        (lambda: sf.stft(SIGNAL[None], 8), ValueError, r"\(batch, time\)"),
        (lambda: sf.stft(SIGNAL.short(), 8), TypeError, "got the dtype torch.int16"),
        (lambda: sf.stft(SIGNAL.cfloat(), 8, onesided=True), ValueError, "needs a real signal"),
        (lambda: sf.istft(SPECTRUM, 10), ValueError, "one-sided spectrum of n_fft=10 has 6 bins, but this one has 5"),
        (lambda: sf.istft(SPECTRUM, 8, onesided=False), ValueError, "two-sided spectrum of n_fft=8 has 8 bins"),
        (lambda: sf.istft(SPECTRUM, 8, return_complex=True), ValueError, "needs a two-sided spectrum"),
        (lambda: sf.istft(SPECTRUM, 8, window=torch.ones(8).cfloat()), ValueError, "complex window needs"),
        (lambda: sf.istft(SPECTRUM.real, 8), TypeError, "needs a complex spectrum"),
        (lambda: sf.istft(SPECTRUM[0, 0], 8), ValueError, r"\(batch, bins, frames\)"),
        (lambda: sf.istft(SPECTRUM[..., :0], 8), ValueError, "no frames"),
        (lambda: sf.istft(SPECTRUM, 8, 7, 6), ValueError, "hop_length=7 leaves gaps"),
        (lambda: sf.istft(SPECTRUM, 8, length=-1), ValueError, "length must not be negative"),
    ],
)
def test_bad_input(call, error, message):
    with REFERENCE.only(0), pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("on", TRITON_BACKENDS, indirect=True)
def test_triton_says_what_it_declines(on):
    x, spectrum = SIGNAL.to(on.device), torch.zeros(8, 4, dtype=torch.complex64, device=on.device)
    for call, reason in [
        (lambda: sf.stft(x, 8, onesided=False), "two-sided"),
        (lambda: sf.stft(x.cfloat(), 8), "complex signals"),
        (lambda: sf.istft(spectrum, 8, return_complex=True), "complex signals"),
        (lambda: sf.stft(x, 8, window=x[0, :8].double()), "float64"),
        (lambda: sf.istft(spectrum.cdouble(), 8, window=x[0, :8]), "float64"),
    ]:
        with on.only(0), pytest.raises(RuntimeError, match=reason):
            call()
