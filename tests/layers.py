"""Calls that between them reach every form of the GPU kernels. They are only described, never run."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from harness import BFLOAT, FLOAT, HALF, problem_of

import snakefuse as sf
from snakefuse.backends.cuda.gates import GatedProduct
from snakefuse.backends.cuda.units import ResidualUnit
from snakefuse.expr.program import parse
from snakefuse.ir.length import ZERO
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention, AttentionStep
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.recurrence import GATES, Recurrence
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem, TensorInfo


def _empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype)


def _last(channels, length, dtype=HALF, batch=2):
    return _empty(batch, length, channels, dtype=dtype).mT


def problems(channels=192, length=1000):
    """By name."""
    x, plain, single = _last(channels, length), _empty(2, channels, length), _last(channels, length, FLOAT)
    weight, bias = _empty(channels, channels, 7), _empty(channels)
    alpha, style, mask = _empty(channels, dtype=FLOAT), _empty(2, channels, 1), _empty(2, 1, length, dtype=torch.bool)
    snake, matrix = sf.FusedActivation.snake(alpha), _empty(channels, channels)

    def conv(x=x, weight=weight, **options):
        return lambda: sf.conv1d(x, weight.to(x.dtype), bias[: len(weight)].to(x.dtype), **{"padding": 3, **options})

    def residual(skip):
        return lambda y: (y + skip, snake(y + skip))

    def heavy(y):
        return (F.mish(y) * torch.erf(y) + y.abs() ** alpha[:, None] + torch.atan(y).cos()).log1p().float()

    calls = {
        "snake": conv(epilogue=snake),
        "bfloat16": conv(_last(channels, length, BFLOAT), epilogue=snake),
        "residual": conv(epilogue=residual(x)),
        "leaky residual": conv(epilogue=lambda y: (y + x, F.leaky_relu(y + x, 0.1))),
        "gelu": conv(epilogue=F.gelu),
        "sums": conv(epilogue=lambda y: (y, y.sum(-1), (y * y).sum(-1))),
        "masked": conv(epilogue=lambda y: ((y + single) * style).masked_fill(mask, 0).float()),
        "heavy": conv(epilogue=heavy),
        "transposed": lambda: sf.conv_transpose1d(x, weight, bias, 4, 2, epilogue=snake),
        "channels first": conv(plain, epilogue=residual(plain)),
        "prologue": conv(prologue=lambda v: snake(v * style + 1), padding_mode="reflect", epilogue=residual(x)),
        "strided": conv(plain, stride=2, prologue=snake, padding_mode="circular"),
        "matmul": lambda: sf.matmul(x.mT, matrix, snake),
        "linear": lambda: sf.linear(x.mT, matrix, bias, epilogue=lambda y: (F.silu(y), y.sum(-1))),
        "float32": conv(single, epilogue=snake),
        "depthwise": conv(weight=weight[:, :1], groups=channels, epilogue=snake),
        "narrow": conv(weight=weight[:1], prologue=snake, epilogue=torch.tanh),
    }
    trained = sf.FusedActivation.snake(_trained(alpha))
    backward = backward_problem(conv(_trained(x), epilogue=trained))
    found = {name: problem_of(call) for name, call in calls.items()} | {"backward": backward}
    found["one row"] = problem_of(conv(_last(channels, 1, FLOAT), weight[..., :1], padding=0))._replace(is_ragged=True)
    short = _last(channels, 8, batch=64)
    steps = {"residual": conv(short, epilogue=residual(short))}
    steps["transposed"] = lambda: sf.conv_transpose1d(short, weight, bias, 4, 2, epilogue=snake)
    steps["depthwise"] = conv(short, weight[:, :1], groups=channels, epilogue=snake)
    found |= {
        f"{name}, shared": problem_of(call)._replace(is_ragged=True, is_step=True) for name, call in steps.items()
    }
    return found | {f"{name}, ragged": found[name]._replace(is_ragged=True) for name in ("residual", "depthwise")}


def unit_problem(channels):
    """Snake, and then a skip, with and without the next Snake, as in DAC."""
    first, second = (problems(channels)[name] for name in ("snake", "residual"))
    wide, narrow = first.operation, second.operation
    unit = ResidualUnit(wide.name, wide.spec, wide.epilogue.after_bias(), narrow.epilogue, has_bias=True)
    square = TensorInfo((channels, channels, 1), (channels, 1, 1), HALF)
    operands, weights = (*first.operands, *second.operands), (*first.weights, square)
    return second._replace(operation=unit, operands=operands, weights=weights, weight_is_snapshot=True, is_ragged=True)


def last_problem():
    x, weight = _last(96, 1000), _empty(1, 96, 7)
    return problem_of(lambda: sf.conv1d(x, weight, epilogue=torch.tanh))._replace(is_ragged=True)


def gated_problem(channels=512, rows=1000):
    """SwiGLU."""
    x, weight = _last(channels, rows), _empty(2 * channels, channels, 1)
    plain = problem_of(lambda: sf.conv1d(x, weight))
    gate = parse("v1;input;load 0;sigmoid 1;mul 1 2;mul 0 3;store 4 same")
    flags = {"weight_is_snapshot": True, "is_ragged": True}
    return plain._replace(operation=GatedProduct("conv1d", gate=gate), weights=plain.weights * 2, **flags)


def audio_problems(channels=96, length=1000):
    x, plain = _last(channels, length), _empty(2, channels, length)
    alpha, beta, taps = _empty(channels, dtype=FLOAT), _empty(channels, dtype=FLOAT), _empty(1, 1, 12, dtype=FLOAT)
    snake = sf.FusedActivation.snake(_trained(alpha), _trained(beta), logscale=True)
    calls = {
        "snake alone": lambda: snake(_trained(x)),
        "snake alone, channels first": lambda: snake(_trained(plain)),
        "antialias": lambda: sf.antialias(_trained(x), snake, up_filter=taps, down_filter=taps),
    }
    found = {name: problem_of(call) for name, call in calls.items()}
    found |= {f"{name} backward": backward_problem(call) for name, call in calls.items()}
    calls = {
        "clamp": lambda: sf.clamp(_last(channels, length, FLOAT), -1, 1),
        "pad": lambda: sf.pad1d(_last(channels, length, BFLOAT), (3, 3), "reflect"),
        "pad, channels first": lambda: sf.pad1d(plain, (3, 3)),
        "antialias, channels first": lambda: sf.antialias(plain, snake),
    }
    found |= {name: problem_of(call) for name, call in calls.items()}
    for name in ("snake alone backward", "pad, channels first", "antialias, channels first"):
        found[f"{name}, 64-bit offsets"] = widened(found[name])
    for name in ("snake alone", "antialias", "pad"):
        found[f"{name}, ragged"] = found[name]._replace(is_ragged=True)
    counts = TensorInfo((2, 1, 1), (1, 1, 1), torch.int32, is_aligned=False)
    signal, total = found["clamp"].x, TensorInfo((2, channels, 1), (channels, 1, channels), FLOAT)
    found["moments"] = Problem(Moments(), x.device, signal, (counts,), (total, total), signal.shape, is_ragged=True)
    found |= {name: sequence_problem(*each) for name, each in SEQUENCES.items()}
    found |= step_problems()
    found["moments, 64-bit offsets"] = widened(found["moments"])
    return found


SEQUENCES = {
    "attention": (Attention(16, 16, 64, 0.125, 71, 0, has_rotary=True), HALF),
    "attention, float32": (Attention(8, 8, 64, 0.125, 249, 0, has_rotary=True), FLOAT),
    "attention, wide heads": (Attention(8, 2, 128, 0.1, has_rotary=True, has_slopes=True), BFLOAT),
    "attention, blocks": (Attention(24, 24, 64, 0.125, 0, 0, has_rotary=True, block=32), HALF),
    "lookup": (Lookup(HALF), FLOAT),
    "argmax": (Argmax(), FLOAT),
    "layer norm": (Normalise(1e-5, True, HALF), FLOAT),
    "phase": (Phase(), FLOAT),
    "lstm": (Recurrence("lstm"), HALF),
    "gru": (Recurrence("gru", is_reversed=True), FLOAT),
}


def sequence_problem(op, dtype):
    if isinstance(op, Lookup):
        x, y, operands = (
            _last(16, 125, dtype),
            _last(1024, 125),
            [_empty(99, 1024, dtype=FLOAT).T, _empty(16, 4, dtype=FLOAT).T],
        )
    elif isinstance(op, Recurrence):
        gates = GATES[op.name] * 512
        x, y = _last(gates, 750, dtype), _last(512, 750, dtype)
        operands = [_empty(gates, 512, dtype=FLOAT), *[_empty(1, 512, 1, dtype=FLOAT)] * (op.name == "gru")]
    elif isinstance(op, Argmax):
        x, y, operands = _last(2048, 125, dtype), _empty(2, 125, 1, dtype=dtype).mT, []
    elif isinstance(op, Normalise):
        x, y, operands = _last(1536, 125, dtype), _last(1536, 125), [_empty(1, 1536, 1, dtype=FLOAT)] * 2
    elif isinstance(op, Phase):
        x, y, operands = _last(9, 240000, dtype), _last(9, 240000, dtype), []
    else:
        x, y = (_last(heads * op.width, 125, dtype) for heads in (op.heads + 2 * op.key_heads, op.heads))
        operands = [_empty(1, 64, 1, dtype=FLOAT)] * (op.has_rotary + op.has_slopes)
    x, y, *operands = map(TensorInfo.of, (x, y, *operands))
    return Problem(op, torch.device("cpu"), x, tuple(operands), (y,), y.shape, is_ragged=True)


def step_problems():
    """Those that only a stream's step has."""

    def vector(channels):
        return TensorInfo.of(_last(channels, 1, FLOAT))

    def with_state(name, channels):
        problem, state = sequence_problem(*SEQUENCES[name]), vector(channels)
        operands, outputs = (*problem.operands, state), (*problem.outputs, state)
        return problem._replace(
            operation=replace(problem.operation, has_state=True), operands=operands, outputs=outputs
        )

    def with_ring(name):
        problem = sequence_problem(*SEQUENCES[name])
        op = AttentionStep(**vars(problem.operation), has_ring=True)
        ring = TensorInfo.of(_last(2 * op.key_heads * op.width, 300, problem.x.dtype))
        return problem._replace(operation=op, operands=(*problem.operands, vector(2), vector(4), ring))

    x, window = TensorInfo.of(_last(96, 40)), Window(ZERO, 3, "reflect", capacity=40)
    return {
        "window": Problem(window, torch.device("cpu"), x, (vector(2), vector(2)), (x,), x.shape, is_ragged=True),
        "attention, step": with_ring("attention"),
        "attention, float32 step": with_ring("attention, float32"),
        "lstm, step": with_state("lstm", 2 * 512),
        "phase, step": with_state("phase", 3 * 9),
    }


def _trained(tensor):
    return tensor.detach().requires_grad_()


def backward_problem(call):
    """The first problem of `call`'s backward pass."""

    def both_ways():
        result = call()
        result.backward(torch.ones_like(result))

    return problem_of(both_ways, 1)


def widened(problem):
    """With the second item 2³¹ elements after the first."""
    return problem._replace(x=problem.x._replace(strides=(2**31, *problem.x.strides[1:])))
