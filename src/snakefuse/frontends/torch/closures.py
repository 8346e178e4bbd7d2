"""Makes a call that runs whole stand on its own: what its function closes over becomes arguments."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch.overrides import TorchFunctionMode

from snakefuse.frontends.torch.symbols import Symbol
from snakefuse.frontends.torch.trace import leaves, tensors_in

_DEEPEST = 16  # of functions and sequences inside one another. It also ends a function that closes over itself.


@dataclass
class Lifted:
    """`call(function, *args)`, which takes first what stands for each of the `captured` values."""

    call: Callable[..., Any]
    function: Callable[..., Any]
    captured: Sequence[Tensor | Symbol]
    modes: Sequence[TorchFunctionMode]  # that the model had turned on
    # A path that was meant for one item is traced with several, which must not index past that one's tensors.
    fills_batch: bool
    numbers: list[float] | None = None  # that its calls take, as the first run saw them

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, args = args[: len(self.captured)], args[len(self.captured) :]
        if self.fills_batch and (mapped := tensors_in(args)):
            given = tuple(_for_items(each, len(mapped[0])) for each in given)
        function, constants = _with(self.function, dict(zip(map(id, self.captured), given, strict=True))), _Constants()
        with ExitStack() as stack:
            for mode in [*[constants] * (self.numbers is None), *self.modes]:
                stack.enter_context(mode)
            result = self.call(function, *args, **kwargs)
        if any(isinstance(each, Symbol) for each in constants.seen):
            raise TypeError("a size reaches `vmap` inside an object")
        if self.numbers is None:
            self.numbers = numbers_in(each for each in constants.seen if not any(each is it for it in (*given, *args)))
        return result


def _for_items(value: Any, count: int) -> Any:
    return value.expand(count, *value.shape[1:]) if isinstance(value, Tensor) and value.shape[:1] == (1,) else value


class _Constants(TorchFunctionMode):
    """Notes the arguments that are not mapped over."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen += (it for it in leaves((args, kwargs)) if not (isinstance(it, Tensor) and is_batchedtensor(it)))
        return func(*args, **kwargs or {})


def numbers_in(constants: Iterable[Any]) -> list[float]:
    """Of a tensor, its one value or else its sizes."""
    found: list[float] = []
    for each in constants:
        if isinstance(each, Tensor):
            found += [each.item()] if each.numel() == 1 else each.shape
        elif isinstance(each, (int, float)):
            found.append(each)
    return found


def closed_over(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor | Symbol]:
    if isinstance(value, (Tensor, Symbol)):
        yield value
    for part in _parts(value) if depth else ():
        yield from closed_over(part, depth - 1)


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # an empty cell
            return [cell.cell_contents for cell in value.__closure__ or ()]
    return value if type(value) in (tuple, list) else ()


def _with(value: Any, replacements: Mapping[int, Any], depth: int = _DEEPEST) -> Any:
    """A copy, where it holds one of the values of those ids."""
    old = _parts(value) if depth else ()
    new = [_with(each, replacements, depth - 1) for each in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return replacements.get(id(value), value)
    if not isinstance(value, FunctionType):
        return type(value)(new)
    copy = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, (*map(CellType, new),))
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy
