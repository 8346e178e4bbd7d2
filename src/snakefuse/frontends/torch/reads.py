"""All that a model read in one run, apart from its arguments' tensors. A capture holds for as long as that is the same.

A module's attributes are noted one by one as they are read, so a part of the model that never ran does not matter. Of
any other object that the run could reach, everything counts.
"""

import inspect
import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, nn

from snakefuse.frontends.torch.generators import GENERATORS, Generators
from snakefuse.frontends.torch.places import (
    MISSING,
    Attributes,
    Data,
    Elements,
    Entries,
    Fields,
    Globals,
    Items,
    Place,
    ScriptFields,
    ThreadLocals,
    Variable,
    is_equal_tensor,
)
from snakefuse.frontends.torch.storages import storage_of

_AnyPlace = TypeVar("_AnyPlace", bound=Place)

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOLDERS = ("__dict__", *_REGISTRIES)  # who reads one of these may have read all that is in it
_ATOMS = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device, nn.Module)
_NO_TALLY = (Tensor, numpy.ndarray, torch.SymInt, torch.SymFloat)
# The insides of these packages are not a model's state, and change by themselves.
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "snakefuse"}
_HOLD_USERS_DATA = ("types", "argparse", "collections", "queue", "torch.distributions")


@dataclass
class ModuleUse:
    module: nn.Module
    places: list[Place]  # its `__dict__`, then its registries
    read: set[Any]  # the attributes that were read before any write
    written: set[str] = field(default_factory=set)  # the others
    recorded: set[str] = field(default_factory=set)  # those of either kind that code outside an opaque call used


class Change(NamedTuple):
    place: Place
    key: Any
    value: Any

    @property
    def name(self) -> str:
        return self.place.name_of(self.key)

    @property
    def is_tally(self) -> bool:
        """A count or a log outside the model, with no tensor in it. It is not kept up."""
        return self.place.is_outside and not any(isinstance(each, _NO_TALLY) for each in reachable(self.value))

    @property
    def is_repeat(self) -> bool:
        return is_equal_tensor(self.place.before.get(self.key), self.value)

    @property
    def is_removal(self) -> bool:
        return self.value is MISSING

    def undo(self) -> None:
        self.place.write(self.key, self.place.before.get(self.key, MISSING))


