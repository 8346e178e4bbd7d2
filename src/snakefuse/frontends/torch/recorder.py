"""Runs a model once on real tensors, and writes down each torch call that depends on its input.

Calls that depend on nothing else, such as weight norm, simply run, and their results are constants. A value or a size
may leave torch only by the ways that are known here, each of which is recorded. Any other way is refused, and the
module that took it is then recorded as one opaque call, which runs whole.
"""

import contextlib
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from snakefuse.frontends.torch.aten import spelling_of
from snakefuse.frontends.torch.bytecode import guards_a_raise
from snakefuse.frontends.torch.closures import Lifted, closed_over
from snakefuse.frontends.torch.memos import Hashing, containers_in_sight, is_memo
from snakefuse.frontends.torch.reads import Reads
from snakefuse.frontends.torch.replayable import is_replayable
from snakefuse.frontends.torch.sandbox import Interceptor, default_generator, may_draw
from snakefuse.frontends.torch.storages import Memory, Storages, region_of, storage_of, written_by
from snakefuse.frontends.torch.symbols import FloatSymbol, IntSymbol, Symbol, plain
from snakefuse.frontends.torch.trace import (
    NO_AUTOCAST,
    READ_NO_VALUES,
    Answers,
    Call,
    Ref,
    autocast_now,
    branch_key,
    expect,
    leaves,
    mapped,
    on_a_copy,
    pick,
    refs_in,
    tensors_in,
)
from snakefuse.frontends.torch.work import work_of

WHOLE_MODEL = None  # where a module is named, this stands for the model's own code

