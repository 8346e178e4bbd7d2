"""`snake`, `clamp` and `FusedActivation`. Each works on a tensor, and inside a prologue or epilogue."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.expr import activations
from snakefuse.expr.trace import Expr, Frame, Traced, on_device, trace
from snakefuse.ops.context import note_composition
from snakefuse.ops.pointwise import pointwise
from snakefuse.ops.shapes import check_floats
from snakefuse.ops.watchers import are_tracked

Parameter = Tensor | float


def snake(
    x: Tensor,
    alpha: Parameter,
    beta: Parameter | None = None,
    *,
    eps: float = 1e-9,
    logscale: bool = False,
    dim: int | None = None,
) -> Tensor:
    """x + sin²(αx) / (β + eps), where β defaults to α. It is computed in fp32, and α may be zero or negative.

    A 1-D parameter runs along `dim`, by default the channel axis: the operator's own inside a prologue or epilogue
    (the last for matmul and linear), and otherwise axis 1. Any other shape broadcasts. `logscale` takes the
    exponential of both parameters first.
    """
    if traced := _lifted(x, alpha, beta):
        return cast(Tensor, activations.snake(traced[0], alpha, beta, eps, logscale, dim))
    return FusedActivation.snake(alpha, beta, eps=eps, logscale=logscale, dim=dim)(x)


def clamp(x: Tensor, min: Parameter | None = None, max: Parameter | None = None) -> Tensor:
    """As torch.clamp, but floats keep x's dtype. NaN stays NaN, and a value in range keeps its bits."""
    if traced := _lifted(x, min, max):
        return cast(Tensor, traced[0].clamp(min, max))
    activation = FusedActivation.clamp(min, max)
    if not isinstance(x, Tensor):
        raise TypeError(f"clamp needs a tensor, got {type(x).__name__}")
    if not (x.is_floating_point() or x.is_complex()):
        if not torch.compiler.is_compiling():
            note_composition("clamp", "kernels compute in fp32, which does not hold every integer")
        return x.clamp(min, max)  # type: ignore[arg-type]
    if activation._tensors:
        try:
            x = x.expand(torch.broadcast_shapes(x.shape, *[bound.shape for bound in activation._tensors]))
        except RuntimeError:
            shapes = " and ".join(str(tuple(bound.shape)) for bound in activation._tensors)
            raise ValueError(f"bounds of shape {shapes} do not broadcast with x, of shape {tuple(x.shape)}") from None
    return activation(x)


def _lifted(x: Any, *parameters: Any) -> list[Expr]:
    """x as a value of the function that is being traced, if any of these is one. To that function it is a Tensor."""
    return [value.tracer.lift(x) for value in (x, *parameters) if isinstance(value, Expr)]


def _hard_sigmoid(x: Any, alpha: float, beta: float) -> Any:
    return (alpha * x + beta).clamp(0, 1)


# The formula of each factory below, over a traced x and the factory's arguments.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "none": lambda x: x,
    "identity": lambda x: x,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softsign": F.softsign,
    "elu": F.elu,
    "celu": F.celu,
    "leaky_relu": F.leaky_relu,
    "thresholded_relu": lambda x, alpha: F.threshold(x, alpha, 0.0),
    "hard_sigmoid": _hard_sigmoid,
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "softplus": lambda x, steepness: F.softplus(x, steepness),
    "parametric_softplus": lambda x, alpha, beta: alpha * F.softplus(beta * x),
    "scaled_elu": lambda x, alpha, gamma: gamma * F.elu(x, alpha),
    "scaled_tanh": lambda x, alpha, beta: alpha * torch.tanh(beta * x),
    "shrink": activations.shrink,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hard_swish": F.hardswish,
    "clamp": lambda x, min, max: x.clamp(min, max),
    "prelu": lambda x, slope: activations.channel_prelu(x, slope),
    "snake": activations.snake,
}
# In these a 1-D tensor runs along the channel axis.
_PER_CHANNEL = {"prelu": ("slope",), "snake": ("alpha", "beta")}


