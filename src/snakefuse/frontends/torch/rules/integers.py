"""Arithmetic on integer codes, such as a scalar quantiser's digits. It runs in fp32, where that is sure to be exact."""

from typing import Any

import torch

from snakefuse.frontends.torch.rules.table import fixed, operand
from snakefuse.frontends.torch.views import View
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.lookup import LARGEST_CODE
from snakefuse.ir.ops.sources import Input, Scalar, Weight
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

_EXACT = 2**24
_DIVISIBLE = 1.5 * 2**20  # a GPU's quotient may be a few bits off
_ALIASES = {"floor_divide": "floordiv", "remainder": "mod", "bitwise_and": "and", "bitwise_right_shift": "rshift"}
_ALIASES |= {"clip": "clamp", "subtract": "sub", "multiply": "mul"}
_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "and", "rshift")


def arithmetic(build: Builder, name: str, *args: Any, **kwargs: Any) -> Value:
    name = _ALIASES.get(name := name.strip("_"), name)
    if name[1:] in _OPERATORS and name[0] in "ri":
        name, args = name[1:], args[::-1] if name[0] == "r" else args
    if (name, kwargs) == ("div", {"rounding_mode": "floor"}):
        name, kwargs = "floordiv", {}
    if name in ("clamp", "clamp_min", "clamp_max"):
        x, *bounds = args
        limits = dict(zip(("max",) if name == "clamp_max" else ("min", "max"), bounds, strict=False)) | kwargs
        clamped: Value = x.signal
        for side, limit in ((side, limits[side]) for side in ("min", "max") if limits.get(side) is not None):
            clamped = _applied(build, {"min": "max", "max": "min"}[side], clamped, operand(build, limit))
        return clamped
    require(name in _OPERATORS and not kwargs, "there is no kernel for it on integers")
    if name in ("add", "sub", "mul"):
        return _applied(build, name, *(operand(build, each) for each in args))

    x, other = args
    fixed(other)
    other = torch.as_tensor(other)
    require(isinstance(x, View) and bool((other > -(name == "rshift")).all()), "it divides by what is not positive")
    if name != "and":
        return _divided(build, x.signal, 2**other if name == "rshift" else other, keeps_remainder=name == "mod")
    lowest = other & -other
    span = other // lowest + 1
    require(not (span & (span - 1)).any(), "its mask is not one run of bits")
    digit = _divided(build, _divided(build, x.signal, lowest, keeps_remainder=False), span, keeps_remainder=True)
    return _applied(build, "mul", digit, build.constant(lowest))


def _applied(build: Builder, primitive: str, first: Value, second: Value) -> Value:
    one, other = _magnitude(build, first), _magnitude(build, second)
    magnitude = one * other if primitive == "mul" else one + other if primitive in ("add", "sub") else max(one, other)
    require(magnitude <= _EXACT, "its integers may be too large for fp32")
    build.magnitudes[result := build.apply(primitive, first, second)] = magnitude
    return result


def _divided(build: Builder, x: Value, divisor: torch.Tensor, keeps_remainder: bool) -> Value:
    """The half keeps the quotient away from whole numbers, where its rounding would show."""
    require(max(_magnitude(build, x), int(divisor.max())) <= _DIVISIBLE, "its integers may be too large for fp32")
    by = build.constant(divisor)
    quotient = build.apply("floor", build.apply("div", build.apply("add", x, 0.5), by))
    result = build.apply("sub", x, build.apply("mul", quotient, by)) if keeps_remainder else quotient
    build.magnitudes[result] = int(divisor.max()) if keeps_remainder else _magnitude(build, x) / int(divisor.min()) + 1
    return result


def _magnitude(build: Builder, value: Value) -> float:
    if value in build.magnitudes:
        return build.magnitudes[value]
    match op := value.op:
        case Input():
            return LARGEST_CODE  # which the runtime checks
        case Argmax():
            return value.inputs[0].channels
        case Scalar():
            return abs(op.value)
        case Weight():
            return float(build.tensor_of(value).abs().max())
        case _ if not value.node.is_kernel and value.inputs:  # a slice or a join
            return max(_magnitude(build, each) for each in value.inputs)
    raise UnsupportedError("its integers may be too large for fp32")
