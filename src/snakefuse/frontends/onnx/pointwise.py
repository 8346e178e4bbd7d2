"""Pointwise nodes, each written as the torch function that an epilogue would call."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto

from snakefuse.expr.program import parse
from snakefuse.expr.trace import Expr, Frame, trace
from snakefuse.frontends.onnx.site import Site, View, rule
from snakefuse.ir.graph import Value
from snakefuse.ir.length import ONE
from snakefuse.ir.types import broadcast, require

_CASTS = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16}
_SAME_NAME = "Abs Add Atan Ceil Cos Div Erf Exp Floor Log Mul Neg Pow Reciprocal Relu Round Sigmoid Sin Sqrt Sub Tanh"
# Each takes the node's inputs, and its attributes by name.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "Clip": lambda x, low=None, high=None, min=None, max=None: torch.clamp(x, _either(low, min), _either(high, max)),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: torch.clamp(x * alpha + beta, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Max": lambda *inputs: reduce(torch.maximum, inputs),
    "Min": lambda *inputs: reduce(torch.minimum, inputs),
    "Mish": F.mish,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Softplus": F.softplus,
    "Sum": lambda *inputs: reduce(torch.add, inputs),
    "Where": lambda condition, x, other: torch.where(condition != 0, x, other),
}
_COMPARISONS = {"Less": torch.lt, "LessOrEqual": torch.le, "Greater": torch.gt, "GreaterOrEqual": torch.ge}


@rule("Cast")
def cast(site: Site) -> View:
    """Between the floats it rounds nothing, so a file in fp16 is computed at the session's precision."""
    return site.view()._replace(dtype=_CASTS[site.attributes["to"]])


@rule(*_ARITHMETIC, *_COMPARISONS)
def pointwise(site: Site) -> View:
    op_type, positions = site.node.op_type, [at for at in range(len(site.node.input)) if site.has(at)]
    views = {at: view for at in positions if (view := site.own(at))}
    like = broadcast([each.value.type for each in views.values()], torch.float32)
    axes = reduce(_merged, (each.axes for each in views.values()))
    operands: dict[int, Value | float] = {at: view.value for at, view in views.items()}
    for at in (each for each in positions if each not in views):
        if site.is_fixed(at):
            tensor = site.tensor(at)
            axes = _merged(axes, "".join("1" if size == 1 else "c" for size in tensor.shape))
            operands[at] = float(tensor) if tensor.numel() == 1 else site.build.constant(tensor)
        else:
            its_axes = _axes_of_import(site.shape(at), axes)
            channels, length = like.channels if "c" in its_axes else 1, like.length if "t" in its_axes else ONE
            operands[at] = site.imported(at, channels, length, its_axes)

    typed = {"Where": positions[1:], "Pow": positions[:1]}.get(op_type, positions)  # which have the result's type
    dtypes = [
        views[at].dtype if at in views else site.tensor(at).dtype for at in typed if at in views or site.is_fixed(at)
    ]
    require(bool(dtypes) and dtypes[0] in _CASTS.values(), "its result is not known to be floats")
    x = next(iter(views.values()))
    function = _COMPARISONS.get(op_type) or _ARITHMETIC[op_type]
    y = _inlined(site, function, [operands.get(at) for at in range(len(site.node.input))], x.value)
    return x.on(y, axes)._replace(dtype=torch.bool if op_type in _COMPARISONS else dtypes[0])


def _inlined(site: Site, function: Callable[..., Any], inputs: Sequence[Value | float | None], x: Value) -> Value:
    stand_ins = {each: torch.empty(1, device="meta") for each in inputs if isinstance(each, Value) and each != x}

    def traced(first: Expr) -> Any:
        lifted = {x: first} | {value: first.tracer.lift(each) for value, each in stand_ins.items()}
        args = [lifted[each] if isinstance(each, Value) else each for each in inputs]
        return function(first.tracer.lift(args[0]), *args[1:], **site.attributes)  # type: ignore[arg-type]

    text, _, _ = trace(traced, Frame((1, 1, 1), torch.float32, site.build.device, 1), "model")
    return site.build.inline(parse(text), x, list(stand_ins))[0]


def _merged(one: str, other: str) -> str:
    """The axes that two broadcast to."""
    rank = max(len(one), len(other))
    pairs = list(zip(one.rjust(rank, "1"), other.rjust(rank, "1"), strict=True))
    axes = "".join(map(max, pairs))  # any letter is greater than "1"
    require(all(a == b or "1" in (a, b) for a, b in pairs), "its inputs' axes differ")
    require(all(axes.count(each) <= 1 for each in "bct"), "its inputs' axes differ")
    return axes


def _axes_of_import(shape: Sequence[int | None] | None, axes: str) -> str:
    """A size that is not known is taken for the signal's, which the tensor must then broadcast to."""
    sizes = [None] * len(axes) if shape is None else [*[1] * (len(axes) - len(shape)), *shape]
    is_whole = "c" in axes and "t" in axes
    fits = (size == 1 or axis != "1" or (size is None and is_whole) for size, axis in zip(sizes, axes, strict=False))
    require(len(sizes) == len(axes) and all(fits), "it may broadcast the signal to a larger tensor")
    return "".join("1" if size == 1 and axis != "b" else axis for size, axis in zip(sizes, axes, strict=True))


def _either(given: Any, attribute: Any) -> Any:
    return attribute if given is None else given
