"""A model's other methods, such as `chunked_decode`, when they are asked of its accelerated form."""

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from snakefuse.frontends.torch.bytecode import is_called
from snakefuse.runtime.calling import NeedsGradientsError
from snakefuse.runtime.stand_in import StandIn


def rebound(attribute: Any, module: Any, fast: Callable[..., Any]) -> Any:
    """A method of the module that calls the module gets a `self` whose calls go to `fast`. All else is as it is."""
    is_method = isinstance(attribute, MethodType) and attribute.__self__ is module
    if is_method and _calls_its_module(module.__class__, attribute.__func__):
        return MethodType(attribute.__func__, _Self(module, fast))
    return attribute


def or_original(fast: Callable[..., Any], original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For a call that the user did not write. If it is not like the example, the original takes it, or says why not."""
    try:
        return fast(*args, **kwargs)
    except (TypeError, ValueError, NeedsGradientsError):
        pass
    return original(*args, **kwargs)


class _Self(StandIn):
    def __init__(self, module: nn.Module, fast: Callable[..., Any]) -> None:
        super().__init__(module)
        vars(self)["_fast"] = fast

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self._module is not None
        return or_original(vars(self)["_fast"], self._module, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The kernels stand for the module with its hooks, which a direct call passes over."""
        assert self._module is not None
        has_hooks = self._module._forward_hooks or self._module._forward_pre_hooks
        return (self._module.forward if has_hooks else self)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return rebound(super().__getattr__(name), vars(self)["_module"], vars(self)["_fast"])


@cache
def _calls_its_module(kind: type, function: Any) -> bool:
    """By itself, or through its class's other methods."""
    found = [inspect.unwrap(function)]
    for each in (each for each in found if isinstance(each, FunctionType) and each.__code__.co_argcount):
        for code in _nested(each.__code__):
            if "forward" in code.co_names or _calls(code, each.__code__.co_varnames[0]):
                return True
            methods = (
                inspect.getattr_static(kind, name, None) for name in code.co_names if not hasattr(nn.Module, name)
            )
            found += {inspect.unwrap(it) for it in methods if isinstance(it, FunctionType)} - set(found)
    return False


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each))


def _calls(code: CodeType, variable: str) -> bool:
    steps = list(dis.get_instructions(code))
    return any(_last_loaded(step) == variable and is_called(steps, index) for index, step in enumerate(steps))


def _last_loaded(step: dis.Instruction) -> Any:
    """From Python 3.13 on, one instruction may store or load two variables."""
    if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
        return None
    return step.argval[-1] if isinstance(step.argval, tuple) else step.argval