class FusedActivation:
    """An immutable, hashable description of an activation. Call it on a tensor, or pass it as an epilogue.

    Unlike a Python function it is traced only once. The factories up to `shrink` have DirectML's definitions and
    defaults. Tensor parameters are held by reference, read on every call, and compared by identity.
    """

    # Dynamo in torch 2.11 needs these defaults to build one inside a compiled function.
    _kind: str = ""
    _parameters: tuple[tuple[str, Any], ...] = ()
    _tensors: tuple[Tensor, ...] = ()
    _signature: tuple[Any, ...] = ()  # the kind and the parameters, with `...` for each tensor

    def __init__(self, kind: str, /, **parameters: Any) -> None:
        """Not public: use a factory, such as `FusedActivation.relu()`."""
        if kind not in _FORMULAS:
            raise ValueError(f"there is no activation {kind!r}; use a factory, such as FusedActivation.relu()")
        may_be_tensors = ("min", "max", *_PER_CHANNEL.get(kind, ()))
        may_be_none = ("min", "max", "dim", "beta" if kind == "snake" else "")
        tensors: list[Tensor] = []
        signature: list[Any] = [kind]
        for name, value in parameters.items():
            if name in may_be_tensors and isinstance(value, Tensor):
                tensors.append(value)
                signature.append(...)
            elif (value is None and name in may_be_none) or isinstance(value, (int, float, numbers.Real)):
                signature.append(value)
            else:
                wanted = "a number or a tensor" if name in may_be_tensors else "a number"
                raise TypeError(f"{name} of {kind} must be {wanted}, got {type(value).__name__}")
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "_parameters", tuple(parameters.items()))
        object.__setattr__(self, "_tensors", tuple(tensors))
        object.__setattr__(self, "_signature", tuple(signature))

    @staticmethod
    def none() -> FusedActivation:
        """x"""
        return FusedActivation("none")

    @staticmethod
    def identity() -> FusedActivation:
        """x"""
        return FusedActivation("identity")

    @staticmethod
    def relu() -> FusedActivation:
        """max(x, 0)"""
        return FusedActivation("relu")

    @staticmethod
    def sigmoid() -> FusedActivation:
        """1 / (1 + exp(-x))"""
        return FusedActivation("sigmoid")

    @staticmethod
    def tanh() -> FusedActivation:
        """tanh(x)"""
        return FusedActivation("tanh")

    @staticmethod
    def softsign() -> FusedActivation:
        """x / (1 + |x|)"""
        return FusedActivation("softsign")

    @staticmethod
    def elu(alpha: float = 1.0) -> FusedActivation:
        """x if x > 0, else alpha (exp(x) - 1)"""
        return FusedActivation("elu", alpha=alpha)

    @staticmethod
    def celu(alpha: float = 1.0) -> FusedActivation:
        """x if x > 0, else alpha (exp(x / alpha) - 1)"""
        if alpha == 0:
            raise ValueError("alpha of celu must not be 0")
        return FusedActivation("celu", alpha=alpha)

    @staticmethod
    def leaky_relu(alpha: float = 0.01) -> FusedActivation:
        """x if x > 0, else alpha x"""
        return FusedActivation("leaky_relu", alpha=alpha)

    @staticmethod
    def thresholded_relu(alpha: float = 1.0) -> FusedActivation:
        """x if x > alpha, else 0"""
        return FusedActivation("thresholded_relu", alpha=alpha)

    @staticmethod
    def hard_sigmoid(alpha: float = 0.2, beta: float = 0.5) -> FusedActivation:
        """clamp(alpha x + beta, 0, 1)"""
        return FusedActivation("hard_sigmoid", alpha=alpha, beta=beta)

    @staticmethod
    def linear(alpha: float, beta: float) -> FusedActivation:
        """alpha x + beta"""
        return FusedActivation("linear", alpha=alpha, beta=beta)

    @staticmethod
    def softplus(steepness: float = 1.0) -> FusedActivation:
        """log(1 + exp(steepness x)) / steepness"""
        if steepness == 0:
            raise ValueError("steepness of softplus must not be 0")
        return FusedActivation("softplus", steepness=steepness)

    @staticmethod
    def parametric_softplus(alpha: float, beta: float) -> FusedActivation:
        """alpha log(1 + exp(beta x))"""
        return FusedActivation("parametric_softplus", alpha=alpha, beta=beta)

    @staticmethod
    def scaled_elu(alpha: float = 1.67326319, gamma: float = 1.05070102) -> FusedActivation:
        """gamma elu(x, alpha)"""
        return FusedActivation("scaled_elu", alpha=alpha, gamma=gamma)

    @staticmethod
    def scaled_tanh(alpha: float = 1.0, beta: float = 0.5) -> FusedActivation:
        """alpha tanh(beta x)"""
        return FusedActivation("scaled_tanh", alpha=alpha, beta=beta)

    @staticmethod
    def shrink(bias: float = 0.0, threshold: float = 0.5) -> FusedActivation:
        """x + bias if x < -threshold, x - bias if x > threshold, else 0"""
        return FusedActivation("shrink", bias=bias, threshold=threshold)

    @staticmethod
    def gelu() -> FusedActivation:
        """x (1 + erf(x / √2)) / 2"""
        return FusedActivation("gelu")

    @staticmethod
    def gelu_tanh() -> FusedActivation:
        """GELU's tanh approximation"""
        return FusedActivation("gelu_tanh")

    @staticmethod
    def silu() -> FusedActivation:
        """x sigmoid(x)"""
        return FusedActivation("silu")

    @staticmethod
    def mish() -> FusedActivation:
        """x tanh(softplus(x))"""
        return FusedActivation("mish")

    @staticmethod
    def hard_swish() -> FusedActivation:
        """x clamp(x + 3, 0, 6) / 6"""
        return FusedActivation("hard_swish")

    @staticmethod
    def clamp(min: Parameter | None = None, max: Parameter | None = None) -> FusedActivation:
        """As torch.clamp"""
        if min is None and max is None:
            raise ValueError("clamp needs min, max or both")
        return FusedActivation("clamp", min=min, max=max)

    @staticmethod
    def prelu(slope: Parameter) -> FusedActivation:
        """x if x > 0, else slope x. A 1-D slope runs along the channel axis."""
        return FusedActivation("prelu", slope=slope)

    @staticmethod
    def snake(
        alpha: Parameter,
        beta: Parameter | None = None,
        *,
        eps: float = 1e-9,
        logscale: bool = False,
        dim: int | None = None,
    ) -> FusedActivation:
        """As `snakefuse.snake`"""
        return FusedActivation("snake", alpha=alpha, beta=beta, eps=eps, logscale=bool(logscale), dim=dim)

    def __call__(self, x: Tensor) -> Tensor:
        values = [value for _, value in self._parameters]
        if traced := _lifted(x):
            return cast(Tensor, _FORMULAS[self._kind](traced[0], *values))
        check_floats(x, self._kind)

        def prepare() -> tuple[list[Tensor], tuple[Any, ...]]:
            traced = trace_function(self, Frame(tuple(x.shape), x.dtype, x.device, 1 if x.dim() > 1 else 0), self._kind)
            return traced.operands, (traced.text, self._kind)

        # The backward pass needs the parameters with all their axes.
        if torch.compiler.is_compiling() or are_tracked((x, *self._tensors)):
            operands, settings = prepare()
            return pointwise(x, operands, *settings)[0]
        return pointwise(x, [*self._tensors], self._signature, prepare=prepare)[0]

    def _identity(self) -> tuple[Any, ...]:
        return self._signature, *map(id, self._tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FusedActivation) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a FusedActivation is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a FusedActivation is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(getattr(FusedActivation, self._kind), **dict(self._parameters)), ()

    def __repr__(self) -> str:
        shown = (
            f"{name}=<tensor {tuple(value.shape)}>" if isinstance(value, Tensor) else f"{name}={value!r}"
            for name, value in self._parameters
        )
        return f"FusedActivation.{self._kind}({', '.join(shown)})"


