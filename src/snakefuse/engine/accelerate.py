"""`accelerate`, and the module that it returns."""

import copy
import copyreg
import inspect
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from snakefuse.engine.building import Recipe
from snakefuse.engine.calling import as_positional
from snakefuse.engine.following import Follower
from snakefuse.engine.model import CapturedModel
from snakefuse.engine.pickling import allow_copying, allow_pickling
from snakefuse.engine.plan import PRECISIONS
from snakefuse.engine.report import Report
from snakefuse.engine.streaming.streams import Stream, Streams
from snakefuse.engine.streaming.timing import UnstreamableError
from snakefuse.graph.capture import Example
from snakefuse.graph.interception import is_recording
from snakefuse.graph.trace import autocast_now, mapped
from snakefuse.ops.context import check_backend_name, with_options

_SHARED: tuple[str, ...] = (
    "training",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_state_dict_hooks",
)
_SHARED += ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_COMPILED = ("torch.jit", "torch._dynamo", "torch.fx", "torch.export")  # torch looks inside these packages' modules


class _Entered(threading.local):
    """The accelerated models that this thread is inside."""

    def __init__(self) -> None:
        self.ids: list[int] = []


_entered = _Entered()


def accelerate(
    model: Callable[..., Any],
    example: Tensor | tuple[Any, ...],
    *,
    precision: str | None = None,
    backend: str | None = None,
    time_dim: int | tuple[int | None, ...] = -1,
    strict: bool = False,
) -> "Accelerated":
    """Rebuild a module or a bound method from fused kernels, for any length and batch size. The model is not changed.

    example    an input, or a tuple of arguments, on the model's device. Axis 0 is the batch.
    precision  "fp16" (a GPU's default), "bf16", "tf32" or "fp32" (a CPU's). Inputs and outputs keep the model's dtypes.
    backend    the back end to use, and not the fastest for each layer
    time_dim   the time axis, or one for each argument, with None for an argument that has none
    strict     raise RuntimeError if any call would stay in torch

    The result is checked against the model. If it disagrees, this warns and moves to a safer precision, or raises.
    Later calls follow whatever is changed in the model.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a module or a bound method, got {model!r:.60}")
    if not isinstance(example, (Tensor, tuple, list)):
        raise TypeError(f"example must be a tensor or a tuple of arguments, got {type(example).__name__}")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)} or None, got {precision!r}")
    if backend is not None:
        check_backend_name(backend)
    example = (example,) if isinstance(example, Tensor) else example
    copies = mapped(lambda each: each.detach().clone() if isinstance(each, Tensor) else each, list(example))
    original = model._follower.recipe.example.model if isinstance(model, Accelerated) else model
    fast = Accelerated(
        Recipe(Example(original, copies, time_dim, autocast_now()), precision, with_options(backend), strict)
    )
    fast.refresh()
    return fast


class Accelerated(nn.Module):
    """Stands in for its model: it has the same attributes, parameters and state dict, and gives the same answers."""

    _follower: Follower
    _module: nn.Module | None  # the model, unless that is a method
    _has_own_lengths: bool
    _replaced_forward: Callable[..., Any] | None  # the model's own when it was accelerated, if not its class's

    def __init__(self, recipe: Recipe) -> None:
        model = recipe.example.model
        vars(self)["_module"] = None
        super().__init__()
        # The model is no child, which would put its name into the state dict's keys.
        module = model if isinstance(model, nn.Module) else None
        vars(self).update(_follower=Follower(recipe), _module=module)
        vars(self).update(_has_own_lengths=_takes(self._function, "lengths"))
        if module is not None:
            vars(self)["_replaced_forward"] = vars(module).get("forward")
            vars(self).update({name: getattr(module, name) for name in _SHARED})  # torch.compile looks here

    def refresh(self) -> None:
        """Capture the model again. Only a write to single elements through `.data` needs this."""
        self._follower.refresh()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the model. With `lengths=`, each item's frames, it returns the padded result and its items' lengths."""
        if torch.compiler.is_compiling():  # not as a decorator, which would import the compiler for everyone
            return torch.compiler.disable(Accelerated.forward)(self, *args, **kwargs)
        entered = _entered.ids
        if id(self) in entered and self._module is not None:  # as after `model.forward = fast.forward`
            return (self._replaced_forward or partial(type(self._module).forward, self._module))(*args, **kwargs)
        try:
            entered.append(id(self))
            return self._answer(args, kwargs)
        finally:
            entered.pop()

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """Global hooks are for the model, and would otherwise see it twice."""
        if torch.compiler.is_compiling() or self._forward_hooks or self._forward_pre_hooks:
            return nn.Module._call_impl(self, *args, **kwargs)
        return self.forward(*args, **kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lengths = kwargs.pop("lengths", None) if kwargs and not self._has_own_lengths else None
        example = self._follower.recipe.example
        if is_recording() and lengths is None:  # it is part of a larger model that is being accelerated
            return example.model(*args, **kwargs)
        if kwargs or len(args) != len(example.args):
            args = as_positional(self._function, example.args, args, kwargs)
        return self._follower(args, lengths)

    def report(self) -> Report:
        """What was fused, what stayed in torch and why, the launches, the precision and the SNR. Print it."""
        found = self._follower.current()
        if isinstance(found, str):
            return Report(self._follower.recipe.first_precision, math.inf, (), (), (f"the whole model: {found}",), 0)
        return found.report()

    def stream(self) -> Stream:
        """A new stream. Raises RuntimeError, naming the cause, if the model cannot stream exactly."""
        return Stream(lambda: self._captured)

    def streams(self) -> Streams:
        """A new set of streams that advance together, for serving."""
        return Streams(lambda: self._captured)

    @property
    def graph_fault(self) -> Tensor:
        """An int32 on the device, which a CUDA graph of yours sets if its audio was wrong: 1 for an input out of fp16's
        range, and 2 for weights that have changed. The next call outside a graph raises, and clears it."""
        return self._follower.flag

    def train(self, mode: bool = True) -> Self:
        if self._module is not None:
            self._module.train(mode)
        self.training = mode
        return self

    @property
    def _captured(self) -> CapturedModel:
        found = self._follower.current()
        if isinstance(found, str):
            raise UnstreamableError(f"this model cannot stream exactly as it is now, because {found}")
        return found

    @property
    def _function(self) -> Callable[..., Any]:
        return self._follower.recipe.example.model if self._module is None else self._module.forward

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A codec finds the layers to switch to streaming by `isinstance`, and has to find this one too."""
        kind = type(self._module)
        is_traced = torch._guards.CompileContext.try_get() is not None  # torch.compile finds methods by this
        return type(self) if self._module is None or is_traced or kind.__module__.startswith(_COMPILED) else kind

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self._module[key]  # type: ignore[index]

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_module")
        if module is None or name.startswith("__") or hasattr(Accelerated, name):
            return super().__getattr__(name)
        return getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_ours(name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_ours(name):
            super().__delattr__(name)
        else:
            delattr(self._module, name)

    def _is_ours(self, name: str) -> bool:
        """A new `forward` may well call the one that it replaces, which is this one's."""
        return self._module is None or name in vars(self) or (hasattr(nn.Module, name) and name != "__class__")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        allow_pickling(self._follower.recipe.example.model)
        return copyreg._reconstructor, (Accelerated, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerated":
        allow_copying(self._follower.recipe.example.model, memo)
        twin = memo[id(self)] = object.__new__(Accelerated)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to()` and its like, here or on a parent, move the model."""
        if self._module is not None:
            self._module._apply(fn, recurse)
            self._follower.drop_outdated()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return (super().state_dict if self._module is None else self._module.state_dict)(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._module is not None:
            self._module._load_from_state_dict(*args, **kwargs)


def _shared(name: str) -> property:
    """An attribute that is the model's, if that is a module."""

    def get(fast: Accelerated) -> Any:
        return vars(fast)[name] if fast._module is None else getattr(fast._module, name)

    def put(fast: Accelerated, value: Any) -> None:
        vars(fast)[name] = value
        if fast._module is not None:
            setattr(fast._module, name, value)

    return property(get, put)


for _name in _SHARED:
    setattr(Accelerated, _name, _shared(_name))


def _takes(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # compiled code has no signature
        return False
