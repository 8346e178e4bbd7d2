"""The operators under autograd, autocast, inference mode, torch.compile, export, CUDA graphs, streams and threads."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import FLOAT, GPU_BACKENDS, HALF, TRITON, check, snake
from torch.utils._python_dispatch import TorchDispatchMode

import snakefuse as sf
from snakefuse.expr.program import IDENTITY

pytestmark = pytest.mark.usefixtures("_fresh_dynamo")


def unit(x, weight, bias, alpha):
    def epilogue(y):
        y = y + x
        return sf.snake(y, alpha), (y * y).sum(-1)

    return sf.conv1d(x, weight, bias, padding="same", prologue=F.elu, epilogue=epilogue)


def plain_unit(x, weight, bias, alpha):
    y = F.conv1d(F.elu(x), weight, bias, padding=1) + x
    return snake(y, alpha[:, None]), (y * y).sum(-1)


def unit_inputs(on, **options):
    x, weight, bias = on.layer(16, 16, **options)
    return x, weight, bias, on.randn(16, dtype=x.dtype).abs() + 0.5


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y, energy = function(*inputs)
    return torch.autograd.grad(y.cos().sum() + 0.01 * energy.sum(), inputs)


UNIT_AND_BACK = ("conv1d", "conv1d", "prologue", "prologue_backward")


def test_gradients(on):
    inputs = unit_inputs(on, dtype=on.finest)
    with on.exactly(*UNIT_AND_BACK):
        got = gradients(unit, *inputs)
    check(got, lambda *tensors: gradients(plain_unit, *tensors), *inputs)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (unit, [(1, 2, 5), (2, 2, 3), (2,), (2,)]),
        (
            lambda x, w, a: sf.conv_transpose1d(x, w, None, 2, 1, 1, prologue=lambda v: v * a),
            [(2, 3), (2, 2, 3), (2, 1)],
        ),
        (lambda x, w: sf.conv1d(x, w, padding=(2, 1), padding_mode="reflect", epilogue=F.mish), [(1, 2, 5), (2, 2, 3)]),
        (lambda a, b, s: sf.matmul(a, b, sf.FusedActivation.prelu(s)), [(2, 1, 2, 3), (2, 3, 2), (2,)]),
        (lambda x, w, b: sf.linear(x, w, b, epilogue=lambda y: F.gelu(y) * x), [(3, 2), (2, 2), (2,)]),
    ],
)
def test_first_and_second_derivatives(function, shapes):
    inputs = [(torch.rand(shape, dtype=torch.float64) + 0.2).mul(0.5).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_a_packed_weight_passes_gradients_to_the_input():
    x, weight = torch.randn(1, 2, 5, requires_grad=True), torch.randn(3, 2, 2, requires_grad=True)
    y, _ = sf.conv1d(x, sf.pack(weight), epilogue=lambda y: (y, (y > 0).bool()))
    y.sum().backward()
    assert weight.grad is None
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.conv1d(x, weight).sum(), x)[0])


def test_torch_func():
    x, weight = torch.randn(3, 1, 2, 5), torch.randn(2, 2, 3)

    def per_item_gradients(conv):
        return torch.func.vmap(torch.func.grad(lambda w, x: conv(x, w).sum()), (None, 0))(weight, x)

    got = per_item_gradients(lambda x, w: sf.conv1d(x, w, epilogue=torch.tanh))
    torch.testing.assert_close(got, per_item_gradients(lambda x, w: F.conv1d(x, w).tanh()))


@pytest.mark.parametrize("prepare", [sf.pack, lambda weight: weight], ids=["packed", "plain"])
def test_autocast(on, prepare):
    x, weight, bias, alpha = (tensor.float() for tensor in unit_inputs(on))
    with torch.autocast(on.device, HALF), on.only(2):
        got = unit(x, prepare(weight), bias, alpha)
        product = sf.linear(x.mT, prepare(weight[..., 0]), bias)
    assert (got[0].dtype, got[1].dtype, product.dtype) == (HALF, FLOAT, HALF)
    check(got, plain_unit, x.half(), weight, bias, alpha)
    check(product, lambda x, w, b: F.linear(x.mT, w[..., 0], b), x.half(), weight, bias)


def test_gradients_under_autocast_keep_their_dtype(on):
    inputs = [tensor.float() for tensor in unit_inputs(on)]
    with torch.autocast(on.device, HALF), on.exactly(*UNIT_AND_BACK):
        got = gradients(unit, *inputs)
    assert {gradient.dtype for gradient in got} == {FLOAT}
    check(got, lambda *tensors: gradients(plain_unit, *tensors), *(tensor.half() for tensor in inputs))


def test_inference_mode_poisons_no_cache(on):
    x, weight, bias, alpha = unit_inputs(on, length=43)
    with on.only(2):
        with torch.inference_mode():
            packed = sf.pack(weight)
            inside = unit(x, packed, bias, alpha)[0]
        outside = unit(x.requires_grad_(), packed, bias, alpha)[0]
    assert torch.equal(inside, outside)
    assert torch.autograd.grad(outside.sum(), x)[0].abs().sum() > 0


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d", "matmul", "linear"])
def test_opcheck(name):
    is_conv = name.startswith("conv")
    x, weight, operand = torch.randn(2, 4, 4), torch.randn((4, 4, 3) if is_conv else (4, 4)), torch.randn(4, 1)
    tensors = [tensor.requires_grad_() for tensor in (x, weight, operand)]
    text = "v1;input;load 0;mul 0 1;store 2 same;store 0 same;sum 2"
    geometry = (2, 1, 1, 1, 1, "zeros", True) if is_conv else ()
    results = torch.library.opcheck(
        getattr(torch.ops.snakefuse, name).default, (*tensors[:2], None, tensors[2:], IDENTITY, text, *geometry)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_compile_with_any_length(on):
    compiled = torch.compile(unit, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, length in enumerate((20, 33, 64)):
        inputs = unit_inputs(on, length=length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), on.only():
            got = compiled(*inputs)
        check(got, plain_unit, *inputs)


def test_inductor_forward_and_backward(on):
    if (on.backend, on.device) == ("triton", "cpu"):
        pytest.skip("the reference covers Inductor on the CPU")
    inputs = unit_inputs(on, dtype=on.finest)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    with on.only():
        y, energy = torch.compile(unit, fullgraph=True)(*inputs)
    got = torch.autograd.grad(y.cos().sum() + 0.01 * energy.sum(), inputs)
    check(got, lambda *tensors: gradients(plain_unit, *tensors), *inputs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_every_public_call(dynamic):
    x, weight, alpha = torch.randn(2, 4, 9), torch.randn(4, 4, 3), torch.rand(4) + 0.5
    packed, made_outside = sf.pack(weight), sf.FusedActivation.snake(alpha)

    def model(x, slope):
        x = sf.conv1d(sf.channels_last(x), packed, padding="causal", epilogue=made_outside)
        x = sf.conv_transpose1d(x, weight, stride=2, prologue=sf.FusedActivation.leaky_relu(slope))
        x = sf.conv1d(x[0], sf.pack(weight), epilogue=torch.nn.Tanh())[None]
        x = sf.linear(sf.snake(x, alpha).mT[None], weight[..., 0], alpha, epilogue=lambda y: y * slope)
        return made_outside(sf.matmul(x, weight[0], sf.FusedActivation.scaled_elu())[0, 0, :4].mT)

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for slope in (0.1, 0.3):
        torch.testing.assert_close(compiled(x, slope), model(x, slope))


def test_export_saves_and_loads():
    class Model(torch.nn.Module):
        def forward(self, x, weight, bias, alpha):
            return unit(x, weight, bias, alpha)

    rest = torch.randn(4, 4, 3), torch.randn(4), torch.rand(4) + 0.5
    shapes = ({2: torch.export.Dim.DYNAMIC}, None, None, None)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (torch.randn(2, 4, 9), *rest), dynamic_shapes=shapes), file)
    x = torch.randn(2, 4, 30)
    with sf.record() as launches:
        check(torch.export.load(io.BytesIO(file.getvalue())).module()(x, *rest), plain_unit, x, *rest)
    assert [launch.op for launch in launches] == ["conv1d"]


def test_first_calls_from_several_threads(on):
    inputs = [unit_inputs(on, length=51 + index) for index in range(4)]
    packed, start = sf.pack(inputs[0][1]), threading.Barrier(4)

    def call(x, weight, bias, alpha):
        start.wait()
        with on.only():
            return sf.conv1d(x, packed, bias, epilogue=lambda y: torch.atan(y) * alpha[:, None])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: call(*each), inputs))
    for got, (x, _, bias, alpha) in zip(results, inputs, strict=True):
        check(got, lambda x, w, b, a: F.conv1d(x, w, b).atan() * a[:, None], x, inputs[0][1], bias, alpha)


def test_use_backend_holds_for_one_thread():
    with sf.use_backend("hopper"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(sf.matmul, torch.ones(1, 2), torch.ones(2, 1)).result().item() == 2


@pytest.mark.parametrize("target", GPU_BACKENDS)
@pytest.mark.parametrize("prepare", [sf.pack, lambda weight: weight], ids=["packed", "plain"])
def test_graph_capture_from_the_first_call(target, prepare):
    on = target.or_skip()
    x, weight, bias, alpha = unit_inputs(on, length=77)
    prepared, graph = prepare(weight), torch.cuda.CUDAGraph()
    with on.only(2), torch.cuda.graph(graph):
        first = unit(x, prepared, bias, alpha)
        second = sf.conv1d(first[0], prepared, bias)
    with on.only():  # before any replay has run the packing that was captured
        check(unit(x, prepared, bias, alpha), plain_unit, x, weight, bias, alpha)
    for _ in range(2):
        x.normal_()
        graph.replay()
        check(first, plain_unit, x, weight, bias, alpha)
        check(second, F.conv1d, first[0], weight, bias)


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_a_side_stream_is_followed(target):
    on = target.or_skip()
    x, weight, bias = on.layer()
    with on.only():
        expected = sf.conv1d(x, weight, bias)
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), on.only():
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would see the zeros
        got = sf.conv1d(late.copy_(x), weight, bias)
    side.synchronize()
    assert torch.equal(got, expected)


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_back_to_back_layers_see_each_other(target):
    """Launches overlap, and the allocator reuses each output at once. Shifting by one sample shows any early read."""
    on = target.or_skip()
    x = sf.channels_last(on.randn(1, 64, 20000))
    shift = sf.pack(F.pad(torch.eye(64, dtype=HALF, device="cuda")[..., None], (0, 2)))
    graph, y = torch.cuda.CUDAGraph(), x
    with on.only(51):
        sf.conv1d(x, shift, padding=1)
        with torch.cuda.graph(graph):
            for _ in range(50):
                y = sf.conv1d(y, shift, padding=1)
    graph.replay()
    assert torch.equal(y, F.pad(x, (50, -50)))


@pytest.mark.gpu
def test_tf32_follows_torchs_switches(monkeypatch):
    x = torch.full((1, 16, 32), 1 + 2**-12, device="cuda")
    weight = torch.eye(16, device="cuda")
    for conv_may, matmul_may in [(True, False), (False, True)]:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", conv_may)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", matmul_may)
        with TRITON.only(2):
            results = sf.conv1d(x, weight[..., None]), sf.linear(x.mT, weight)
        assert [result.unique().item() == 1 for result in results] == [conv_may, matmul_may]


@pytest.mark.gpu
def test_tf32_rounds_as_cudnn_does(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    x, weight, bias = TRITON.layer(128, 128, 7, length=2000, dtype=FLOAT)
    with TRITON.only():
        got = sf.conv1d(x, weight, bias)
    check(got, F.conv1d, x, weight, bias)


@pytest.mark.gpu
def test_the_fastest_back_end_is_the_default():
    fastest = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "cuda"
    x, weight, _ = TRITON.layer()
    with sf.record() as launches:
        for dtype in (HALF, torch.bfloat16, FLOAT, torch.float64):
            sf.conv1d(x.to(dtype), weight.to(dtype))
        sf.conv1d(x, weight[:1])
    assert [launch.backend for launch in launches] == [fastest, fastest, "cuda", "reference", "triton"]


def test_a_repeated_call_notices_every_change(on):
    """Calls with nothing to trace are remembered, and skip the op."""
    x, weight, bias, alpha = unit_inputs(on)

    def call(x=x, bias=bias, alpha=alpha, dilation=1, **options):
        return sf.conv1d(x, weight, bias, dilation=dilation, epilogue=sf.FusedActivation.snake(alpha, **options))

    with on.only(9):
        first, again = call(), call()
        changed = call(x * 2), call(bias=None), call(alpha=alpha + 1), call(dilation=2), call(logscale=True)
        assert call(alpha=alpha.clone().requires_grad_()).requires_grad
        with torch.autocast(on.device, HALF):
            assert call(x.float()).dtype == HALF
    assert torch.equal(first, again)
    assert first.data_ptr() != again.data_ptr()

    def formula(x, weight, bias, alpha):
        y, alpha = F.conv1d(x, weight, bias), alpha[:, None]
        inputs = F.conv1d(x * 2, weight, bias), F.conv1d(x, weight), y, F.conv1d(x, weight, bias, dilation=2), y
        return tuple(map(snake, inputs, (alpha, alpha, (alpha.half() + 1).to(alpha), alpha, alpha.exp())))

    check(changed, formula, x, weight, bias, alpha)


def test_modes_and_the_profiler_see_the_op():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones(2, 2)
    sf.matmul(x, x)
    with Watcher():
        sf.matmul(x, x)
    assert seen == [torch.ops.snakefuse.matmul.default]
    with torch.autograd.profiler.profile() as profile:
        sf.matmul(x, x)
    assert "snakefuse::matmul" in [event.name for event in profile.function_events]
    assert sf.matmul(x.to("meta"), x.to("meta")).shape == (2, 2)
