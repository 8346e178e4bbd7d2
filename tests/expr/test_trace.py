"""Every spelling of a pointwise operation means what it means in torch, and the rest are refused by name."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from harness import slow
from torch import nn

import snakefuse as sf

NUMBERS = [-30, -3.5, -3, -1, -0.75, -0.5, -1e-3, 0, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 3, 6, 30, 800]
X = torch.tensor(NUMBERS, dtype=torch.float64)[:, None]
T = torch.linspace(-2.1, 2.3, len(NUMBERS), dtype=torch.float64)[:, None]


def fused(function, x=X):
    return sf.matmul(x, torch.ones(1, 1, dtype=x.dtype), function)


def through_an_alias(y):
    y = y.clone()
    alias = y
    y += T
    y *= 2
    y -= 1
    y /= 3
    return alias.clamp_(max=4).relu_().sub_(T)


def augmented(y):
    y = y * 1
    y += T
    y /= T
    y -= T
    y *= T
    y = y.abs()
    y **= T
    return y.clamp_(max=4).sub_(T)


def dacs_snake(x):
    shape = x.shape
    x = x.reshape(shape[0], -1)
    x = x + (T + 1e-9).reciprocal() * torch.sin(T * x).pow(2)
    return x.reshape(shape)


UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf erfc exp exp2 expm1 floor frac isfinite isinf
isnan log log10 log1p log2 logical_not logit nan_to_num neg rad2deg reciprocal relu round rsqrt sigmoid sign signbit sin
sinc sinh sqrt square tan tanh trunc"""
BINARY = """add atan2 copysign div eq floor_divide fmax fmin fmod ge gt heaviside hypot le logaddexp logical_and
logical_or logical_xor lt max maximum min minimum mul ne pow remainder sub true_divide"""
MODULES = [nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2, inplace=True), nn.ELU(0.5), nn.SELU()]
MODULES += [nn.CELU(2), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(2, 5), nn.Softsign(), nn.Tanh()]
MODULES += [nn.Sigmoid(), nn.Hardtanh(-2, 1), nn.LogSigmoid(), nn.Tanhshrink()]
MODULES += [nn.Softshrink(), nn.Hardshrink(), nn.Threshold(1, 7), nn.PReLU().double(), nn.Dropout().eval()]
EXPRESSIONS = [
    *(lambda y: T - y, lambda y: y - T, lambda y: 2 - y, lambda y: y - 2, lambda y: torch.rsub(y, 2)),
    *(lambda y: T / y, lambda y: y / T, lambda y: 2 / y, lambda y: y / 2),
    *(
        lambda y: T.abs() ** y,
        lambda y: y.abs() ** T,
        lambda y: 2**y,
        lambda y: y**3,
        lambda y: y**-2,
        lambda y: y**0.5,
    ),
    *(
        lambda y: y // T,
        lambda y: T // (y + 0.1),
        lambda y: y % T,
        lambda y: T % (y + 0.1),
        lambda y: -y,
        lambda y: abs(y),
    ),
    *(lambda y: y > T, lambda y: y < T, lambda y: y <= T, lambda y: y <= 1, lambda y: y == 1, lambda y: y != 1),
    *(lambda y: (y > 0) & (T > 0), lambda y: (T > 0) | (y > 0), lambda y: (y > 0) ^ (y < 2)),
    lambda y: (y > 0) + (y > 1),
    lambda y: (y > 0) * y,
    lambda y: torch.where(y > 0, y, T),
    lambda y: torch.where(T > 0, 1.0, y),
    lambda y: y.where(T > 0, T),
    lambda y: T.where(y > 0, y),
    lambda y: y.masked_fill(T > 0, -1),
    lambda y: torch.add(y, T, alpha=3),
    lambda y: torch.div(y, T, rounding_mode="trunc"),
    lambda y: torch.clamp(y, min=-T.abs(), max=T.abs()),
    lambda y: torch.clamp(input=y, max=1),
    lambda y: y.clamp_min(0) + y.clamp_max(1),
    lambda y: torch.lerp(T, y, 0.3),
    lambda y: torch.addcmul(T, y, T, value=2) + torch.addcdiv(y, y, T),
    lambda y: y.round(decimals=1),
    lambda y: torch.special.expit(y) + torch.ones_like(y),
    lambda y: y.half().to(y.dtype) + y.int(),
    lambda y: y.detach() * y,
    lambda y: y * y.size(0) + y.dim(),
    augmented,
    dacs_snake,
]
# Dynamo does not hand these to a tracer as they are written, in at least one release of torch.
EAGER_ONLY = [nn.Hardsigmoid(), nn.Hardswish(), lambda y: ~(y > 0), lambda y: torch.relu_(y + 0), through_an_alias]
FUNCTIONS = {
    **{name: getattr(torch, name) for name in UNARY.split()},
    **{f"method {name}": lambda y, name=name: getattr(y, name)() for name in UNARY.split()},
    **{f"{name}(y, t)": lambda y, name=name: getattr(torch, name)(y, T) for name in BINARY.split()},
    **{f"t.{name}(y)": lambda y, name=name: getattr(T, name)(y + 0.1) for name in BINARY.split()},
    **{repr(module): module for module in MODULES},
    **{f"expression {index}": function for index, function in enumerate(EXPRESSIONS + EAGER_ONLY)},
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values(function):
    x = torch.cat([X[:-1], X.new_tensor([[math.nan]])])
    for values in (X, x):
        torch.testing.assert_close(fused(function, values), function(values.clone()).double(), equal_nan=True)


@pytest.mark.parametrize("module", MODULES + EAGER_ONLY[:2], ids=repr)
def test_gradients_of_activations(module):
    """At ±800 a careless formula gives NaN, and at 0 the wrong one of two slopes."""
    x = torch.tensor([[-800], [-2.2], [0], [0.3], [1.7], [800]], dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(module(x.clone()).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(fused(module, x).sum(), x), expected)


@slow
def test_dynamo_traces_every_spelling_alike():
    functions = [*EXPRESSIONS, *MODULES, *(getattr(torch, name) for name in UNARY.split())]
    functions += [FUNCTIONS[f"t.{name}(y)"] for name in BINARY.split()]

    def eight_to_a_call(x):
        """Most of Dynamo's time goes to the call, and not to its epilogue."""
        results = []
        for start in range(0, len(functions), 8):
            group = functions[start : start + 8]
            results += fused(lambda y, group=group: tuple(each(y.clone()) for each in group), x)
        return results

    compiled = torch.compile(eight_to_a_call, fullgraph=True, backend="eager")
    for got, function in zip(compiled(X), functions, strict=True):
        torch.testing.assert_close(got, fused(function), rtol=0, atol=0, equal_nan=True)


def test_numpy_scalars():
    torch.testing.assert_close(fused(lambda y: numpy.float32(2) * y + numpy.int64(1)), 2 * X + 1)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda y: torch.softmax(y, -1), "softmax"),
        (lambda y: y.cumsum(-1), "cumsum"),
        (lambda y: y.mean(-1), "mean"),
        (lambda y: y.max(), "max"),
        (lambda y: torch.max(y, 1), "max"),
        (lambda y: y.sum(), "sum"),
        (lambda y: y.sum(0), "sum"),
        (lambda y: y.sum(-1) / 2, "sum"),
        (lambda y: y - y.sum(-1), "sum"),
        (lambda y: y.sum(-1).sqrt(), "sqrt"),
        (lambda y: torch.cat([y, y]), "cat"),
        (lambda y: F.layer_norm(y, (1,)), "layer_norm"),
        (lambda y: F.rrelu(y), "rrelu"),
        (lambda y: F.dropout(y), "dropout"),
        (lambda y: y + torch.randn_like(y), "randn_like"),
        (lambda y: y.reshape(-1), "reshape"),
        (lambda y: y.T, "T"),
        (lambda y: y[0], "indexing"),
        (lambda y: y @ T.T, "matmul"),
        (lambda y: y if y > 0 else -y, "torch.where"),
        (lambda y: math.sin(y), "math"),
        (lambda y: numpy.asarray(y), "numpy"),
        (lambda y: T.add_(y), "write to one of the inputs"),
        (lambda y: torch.add(y, 1, out=T), "out="),
        (lambda y: y.to(torch.complex64), "complex64"),
    ],
)
def test_what_cannot_be_fused_is_named(function, name):
    with pytest.raises(TypeError, match=name):
        fused(function)


def test_a_value_cannot_leave_its_function():
    kept = []
    with pytest.raises(TypeError, match="another prologue or epilogue"):
        sf.conv1d(X.T[None], X[:1, :, None], prologue=lambda v: kept.append(v) or v, epilogue=lambda y: y + kept[0])
