"""snake, clamp, pad1d and antialias with the rest of torch, at great sizes, and on bad input."""

import io

import pytest
import torch
from harness import FLOAT, HALF, INTERPRETER, TRITON, with_gradients

import snakefuse as sf

pytestmark = pytest.mark.usefixtures("_fresh_dynamo")

CALLS = {
    "snake": lambda x, alpha: sf.snake(x, alpha),
    "clamp": lambda x, alpha: sf.clamp(x, -alpha[:, None], 0.8),
    "pad1d": lambda x, alpha: sf.pad1d(x, (3, 2), "reflect"),
    "antialias": lambda x, alpha: sf.antialias(x, lambda u: sf.snake(u, alpha)),
}


def chain(x, alpha):
    for call in CALLS.values():
        x = call(x, alpha)
    return x


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    x, alpha = torch.randn(1, 2, 5, dtype=torch.float64), torch.rand(2, dtype=torch.float64) + 0.5
    inputs = x.requires_grad_(), alpha.requires_grad_()
    assert torch.autograd.gradcheck(CALLS[name], inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(CALLS[name], inputs)


@pytest.mark.parametrize(
    ("name", "operand", "settings"),
    [
        ("pointwise", True, ("v1;input;load 0;mul 0 1;store 2 same;store 0 same;sum 2", "test")),
        ("pad1d", False, (2, -1, "replicate", 0.0)),
        ("antialias", True, ("v1;input;load 0;mul 0 1;sin 2;store 3 same", 2, False, False)),
    ],
)
def test_opcheck(name, operand, settings):
    x, scale = sf.channels_last(torch.randn(2, 4, 6)).requires_grad_(), torch.randn(4, 1, requires_grad=True)
    results = torch.library.opcheck(getattr(torch.ops.snakefuse, name).default, (x, [scale] * operand, *settings))
    assert set(results.values()) == {"SUCCESS"}


def test_compile_with_any_length(audio):
    audio.or_skip(is_heavy=True)  # the graph is the same for every back end
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, length in enumerate((20, 33)):
        inputs = sf.channels_last(audio.randn(2, 4, length)), audio.randn(4, dtype=FLOAT).abs() + 0.5
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), audio.only(8):
            assert torch.equal(compiled(*inputs), chain(*inputs))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_forward_and_backward(device):
    inputs = sf.channels_last(torch.randn(2, 4, 20, device=device)), torch.rand(4, device=device) + 0.5
    got = with_gradients(torch.compile(chain, fullgraph=True, dynamic=True))(*inputs)
    torch.testing.assert_close(got, with_gradients(chain)(*inputs))


def test_export_saves_and_loads():
    class Model(torch.nn.Module):
        def forward(self, x, alpha):
            return chain(x, alpha)

    alpha, file = torch.rand(4) + 0.5, io.BytesIO()
    shapes = ({2: torch.export.Dim.DYNAMIC}, None)
    torch.export.save(torch.export.export(Model(), (torch.randn(2, 4, 9), alpha), dynamic_shapes=shapes), file)
    x = torch.randn(2, 4, 30)
    with sf.record() as launches:
        got = torch.export.load(io.BytesIO(file.getvalue())).module()(x, alpha)
    assert [launch.op for launch in launches] == list(CALLS)
    assert torch.equal(got, chain(x, alpha))


def test_autocast_and_inference_mode_change_nothing(audio):
    inputs = sf.channels_last(audio.randn(1, 4, 23, dtype=FLOAT)), audio.randn(4, dtype=FLOAT).abs() + 0.5
    with audio.only(8):
        with torch.inference_mode(), torch.autocast(audio.device, HALF):
            inside = chain(*inputs)
        assert torch.equal(inside, chain(*inputs))


@pytest.mark.gpu
def test_graph_capture_from_the_first_call():
    x, alpha = sf.channels_last(TRITON.randn(2, 10, 77)), TRITON.randn(10, dtype=FLOAT).abs() + 0.5
    graph = torch.cuda.CUDAGraph()
    with TRITON.only(4), torch.cuda.graph(graph):
        captured = chain(x, alpha)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(captured, chain(x, alpha))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 96, 44100 * 508), (65536, 8, 9)], ids=["2 billion elements", "65,536 items"])
