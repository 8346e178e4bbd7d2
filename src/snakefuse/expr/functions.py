"""Torch's pointwise arithmetic, comparisons, casts and shape queries, written over the primitives.

Parameters carry torch's names, since callers pass them by keyword.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snakefuse.expr.program import DTYPE_NAMES
from snakefuse.expr.trace import Expr, Sum, UnfusableError, Value, formula, primitive

# Functions that are one primitive.


def _unary(op: str, *aliases: str) -> Callable[[Expr], Expr]:
    return formula(op, *aliases)(lambda x: x.tracer.emit(op, x))


def _binary(op: str, *names: str) -> Callable[[Value, Value], Expr]:
    return formula(*names)(lambda x, other: primitive(op, x, other))


neg = _unary("neg", "negative")
absolute = _unary("abs", "absolute")
floor = _unary("floor")
sqrt = _unary("sqrt")
exp = _unary("exp")
expm1 = _unary("expm1", "special_expm1")
log = _unary("log")
log1p = _unary("log1p", "special_log1p")
sin = _unary("sin")
cos = _unary("cos")
atan = _unary("atan", "arctan")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid", "special_expit")
erf = _unary("erf", "special_erf")
detach = _unary("detach")
minimum = _binary("min", "minimum")
maximum = _binary("max", "maximum")
lt = _binary("lt", "lt", "less")
le = _binary("le", "le", "less_equal")
eq = _binary("eq", "eq")


@formula("where")
def where(condition: Value, x: Value | None = None, other: Value | None = None) -> Expr:
    if x is None or other is None:
        raise UnfusableError("`where` with one argument cannot be fused: it is not a pointwise operation")
    return primitive("where", condition, x, other)


# Arithmetic.


def _is_mask(value: Value) -> bool:
    return isinstance(value, Expr) and value.dtype == torch.bool


def _as_mask(x: Expr) -> Expr:
    return Expr(x.tracer, x.node, torch.bool)


def _scaled(value: Any, factor: float) -> Any:
    return value if factor == 1 else value * factor


@formula("add")
def add(x: Value, other: Value, *, alpha: float = 1) -> Expr:
    return logical_or(x, other) if _is_mask(x) and _is_mask(other) else primitive("add", x, _scaled(other, alpha))


@formula("sub", "subtract")
def sub(x: Value, other: Value, *, alpha: float = 1) -> Expr:
    return primitive("sub", x, _scaled(other, alpha))


@formula("mul", "multiply")
def mul(x: Value, other: Value) -> Expr:
    product = primitive("mul", x, other)
    return _as_mask(product) if _is_mask(x) and _is_mask(other) else product


@formula("div", "divide", "truediv", "true_divide")
def div(x: Value, other: Value, *, rounding_mode: str | None = None) -> Expr:
    quotient = primitive("div", x, other)
    if rounding_mode is None:
        return quotient
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    return floor(quotient) if rounding_mode == "floor" else trunc(quotient)


@formula("pow")
def power(x: Any, exponent: Any) -> Expr:
    if isinstance(exponent, (int, float)):
        if abs(exponent) == 0.5:
            return sqrt(x) if exponent > 0 else 1 / sqrt(x)
        if exponent in (1, 2, 3, 4, -1, -2):
            product: Expr = clone(x)
            for _ in range(int(abs(exponent)) - 1):
                product = product * x
            return product if exponent > 0 else 1 / product
    return primitive("pow", x, exponent)


@formula("round", "special_round")
def round_to_even(x: Expr, *, decimals: int = 0) -> Expr:
    return primitive("round", x * 10.0**decimals) / 10.0**decimals if decimals else primitive("round", x)


@formula("trunc", "fix")
def trunc(x: Expr) -> Expr:
    return where(x < 0, -floor(-x), floor(x))


@formula("atan2", "arctan2")
def atan2(y: Expr, other: Expr) -> Expr:
    half_turn = where(_sign_bit(y), -math.pi, math.pi)
    # Dividing by the larger keeps the gradient finite on the axes.
    is_steep = abs(y) > abs(other)
    smaller, larger = where(is_steep, other, y), where(is_steep, y, other)
    angle = atan(smaller / where(larger == 0, 1, larger))
    return where(is_steep, 0.5 * half_turn - angle, angle + where(_sign_bit(other), half_turn, 0))


@formula("asinh", "arcsinh")
def asinh(x: Expr) -> Expr:
    size = where(x < 0, -x, x)
    small = minimum(size, 1e9)  # its square must not overflow
    magnitude = log1p(where(size > 1e9, 2 * size, small + small * small / (1 + sqrt(1 + small * small))))
    return where(x < 0, -magnitude, magnitude)


@formula("sinc", "special_sinc")
def sinc(x: Expr) -> Expr:
    angle = math.pi * where(x == 0, 1, x)
    return where(x == 0, 1, sin(angle) / angle)


@formula("logaddexp")
def logaddexp(x: Expr, other: Expr) -> Expr:
    return maximum(x, other) + log1p(exp(-abs(where(x == other, 0, x - other))))


@formula("logit", "special_logit")
def logit(x: Expr, eps: float | None = None) -> Expr:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _sign_bit(x: Expr) -> Expr:
    return (x < 0) | ((x == 0) & (1 / detach(x) < 0))


formula("floordiv", "floor_divide")(lambda x, other: div(x, other, rounding_mode="floor"))
formula("mod", "remainder")(lambda x, other: x - other * div(x, other, rounding_mode="floor"))
formula("fmod")(lambda x, other: x - other * div(x, other, rounding_mode="trunc"))
formula("square")(lambda x: x * x)
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / sqrt(x))
formula("ceil")(lambda x: -floor(-x))
formula("frac")(lambda x: x - trunc(x))
formula("sign", "sgn")(lambda x: where(x > 0, 1, where(x < 0, -1, 0)))
formula("signbit")(_sign_bit)
formula("copysign")(lambda x, other: where(_sign_bit(x.tracer.lift(other)), -abs(x), abs(x)))
formula("heaviside")(lambda x, values: where(x == 0, values, x > 0))
formula("exp2", "special_exp2")(lambda x: exp(x * math.log(2)))
formula("log2")(lambda x: log(x) * (1 / math.log(2)))
formula("log10")(lambda x: log(x) * (1 / math.log(10)))
formula("tan")(lambda x: sin(x) / cos(x))
formula("asin", "arcsin")(lambda x: atan(x / sqrt((1 - x) * (1 + x))))
formula("acos", "arccos")(lambda x: 2 * atan(sqrt((1 - x) / (1 + x))))
formula("sinh")(lambda x: 0.5 * (expm1(x) - expm1(-x)))
formula("cosh")(lambda x: 0.5 * (exp(x) + exp(-x)))
formula("acosh", "arccosh")(lambda x: log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))
formula("atanh", "arctanh")(lambda x: 0.5 * (log1p(x) - log1p(-x)))
formula("erfc", "special_erfc")(lambda x: 1 - erf(x))
formula("hypot")(lambda x, other: sqrt(x * x + other * other))
formula("deg2rad")(lambda x: x * (math.pi / 180))
formula("rad2deg")(lambda x: x * (180 / math.pi))
formula("lerp")(lambda x, end, weight: x + weight * (end - x))
formula("addcmul")(lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1 * tensor2, value))
formula("addcdiv")(lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1 / tensor2, value))

# Comparisons and selection.


@formula("logical_not", "bitwise_not", "invert")
def logical_not(x: Value) -> Expr:
    return eq(x, 0)


@formula("logical_and", "bitwise_and", "and")
def logical_and(x: Value, other: Value) -> Expr:
    return _as_mask(primitive("where", x, _truth(other), _truth(x)))


@formula("logical_or", "bitwise_or", "or")
def logical_or(x: Value, other: Value) -> Expr:
    return _as_mask(primitive("where", x, _truth(x), _truth(other)))


def _truth(value: Any) -> Any:
    return value if _is_mask(value) else value != 0


@formula("clamp", "clip")
def clamp(x: Expr, min: Value | None = None, max: Value | None = None) -> Expr:
    """Selects, so that a value in range keeps its bits and its whole gradient."""
    if min is None and max is None:
        raise ValueError("clamp needs min, max or both")
    if min is not None:
        x = where(x >= min, x, maximum(x, min))
    if max is not None:
        x = where(x <= max, x, minimum(x, max))
    return x


@formula("nan_to_num")
def nan_to_num(x: Expr, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Expr:
    largest = torch.finfo(x.dtype).max
    finite = where(x == math.inf, largest if posinf is None else posinf, x)
    finite = where(x == -math.inf, -largest if neginf is None else neginf, finite)
    return where(x == x, finite, nan or 0.0)


def _pairwise(name: str) -> None:
    @formula(name)
    def pick(x: Expr, other: Any = None, *args: Any, **kwargs: Any) -> Expr:
        # With no second tensor, torch.min and torch.max are reductions.
        if not isinstance(other, Expr) or args or kwargs:
            x.tracer.refuse(name, "it is a reduction unless it is given two tensors")
        return primitive(name, x, other)


_pairwise("min")
_pairwise("max")
formula("gt", "greater")(lambda x, other: lt(other, x))
formula("ge", "greater_equal")(lambda x, other: le(other, x))
formula("ne", "not_equal")(lambda x, other: logical_not(eq(x, other)))
formula("logical_xor", "bitwise_xor", "xor")(lambda x, other: _truth(x) != _truth(other))
formula("isnan")(lambda x: x != x)
formula("isinf")(lambda x: abs(x) == math.inf)
formula("isfinite")(lambda x: abs(x) < math.inf)
formula("fmin")(lambda x, other: where((x < other) | (other != other), x, other))
formula("fmax")(lambda x, other: where((x > other) | (other != other), x, other))
formula("clamp_min")(lambda x, min: clamp(x, min=min))
formula("clamp_max")(lambda x, max: clamp(x, max=max))
formula("masked_fill")(lambda x, mask, value: where(mask, value, x))

# Casts, copies and shapes.


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    """Round to `dtype`. An output that ends here is stored in it; later arithmetic is fp32 again."""
    if dtype not in DTYPE_NAMES:
        x.tracer.refuse(f"to({dtype})", f"the dtypes are {', '.join(DTYPE_NAMES.values())}")
    if dtype in (torch.float16, torch.bfloat16):
        x = primitive(f"to_{DTYPE_NAMES[dtype]}", x)
    elif dtype == torch.bool:
        x = _truth(x)
    elif not dtype.is_floating_point:
        x = trunc(detach(x))
    return Expr(x.tracer, x.node, dtype, cast=dtype)


@formula("to", "type", "type_as", raw=True)
def to(x: Expr | Tensor, *args: Any, **kwargs: Any) -> Expr:
    targets = [*args, *kwargs.values()]
    traced = x if isinstance(x, Expr) else next(t for t in targets if isinstance(t, Expr)).tracer.lift(x)
    result = traced
    for target in targets:
        if isinstance(target, (str, torch.device)) and torch.device(target).type != traced.device.type:
            traced.tracer.refuse(f"to({target!r})", "a kernel writes to its own device")
        if isinstance(target, (torch.dtype, Tensor, Expr)):
            result = cast(traced, target if isinstance(target, torch.dtype) else target.dtype)
    return result


@formula("clone", "positive")
def clone(x: Expr, *, memory_format: Any = None) -> Expr:
    return Expr(x.tracer, x.node, x.dtype, x.cast)


@formula("full_like")
def full_like(x: Expr, fill_value: float, *, dtype: torch.dtype | None = None, device: Any = None) -> Expr:
    constant = x.tracer.lift(fill_value)
    return constant if dtype is None else cast(constant, dtype)


@formula("reshape", "view")
def reshape(x: Expr, *shape: Any) -> Expr:
    """Only to the same shape, which is how DAC's Snake begins and ends."""
    sizes = list(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else list(shape)
    if len(sizes) != x.ndim or any(size != -1 and size != own for size, own in zip(sizes, x.shape, strict=True)):
        x.tracer.refuse("reshape", "a view or reshape must keep the shape")
    return x


@formula("sum")
def sum_last_axis(x: Expr, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Sum:
    axes = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    if axes not in ([-1], [x.ndim - 1]) or keepdim or dtype not in (None, torch.float32):
        x.tracer.refuse("sum", "the only reduction is a plain .sum(-1)")
    return Sum(x)


formula("float")(lambda x: cast(x, torch.float32))
formula("double")(lambda x: cast(x, torch.float64))
formula("half")(lambda x: cast(x, torch.float16))
formula("bfloat16")(lambda x: cast(x, torch.bfloat16))
formula("bool")(lambda x: cast(x, torch.bool))
formula("short")(lambda x: cast(x, torch.int16))
formula("int")(lambda x: cast(x, torch.int32))
formula("long")(lambda x: cast(x, torch.int64))
formula("contiguous")(lambda x, memory_format=None: x)
formula("zeros_like")(lambda x, **options: full_like(x, 0.0, **options))
formula("ones_like")(lambda x, **options: full_like(x, 1.0, **options))
formula("size")(lambda x, dim=None: x.shape if dim is None else x.shape[dim])
formula("dim")(lambda x: x.ndim)