# Pickles name the factories, and only their public names are here to stay.
for _kind in _FORMULAS:
    getattr(FusedActivation, _kind).__module__ = "snakefuse"
FusedActivation.__module__ = "snakefuse"


def trace_function(function: Callable[[Tensor], Any], frame: Frame, role: str) -> Traced:
    """What `trace` returns. A FusedActivation is not traced again: its text depends on no tensor and no shape."""
    if type(function) is not FusedActivation or torch.compiler.is_compiling():
        return trace(function, frame, role)
    kind, parameters = function._kind, dict(function._parameters)
    operands = [
        activations.along_axis(value, name, frame, parameters.get("dim")) if kind in _PER_CHANNEL else value
        for name, value in parameters.items()
        if isinstance(value, Tensor)
    ]
    return Traced(_text(*function._signature), on_device(operands, frame.device), returns_tuple=False)


@lru_cache(maxsize=1024)
def _text(kind: str, *values: Any) -> str:
    def apply(x: Any) -> Any:
        # Lifted up front, so that the operands come in the parameters' order.
        lifted = [x.tracer.lift(torch.empty((), device="meta")) if value is ... else value for value in values]
        return _FORMULAS[kind](x, *lifted)

    return trace(apply, Frame((), torch.float32, torch.device("meta"), channel_axis=-1), "activation").text
