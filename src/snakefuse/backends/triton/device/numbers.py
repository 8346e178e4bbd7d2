"""The primitives that Triton lacks, or has only in a slow or NaN-dropping form.

All but one use no vendor library and no assembly, so that every GPU and the interpreter run the same code.
"""

import triton
import triton.language as tl

_INVERSE_PI = tl.constexpr(0.3183098861837907)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _with_sign_of(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    sign = x.to(tl.uint32, bitcast=True) >> 31 << 31
    return (magnitude.to(tl.uint32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    return _with_sign_of(tl.where(size < 8388608.0, size + 8388608.0 - 8388608.0, size), x)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which has twice the error of cuDNN's rounding, and a bias."""
    rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    """For |x| < 2²²."""
    return x + 12582912.0 - 12582912.0


@triton.jit
def _reduced_sine(x: tl.tensor, half_turns: tl.tensor) -> tl.tensor:
    """sin(x - half_turns π), where that angle lies within about ±π/2.

    π comes in parts so short that their products are exact, with or without a fused multiply-add.
    """
    r = x - half_turns * 3.140625
    r -= half_turns * 0.0009670257568359375
    r -= half_turns * 6.277114152908325e-07
    r -= half_turns * 1.2154188766544394e-10
    r = maximum(minimum(r, 2.0), -2.0)  # past 2²² π the reduction fails; stay bounded
    q = r * r
    return r + r * q * (((2.60387128e-6 * q - 1.98087815e-4) * q + 8.33305530e-3) * q - 0.166666597)


@triton.jit
def _is_odd(integer: tl.tensor) -> tl.tensor:
    return tl.floor(integer * 0.5) * 2 != integer


@triton.jit
def sine(x: tl.tensor) -> tl.tensor:
    half_turns = _nearest_integer(x * _INVERSE_PI)
    return _reduced_sine(x, half_turns) * tl.where(_is_odd(half_turns), -1.0, 1.0)


@triton.jit
def cosine(x: tl.tensor) -> tl.tensor:
    half_turns = _nearest_integer(x * _INVERSE_PI + 0.5)
    return _reduced_sine(x, half_turns - 0.5) * tl.where(_is_odd(half_turns), -1.0, 1.0)


@triton.jit
def sine_squared(x: tl.tensor) -> tl.tensor:
    unsigned = _reduced_sine(x, _nearest_integer(x * _INVERSE_PI))
    return unsigned * unsigned


@triton.jit
def fast_sine_squared(x: tl.tensor) -> tl.tensor:
    """For NVIDIA GPUs, and results that are rounded to 16 bits. On the reduced angle the sine is within 2^-20.5.

    π's own rounding moves the angle by less than x's did.
    """
    half_turns = _nearest_integer(x * _INVERSE_PI)
    reduced = tl.fma(half_turns, -3.14159274, x)
    unsigned = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [reduced], tl.float32, True, 1)
    return unsigned * unsigned


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return tl.where(tl.abs(x) < 0.5, x + x * x * (1 / 2 + x * (1 / 6 + x * tail)), tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.where(x < 1, x / (rounded - 1), 1.0))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    grown = expm1(2 * size)
    return _with_sign_of(tl.where(size > 0.5, 1 - 2 / (grown + 2), grown / (grown + 2)), x)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    # Bring the argument within tan(π/8), where the series converges fast.
    size = tl.abs(x)
    is_large, is_middling = size > 2.414213562373095, size > 0.4142135623730950
    r = tl.where(is_large, -1 / size, tl.where(is_middling, (size - 1) / (size + 1), size))
    base = tl.where(is_large, 1.5707963267948966, tl.where(is_middling, 0.7853981633974483, 0.0))
    q = r * r
    tail = 1 / 9 - q * (1 / 11 - q * (1 / 13 - q * (1 / 15 - q * (1 / 17))))
    return _with_sign_of(base + (r - r * q * (1 / 3 - q * (1 / 5 - q * (1 / 7 - q * tail)))), x)


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    magnitude = tl.where((exponent == 0) | (size == 1), 1.0, tl.exp2(exponent * tl.log2(size)))
    is_whole = tl.floor(exponent) == exponent
    signed = tl.where(is_whole & _is_odd(exponent), _with_sign_of(magnitude, x), magnitude)
    return tl.where(is_whole | (x >= 0) | (size == _INFINITY), signed, _INFINITY * 0)
