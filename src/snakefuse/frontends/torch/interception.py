"""Lets one thread see what a model does beside calling torch: the modules that it calls, the attributes that it reads
and writes, the functions that it runs, the generators that it uses, and whether it prints.

Modules are intercepted by patching their class, which is everyone's. The patches pass other threads straight through.
"""

import gc
import io
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch._functorch import apis as functorch

from snakefuse.forks import new_lock
from snakefuse.frontends.torch.reads import Reads, is_library
from snakefuse.frontends.torch.script import run_script

_DRAWING = ("random", "getrandbits")
_RESEEDING = ("manual_seed", "seed", "set_state", "set_offset")
_TORCHS = set(dir(nn.Module)) - {"forward"}
_NOTABLE = {"print", "write", *_DRAWING, *_RESEEDING}


class Listener(Protocol):
    def call_module(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def call_vmap(self, call: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def note_hidden_generator(self, what: str) -> None: ...

    def note_output(self) -> None: ...


class _Here(threading.local):
    reads: Reads | None = None
    listener: Listener | None = None
    wrap: Callable[[MethodType, str], Any] | None = None


_here = _Here()
_lock = new_lock()
_threads: dict[Reads, int] = {}  # that are intercepting
_after_unpatching: list[Callable[[], None]] = []
_unpatched: dict[tuple[Any, str], Any] = {}


def is_recording() -> bool:
    return _here.listener is not None


@contextmanager
def intercepting(reads: Reads, listener: Listener | None = None) -> Iterator[None]:
    outer, profiler = (_here.reads, _here.listener), sys.getprofile()
    with _patched(reads):
        try:
            _here.reads, _here.listener = reads, listener
            sys.setprofile(_profiler(reads, listener))
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            getattr(profiler, "enable", bool)()  # cProfile's has to be set by itself
            _here.reads, _here.listener = outer


@contextmanager
def wrapping_methods(wrap: Callable[[MethodType, str], Any]) -> Iterator[None]:
    """This thread gets `wrap(method, name)` for each method of a module that is not nn.Module's own."""
    with _patched(Reads()):
        try:
            _here.wrap = wrap
            yield
        finally:
            _here.wrap = None


@contextmanager
def _patched(reads: Reads) -> Iterator[None]:
    with _lock:
        if not _threads:
            _patch()
        _threads[reads] = threading.get_ident()
    try:
        yield
    finally:
        with _lock:
            del _threads[reads]
            if not _threads:
                _unpatch()


def _profiler(reads: Reads, listener: Listener | None) -> Callable[[FrameType, str, Any], None]:
    entered: dict[int, Any] = {}  # code objects, by their ids, since their hash is slow

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in entered:
                entered[id(frame.f_code)] = frame.f_code
                _unnoted(reads.note_code, frame.f_code, frame.f_globals)
        elif event == "c_call" and function.__name__ in _NOTABLE:
            owner = function.__self__
            if function is print or (function.__name__ == "write" and issubclass(type(owner), io.IOBase)):
                reads.output = "it prints or logs as it runs"
                if listener:
                    listener.note_output()
            elif listener and function.__name__ in _DRAWING and issubclass(type(owner), random.Random):
                listener.note_hidden_generator("draws from a generator of Python's")
            elif listener and type(owner) is torch.Generator and function.__name__ in _RESEEDING:
                listener.note_hidden_generator("seeds a generator")

    return on_event


def _unnoted(function: Callable[..., Any], *args: Any) -> None:
    reads, _here.reads = _here.reads, None
    try:
        function(*args)
    finally:
        _here.reads = reads


def _get_attribute(module: nn.Module, name: str) -> Any:
    # torch looks for a parameter in `__dict__` only after its name has come by here.
    if _here.reads and (name != "__dict__" or not is_library(sys._getframe(1).f_globals.get("__name__"))):
        _unnoted(_here.reads.note_read, module, name)
    value = super(nn.Module, module).__getattribute__(name)
    if _here.wrap and type(value) is MethodType and value.__self__ is module and not (_here.reads or name in _TORCHS):
        return _here.wrap(value, name)
    return value


def _set_attribute(module: nn.Module, name: str, value: Any) -> None:
    if _here.reads:
        _unnoted(_here.reads.note_write, module, name)
    for reads, thread in _threads.copy().items():
        if thread != threading.get_ident():
            reads.foreign.add((id(module), name))
    _unnoted(_unpatched[nn.Module, "__setattr__"], module, name, value)


def _call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    call = _unpatched[nn.Module, "__call__"]
    return _here.listener.call_module(module, call, args, kwargs) if _here.listener else call(module, *args, **kwargs)


def _call_script(script: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript hides its calls. A function keeps the Python that it was made from, and anything else its graph."""
    if not (is_recording() and _here.reads) or _here.reads.is_in_opaque_call:
        return _unpatched[type(script), "__call__"](script, *args, **kwargs)
    if source := getattr(script, "_torchdynamo_inline", None):
        return source(*args, **kwargs)
    args = (script.owner, *args) if isinstance(script, torch.ScriptMethod) else args
    others = (kwargs.get(each.name, each.default_value) for each in script.schema.arguments[len(args) :])
    return run_script(script.inlined_graph, [*args, *others], _here.reads.read_scripted)


def _vmap(function: Any, *args: Any, **kwargs: Any) -> Any:
    call = _unpatched[functorch, "vmap_impl"]
    return _here.listener.call_vmap(call, function, args, kwargs) if _here.listener else call(function, *args, **kwargs)


_PATCHES: dict[tuple[Any, str], Callable[..., Any]] = {
    (nn.Module, "__getattribute__"): _get_attribute,
    (nn.Module, "__setattr__"): _set_attribute,
    (nn.Module, "__call__"): _call_module,
    (torch.jit.ScriptFunction, "__call__"): _call_script,
    (torch.ScriptMethod, "__call__"): _call_script,
    (functorch, "vmap_impl"): _vmap,
}


def _patch() -> None:
    """The collector rests meanwhile, or the finalizers that it runs would pass for the model's code."""
    _after_unpatching[:] = [gc.enable] if gc.isenabled() else []
    gc.disable()
    for (kind, name), patch in _PATCHES.items():
        if vars(kind).get(name) is not patch:
            _unpatched[kind, name] = vars(kind).get(name)
            setattr(kind, name, patch)


def _unpatch() -> None:
    while _after_unpatching:
        _after_unpatching.pop()()
    for (kind, name), patch in _PATCHES.items():
        if vars(kind).get(name) is patch:
            delattr(kind, name) if _unpatched[kind, name] is None else setattr(kind, name, _unpatched[kind, name])


def _forget_other_threads() -> None:
    for reads in [reads for reads, thread in _threads.items() if thread != threading.get_ident()]:
        del _threads[reads]
    if not _threads:
        _unpatch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
