"""The module that `accelerate` and `load` return."""

import copy
import copyreg
import math
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snakefuse.frontends.torch.interception import is_recording
from snakefuse.ir.operator import UnstreamableError
from snakefuse.runtime.building import Recipe, contents_of
from snakefuse.runtime.calling import as_positional, parameters_of
from snakefuse.runtime.compiling import ModelOperator
from snakefuse.runtime.following import Follower
from snakefuse.runtime.methods import rebound
from snakefuse.runtime.model import CapturedModel
from snakefuse.runtime.nesting import Nesting
from snakefuse.runtime.pickling import allow_copying, allow_pickling
from snakefuse.runtime.report import Report
from snakefuse.runtime.saving.file import write
from snakefuse.runtime.stand_in import StandIn
from snakefuse.runtime.streaming.slots import Slots
from snakefuse.runtime.streaming.streams import Stream, Streams


class _Entered(threading.local):
    """The accelerated models that this thread is inside."""

    def __init__(self) -> None:
        self.ids: list[int] = []


_entered = _Entered()


class Accelerated(StandIn):
    """Stands in for its model, and gives the answers that the model would."""

    _follower: Follower
    _nesting: Nesting
    _operator: ModelOperator | None
    _has_own_lengths: bool
    _replaced_forward: Callable[..., Any] | None  # the model's own when it was accelerated, if not its class's

    def __init__(self, model: Callable[..., Any], nesting: Nesting, recipe: Recipe) -> None:
        super().__init__(model if isinstance(model, nn.Module) else None)
        vars(self)["_follower"], vars(self)["_nesting"] = Follower(recipe), nesting
        vars(self)["_operator"] = None
        vars(self)["_has_own_lengths"] = "lengths" in parameters_of(self._function)
        vars(self)["_replaced_forward"] = None if self._module is None else vars(model).get("forward")

    def refresh(self) -> None:
        """Capture the model again. Only a write to single elements through `.data` needs this."""
        self._follower.refresh()
        captured = self._follower.latest
        vars(self)["_operator"] = captured and ModelOperator.of(
            partial(self._follower, lengths=None), captured.runner.plan
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the model. With `lengths=`, each item's frames, it returns the padded result and its items' lengths."""
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return self._in_torchs_graph(args, kwargs)
        entered = _entered.ids
        if id(self) in entered and self._module is not None:  # as after `model.forward = fast.forward`
            return (self._replaced_forward or partial(type(self._module).forward, self._module))(*args, **kwargs)
        try:
            entered.append(id(self))
            return self._answer(args, kwargs)
        finally:
            entered.pop()

    def _in_torchs_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A graph that is to leave this process gets the original. One of torch.compile's gets the kernels."""
        # Not `is_exporting()`, which torch 2.8's compiler takes to be always true.
        if torch.compiler._is_exporting_flag or not torch.compiler.is_compiling():
            return self._unaccelerated(*args, **kwargs)
        is_plain = not (kwargs or torch._C._is_any_autocast_enabled()) and len(args) == self._nesting.arguments
        if is_plain and self._operator is not None and self._operator.takes(flat := self._nesting.flatten(args)):
            return self._operator(flat)
        # Not as a decorator, which would import the compiler for everyone.
        return torch.compiler.disable(Accelerated.forward)(self, *args, **kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lengths = kwargs.pop("lengths", None) if kwargs and not self._has_own_lengths else None
        if is_recording() and lengths is None:  # it is part of a larger model that is being accelerated
            return self._unaccelerated(*args, **kwargs)
        if kwargs or len(args) != self._nesting.arguments:
            args = as_positional(self._function, self._nesting.arguments, args, kwargs)
        return self._follower(self._nesting.flatten(args), lengths)

    def report(self) -> Report:
        """What was fused, what stayed in torch and why, the launches, the precision and the SNR. Print it."""
        found = self._follower.current()
        if isinstance(found, str):
            return Report(self._follower.recipe.first_precision, math.inf, (), (), (f"the whole model: {found}",), 0)
        return found.report()

    def stream(self) -> Stream:
        """A new stream. Raises RuntimeError, naming the cause, if the model cannot stream exactly."""
        return Stream(lambda: self._captured.streamer, self._nesting.flatten)

    def streams(self) -> Streams:
        """A new set of streams that advance together, for serving."""
        return Streams(lambda: self._captured.streamer, self._nesting.flatten)

    def slots(self, count: int, *, max_frames: int = 16) -> Slots:
        """Device memory for so many streams, and a step for a server that advances them by up to `max_frames`."""
        return Slots(lambda: self._captured.streamer, self._nesting.flatten, count, max_frames)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `load`. Raises RuntimeError, naming them, if calls other than draws stay in torch."""
        if isinstance(reason := self._follower.current(), str):
            raise RuntimeError(f"this model cannot be saved as it is now, because {reason}")
        write(contents_of(self._follower.recipe, self._nesting, self._function), Path(path))

    @property
    def graph_fault(self) -> Tensor:
        """An int32 on the device, which a CUDA graph of yours sets if its audio was wrong: 1 for an input out of fp16's
        range, 2 for weights that have changed, and 4 for a code out of range. The next call outside a graph raises,
        and clears it."""
        return self._follower.flag

    @property
    def _captured(self) -> CapturedModel:
        found = self._follower.current()
        if isinstance(found, str):
            raise UnstreamableError(f"this model cannot stream exactly as it is now, because {found}")
        return found

    @property
    def _unaccelerated(self) -> Callable[..., Any]:
        model: Any = self._follower.recipe.example.model
        original: Callable[..., Any] = model.args[0] if self._nesting.outlines else model
        return original

    @property
    def _function(self) -> Callable[..., Any]:
        return self._unaccelerated if self._module is None else self._module.forward

    def __getattr__(self, name: str) -> Any:
        return rebound(super().__getattr__(name), vars(self).get("_module"), self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_operator": None}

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
