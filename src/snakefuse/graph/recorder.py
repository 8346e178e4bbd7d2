"""Runs a model once on real tensors, and writes down each torch call that depends on its input.

Calls that depend on nothing else, such as weight norm, simply run, and their results are constants.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from snakefuse.graph.replayable import is_replayable
from snakefuse.graph.symbols import FloatSymbol, IntSymbol, Symbol
from snakefuse.graph.trace import Call, Ref, Trace, expect, mapped, pick, refs_in, tensors_in

# What a tensor tells that is the same for every input.
_FIXED_FACTS = {"dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "requires_grad", "grad_fn"}
_FIXED_FACTS |= {"get_device", "element_size", "itemsize", "__repr__", "__hash__", "_version", "stride", "names"}
_IN_PLACE_OPERATORS = {f"__{name}__" for name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem")}
_IN_PLACE_OPERATORS |= {f"__{name}__" for name in ("imod", "ifloordiv", "iand", "ior", "ixor")}
# These want only the dtype and device of the argument in this place.
_TAKE_A_KIND = {"to": 1, "type_as": 1} | dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_tensor"), 0)
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))

# Module calls are intercepted by patching their class, which is everyone's.
_patching = threading.RLock()
_here = threading.local()


class UnrecordableError(Exception):
    """The code of `module` cannot be followed. None stands for the model's own."""

    def __init__(self, module: nn.Module | None, reason: str) -> None:
        super().__init__(reason)
        self.module = module


class StatefulError(Exception):
    """The model was about to change one of its own tensors."""


class Recording(NamedTuple):
    trace: Trace
    modules: dict[int, nn.Module | None]  # that made each call


class _Binding(NamedTuple):
    ref: Ref
    version: int
    stack: tuple[nn.Module, ...]


def kind_of(module: nn.Module) -> Any:
    """Trouble in one module is likely in all of its class, unless the class is torch's: then a hook made it."""
    kind = type(module)
    return module if kind.__module__.startswith("torch.nn.") else kind


def is_recording() -> bool:
    return getattr(_here, "recorder", None) is not None


def record(model: Callable[..., Any], args: Sequence[Any], opaque: Collection[Hashable]) -> Recording:
    """A module of an `opaque` kind is recorded as one call."""
    recorder = _Recorder(getattr(model, "__self__", model), args, opaque)
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor):
            recorder.bind(arg, Ref(index))
    with _intercepting(recorder), _Watchdog(recorder), recorder:
        try:
            returned = model(*args)
        except Exception as error:
            raise recorder.failure or error from None
        finally:
            for module in recorder.paths:  # a size that one of them kept
                vars(module).update(
                    {name: _plain(each) for name, each in vars(module).items() if isinstance(each, Symbol)}
                )
    if recorder.failure:  # the model caught it
        raise recorder.failure
    results, structure = pytree.tree_flatten(returned)
    for each in results:
        if not isinstance(each, (Tensor, Symbol, int, float, str, type(None))):
            raise TypeError(f"it returns a {type(each).__name__}, not tensors in tuples, lists, dicts or model outputs")
    return Recording(Trace(recorder.calls, recorder.referenced(results), structure), recorder.modules)


