"""Calls a user's function once on a symbolic tensor, and records what it does as program text.

Under `torch.compile`, Dynamo runs this module symbolically and keeps only the text. So it sticks to plain Python:
no caches, no global state that changes, no tensor values.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor

from snakefuse.expr.program import DTYPE_NAMES, MAX_NODES, MAX_OPERANDS, MAX_OUTPUTS, VERSION

Value: TypeAlias = "Expr | Tensor | float"
Formula = TypeVar("Formula", bound=Callable[..., Any])

# By torch's name for a function, method or operator: its formula over Exprs, how many positional arguments that
# takes, and whether it wants tensors unlifted.
_FORMULAS: dict[str, tuple[Callable[..., Any], int, bool]] = {}

# These also come reflected (`rsub`) and in place (`isub`).
_BINARY_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")


class UnfusableError(TypeError):
    """A prologue or epilogue does something that is not pointwise."""


class Frame(NamedTuple):
    """The tensor that a traced function believes it was given."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    channel_axis: int


class Traced(NamedTuple):
    text: str
    operands: list[Tensor]
    returns_tuple: bool


class Tracer:
    """The statements and operands recorded so far."""

    def __init__(self, frame: Frame, role: str) -> None:
        self.frame = frame
        self.role = role
        self.statements = {"input": 0}
        self.operands: list[Tensor] = []

    def emit(self, op: str, *args: Value) -> Expr:
        """Apply a primitive."""
        statement = op
        dtype = self.frame.dtype
        for arg in args:
            lifted = arg if type(arg) is Expr and arg.tracer is self else self.lift(arg)
            statement += f" {lifted.node}"
            if lifted.dtype == torch.float32:
                dtype = torch.float32
        return self._record(statement, torch.bool if op in ("lt", "le", "eq") else dtype)

    def lift(self, value: Value) -> Expr:
        """Bring a tensor or a number into the program."""
        if isinstance(value, Expr):
            if value.tracer is not self:
                raise UnfusableError(f"the {self.role} uses a value that was traced in another prologue or epilogue")
            return value
        if isinstance(value, Tensor):
            is_mask = value.dtype == torch.bool
            return self._record(f"load {self._slot(value)}", torch.bool if is_mask else self.frame.dtype)
        if isinstance(value, (int, float, numbers.Real, torch.SymInt, torch.SymFloat)):
            return self._record(f"const {_concrete(value)!r}", self.frame.dtype)
        if isinstance(value, Sum):
            value.refuse()
        raise UnfusableError(f"the {self.role} can compute with tensors and real numbers, got {type(value).__name__}")

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Apply the torch function, method or operator of this name."""
        if name in _FORMULAS:
            return self._apply(name, args, kwargs)
        if name.startswith("__"):
            return self.call(name[2:-2], args, kwargs)
        prefix = name[0] if name[1:] in _BINARY_OPERATORS else ""
        if prefix == "r":
            return self.call(name[1:], [self.lift(args[1]), args[0]], kwargs)
        in_place = name[:-1] if name.endswith("_") else name[1:] if prefix == "i" else ""
        if in_place not in _FORMULAS:
            self.refuse(name)
        if not isinstance(args[0], Expr):
            self.refuse(name, "it would write to one of the inputs")
        return args[0].assign(self.call(in_place, args, kwargs))

    def refuse(self, operation: str, why: str = "only pointwise operations and a final .sum(-1) can be") -> NoReturn:
        raise UnfusableError(f"`{operation}` cannot be fused into the {self.role}: {why}")

    def _apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        formula, positionals, raw = _FORMULAS[name]
        if "input" in kwargs:
            args = [kwargs["input"], *args]
        if len(args) == positionals + 1 and isinstance(args[-1], bool):
            # Dynamo passes an activation's `inplace` by position.
            args, kwargs = args[:-1], {**kwargs, "inplace": args[-1]}
        if not raw:
            args = [self.lift(arg) if isinstance(arg, Tensor) else arg for arg in args]
        if not kwargs:
            return formula(*args)
        if kwargs.get("out") is not None:
            self.refuse(f"{name}(out=...)", "a fused function returns its results")
        keywords = {key: value for key, value in kwargs.items() if key not in ("input", "out", "inplace")}
        if not raw:
            keywords = {key: self.lift(v) if isinstance(v, Tensor) else v for key, v in keywords.items()}
        result = formula(*args, **keywords)
        return args[0].assign(result) if kwargs.get("inplace") else result

    def _record(self, statement: str, dtype: torch.dtype) -> Expr:
        node = self.statements.setdefault(statement, len(self.statements))
        if node == MAX_NODES:
            raise ValueError(f"the {self.role} is too large: the limit is {MAX_NODES} primitive operations")
        return Expr(self, node, dtype)

    def _slot(self, tensor: Tensor) -> int:
        for slot, operand in enumerate(self.operands):
            if operand is tensor:
                return slot
        if len(self.operands) == MAX_OPERANDS:
            raise ValueError(f"the {self.role} reads too many tensors: the limit is {MAX_OPERANDS}")
        self.operands.append(tensor)
        return len(self.operands) - 1


def _concrete(number: Any) -> float:
    if torch.compiler.is_compiling():
        # The text needs the value itself, so the compiled graph is specialised to it.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        number = guard_scalar(number)
    return float(number)


def _operator(name: str) -> Callable[..., Expr]:
    def method(self: Expr, *others: Value) -> Expr:
        result: Expr = self.tracer.call(name, (self, *others), {})
        return result

    return method


def _refusal(operation: str, why: str) -> Callable[..., NoReturn]:
    def method(self: Expr, *args: Any, **kwargs: Any) -> NoReturn:
        self.tracer.refuse(operation, why)

    return method


class Expr:
    """What a prologue or epilogue gets in place of a tensor.

    `dtype` is only what the value reports, since all arithmetic is fp32. `cast` is set on the result of `.to(dtype)`.
    """

    # Makes numpy scalars on the left of an operator defer to us.
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, node: int, dtype: torch.dtype, cast: torch.dtype | None = None) -> None:
        self.tracer = tracer
        self.node = node
        self.dtype = dtype
        self.cast = cast

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = f"{func.__name__}"  # formatting makes Dynamo treat it as a constant
        if func is Tensor.where:
            return torch.where(args[1], args[0], *args[2:], **kwargs)
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, Expr):
                return arg.tracer.call(name, args, kwargs)
        raise UnfusableError(f"`{name}` cannot be fused: it is not a pointwise operation")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _FORMULAS and name[:-1] not in _FORMULAS:
            self.tracer.refuse(name)
        return lambda *args, **kwargs: self.tracer.call(name, (self, *args), kwargs)

    def assign(self, other: Expr) -> Expr:
        """Finish an in-place operation."""
        self.node, self.cast = other.node, None
        return self

    def where(self, condition: Value, other: Value) -> Expr:
        # The one method whose arguments come in another order than the function's.
        return self.tracer.emit("where", condition, self, other)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.tracer.frame.shape)

    @property
    def ndim(self) -> int:
        return len(self.tracer.frame.shape)

    @property
    def device(self) -> torch.device:
        return self.tracer.frame.device

    __add__, __radd__, __iadd__ = _operator("add"), _operator("radd"), _operator("add_")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("rsub"), _operator("sub_")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("rmul"), _operator("mul_")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _operator("rdiv"), _operator("div_")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("rfloordiv")
    __mod__, __rmod__ = _operator("mod"), _operator("rmod")
    __pow__, __rpow__, __ipow__ = _operator("pow"), _operator("rpow"), _operator("pow_")
    __neg__, __pos__, __abs__ = _operator("neg"), _operator("positive"), _operator("abs")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __invert__ = _operator("invert")
    __hash__ = object.__hash__

    __bool__ = _refusal("bool()", "an `if` cannot depend on the values; use torch.where")
    __float__ = __int__ = _refusal("float()", "the values are not known yet; use torch's functions, not math's")
    __array__ = _refusal("numpy", "the values are not known yet; use torch's functions")
    __getitem__ = __setitem__ = __iter__ = _refusal("indexing", "it is not a pointwise operation")
    __matmul__ = __rmatmul__ = _refusal("matmul", "it is not a pointwise operation")


class Sum:
    """The result of `.sum(-1)`. It is complete only when the kernel ends, so it can only be returned."""

    def __init__(self, term: Expr) -> None:
        self.term = term

    def refuse(self, *args: Any) -> NoReturn:
        raise UnfusableError("the result of `sum` cannot be used in the epilogue: return it as it is")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise UnfusableError(f"`{func.__name__}` cannot be fused after `sum`: return the sum as it is")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnfusableError(f"`{name}` cannot be fused after `sum`: return the sum as it is")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse
    __pow__ = __neg__ = __getitem__ = refuse


def formula(*names: str, raw: bool = False) -> Callable[[Formula], Formula]:
    """Declare what the torch functions, methods and operators of these names compute.

    Tensor arguments arrive as Exprs unless `raw`. In-place and reflected spellings follow from the plain one.
    """

    def register(function: Formula) -> Formula:
        for name in names:
            _FORMULAS[name] = (function, function.__code__.co_argcount, raw)
        return function

    return register


def primitive(op: str, *args: Value) -> Expr:
    """Apply a primitive to arguments of which at least one is an Expr."""
    for arg in args:
        if isinstance(arg, Expr):
            return arg.tracer.emit(op, *args)
    raise TypeError(f"`{op}` needs a traced argument")


def trace(function: Callable[[Any], Any], frame: Frame, role: str) -> Traced:
    """Record `function` as the prologue or epilogue (`role`) of a tensor like `frame`."""
    if not callable(function):
        raise TypeError(f"{role} must be a function, a FusedActivation or None, got {type(function).__name__}")
    if isinstance(function, type):
        raise TypeError(f"{role} must be an instance of {function.__name__}, not the class itself")
    tracer = Tracer(frame, role)
    returned = function(Expr(tracer, 0, frame.dtype))
    returns_tuple = isinstance(returned, (tuple, list))
    results = list(returned) if returns_tuple else [returned]
    if not 1 <= len(results) <= MAX_OUTPUTS:
        raise ValueError(f"the {role} must return 1 to {MAX_OUTPUTS} outputs, got {len(results)}")

    outputs = []
    for result in results:
        if isinstance(result, Sum):
            outputs.append(f"sum {tracer.lift(result.term).node}")
        elif isinstance(result, Expr):
            dtype = "same" if result.cast is None else DTYPE_NAMES[result.cast]
            outputs.append(f"store {tracer.lift(result).node} {dtype}")
        else:
            raise TypeError(f"the {role} must return values computed from its argument, got {type(result).__name__}")

    text = ";".join([VERSION, *tracer.statements, *outputs])
    return Traced(text, on_device(tracer.operands, frame.device), returns_tuple)


def on_device(operands: list[Tensor], device: torch.device) -> list[Tensor]:
    """Torch lets a zero-dimensional CPU tensor meet tensors on any device."""
    return [operand.to(device) if operand.is_cpu and operand.dim() == 0 else operand for operand in operands]