# What a tensor tells that is the same for every input, or that changes no result.
_FIXED_FACTS = {"dtype", "device", "layout", "type", "requires_grad", "grad_fn", "get_device", "element_size"}
_FIXED_FACTS |= {"itemsize", "__hash__", "names"}
_FIXED_FACTS |= {f"is_{each}" for each in ("floating_point", "complex", "signed", "contiguous", "leaf", "inference")}
_FIXED_FACTS |= {f"is_{each}" for each in ("cpu", "cuda", "mps", "xpu", "meta", "sparse", "nested", "quantized")}
_FIXED_FACTS |= {"is_mkldnn", "is_sparse_csr", "is_conj", "is_neg"}
_RANKS = ("dim", "ndim", "ndimension")
_IN_PLACE_OPERATORS = {f"__{name}__" for name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem")}
_IN_PLACE_OPERATORS |= {f"__{name}__" for name in ("imod", "ifloordiv", "iand", "ior", "ixor")}
# These want only the dtype and device of the argument in this place.
_TAKE_A_KIND = {"to": 1, "type_as": 1} | dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_tensor"), 0)
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class UnrecordableError(Exception):
    """The code of `module` cannot be followed."""

    def __init__(self, module: nn.Module | None, reason: str) -> None:
        super().__init__(reason)
        self.module = module


class StatefulError(Exception):
    """One call of the model changes what the next will do, or has an effect that a trace cannot repeat."""

    reads: Reads  # of the run that showed it


class OwnTensorError(StatefulError):
    """Recorded code was about to write to one of the model's own tensors."""


class _Binding(NamedTuple):
    ref: Ref
    writes: int  # to its memory, so far
    stack: tuple[nn.Module, ...]


def kind_of(module: nn.Module | None) -> Any:
    """Trouble in one module is likely in all of its class, unless the class is torch's: then a hook made it."""
    kind = type(module)
    return module if module is WHOLE_MODEL or kind.__module__.startswith("torch.nn.") else kind


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        opaque: Mapping[Hashable, str],
        reads: Reads,
        answers: Answers,
    ) -> None:
        """`opaque` has the kinds of module that run whole, and why."""
        super().__init__()
        self._model, self._args, self._opaque, self._reads = model, args, opaque, reads
        self._answers = answers
        self._device, self._autocast = tensors_in(list(args))[0].device, autocast_now()
        self.calls: dict[int, Call] = {}
        self.modules: dict[int, nn.Module | None] = {}  # that made each call
        self.printing: UnrecordableError | None = None  # a fault if it does so every time, and no mere warning
        self.guards: set[int] = set()  # the expectations at which the model would raise, were they not met
        self.unwrapping: set[CodeType] = set()  # the code that has made a plain number of a size: see bytecode.py
        self.hashings: list[Hashing] = []
        self.storages = Storages()
        self._is_over = False
        self._bindings = WeakIdKeyDictionary()
        self._after_squeeze: set[int] = set()  # the calls whose results' ranks may depend on the input
        self._stack: tuple[nn.Module, ...] = ()
        self._failure: Exception | None = None

        # Of the model's call to torch that is under way:
        self._is_busy = self._has_drawn = self._is_replayable = False
        self._work = 0
        self._given: list[Memory | None] = []
        self._touched: list[Memory] = []  # made or written

        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                self.storages.add(arg, Memory((), depends_on_input=True))
                self._bind(arg, Ref(index))

    def run(self) -> Any:
        """What the model returns."""
        with Interceptor(self._run_operator), self:
            try:
                if WHOLE_MODEL in self._opaque:
                    returned = self._call(
                        partial(on_a_copy, self._model), "the whole model", self._args, {}, self._opaque[WHOLE_MODEL]
                    )
                else:
                    returned = self._model(*self._args)
                    self._check_other_generators(())
            except Exception as error:
                raise self._failure or error from None
            finally:
                self._is_over = True
        if self._failure:  # the model caught it
            raise self._failure
        for hashing in (each for each in self.hashings if not is_memo(each, self.calls)):
            raise UnrecordableError(hashing.module, f"the code at {hashing.where} looks a size up")
        return returned

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An epilogue's tracer is no tensor, and keeps its own record.
        if self._is_busy or not all(issubclass(each, Tensor) for each in types):
            return func(*args, **kwargs)
        if spelling := spelling_of(func):
            with self:
                return spelling(*args, **kwargs)
        name = _name_of(func)
        if name == "data":  # which would be a view that no operator makes
            name, func = "detach", Tensor.detach
        if name == "__deepcopy__" and args[0] in self._bindings:  # which would copy memory that no operator has made
            name, func, args = "clone", Tensor.clone, args[:1]
        if name == "__set__" and any(each in self._bindings for each in tensors_in(args)):
            self._refuse(f"an attribute of a tensor is set at {_source_line()}")
        if name in _TAKE_A_KIND and len(args) > (place := _TAKE_A_KIND[name]) and isinstance(args[place], Tensor):
            with self._busy(args[place]):
                args = (*args[:place], args[place].new_empty(0), *args[place + 1 :])
        if args and isinstance(args[0], Tensor) and args[0] in self._bindings:
            with self._busy(args[0]):
                answer = self._answer(name, func, args, kwargs)
            if answer is not NotImplemented:
                return answer
        return self._call(func, name, args, kwargs)

    def call_module(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_busy or module is getattr(self._model, "__self__", self._model):
            return call(module, *args, **kwargs)
        outer, self._stack = self._stack, (*self._stack, module)
        try:
            if reason := self._opaque.get(kind_of(module)):
                return self._call(module, f"{type(module).__name__}()", args, kwargs, reason)
            self._check_other_generators(outer)
            result = call(module, *args, **kwargs)
            self._check_other_generators(self._stack)
            self.referenced(result)  # so that this module, and not its caller, is blamed for a stale view
            return result
        except Exception as error:
            self._refuse(f"it raised {type(error).__name__} when recorded: {error}")
        finally:
            self._stack = outer

    def call_vmap(self, call: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """As one call, since the tensors inside it cannot be replayed. transformers 4 makes its masks so."""
        if self._is_busy:
            return call(function, *args, **kwargs)
        captured = [*closed_over(function)]
        modes = torch.overrides._get_current_function_mode_stack()
        lifted = Lifted(call, function, captured, modes[modes.index(self) + 1 :], fills_batch=bool(self._answers))
        return self._call(lifted, "vmap", (*captured, *args), kwargs)

    def note_hidden_generator(self, what: str) -> None:
        if not self._is_busy:
            self._refuse(f"the code at {_source_line()} {what}")

    def note_output(self) -> None:
        if not self._is_busy:
            self.printing = self.printing or UnrecordableError(self._module, "it prints or logs as it runs")

    def _run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """One of those beneath a call, or one that went past `__torch_function__`."""
        given, draws = tensors_in((args, kwargs)), may_draw(operator, args, kwargs)
        memories = list(map(self.storages.of, given))
        dependent = [each for each in memories if each and each.depends_on_input]
        if not self._is_busy and (draws or not given or dependent or any(each in self._bindings for each in given)):
            self._refuse(f"compiled code runs `{operator.__name__}`")
        for memory in dependent:
            if memory not in self._given:
                self._refuse(f"a tensor reaches {_source_line()} inside an object", self._shared(memory.stack))

        with contextlib.nullcontext() if self._is_busy else self._busy():
            self._has_drawn |= draws
            for tensor in written_by(operator, args, kwargs):
                self._note_write(tensor)
            result = operator(*args, **kwargs)
            self._work += work_of(operator.overloadpacket.__name__, args, result)
            self._is_replayable &= is_replayable(operator, (args, kwargs), result, self._device)
            # `torch.tensor` makes its result before any operator sees it.
            known = [] if "lift_fresh" in operator.__name__ else list(map(storage_of, given))
            for tensor in tensors_in(result):
                if not self.storages.of(tensor) and not any(storage_of(tensor) is each for each in known):
                    self.storages.add(tensor, memory := Memory(self._stack))
                    self._touched.append(memory)
        return result

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        value = function(*mapped(plain, args))
        reads_no_values = function in READ_NO_VALUES or not tensors_in(args)
        ref = self._append(function, function.__name__, self.referenced(args), is_replayable=reads_no_values)
        return self._symbol(ref, value)

    def settle(self, function: Callable[..., Any], *args: Any) -> Any:
        symbol, where = self.compute(function, *args), _source_line()
        answer = self._answers.get(branch_key(self.calls[symbol.ref.index], where), symbol.value)
        index, frame = self._append(expect, "expect", (symbol.ref, answer, where)).index, _models_frame()
        if function in (int, Tensor.size, operator.index):
            names = {"range"} if function is operator.index else {"int", "len"}
            self.unwrapping.update([frame.f_code] if names.intersection(frame.f_code.co_names) else ())
        elif type(answer) is bool and frame is sys._getframe(2) and guards_a_raise(frame, answer):
            self.guards.add(index)
        return answer

    def note_key(self, symbol: Symbol) -> None:
        frame = sys._getframe(2)
        if self._is_over or frame.f_globals.get("__package__") == __package__:
            return
        # torch's own symbols cannot be hashed, and libraries that expect them then go without their caches.
        if frame is not _models_frame() or frame.f_globals.get("__package__") == "einops":
            raise TypeError("a size that is being recorded cannot be hashed")
        self.hashings.append(Hashing(symbol, containers_in_sight(frame), self._module, _source_line()))

    def referenced(self, nest: Any) -> Any:
        """With a Ref for whatever depends on the input."""

        def ref_of(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf.ref if isinstance(leaf, Symbol) else leaf
            binding, memory = self._bindings.get(leaf), self.storages.of(leaf)
            is_stale = binding.writes != self.storages.count_writes(leaf) if binding else self.depends_on_input(leaf)
            if memory and is_stale:
                stack = self._shared((binding or memory).stack)
                self._refuse(f"the tensor used at {_source_line()} was changed through another view of it", stack)
            return binding.ref if binding else leaf

        return mapped(ref_of, nest)

    def ref_of(self, leaf: Any) -> Ref | None:
        """Even if the tensor has been written to since."""
        binding = self._bindings.get(leaf) if isinstance(leaf, Tensor) else None
        return leaf.ref if isinstance(leaf, Symbol) else binding and binding.ref

    def depends_on_input(self, leaf: Any) -> bool:
        memory = self.storages.of(leaf) if isinstance(leaf, Tensor) else None
        return bool(self.ref_of(leaf) or (memory and memory.depends_on_input))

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
        if name in _RANKS:
            may_vary = self._bindings[tensor].ref.index in self._after_squeeze
            return self.settle(Tensor.dim, tensor) if may_vary else tensor.dim()
        if name == "stride" and sys._getframe(2).f_globals.get("__package__") == "snakefuse.ops":
            return func(*args, **kwargs)  # by which an operator of ours chooses its result's layout
        if name in _FIXED_FACTS and (name != "type" or len(args) + len(kwargs) == 1):
            return func(*mapped(plain, args), **kwargs)
        return NotImplemented

    def _call(self, func: Any, name: str, args: Any, kwargs: Any, opaque: str = "") -> Any:
        """`opaque` says why a module runs whole."""
        given, is_in_place = tensors_in((args, kwargs)), not opaque and _writes_to_its_first(name, args, kwargs)
        with self._busy(*given):
            if name == "__setitem__":
                self._excuse_edited_slice(*args)
            is_constant = is_in_place and args[0] not in self._bindings
            first = [self.referenced(args[0]).clone()] if is_constant else args[:1]
            referenced = self.referenced(((*first, *args[1:]), kwargs))
            writes = list(map(self.storages.count_writes, given))
            self._has_drawn, self._is_replayable, self._work = bool(opaque), not opaque, 0
            self._reads.is_in_opaque_call = bool(opaque)
            try:
                result = func(*mapped(plain, args), **mapped(plain, kwargs))
            finally:
                self._reads.is_in_opaque_call = False
            if opaque:
                self._reads.generators.have_moved()
            if any(isinstance(each, torch.Generator) and not self._is_known(each) for each in leaves((args, kwargs))):
                self._refuse(f"the generator at {_source_line()} is made anew")
            for tensor in given:
                if not self.storages.of(tensor) and tensor not in self._bindings:
                    self._reads.note_tensor(tensor, "a tensor")
            if not refs_in(referenced) and not self._has_drawn:
                return result

            if not is_in_place and writes != list(map(self.storages.count_writes, given)):
                if opaque and not self._stack:
                    self._fail(StatefulError("it writes to one of its arguments"))
                self._refuse(f"`{name}` at {_source_line()} writes to an argument")
            if not (is_in_place or tensors_in(pytree.tree_leaves(result))) or kwargs.get("out") is not None:
                self._refuse(f"`{name}` at {_source_line()} takes values out of torch")
            if (autocast := autocast_now()) not in (self._autocast, NO_AUTOCAST):
                self._refuse("it turns autocast on")

            for memory in self._touched:
                memory.depends_on_input, memory.stack = True, self._shared(memory.stack)
            for constant in filter(None, map(self.storages.of, tensors_in(referenced))):
                constant.is_constant_of_a_call = True
            traits = {"is_random": self._has_drawn, "writes": is_in_place, "is_replayable": self._is_replayable}
            ref = self._append(func, name, *referenced, autocast=autocast, opaque=opaque, work=self._work, **traits)
            if is_in_place or isinstance(result, Tensor):
                self._bind(args[0] if is_in_place else result, ref)
                return result
            return self._picked(result, ref)

    def _picked(self, result: Any, ref: Ref) -> Any:
        """Several results, of which an opaque module's may be plain values."""
        results, structure = pytree.tree_flatten(result)
        has_numbers = False
        for index, leaf in enumerate(results):
            if isinstance(leaf, (Tensor, int, float, str)):
                picked = self._append(pick, "pick", (ref, index, len(results)))
                if isinstance(leaf, Tensor):
                    self._bind(leaf, picked)
                elif isinstance(leaf, (bool, str)):
                    self._append(expect, "expect", (picked, leaf, _source_line()))
                else:
                    results[index], has_numbers = self._symbol(picked, leaf), True
        return pytree.tree_unflatten(results, structure) if has_numbers else result

    def _excuse_edited_slice(self, whole: Tensor, key: Any, part: Any) -> None:
        """`whole[key] *= gain` edits a view, and then assigns it. That overwrites all that the edit changed."""
        binding, memory = self._bindings.get(whole), self.storages.of(whole)
        if binding and memory and isinstance(part, Tensor) and self.storages.of(part) is memory:
            region = region_of(part)
            if set(memory.writes[binding.writes :]) == {region} and region == region_of(whole[mapped(plain, key)]):
                self._bind(whole, binding.ref)

    def _note_write(self, tensor: Tensor) -> None:
        memory = self.storages.of(tensor)
        if memory is None:
            kind = StatefulError if self._reads.is_in_opaque_call else OwnTensorError
            self._fail(kind(f"it changes one of its own tensors at {_source_line()}"))
        if memory.is_constant_of_a_call:  # earlier calls keep what it held

            def set_aside(leaf: Any) -> Any:
                return leaf.clone() if isinstance(leaf, Tensor) and self.storages.of(leaf) is memory else leaf

            memory.is_constant_of_a_call = False
            for index, call in self.calls.items():
                args, kwargs = mapped(set_aside, (call.args, call.kwargs))
                self.calls[index] = call._replace(args=args, kwargs=kwargs)
        memory.writes.append(region_of(tensor))
        self._touched.append(memory)

    def _check_other_generators(self, stack: Sequence[nn.Module]) -> None:
        if self._reads.generators.have_moved():
            self._refuse("it draws from a generator outside torch", stack)

    def _is_known(self, generator: torch.Generator) -> bool:
        return id(generator) in self._reads.followed or generator is default_generator(generator.device)

    def _bind(self, tensor: Tensor, ref: Ref) -> None:
        self._bindings[tensor] = _Binding(ref, self.storages.count_writes(tensor), self._stack)

    def _symbol(self, ref: Ref, value: Any) -> Symbol:
        return (FloatSymbol if isinstance(value, float) else IntSymbol)(weakref.proxy(self), ref, value)

    def _append(self, function: Any, name: str, args: Any, kwargs: Any = None, **traits: Any) -> Ref:
        index, scope = len(self._args) + len(self.calls), self._reads.paths.get(self._module, "")
        self.calls[index], self.modules[index] = Call(function, name, args, kwargs or {}, scope, **traits), self._module
        if name.strip("_") == "squeeze" or self._after_squeeze.intersection(self.calls[index].refs):
            self._after_squeeze.add(index)
        return Ref(index)

    @property
    def _module(self) -> Any:
        return self._stack[-1] if self._stack else WHOLE_MODEL

    def _shared(self, stack: Sequence[nn.Module]) -> tuple[nn.Module, ...]:
        """The modules that were running then, and still are."""
        return tuple(ours for ours, theirs in zip(self._stack, stack, strict=False) if ours is theirs)

    def _refuse(self, reason: str, stack: Sequence[nn.Module] | None = None) -> NoReturn:
        stack = [each for each in (self._stack if stack is None else stack) if kind_of(each) not in self._opaque]
        self._fail(UnrecordableError(stack[-1] if stack else WHOLE_MODEL, reason))

    def _fail(self, error: Exception) -> NoReturn:
        self._failure = self._failure or error
        raise self._failure

    @contextlib.contextmanager
    def _busy(self, *given: Tensor) -> Iterator[None]:
        """For one of the model's calls to torch."""
        self._is_busy = True
        self._given, self._touched = list(map(self.storages.of, given)), []
        try:
            yield
        finally:
            self._is_busy = False


def _writes_to_its_first(name: str, args: Any, kwargs: Any) -> bool:
    is_named_so = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return (is_named_so or kwargs.get("inplace") is True) and bool(args) and isinstance(args[0], Tensor)


def _name_of(function: Any) -> str:
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function).removesuffix(".default")
    name: str = getattr(function, "__name__", type(function).__name__)
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _models_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def _source_line() -> str:
    frame = _models_frame()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