@contextlib.contextmanager
def _intercepting(recorder: "_Recorder") -> Iterator[None]:
    call_module, call_script = nn.Module.__call__, torch.jit.ScriptFunction.__call__

    def module(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(_here, "recorder", None) is not recorder or recorder.is_busy or self is recorder.root:
            return call_module(self, *args, **kwargs)
        return recorder.enter(self, call_module, args, kwargs)

    def script(self: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript hides its calls, but keeps the Python function that it was made from."""
        source = getattr(self, "_torchdynamo_inline", None) if is_recording() else None
        return source(*args, **kwargs) if source else call_script(self, *args, **kwargs)

    with (
        _patching,
        mock.patch.object(nn.Module, "__call__", module),
        mock.patch.object(torch.jit.ScriptFunction, "__call__", script),
        mock.patch.object(_here, "recorder", recorder, create=True),
    ):
        yield


class _Recorder(TorchFunctionMode):
    def __init__(self, root: Any, args: Sequence[Any], opaque: Collection[Hashable]) -> None:
        super().__init__()
        self.root, self._opaque, self._first = root, opaque, len(args)
        self.device = tensors_in(list(args))[0].device
        self.paths = {each: path for path, each in root.named_modules()} if isinstance(root, nn.Module) else {}
        self.calls: dict[int, Call] = {}
        self.modules: dict[int, nn.Module | None] = {}
        self.failure: Exception | None = None
        self.is_busy = False  # inside a call that is being recorded
        self.has_drawn = False
        self.is_replayable = False  # that call, so far
        self.bindings = WeakIdKeyDictionary()
        self._own_storages = WeakIdKeyDictionary()  # of constants that this run made
        self._stack: tuple[nn.Module, ...] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An epilogue's tracer is no tensor, and keeps its own record.
        if self.is_busy or not all(issubclass(each, Tensor) for each in types):
            return func(*args, **kwargs)
        name = _name_of(func)
        if name == "data":  # whose edits would not count as its tensor's
            name, func = "detach", Tensor.detach
        if name in _TAKE_A_KIND and len(args) > (place := _TAKE_A_KIND[name]) and isinstance(args[place], Tensor):
            with self.busy():
                args = (*args[:place], args[place].new_empty(0), *args[place + 1 :])
        is_tracking = kwargs.get("running_mean", args[1] if name == "batch_norm" else None) is not None
        if is_tracking and (kwargs.get("use_input_stats") or kwargs.get("training")):
            self._refuse_state()
        if args and isinstance(args[0], Tensor) and args[0] in self.bindings:
            with self.busy():
                answer = self._answer(name, func, args, kwargs)
            if answer is not NotImplemented:
                return answer
        writes = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        writes = (writes or kwargs.get("inplace") is True) and bool(args) and isinstance(args[0], Tensor)
        return self._call(func, name, args, kwargs, writes)

    def enter(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self._stack = self._stack, (*self._stack, module)
        try:
            if kind_of(module) in self._opaque:
                return self._call(module, f"{type(module).__name__}()", args, kwargs, writes=False, is_opaque=True)
            return call(module, *args, **kwargs)
        except Exception as error:
            self.refuse(f"it raised {type(error).__name__} when recorded: {error}")
        finally:
            self._stack = outer

    def refuse(self, reason: str, stack: Sequence[nn.Module] | None = None) -> NoReturn:
        stack = [each for each in (self._stack if stack is None else stack) if kind_of(each) not in self._opaque]
        self.failure = self.failure or UnrecordableError(stack[-1] if stack else None, reason)
        raise self.failure

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        value = function(*mapped(_plain, args))
        reads_no_values = function is Tensor.size or not tensors_in(args)
        ref = self._append(function, function.__name__, self.referenced(args), is_replayable=reads_no_values)
        return (FloatSymbol if isinstance(value, float) else IntSymbol)(self, ref, value)

    def settle(self, function: Callable[..., Any], *args: Any) -> Any:
        symbol = self.compute(function, *args)
        self._append(expect, "expect", (symbol.ref, symbol.value, _source_line()))
        return symbol.value

    def bind(self, tensor: Tensor, ref: Ref) -> None:
        self.bindings[tensor] = _Binding(ref, _version_of(tensor), self._stack)

    def referenced(self, nest: Any) -> Any:
        def ref_of(leaf: Any) -> Any:
            if isinstance(leaf, Symbol):
                return leaf.ref
            binding = self.bindings.get(leaf) if isinstance(leaf, Tensor) else None
            if binding and binding.version != _version_of(leaf):
                shared = [ours for ours, theirs in zip(self._stack, binding.stack, strict=False) if ours is theirs]
                self.refuse(f"the tensor used at {_source_line()} was changed through another view of it", shared)
            return binding.ref if binding else leaf

        return mapped(ref_of, nest)

    def _answer(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """What a recorded tensor says of itself."""
        tensor = args[0]
        if name in ("shape", "size"):
            axes = [*args[1:], *kwargs.values()]
            if axes and axes[0] is not None:
                return self.compute(Tensor.size, tensor, axes[0])
            return torch.Size([self.compute(Tensor.size, tensor, axis) for axis in range(tensor.dim())])
        if name in ("numel", "nelement", "item"):
            return self.compute(getattr(Tensor, name), tensor)
        if name == "__len__":
            return self.settle(Tensor.size, tensor, 0)
        if name in ("__bool__", "is_nonzero", "__int__", "__float__", "__index__"):
            return self.settle(func, tensor)
        if (name in _FIXED_FACTS or name.startswith("is_")) and (name != "type" or len(args) + len(kwargs) == 1):
            return func(*mapped(_plain, args), **kwargs)
        return NotImplemented

    def _call(self, func: Any, name: str, args: Any, kwargs: Any, writes: bool, is_opaque: bool = False) -> Any:
        with self.busy():
            before = (self._set_aside(args[0]), *args[1:]) if writes and args[0] not in self.bindings else args
            referenced = self.referenced((before, kwargs))
            given = tensors_in((args, kwargs))
            versions = [_version_of(each) for each in given]
            self.has_drawn, self.is_replayable = is_opaque, not is_opaque
            result = func(*mapped(_plain, args), **mapped(_plain, kwargs))
            results = [args[0]] if writes else pytree.tree_leaves(result)

            if not refs_in(referenced) and not self.has_drawn:
                for tensor in tensors_in(results):
                    if not any(each.untyped_storage() is tensor.untyped_storage() for each in given):
                        self._own_storages[tensor.untyped_storage()] = True
                return result
            if not writes and versions != [_version_of(each) for each in given]:
                self.refuse(f"`{name}` at {_source_line()} writes to an argument")
            if not tensors_in(results) or kwargs.get("out") is not None:
                self.refuse(f"`{name}` at {_source_line()} takes values out of torch")
            if any(torch.is_autocast_enabled(each) for each in ("cpu", "cuda")):
                self.refuse("it turns autocast on")

            traits = {"is_random": self.has_drawn, "writes": writes, "is_replayable": self.is_replayable}
            ref = self._append(func, name, *referenced, **traits)
            if writes or isinstance(result, Tensor):
                self.bind(results[0], ref)
            else:
                for index, each in enumerate(results):
                    if isinstance(each, Tensor):
                        self.bind(each, self._append(pick, "pick", (ref, index, len(results))))
            return result

    def _set_aside(self, constant: Tensor) -> Tensor:
        """Earlier calls keep a copy of a constant that is about to be written to."""
        if constant.untyped_storage() not in self._own_storages:
            self._refuse_state()
        copy = constant.clone()
        for index, call in self.calls.items():
            args, kwargs = mapped(lambda leaf: copy if leaf is constant else leaf, (call.args, call.kwargs))
            self.calls[index] = call._replace(args=args, kwargs=kwargs)
        return copy

    def _refuse_state(self) -> NoReturn:
        self.failure = self.failure or StatefulError(_source_line())
        raise self.failure

    def _append(self, function: Any, name: str, args: Any, kwargs: Any = None, **traits: bool) -> Ref:
        index, module = self._first + len(self.calls), self._stack[-1] if self._stack else None
        self.calls[index] = Call(function, name, args, kwargs or {}, self.paths.get(module, ""), **traits)
        self.modules[index] = module
        return Ref(index)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        was, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was


class _Watchdog(TorchDispatchMode):
    """Sees the operators beneath each call: random draws, and work that went past the recorder."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, draws = self._recorder, torch.Tag.nondeterministic_seeded in func.tags
        if recorder.is_busy:
            recorder.has_drawn |= draws
        else:
            given = tensors_in((args, kwargs))
            if draws or not given or any(each in recorder.bindings for each in given):
                recorder.refuse(f"compiled code runs `{func.__name__}`")
        with recorder.busy():
            result = func(*args, **(kwargs or {}))
            recorder.is_replayable &= is_replayable(func, (args, kwargs), result, recorder.device)
        return result


def _name_of(function: Any) -> str:
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function).removesuffix(".default")
    name: str = getattr(function, "__name__", type(function).__name__)
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _plain(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Symbol) else leaf


def _version_of(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


def _source_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
