"""The places where Python keeps state, each with a copy to compare it with and to put back."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import CellType, MethodType
from typing import Any

import numpy
import torch
from torch import Tensor

from snakefuse.fingerprint import has_plain_memory

MISSING: Any = object()  # the value under a key that is not there

_COMPARED_BY_VALUE = (int, float, complex, str, bytes, range, MethodType)


def is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return isinstance(old, _COMPARED_BY_VALUE) and old == new


def is_equal_tensor(old: Any, new: Any) -> bool:
    """Whether it is a copy: the same values in other memory."""
    if not all(isinstance(each, Tensor) and has_plain_memory(each) for each in (old, new)):
        return False
    is_alike = (old.dtype, old.device) == (new.dtype, new.device) and old.data_ptr() != new.data_ptr()
    return is_alike and torch.equal(old, new)


class Place(ABC):
    """Whatever it is, it reads as a dict."""

    def __init__(self, holder: Any, label: str, is_outside: bool = False) -> None:
        self.holder, self.label = holder, label
        self.is_outside = is_outside  # a global, a class or a closure of the model's code: no part of one model
        self.before = self.read()
        self.watched: set[Hashable] | None = None  # the keys that matter, if not all do
        self.ignored: set[Hashable] = set()
        self.recomputed: set[Hashable] = set()  # where each call puts an equal tensor, as weight norm's hook does

    @abstractmethod
    def read(self) -> dict[Any, Any]: ...

    @abstractmethod
    def write(self, key: Any, value: Any) -> None: ...

    def changes(self) -> dict[Any, Any]:
        """The new value under each key that has one, watched or not."""
        now = self.read()
        pairs = ((key, now.get(key, MISSING)) for key in now | self.before)
        return {key: new for key, new in pairs if not is_same(self.before.get(key, MISSING), new)}

    @property
    def is_reordered(self) -> bool:
        """As a Sequential's layers can be."""
        return self.watched is None and list(self.read()) != list(self.before)

    def is_watched(self, key: Hashable) -> bool:
        return (self.watched is None or key in self.watched) and key not in self.ignored

    def name_of(self, key: Hashable) -> str:
        return self.label

    def readers(self) -> list[Callable[[], Any]]:
        """Functions whose results stay equal for as long as it holds what it does. Built-in ones are fastest."""
        return [self.read]


class Entries(Place):
    """A dict's."""

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.holder))

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.holder[key]
        else:
            self.holder[key] = value


class Attributes(Entries):
    """An object's `__dict__`, or a module's dict of parameters, buffers or children."""

    def __init__(self, holder: dict[str, Any], owner: object, label: str, is_outside: bool = False) -> None:
        super().__init__(holder, label, is_outside)
        self._owner = owner

    def name_of(self, key: Hashable) -> str:
        return f"{self.label}.{key}".lstrip(".")

    @property
    def is_reordered(self) -> bool:
        is_registry = self.holder is not getattr(self._owner, "__dict__", None)
        return is_registry and super().is_reordered

    def changes(self) -> dict[Any, Any]:
        return {key: new for key, new in super().changes().items() if not self._is_inherited(key, new)}

    def _is_inherited(self, key: Any, value: Any) -> bool:
        """Whether a new attribute only repeats the class's, as a patched `forward` does once it is put back."""
        inherited = getattr(type(self._owner), key, MISSING)
        if isinstance(value, MethodType) and value.__self__ is self._owner:
            value = value.__func__
        return key not in self.before and is_same(inherited, value)


class Items(Place):
    """All of a list's, a set's or a deque's, under one key."""

    holder: list[Any] | set[Any] | deque[Any]

    def read(self) -> dict[Any, Any]:
        return {None: tuple(self.holder)}

    def write(self, key: Any, value: Any) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)

    def readers(self) -> list[Callable[[], Any]]:
        return [self.holder.copy]


class Elements(Place):
    """All of a numpy array's, under one key."""

    def read(self) -> dict[Any, Any]:
        return {None: self.holder.tobytes()}

    def write(self, key: Any, value: Any) -> None:
        self.holder.flat = numpy.frombuffer(value, self.holder.dtype)


class Fields(Place):
    """Some named attributes: of a class, a Python module, a closure's cell or an object with slots."""

    def __init__(self, holder: Any, label: str, is_outside: bool = False) -> None:
        self._names: list[str] = []
        super().__init__(holder, label, is_outside)

    def add(self, names: Iterable[str]) -> list[Any]:
        """Returns the values of those that are new here."""
        # A descriptor may make a new value for every read, which would pass for a change.
        new = [name for name in names if name not in self.before and is_same(self._get(name), self._get(name))]
        self._names += new
        self.before |= {name: self._get(name) for name in new}
        return [self.before[name] for name in new]

    def read(self) -> dict[Any, Any]:
        return {name: self._get(name) for name in self._names}

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self.holder, key)
        else:
            setattr(self.holder, key, value)

    def readers(self) -> list[Callable[[], Any]]:
        if isinstance(self.holder, CellType):
            return [self.read]
        return [partial(getattr, self.holder, name, MISSING) for name in self._names if name not in self.ignored]

    def name_of(self, key: Hashable) -> str:
        return self.label if key == "cell_contents" else f"{self.label}.{key}"

    def _get(self, name: str) -> Any:
        try:
            return getattr(self.holder, name, MISSING)
        except ValueError:  # an empty cell
            return MISSING


class Globals(Fields):
    """Some names in a function's globals."""

    write = Entries.write

    def readers(self) -> list[Callable[[], Any]]:
        return [partial(self.holder.get, name, MISSING) for name in self._names if name not in self.ignored]

    def name_of(self, key: Hashable) -> str:
        return str(key)

    def _get(self, name: str) -> Any:
        return self.holder.get(name, MISSING)


class ThreadLocals(Fields):
    """A `threading.local`'s attributes, in whichever thread asks."""

    readers = Place.readers

    def read(self) -> dict[Any, Any]:
        return dict(vars(self.holder))


class Variable(Place):
    """A context variable's value, in whichever context asks."""

    def read(self) -> dict[Any, Any]:
        return {None: self.holder.get(MISSING)}

    def write(self, key: Any, value: Any) -> None:
        self.holder.set(value)


class Data(Place):
    """A tensor's memory, under one key. `tensor.data = ...` replaces it."""

    def __init__(self, holder: Tensor, label: str) -> None:
        super().__init__(holder, label)
        self._version = self._version_now()

    def read(self) -> dict[Any, Any]:
        return {None: self.holder.data}

    def write(self, key: Any, value: Any) -> None:
        self.holder.data = value

    def changes(self) -> dict[Any, Any]:
        is_moved = has_plain_memory(self.holder) and self.holder.data_ptr() != self.before[None].data_ptr()
        return self.read() if is_moved or self._version != self._version_now() else {}

    def _version_now(self) -> int:
        return 0 if self.holder.is_inference() else int(self.holder._version)


class ScriptFields(Fields):
    """Some attributes of a scripted module, which makes a new object for each read of a submodule or a list."""

    def readers(self) -> list[Callable[[], Any]]:
        return [self.read]

    def _get(self, name: str) -> Any:
        value = super()._get(name)
        return (
            hash(value) if isinstance(value, torch._C.ScriptModule) else tuple(value) if type(value) is list else value
        )
