"""What the operators promise beyond their values: layouts, dtypes, ranks, and untouched inputs."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from harness import FLOAT, HALF, check, conv1d, snake

import snakefuse as sf


def test_a_residual_unit_is_one_launch_with_two_outputs(on):
    x, weight, bias = on.layer(32, 32, 7, length=300)
    alpha = on.randn(32, dtype=FLOAT)

    def residual(y):
        y = y + x
        return y, sf.snake(y, alpha)

    with on.only():
        y, activated = sf.conv1d(x, weight, bias, padding=3, epilogue=residual)
    assert y.dtype == activated.dtype == HALF

    def formula(x, weight, bias, alpha):
        y = F.conv1d(x, weight, bias, padding=3) + x
        return y, snake(y, alpha[:, None])

    check((y, activated), formula, x, weight, bias, alpha)


def test_instance_norm_as_sums_and_a_prologue(on):
    x, weight, bias = on.layer(32, 32, 7, length=300)
    alpha = on.randn(32, dtype=FLOAT)
    with on.only(2):
        y, total, squares = sf.conv1d(x, weight, bias, epilogue=lambda y: (y, y.sum(-1), (y * y).sum(-1)))
        mean = total[..., None] / y.shape[-1]
        scale = (squares[..., None] / y.shape[-1] - mean**2 + 1e-5).rsqrt()
        got = sf.conv1d(y, weight, bias, padding=3, prologue=lambda y: sf.snake((y - mean) * scale, alpha))
    assert total.dtype == FLOAT

    def formula(x, weight, bias, alpha):
        return F.conv1d(snake(F.instance_norm(F.conv1d(x, weight, bias)), alpha[:, None]), weight, bias, padding=3)

    check(got, formula, x, weight, bias, alpha)


def test_sums_are_exact_in_fp32(on):
    """Eager fp16 rounds its sums, so it is too lax a yardstick here; small integers make the answer exact."""
    x = sf.channels_last(torch.randint(-3, 4, (2, 16, 700)).to(on.device, HALF))
    weight = torch.randint(-2, 3, (16, 16, 4)).to(on.device, HALF)
    with on.only(3):
        conv = sf.conv1d(x, weight, epilogue=lambda y: (y + 9).sum(-1))
        transposed = sf.conv_transpose1d(x, weight, stride=3, epilogue=lambda y: (y + 9).sum(-1))
        product = sf.matmul(weight[..., 0], x, lambda y: (y + 9).sum(-1))
    x, weight = x.double(), weight.double()
    assert torch.equal(conv.double(), (F.conv1d(x, weight) + 9).sum(-1))
    assert torch.equal(transposed.double(), (F.conv_transpose1d(x, weight, stride=3) + 9).sum(-1))
    assert torch.equal(product.double(), (weight[..., 0] @ x + 9).sum(-1))


def test_each_output_has_its_own_dtype(on):
    x, weight, bias = on.layer()
    scale, mask = on.randn(24, 1, dtype=FLOAT), on.randn(2, 1, 38) > 0

    def epilogue(y):
        return y * scale, y.float(), y.float() * 2, (y * 100).to(torch.int16), (y > 0).bool(), y.masked_fill(mask, 0)

    with on.only():
        scaled, wide, doubled, integers, signs, masked = sf.conv1d(x, weight, bias, epilogue=epilogue)
    assert [t.dtype for t in (scaled, wide, doubled, integers, signs)] == [HALF, FLOAT, HALF, torch.int16, torch.bool]
    torch.testing.assert_close(wide.double(), F.conv1d(x.double(), weight.double(), bias.double()), rtol=0, atol=1e-5)
    assert torch.equal(doubled, (wide * 2).half())
    assert torch.equal(integers, (wide * 100).to(torch.int16))
    assert torch.equal(signs, wide > 0)
    assert torch.equal(masked, wide.half().masked_fill(mask, 0))


def test_padding_applies_after_the_prologue(on):
    x, weight, bias = on.layer()
    with on.only():
        got = sf.conv1d(x, weight, bias, padding=4, prologue=torch.cos)
    check(got, lambda x, w, b: F.conv1d(torch.cos(x), w, b, padding=4), x, weight, bias)


@pytest.mark.parametrize(("channels", "length"), [(16, 20), (16, 1), (1, 20)])
def test_answers_in_the_layout_of_its_input(on, channels, length):
    if on.has_only_products and channels == 1:
        pytest.skip("it leaves thin layers to triton")
    x, weight = on.randn(2, channels, length), on.randn(8, channels, 3)
    with on.only(2):
        plain, last = sf.conv1d(x, weight, padding=2), sf.conv1d(sf.channels_last(x), weight, padding=2)
    assert plain.is_contiguous()
    assert last.mT.is_contiguous()
    check((plain, last), lambda x, w: (F.conv1d(x, w, padding=2),) * 2, x, weight)


def test_channels_last_keeps_values_and_copies_once():
    x = torch.randn(2, 3, 5)
    last = sf.channels_last(x)
    assert torch.equal(last, x)
    assert last.stride() == (15, 1, 3)
    assert sf.channels_last(last) is last


def test_inputs_are_untouched_and_outputs_are_fresh(on):
    x, weight, bias = on.layer(16, 16)
    skip = torch.ones_like(x)
    before = [t.clone() for t in (x, weight, bias, skip)]
    with on.only():
        outputs = sf.conv1d(
            x, weight, bias, padding=1, prologue=lambda v: v.mul_(2), epilogue=lambda y: (y, y, skip.type_as(y))
        )
    assert len({t.data_ptr() for t in (*outputs, x, skip)}) == 5
    assert all(map(torch.equal, before, (x, weight, bias, skip)))
    assert torch.equal(outputs[2], skip)


def test_the_same_input_gives_the_same_bits(on):
    x, weight, bias = on.layer(length=900)
    with on.only(3):
        first, *others = (sf.conv1d(x, weight, bias, epilogue=lambda y: (y.sin(), y.sum(-1))) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(
    ("channels", "columns", "groups", "arguments"),
    [
        pytest.param(80, 80, 80, {"dilation": 3, "padding": 9}, id="depthwise"),
        pytest.param(24, 48, 24, {"stride": 2, "padding": 3, "padding_mode": "replicate"}, id="depthwise times two"),
        pytest.param(1, 64, 1, {"padding": 3}, id="one input"),
        pytest.param(96, 1, 1, {"padding": 3}, id="one output"),
        pytest.param(37, 2, 1, {"padding": "causal"}, id="two outputs"),
    ],
)
@pytest.mark.parametrize("layout", [sf.channels_last, torch.Tensor.contiguous], ids=["last", "first"])
def test_thin_layers(on, channels, columns, groups, arguments, layout):
    x, weight = layout(on.randn(2, channels, 150)), on.randn(columns, channels // groups, 7, scale=0.2)
    if on.has_only_products:
        with pytest.raises(RuntimeError, match="too few for tensor cores"), on.forced():
            sf.conv1d(x, weight, groups=groups, **arguments)
        return
    with on.only():
        got = sf.conv1d(x, weight, groups=groups, **arguments, prologue=F.silu, epilogue=torch.tanh)
    check(got, lambda x, w: torch.tanh(conv1d(F.silu(x), w, groups=groups, **arguments)), x, weight)


@pytest.mark.parametrize(("taps", "dilation"), [(11, 50), (3, 700), (300, 1)])
def test_kernels_that_span_hundreds_of_samples(on, taps, dilation):
    x, weight, bias = on.layer(8, 8, taps, length=(taps - 1) * dilation + 70, batch=1)
    with on.only():
        got = sf.conv1d(x, weight, bias, dilation=dilation)
    check(got, lambda *tensors: F.conv1d(*tensors, dilation=dilation), x, weight, bias)


def test_broadcast_inputs(on):
    x, weight, bias = on.layer(batch=1)
    for spread in (x.expand(3, -1, -1), x[:, :, :1].expand(-1, -1, 20), x[:, :1].expand(-1, 16, -1)):
        with on.only():
            got = sf.conv1d(spread, weight, bias, padding=1)
        check(got, lambda *tensors: F.conv1d(*tensors, padding=1), spread, weight, bias)


def test_an_empty_batch_launches_nothing(on):
    x, weight, bias = on.layer(batch=0)
    with on.only(0):
        y, total = sf.conv1d(x, weight, bias, epilogue=lambda y: (y, y.sum(-1)))
        up = sf.conv_transpose1d(x, weight.transpose(0, 1), bias, stride=2)
        product, sums = sf.matmul(on.randn(3, 4), on.randn(4, 0), lambda y: (y, y.sum(-1)))
    assert (y.shape, total.shape, up.shape, product.shape) == ((0, 24, 38), (0, 24), (0, 24, 81), (3, 0))
    assert sums.tolist() == [0, 0, 0]


def test_an_empty_inner_axis_sums_to_zero():
    assert sf.matmul(torch.ones(2, 0), torch.ones(0, 3), lambda y: y + 1).tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(
    ("a", "b"), [((16,), (16, 5)), ((5, 16), (16,)), ((16,), (16,)), ((2, 5, 16), (16,)), ((16,), (2, 16, 5))]
)
def test_vectors(on, a, b):
    a, b = on.randn(*a), on.randn(*b)
    shift = torch.randn_like(a @ b)
    with on.only():
        got = sf.matmul(a, b, lambda y: (y + shift, y.sum(-1)))
    check(got, lambda a, b, shift: (a @ b + shift, (a @ b).sum(-1)), a, b, shift)


def test_arguments_as_modules_hold_them():
    conv, up = torch.nn.Conv1d(4, 6, 3, 2, 1, 2), torch.nn.ConvTranspose1d(4, 6, 3, 2, 1, 1)
    x = torch.randn(1, 4, 20)
    torch.testing.assert_close(sf.conv1d(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation), conv(x))
    torch.testing.assert_close(
        sf.conv_transpose1d(x, up.weight, up.bias, up.stride, up.padding, up.output_padding), up(x)
    )


def test_a_plain_weight_is_read_afresh_and_a_packed_one_is_a_snapshot(on):
    x, weight = torch.ones(1, 8, 1, dtype=HALF, device=on.device), torch.eye(8, dtype=HALF, device=on.device)[..., None]
    packed = sf.pack(weight)
    with on.only(5):
        assert sf.conv1d(x, weight).unique().tolist() == sf.conv1d(x, packed).unique().tolist() == [1]
        weight.data.copy_(2 * weight)
        assert sf.conv1d(x, weight).unique().tolist() == [2]
        assert sf.conv1d(x, packed).unique().tolist() == [1]
        assert sf.conv1d(x, pickle.loads(pickle.dumps(packed))).unique().tolist() == [1]


def test_one_snapshot_serves_operators_that_pack_it_differently(on):
    x, weight = on.layer(16, 16)[:2]
    packed = sf.pack(weight)
    with on.only(3):
        got = sf.conv1d(x, packed), sf.conv_transpose1d(x, packed), sf.conv1d(x.repeat(1, 2, 1), packed, groups=2)
    check(
        got,
        lambda x, w: (F.conv1d(x, w), F.conv_transpose1d(x, w), F.conv1d(x.repeat(1, 2, 1), w, groups=2)),
        x,
        weight,
    )


def test_float64_runs_on_the_reference(on):
    x, weight, bias = on.layer(dtype=torch.float64)
    with sf.record() as launches:
        got = sf.conv1d(x, weight, bias, epilogue=lambda y: sf.snake(y, 0.7))
    assert [(launch.op, launch.backend) for launch in launches] == [("conv1d", "reference")]
    torch.testing.assert_close(got, snake(F.conv1d(x, weight, bias), 0.7), rtol=1e-12, atol=1e-12)


def test_recordings_nest_and_end():
    x = torch.ones(2, 2)
    with sf.record() as outer:
        sf.matmul(x, x)
        with sf.record() as inner:
            sf.linear(x, x)
    sf.matmul(x, x)
    assert ([launch.op for launch in outer], [launch.op for launch in inner]) == (["matmul", "linear"], ["linear"])
