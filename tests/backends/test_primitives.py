"""Each back end's spelling of each primitive, over ordinary, extreme and special values."""

import pytest
import torch
from harness import BFLOAT, FLOAT, HALF, INF, NAN, through_identity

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


def test_every_primitive_is_listed():
    assert PRIMITIVES.keys() == ARITY.keys()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_accuracy(on, name):
    if name == "to_bfloat16" and BFLOAT not in on.dtypes:
        pytest.skip("no bfloat16 in the interpreter")
    function, roundings = PRIMITIVES[name]
    sizes = torch.logspace(-9, 4, 300)
    first = torch.cat([SPECIAL.repeat_interleave(len(SPECIAL)), sizes, -sizes, torch.linspace(-4, 4, 400)])
    second = torch.cat([SPECIAL.repeat(len(SPECIAL)), torch.randn(1000)])
    arguments = [first, second][: min(ARITY[name], 2)]
    a, *rest = (argument.to(on.device) for argument in arguments)

    got = through_identity(on, [0] * len(a), lambda y: function(y + a, *rest).float(), HALF)
    expected = function(*(argument.double() for argument in arguments)).double()
    expected = torch.where(expected.to(FLOAT).isinf(), expected.to(FLOAT).double(), expected)
    # Near a zero crossing, a sine is as good as its reduced angle.
    floor = 1e-10 if name in ("sin", "cos", "sin_squared") else 1e-37
    torch.testing.assert_close(got.double().cpu(), expected, rtol=roundings * 2**-24, atol=floor, equal_nan=True)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_sines_of_absurd_angles_stay_bounded(on, dtype):
    angles = on.tensor([1e7, -3e8, 1e9, 1e20, -1e30], FLOAT)
    got = through_identity(on, [0] * 5, lambda y: (torch.sin(y + angles) ** 2).to(dtype), HALF)
    assert ((got >= 0) & (got <= 1.000001)).all()
