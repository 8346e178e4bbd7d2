"""Each primitive on a vector of fp32, with no branch and no library.

Coefficients that are not a Taylor series' are minimax fits.
"""

import math
import operator
from collections.abc import Callable, Sequence

import torch

from snakefuse.backends.cpu.code.ir import Value
from snakefuse.backends.cpu.code.storage import rounded

_SHIFTER = 1.5 * 2**23  # added to a number below 2²², it leaves the nearest integer in the lowest bits
_LN2 = (0.693359375, -2.12194440e-4)
_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_SHORT_PI = (3.140625, 0.0009670257568359375, 6.277114152908325e-07, 1.2154188766544394e-10)  # exact with no FMA

# Near 1e7 the count of half turns is inexact, so the fits reach past π/2: to 2.4 for the sine, and 2 for its square.
_SINE = (-0.166666632, 0.00833325857, -0.000198357976, 2.7378397e-06, -2.23351574e-08)
_SINE_SQUARED = (1, -0.333333259, 0.0444441299, -0.00317414446, 0.000140777745, -4.16303923e-06, 7.36097449e-08)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _bits(x: Value) -> Value:
    return x.cast("bitcast", "i32")


def _float(bits: Value) -> Value:
    return bits.cast("bitcast", "float")


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return magnitude.intrinsic("copysign", x)


def _round(x: Value) -> Value:
    return _with_sign_of((abs(x) < 2.0**23).select(abs(x) + 2.0**23 - 2.0**23, x), x)


def _floor(x: Value) -> Value:
    nearest = _round(x)
    return (nearest > x).select(nearest - 1, nearest)


def _reduced(x: Value, half_turns: Value) -> Value:
    for part in _PI if x.function.machine.is_modern else _SHORT_PI:
        x = half_turns.fma(-part, x)
    return x


def _sine(x: Value, lead: float = 0) -> Value:
    """sin(x + lead π)"""
    shifted = x.fma(1 / math.pi, lead) + _SHIFTER
    # Where the angle is too large to be reduced, the result is at least bounded.
    angle = _reduced(x, shifted - _SHIFTER - lead).at_most(2.4).at_least(-2.4)
    square = angle * angle
    return _float(_bits((angle * square).fma(_polynomial(square, _SINE), angle)) ^ _bits(shifted) << 31)


def _sine_squared(x: Value) -> Value:
    angle = _reduced(x, x.fma(1 / math.pi, _SHIFTER) - _SHIFTER)
    square = (angle * angle).at_most(4.0)
    return square * _polynomial(square, _SINE_SQUARED)


def _expm1_near_zero(x: Value) -> Value:
    """For |x| < 0.5."""
    return (x * x).fma(_polynomial(x, [1 / math.factorial(power) for power in range(2, 9)]), x)


def _exp(x: Value) -> Value:
    x = x.at_most(89.0).at_least(-104.0)
    shifted = x.fma(1 / math.log(2), _SHIFTER)
    for part in _LN2:
        x = (shifted - _SHIFTER).fma(-part, x)
    # In two factors, since the power of two alone may be out of range.
    exponent = _bits(shifted) - _bits(x.like(_SHIFTER))
    first, second = (_float((each + 127) << 23) for each in (exponent >> 1, exponent - (exponent >> 1)))
    return (_expm1_near_zero(x) + 1) * first * second


def _expm1(x: Value) -> Value:
    return (abs(x) < 0.5).select(_expm1_near_zero(x), _exp(x) - 1)


def _log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = _bits(is_subnormal.select(x * 2.0**23, x))
    power = (bits - _bits(x.like(math.sqrt(0.5)))) >> 23
    excess = _float(bits - (power << 23)) - 1
    # log(1 + e) = 2 atanh(s) with s = e / (2 + e), and 2 s = e - s e.
    s = excess / (excess + 2)
    near_one = s.fma((s * s).fma(_polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)), -excess), excess)
    exponent = power.cast("sitofp", "float") - is_subnormal.select(23, 0)
    result = exponent.fma(_LN2[0], exponent.fma(_LN2[1], near_one))
    return (x > 0).select((x < math.inf).select(result, x), x.equals(0).select(-math.inf, math.nan))


def _log1p(x: Value) -> Value:
    # The quotient undoes the rounding of 1 + x.
    total = x + 1
    return total.equals(1).select(x, _log(total) * (x < 1).select(x / (total - 1), 1))


def _tanh(x: Value) -> Value:
    grown = _expm1(abs(x).at_most(10.0) * 2)
    return _with_sign_of(grown / (grown + 2), x)


def _atan(x: Value) -> Value:
    # Bring the argument within tan(π/8), where the series converges fast.
    size = abs(x)
    is_large, is_middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    near = is_large.select(-1 / size, is_middling.select((size - 1) / (size + 1), size))
    base = is_large.select(math.pi / 2, is_middling.select(math.pi / 4, 0))
    tail = _polynomial(near * near, [(-1) ** term / (2 * term + 1) for term in range(1, 9)])
    return _with_sign_of(base + (near * near * near).fma(tail, near), x)


def _erf(x: Value) -> Value:
    size = abs(x).at_most(4.0)
    gain = (0.128379166, -0.376126271, 0.112836002, -0.0268544445, 0.00518953513, -0.000802083941, 7.88911328e-05)
    log_rest = (-1.84960553, -2.63896555, -0.843135311, -0.0414247883, 0.00974974396, -0.00171388522, 0.000154285437)
    below_one, above_one = size.fma(_polynomial(size * size, gain), size), 1 - _exp(_polynomial(size - 1, log_rest))
    return _with_sign_of((size < 1).select(below_one, above_one), x)


def _power(x: Value, exponent: Value) -> Value:
    size = abs(x)
    magnitude = (exponent.equals(0) | size.equals(1)).select(1, _exp(exponent * _log(size)))
    is_whole = _round(exponent).equals(exponent)
    is_odd = is_whole & _round(exponent * 0.5).differs(exponent * 0.5)
    signed = is_odd.select(_with_sign_of(magnitude, x), magnitude)
    return (is_whole | (x >= 0) | size.equals(math.inf)).select(signed, math.nan)


PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul")},
    "div": operator.truediv,
    "floor": _floor,
    "round": _round,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": _sine,
    "cos": lambda x: _sine(x, lead=0.5),
    "sin_squared": _sine_squared,
    "atan": _atan,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (_exp(-x) + 1),
    "erf": _erf,
    "to_float16": lambda x: rounded(x, torch.float16),
    "to_bfloat16": lambda x: rounded(x, torch.bfloat16),
    "detach": lambda x: x,
    "pow": _power,
    "min": lambda a, b: b.differs(b).select(b, a.at_most(b)),
    "max": lambda a, b: b.differs(b).select(b, a.at_least(b)),
    "lt": lambda a, b: (a < b).select(1, 0),
    "le": lambda a, b: (a <= b).select(1, 0),
    "eq": lambda a, b: a.equals(b).select(1, 0),
    "where": lambda condition, a, b: condition.differs(0).select(a, b),
}
