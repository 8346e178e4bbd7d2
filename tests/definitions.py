"""What each primitive and each FusedActivation must compute, on every back end."""

import math

import torch
import torch.nn.functional as F
from harness import BFLOAT, FLOAT, HALF, INF, NAN, snake

from snakefuse import FusedActivation as Act
from snakefuse.expr.program import ARITY

# Each primitive, with the error that it is allowed in fp32 roundings of its own result.
PRIMITIVES = {
    "neg": (torch.neg, 0),
    "abs": (torch.abs, 0),
    "floor": (torch.floor, 0),
    "round": (torch.round, 0),
    "sqrt": (torch.sqrt, 4),
    "exp": (torch.exp, 128),  # the argument's own rounding, times up to 88
    "expm1": (torch.expm1, 128),
    "log": (torch.log, 6),
    "log1p": (torch.log1p, 10),
    "sin": (torch.sin, 6),
    "cos": (torch.cos, 6),
    "sin_squared": (lambda x: torch.sin(x) ** 2, 12),
    "atan": (torch.atan, 8),
    "tanh": (torch.tanh, 10),
    "sigmoid": (torch.sigmoid, 128),
    "erf": (torch.erf, 6),
    "to_float16": (lambda x: x.to(HALF) * 1, 0),
    "to_bfloat16": (lambda x: x.to(BFLOAT) * 1, 0),
    "detach": (lambda x: x.detach(), 0),
    "add": (torch.add, 1),
    "sub": (torch.sub, 1),
    "mul": (torch.mul, 1),
    "div": (torch.div, 4),
    "pow": (torch.pow, 256),
    "min": (torch.minimum, 0),
    "max": (torch.maximum, 0),
    "lt": (torch.lt, 0),
    "le": (torch.le, 0),
    "eq": (torch.eq, 0),
    "where": (lambda a, b: torch.where(a > b, a, b), 0),
}
SPECIAL = torch.tensor([0, 1, -1, 2, -2, 3, 0.5, -0.5, 2.5, INF, -INF, NAN])


def primitive_arguments(name):
    sizes = torch.logspace(-9, 4, 300)
    first = torch.cat([SPECIAL.repeat_interleave(len(SPECIAL)), sizes, -sizes, torch.linspace(-4, 4, 400)])
    second = torch.cat([SPECIAL.repeat(len(SPECIAL)), torch.randn(1000)])
    return [first, second][: min(ARITY[name], 2)]


def check_primitive(name, got, arguments):
    function, roundings = PRIMITIVES[name]
    expected = function(*(argument.double() for argument in arguments)).double()
    expected = torch.where(expected.to(FLOAT).isinf(), expected.to(FLOAT).double(), expected)
    # Near a zero crossing, a sine is as good as its reduced angle.
    floor = 1e-10 if name in ("sin", "cos", "sin_squared") else 1e-37
    torch.testing.assert_close(got.double().cpu(), expected, rtol=roundings * 2**-24, atol=floor, equal_nan=True)


SELU = 1.67326319, 1.05070102


def elu(x, alpha):
    return torch.where(x > 0, x, alpha * (x.exp() - 1))


# Each factory with its defaults and with other arguments, beside its definition.
DEFINITIONS = [
    (Act.none(), lambda x: x),
    (Act.identity(), lambda x: x),
    (Act.relu(), lambda x: x * (x > 0)),
    (Act.sigmoid(), lambda x: 1 / (1 + (-x).exp())),
    (Act.tanh(), torch.tanh),
    (Act.softsign(), lambda x: x / (1 + x.abs())),
    (Act.elu(), lambda x: elu(x, 1)),
    (Act.elu(0.3), lambda x: elu(x, 0.3)),
    (Act.celu(), lambda x: elu(x, 1)),
    (Act.celu(2), lambda x: 2 * elu(x / 2, 1)),
    (Act.leaky_relu(), lambda x: torch.where(x > 0, x, 0.01 * x)),
    (Act.leaky_relu(3), lambda x: torch.where(x > 0, x, 3 * x)),
    (Act.thresholded_relu(), lambda x: x * (x > 1)),
    (Act.thresholded_relu(-0.5), lambda x: x * (x > -0.5)),
    (Act.hard_sigmoid(), lambda x: (0.2 * x + 0.5).clamp(0, 1)),
    (Act.hard_sigmoid(-1, 0.25), lambda x: (0.25 - x).clamp(0, 1)),
    (Act.linear(2, -3), lambda x: 2 * x - 3),
    (Act.softplus(), lambda x: (1 + x.double().exp()).log().to(x.dtype)),
    (Act.softplus(3), lambda x: F.softplus(3 * x) / 3),
    (Act.parametric_softplus(0.5, -2), lambda x: 0.5 * F.softplus(-2 * x)),
    (Act.scaled_elu(), lambda x: SELU[1] * elu(x, SELU[0])),
    (Act.scaled_elu(2, 3), lambda x: 3 * elu(x, 2)),
    (Act.scaled_tanh(), lambda x: torch.tanh(x / 2)),
    (Act.scaled_tanh(2, 3), lambda x: 2 * torch.tanh(3 * x)),
    (Act.shrink(), lambda x: x * (x.abs() > 0.5)),
    (Act.shrink(0.25, 2), lambda x: (x - 0.25 * x.sign()) * (x.abs() > 2)),
    (Act.gelu(), lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2),
    (Act.gelu_tanh(), lambda x: F.gelu(x, approximate="tanh")),
    (Act.silu(), F.silu),
    (Act.mish(), F.mish),
    (Act.hard_swish(), F.hardswish),
    (Act.clamp(-1, 2), lambda x: x.clamp(-1, 2)),
    (Act.clamp(None, 2), lambda x: x.clamp(max=2)),
    (Act.prelu(0.25), lambda x: F.leaky_relu(x, 0.25)),
    (Act.snake(0.75), lambda x: snake(x, 0.75)),
    (Act.snake(0.5, -1.0, logscale=True), lambda x: snake(x, math.exp(0.5), math.exp(-1))),
    (Act.snake(2.0, eps=0.5), lambda x: snake(x, 2.0, 2.5)),
]
POINTS = [*torch.arange(-4, 4.1, 0.125).tolist(), -30, 30, NAN]
