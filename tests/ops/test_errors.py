"""Bad input gets an error that names the cause, before anything is launched."""

import pytest
import torch

import snakefuse as sf
from snakefuse.expr.program import IDENTITY

x, w, b = torch.randn(2, 4, 10), torch.randn(6, 4, 3), torch.randn(6)
up = w.transpose(0, 1)


def long_chain(y):
    for _ in range(300):
        y = y.sin()
    return y


CASES = [
    (lambda: sf.conv1d(x[:, :3], w), ValueError, "x has 3 channels.*takes 4"),
    (lambda: sf.conv1d(x[None], w), ValueError, r"x must be \(batch, channels, time\)"),
    (lambda: sf.conv1d(x, w[0]), ValueError, "weight must have the shape"),
    (lambda: sf.conv1d(x, w, b[:5]), ValueError, r"bias must have the shape \(6,\)"),
    (lambda: sf.conv1d(x, w.half()), TypeError, "weight has the dtype torch.float16"),
    (lambda: sf.conv1d(x, w, b.double()), TypeError, "bias has the dtype torch.float64"),
    (lambda: sf.conv1d(x.long(), w.long()), TypeError, "got the dtype torch.int64"),
    (lambda: sf.conv1d(x.numpy(), w), TypeError, "x must be a tensor, got ndarray"),
    (lambda: sf.conv1d(x, None), TypeError, "weight must be a tensor"),
    (lambda: sf.conv1d(x, w.to("meta")), ValueError, "weight is on the device meta"),
    (lambda: sf.conv1d(x, w, dilation=5), ValueError, "kernel is longer than the input"),
    (lambda: sf.conv1d(x[..., :0], w, padding=5), ValueError, "no samples"),
    (lambda: sf.conv1d(x, w, stride=0), ValueError, "must be positive"),
    (lambda: sf.conv1d(x, w, stride=1.5), TypeError, "stride must be an integer"),
    (lambda: sf.conv1d(x, w, groups=4), ValueError, "groups=4 must divide"),
    (lambda: sf.conv1d(x, w, padding=-1), ValueError, "must not be negative"),
    (lambda: sf.conv1d(x, w, padding="full"), ValueError, "got 'full'"),
    (lambda: sf.conv1d(x, w, stride=2, padding="same"), ValueError, "needs stride 1"),
    (lambda: sf.conv1d(x, w, padding_mode="mirror"), ValueError, "got 'mirror'"),
    (lambda: sf.conv1d(x, w, padding=11, padding_mode="circular"), ValueError, "too wide"),
    (lambda: sf.conv_transpose1d(x, up, stride=2, output_padding=2), ValueError, "output_padding must be"),
    (lambda: sf.conv_transpose1d(x, up, padding=6), ValueError, "crops all"),
    (lambda: sf.matmul(x, x), ValueError, "inner sizes are 10 and 4"),
    (lambda: sf.matmul(x, torch.ones(3, 10, 2)), ValueError, "do not broadcast"),
    (lambda: sf.linear(x, torch.ones(3, 9)), ValueError, "inner sizes are 10 and 9"),
    (lambda: sf.linear(x, torch.ones(3, 10), b), ValueError, r"bias must have the shape \(3,\)"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: sf.snake(y, b[:5])), ValueError, "alpha has 5 values.*has 6"),
    (lambda: sf.conv1d(x, w, epilogue=sf.FusedActivation.snake(b, b[:4])), ValueError, "beta has 4 values"),
    (lambda: sf.conv1d(x, w, prologue=sf.FusedActivation.snake(b)), ValueError, "alpha has 6 values.*has 4"),
    (lambda: sf.snake(x, b), ValueError, "alpha has 6 values"),
    (lambda: sf.snake(x, b, dim=3), ValueError, "dim must lie in"),
    (lambda: sf.snake(x, "1"), TypeError, "got str"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: y + b), ValueError, r"shape \(6,\), which does not broadcast"),
    (lambda: sf.conv1d(x[0], w, epilogue=lambda y: y + b[None, :, None]), ValueError, "does not broadcast"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: y + b.to("meta")[:, None]), ValueError, "on the device meta"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: y * torch.tensor(1j)), TypeError, "complex64"),
    (lambda: sf.conv1d(x, w, epilogue="relu"), TypeError, "epilogue must be a function"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: None), TypeError, "got NoneType"),
    (lambda: sf.conv1d(x, w, epilogue=long_chain), ValueError, "limit is 256"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: (y,) * 9), ValueError, "1 to 8 outputs"),
    (lambda: sf.conv1d(x, w, epilogue=lambda y: sum(torch.ones(17), y)), ValueError, "limit is 16"),
    (lambda: sf.conv1d(x, w, prologue=lambda v: (v, v)), ValueError, "prologue must return exactly one"),
    (lambda: sf.conv1d(x, w, prologue=lambda v: v.sum(-1)), ValueError, "no sum"),
    (lambda: sf.pack([1.0]), TypeError, "must be a tensor"),
    (lambda: sf.channels_last(b), ValueError, "got the shape"),
    (lambda: sf.FusedActivation.elu("1"), TypeError, "alpha of elu must be a number"),
    (lambda: sf.FusedActivation.clamp(), ValueError, "needs min, max or both"),
    (
        lambda: torch.ops.snakefuse.matmul(x, x.mT, None, [], IDENTITY, "v1;input;load 0;store 1 same"),
        ValueError,
        "read",
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[message for *_, message in CASES])
def test_bad_input(call, kind, message):
    with sf.record() as launches, pytest.raises(kind, match=message):
        call()
    assert launches == []


def test_an_unknown_back_end_or_option():
    with pytest.raises(ValueError, match="hopper, cuda, triton, cpu, webgpu, reference"), sf.use_backend("tpu"):
        pass
    with pytest.raises(TypeError, match="winograd"), sf.use_backend("reference", winograd=False):
        pass


def test_a_forced_back_end_never_falls_back():
    with sf.use_backend("hopper"):
        with pytest.raises(RuntimeError, match="needs an NVIDIA Hopper GPU"):
            sf.conv1d(x, w)
        with pytest.raises(RuntimeError, match="cannot run this snake"):
            sf.snake(x, 1.0)
    with sf.record() as launches:
        sf.conv1d(x, w)
    assert launches[0].backend == "reference"