@pytest.mark.parametrize("is_channels_last", [True, False])
def test_great_sizes(shape, is_channels_last):
    def ending(call, x, alpha):
        """The last samples of the result, and of x's gradient."""
        y = call(x.requires_grad_(), alpha)
        return [each.detach()[-1:, :, -9:].clone() for each in (y, *torch.autograd.grad(y, x, y.detach()))]

    with TRITON.room_for(20e9):
        batch, channels, length = shape
        x = torch.zeros((batch, length, channels) if is_channels_last else shape, dtype=HALF, device="cuda")
        x = x.mT if is_channels_last else x
        tail, alpha = x[-1:, :, -100:].normal_().clone(), TRITON.randn(channels, dtype=FLOAT).abs() + 0.5
        for name, call in CALLS.items():
            with TRITON.only(1 if name == "pad1d" else 2):
                got = ending(call, x, alpha)
            with sf.use_backend("reference"):
                torch.testing.assert_close(got, ending(call, tail, alpha), rtol=2**-9, atol=2**-8)
        x = None


@pytest.mark.parametrize("strides", [(8, 1, 2**28), (1, 2**31, 2), (2**31, 9, 1)], ids=["time", "channel", "batch"])
def test_offsets_past_two_billion_in_the_interpreter(strides):
    """The tensor spans gigabytes, but only the pages that hold its few values are ever touched."""
    on, small, alpha = INTERPRETER.or_skip(), torch.randn(2, 2, 9).half(), torch.rand(2) + 0.5
    x = torch.empty_strided(small.shape, strides, dtype=HALF).copy_(small)
    for call in CALLS.values():
        with sf.use_backend("triton"), sf.record() as launches:
            got = with_gradients(call)(x, alpha)
        assert {launch.backend for launch in launches} == {on.backend}
        torch.testing.assert_close(got, with_gradients(call)(small, alpha))


x = torch.zeros(1, 2, 4)
ERRORS = [
    (lambda: sf.snake([1.0], 1.0), TypeError, "snake needs a tensor"),
    (lambda: sf.snake(x.long(), 1.0), TypeError, "dtype torch.int64"),
    (lambda: sf.snake(x, torch.ones(3)), ValueError, "alpha has 3 values"),
    (lambda: sf.snake(x, torch.ones(3, 1)), ValueError, "does not broadcast"),
    (lambda: sf.snake(x, torch.ones(2, device="meta")), ValueError, "on the device meta"),
    (lambda: sf.clamp(x), ValueError, "min, max or both"),
    (lambda: sf.clamp(x, torch.ones(3)), ValueError, r"bounds of shape \(3,\)"),
    (lambda: sf.clamp(x, "0"), TypeError, "min of clamp"),
    (lambda: sf.pad1d(x, 2), ValueError, r"must be \(left, right\)"),
    (lambda: sf.pad1d(x, (1.5, 0)), TypeError, "padding must be an integer"),
    (lambda: sf.pad1d(x, (1, 1), "mirror"), ValueError, "mode must be one of .* got 'mirror'"),
    (lambda: sf.pad1d(x, (0, 4), "reflect"), ValueError, "too wide for an input of 4"),
    (lambda: sf.pad1d(x, (1, 1), "reflect", 2.0), ValueError, "takes no value"),
    (lambda: sf.pad1d(x, (-3, -2)), ValueError, "crops more than"),
    (lambda: sf.pad1d(x[..., :0], (1, 1), "replicate"), ValueError, "at least one sample"),
    (lambda: sf.pad1d(x.half(), (1, 1), value=1e6), ValueError, "too large for the dtype"),
    (lambda: sf.pad1d(x.sum(), (1, 1)), ValueError, "time axis"),
    (lambda: sf.antialias(x[0, 0], None), ValueError, "x must be"),
    (lambda: sf.antialias(x[..., :0], None), ValueError, "one sample"),
    (lambda: sf.antialias(x, "snake"), TypeError, "activation must be a function"),
    (lambda: sf.antialias(x, sf.nn.Snake), TypeError, "not the class"),
    (lambda: sf.antialias(x, lambda u: u.cumsum(-1)), TypeError, "cumsum"),
    (lambda: sf.antialias(x, lambda u: (u, u)), ValueError, "exactly one tensor"),
    (lambda: sf.antialias(x, lambda u: u + x), ValueError, r"does not broadcast to \(1, 2, 8\)"),
    (lambda: sf.antialias(x, None, ratio=0), ValueError, "ratio must be positive"),
    (lambda: sf.antialias(x, None, up_filter=[1.0]), TypeError, "up_filter must be a tensor"),
    (lambda: sf.antialias(x, None, up_filter=torch.ones(1)), ValueError, "at least 2 taps"),
    (lambda: sf.antialias(x, None, down_filter=torch.ones(2, 1, 4)), ValueError, "down_filter must have the shape"),
    (lambda: sf.antialias(x, None, down_filter=torch.ones(4, device="meta")), ValueError, "down_filter is on"),
]


@pytest.mark.parametrize(("call", "kind", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_bad_input(call, kind, message):
    with sf.record() as launches, pytest.raises(kind, match=message):
        call()
    assert launches == []
