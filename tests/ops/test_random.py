"""Random shapes, layouts and programs against float64."""

import torch
import torch.nn.functional as F
from harness import check, conv1d, for_random_cases, lay_out, snake
from hypothesis import assume
from hypothesis import strategies as st

import snakefuse as sf

# Continuous and tame, so that a rounding in the input stays a rounding in the output.
UNARY = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.abs, torch.neg, torch.atan]
UNARY += [F.relu, F.gelu, F.silu, F.elu, F.softplus, F.softsign, lambda v: v.clamp(-1, 2), lambda v: 0.5 - v]
BINARY = [torch.add, torch.sub, torch.maximum, torch.minimum, lambda a, b: a * torch.tanh(b)]
BINARY += [lambda a, b: a / (1 + b * b), lambda a, b: snake(a, 1 + b.sigmoid()), lambda a, b: b - a]

LAYOUTS = st.sampled_from(["plain", "transposed", "transposed", "offset", "spaced"])


def draw_program(draw, on, shape, dtype, most_outputs):
    """Returns f(value, *operands), and the operands."""
    operands = []
    for _ in range(draw(st.integers(0, 3))):
        sizes = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, 1)) :]
        operand = on.randn(*sizes, dtype=dtype).to(draw(st.sampled_from([dtype, torch.float32])))
        operands.append(lay_out(operand, draw(LAYOUTS)))
    steps = draw(st.lists(st.tuples(st.sampled_from(UNARY + BINARY), st.integers(0, 99)), min_size=1, max_size=5))
    extra = draw(st.lists(st.tuples(st.integers(0, 99), st.booleans()), max_size=most_outputs - 1))

    def program(value, *operands):
        chain = [value]
        for operand in operands:
            chain.append(chain[-1] + operand)
        for function, pick in steps:
            # Never the value itself: with a fused multiply-add, v - v is the rounding error of v and not zero.
            other = [value.cos(), *chain[:-1], *(torch.zeros_like(value) + operand for operand in operands)]
            arguments = [chain[-1], other[pick % len(other)]] if function in BINARY else [chain[-1]]
            chain.append(function(*arguments))
        more = [chain[pick % len(chain)].sum(-1) if is_sum else chain[pick % len(chain)] for pick, is_sum in extra]
        return (chain[-1], *more) if more else chain[-1]

    return program, operands


def draw_channels(draw, on):
    fewest = 5 if on.has_only_products else 1
    return draw(st.one_of(st.sampled_from([8, 16, 24, 32, 64, 96]), st.integers(fewest, 70), st.integers(fewest, 6)))


def check_convolution(draw, on, ours, theirs, x_shape, weight_shape, columns, arguments):
    dtype = draw(st.sampled_from(on.dtypes))
    x = lay_out(on.randn(*x_shape, dtype=dtype), draw(LAYOUTS))
    weight = lay_out(on.randn(*weight_shape, dtype=dtype, scale=(x_shape[-2] * weight_shape[2]) ** -0.5), draw(LAYOUTS))
    bias = on.randn(columns, dtype=dtype) if draw(st.booleans()) else None
    shape = theirs(x.to("meta"), weight.to("meta"), **arguments).shape
    prologue, before = draw_program(draw, on, x_shape, dtype, 1) if draw(st.booleans()) else (lambda v: v, [])
    epilogue, after = draw_program(draw, on, shape, dtype, 3)

    with on.only():
        got = ours(
            x,
            sf.pack(weight) if draw(st.booleans()) else weight,
            bias,
            **arguments,
            prologue=lambda v: prologue(v, *before),
            epilogue=lambda v: epilogue(v, *after),
        )

    def formula(x, weight, bias, *operands):
        y = theirs(prologue(x, *operands[: len(before)]).contiguous(), weight.contiguous(), bias, **arguments)
        return epilogue(y, *operands[len(before) :])

    check(got, formula, x, weight, bias, *before, *after)


@for_random_cases
def test_conv1d(on, data):
    draw = data.draw
    torch.manual_seed(0)
    groups, channels, columns = draw(st.sampled_from([1, 1, 2, 3])), draw_channels(draw, on), draw_channels(draw, on)
    taps, dilation, stride = draw(st.integers(1, 7)), draw(st.integers(1, 9)), draw(st.sampled_from([1, 1, 2, 3, 4]))
    length = dilation * (taps - 1) + draw(st.integers(6, 300))
    sides = st.tuples(st.integers(0, 5), st.integers(0, 5))
    padding = draw(st.one_of(st.integers(0, 5), sides, st.sampled_from(["valid", "causal"] + ["same"] * (stride == 1))))
    mode = draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))
    batch = draw(st.sampled_from([(1,), (2,), ()]))
    arguments = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "padding_mode": mode}
    shapes = (*batch, groups * channels, length), (groups * columns, channels, taps), groups * columns
    check_convolution(draw, on, sf.conv1d, conv1d, *shapes, arguments)


@for_random_cases
def test_conv_transpose1d(on, data):
    draw = data.draw
    torch.manual_seed(0)
    groups, channels, columns = draw(st.sampled_from([1, 1, 2])), draw_channels(draw, on), draw_channels(draw, on)
    taps, dilation, stride = draw(st.integers(1, 10)), draw(st.integers(1, 4)), draw(st.integers(1, 6))
    length, padding = draw(st.integers(1, 150)), draw(st.integers(0, 6))
    extra = draw(st.integers(0, max(stride, dilation) - 1))
    assume((length - 1) * stride + dilation * (taps - 1) + 1 > 2 * padding)
    arguments = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation, "groups": groups}
    shapes = (draw(st.integers(1, 2)), groups * channels, length), (groups * channels, columns, taps), groups * columns
    check_convolution(draw, on, sf.conv_transpose1d, F.conv_transpose1d, *shapes, arguments)


@for_random_cases
def test_matmul_and_linear(on, data):
    draw = data.draw
    torch.manual_seed(0)
    dtype = draw(st.sampled_from(on.dtypes))
    size = st.one_of(st.integers(1, 150), st.sampled_from([8, 32, 64, 128, 200]))
    rows, inner, columns, is_linear = draw(size), draw(size), draw(size), draw(st.booleans())
    batches = [((), ()), ((3,), ()), ((2, 2), ())] + [((2,), (2,)), ((), (2,)), ((2, 1), (1, 3))] * (not is_linear)
    a_batch, b_batch = draw(st.sampled_from(batches))
    a = lay_out(on.randn(*a_batch, rows, inner, dtype=dtype), draw(st.one_of(st.just("plain"), LAYOUTS)))
    b = lay_out(on.randn(*b_batch, inner, columns, dtype=dtype, scale=inner**-0.5), draw(LAYOUTS))
    bias = on.randn(columns, dtype=dtype) if is_linear else None
    epilogue, operands = draw_program(draw, on, (a @ b).shape, dtype, 3)
    prepare = sf.pack if draw(st.booleans()) else lambda weight: weight

    with on.only():
        if is_linear:
            got = sf.linear(a, prepare(b.mT), bias, epilogue=lambda v: epilogue(v, *operands))
        else:
            got = sf.matmul(a, prepare(b), lambda v: epilogue(v, *operands))
    check(got, lambda a, b, bias, *rest: epilogue(a @ b + (bias if is_linear else 0), *rest), a, b, bias, *operands)