class Reads:
    def __init__(self) -> None:
        self.paths: dict[nn.Module, str] = {}
        self.modules: dict[int, ModuleUse] = {}  # each by its id, as are the rest
        self.places: dict[int, Place] = {}
        self.tensors: dict[int, Data] = {}
        self.labels_by_storage: dict[int, list[str]] = defaultdict(list)
        self.generators = Generators()
        self.foreign: set[tuple[int, str]] = set()  # the modules' attributes that other threads have set meanwhile
        self.output = ""  # what it has written to a file or a console, in words
        self.is_in_opaque_call = False
        self._opaque_places: set[Place] = set()
        self._new_modules: dict[int, nn.Module] = {}
        self._owners: dict[Place, ModuleUse] = {}
        self.followed: dict[int, Any] = {}
        self._codes: set[tuple[CodeType, int]] = set()

    def note_call(self, model: Callable[..., Any], args: Sequence[Any]) -> None:
        root = getattr(model, "__self__", model)
        self.paths = {each: path for path, each in root.named_modules()} if isinstance(root, nn.Module) else {}
        for hooks in ("_global_forward_hooks", "_global_forward_pre_hooks"):
            self.follow(getattr(nn.modules.module, hooks), "a global hook")
        self.follow(root, "model", is_outside=isinstance(root, FunctionType))
        self.follow(model, "model", is_outside=True)
        self.follow(tuple(each for each in args if not isinstance(each, Tensor)), "an argument")

    def changes(self) -> list[Change]:
        """Since each place was first reached, whether it is watched or not."""
        places = (*self.places.values(), *self.tensors.values())
        changes = [Change(place, *each) for place in places for each in place.changes().items()]
        return [
            each
            for each in changes
            if not (use := self._owners.get(each.place)) or (id(use.module), each.key) not in self.foreign
        ]

    def is_for_opaque_calls(self, change: Change) -> bool:
        """Whether only modules that run whole, and so on every call, have used it."""
        use = self._owners.get(change.place)
        if use is None:
            return change.place in self._opaque_places
        return not use.recorded & {change.key, _HOLDERS[use.places.index(change.place)]}

    def has_only_opaque_users(self, change: Change) -> bool:
        """`is_for_opaque_calls`, and those have really used it."""
        use = self._owners.get(change.place)
        is_used = change.place.is_watched(change.key) or not use or change.key in use.written
        return is_used and self.is_for_opaque_calls(change)

    def note_read(self, module: nn.Module, name: str) -> None:
        if not (use := self._use_of(module)):
            return
        is_own = name in use.written and (self.is_in_opaque_call or name in use.recorded)
        if not self.is_in_opaque_call:
            use.recorded.add(name)
        if name in _HOLDERS:
            place = use.places[_HOLDERS.index(name)]
            if place.watched is not None:
                place.watched = None
                for key in place.before.keys() - {*_REGISTRIES, *use.written}:
                    self.follow(place.before[key], place.name_of(key))
        elif name not in use.read and not is_own:
            use.read.add(name)
            if holder := next((place for place in use.places if name in place.before), None):
                self.follow(holder.before[name], holder.name_of(name))
            else:
                self._note_class(type(module), [name])

    def note_write(self, module: nn.Module, name: str) -> None:
        if not (use := self._use_of(module)):
            return
        if name not in use.read:
            use.written.add(name)
        if not self.is_in_opaque_call:
            use.recorded.add(name)

    def note_code(self, code: CodeType, scope: dict[str, Any], is_outside: bool = True) -> None:
        """A function's globals, and what it may take from those that are classes or Python modules."""
        if (code, id(scope)) in self._codes:
            return
        self._codes.add((code, id(scope)))
        if is_library(scope.get("__name__")):
            return
        names = [name for name in code.co_names if name in scope and not name.startswith("__")]
        self._place(Globals, scope, "", is_outside).add(names)
        for name in names:
            value = scope[name]
            if isinstance(value, type):
                self._note_class(value, [each for each in code.co_names if hasattr(value, each)])
            elif value is os and not {"environ", "getenv"}.isdisjoint(code.co_names):
                constants = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
                self._place(Globals, os.environ, "", is_outside).add(constants)
            elif value is numpy and "random" in code.co_names:
                self.follow(numpy.random.mtrand._rand, name)
            elif isinstance(value, ModuleType):
                self.note_code(code, vars(value))
            else:
                self.follow(value, name, is_outside)

    def read_scripted(self, module: Any, name: str) -> Any:
        for value in self._place(ScriptFields, module, "a scripted module", False).add([name]):
            self.follow(value, name)
        return getattr(module, name)

    def note_tensor(self, tensor: Tensor, label: str) -> None:
        if id(tensor) not in self.tensors:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # which would record our calls
                self.tensors[id(tensor)] = Data(tensor, label)
                self.labels_by_storage[id(storage_of(tensor))].append(label)

    def follow(self, value: Any, label: str, is_outside: bool = False) -> None:
        """Notes every place and tensor that can be reached from it, short of other modules."""
        pending = [value]
        while pending:
            value = pending.pop()
            if not isinstance(value, _ATOMS) and id(value) not in self.followed:
                self.followed[id(value)] = value
                pending += self._contents(value, label, is_outside)

    def _contents(self, value: Any, label: str, is_outside: bool) -> Iterator[Any]:
        if isinstance(value, Tensor):
            self.note_tensor(value, label)
            yield from self._attributes(value, label, is_outside) if vars(value) else ()
        elif isinstance(value, dict):
            entries = self._place(Entries, value, label, is_outside).before
            yield from (*entries.values(), *(key for key in entries if isinstance(key, (tuple, torch.SymInt))))
            yield from self._attributes(value, label, is_outside) if _may_hold_state(type(value)) else ()
        elif isinstance(value, GENERATORS):
            self.generators.add(value)
        elif isinstance(value, ContextVar):
            yield from self._place(Variable, value, label, is_outside).before.values()
        elif isinstance(value, threading.local):
            yield from self._place(ThreadLocals, value, label, is_outside).before.values()
        elif isinstance(value, type):
            self._note_class(value, dir(value) if not is_library(value.__module__) else ())
        elif isinstance(value, (list, set, deque)):
            yield from self._place(Items, value, label, is_outside).before.values()
        elif isinstance(value, (tuple, frozenset)):
            yield from value
        elif isinstance(value, numpy.ndarray):
            self._place(Elements, value, label, is_outside)
        elif isinstance(value, (MethodType, BuiltinMethodType, staticmethod, classmethod, property)):
            yield from (getattr(value, name, None) for name in ("__self__", "__func__", "fget"))
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, FunctionType):
            is_fixed = is_library(value.__globals__.get("__name__"))  # such as a decorator's wrapper
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if is_fixed or name == "__class__":
                    yield from Fields(cell, name).add(["cell_contents"])
                else:
                    yield from self._place(Fields, cell, name, is_outside).add(["cell_contents"])
            yield from (value.__defaults__, *(value.__kwdefaults__ or {}).values())
            if not is_outside:  # a hook's globals are as much its own as its closure is
                self.note_code(value.__code__, value.__globals__, is_outside)
        elif not isinstance(value, ModuleType) and _may_hold_state(type(value)):
            slots = [name for kind in type(value).__mro__ for name in _slots_of(kind)]
            yield from self._place(Fields, value, label, is_outside).add(slots) if slots else ()
            yield from self._attributes(value, label, is_outside)
            yield type(value)

    def _attributes(self, value: Any, label: str, is_outside: bool) -> Iterable[Any]:
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict) or attributes is value:
            return ()
        return self._add(Attributes(attributes, value, label, is_outside)).before.values()

    def _use_of(self, module: nn.Module) -> ModuleUse | None:
        """None for a module that this run has made, such as a slice of a ModuleList."""
        if id(module) not in self.modules and id(module) not in self._new_modules:
            attributes = vars(module)
            if "_modules" not in attributes:
                self._new_modules[id(module)] = module
                return None
            label = self.paths.get(module, type(module).__name__)
            holders = [attributes, *(attributes[name] for name in _REGISTRIES)]  # TorchScript's are no dicts
            places: list[Place] = [
                Attributes(each if isinstance(each, dict) else {}, module, label) for each in holders
            ]
            use = self.modules[id(module)] = ModuleUse(module, places, set(_REGISTRIES))
            for place in map(self._add, places):
                place.watched, self._owners[place] = use.read, use
        return self.modules.get(id(module))

    def _note_class(self, kind: type, names: Iterable[str]) -> None:
        """Each class on the way to an attribute, since `super()` may reach any of them."""
        inherited = vars(nn.Module).keys() - {"forward"} if issubclass(kind, nn.Module) else ()
        names = [name for name in names if not (name.startswith("__") or name in inherited)]
        for base in (each for each in kind.__mro__ if each is not nn.Module):
            if is_library(base.__module__):
                own = [name for name in names if name in vars(base) and issubclass(base, nn.Module)]
            else:
                own = [name for name in names if base is kind or name in vars(base)]
            if own:
                self._place(Fields, base, base.__name__, is_outside=True).add(own)
                for name in own:
                    self.follow(inspect.getattr_static(base, name, None), f"{base.__name__}.{name}", is_outside=True)

    def _place(self, kind: type[_AnyPlace], holder: Any, label: str, is_outside: bool) -> _AnyPlace:
        place = self.places.get(id(holder))
        return place if isinstance(place, kind) else self._add(kind(holder, label, is_outside))

    def _add(self, place: _AnyPlace) -> _AnyPlace:
        self.places[id(place.holder)] = place
        if self.is_in_opaque_call:
            self._opaque_places.add(place)
        return place


class _Contents(Reads):
    def _note_class(self, kind: type, names: Iterable[str]) -> None:
        """What a class holds is not in its instances, and a library's classes reach all of that library."""


def reachable(value: Any) -> list[Any]:
    """The objects in it, at any depth."""
    reads = _Contents()
    reads.follow(value, "", is_outside=True)
    return list(reads.followed.values())


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _may_hold_state(kind: type) -> bool:
    return not is_library(kind.__module__) or kind.__module__.startswith(_HOLD_USERS_DATA)


def _slots_of(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if inspect.ismemberdescriptor(member)]
