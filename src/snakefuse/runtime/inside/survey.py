"""Runs a pipeline once, and notes each method of a module that leads to convolutions: its time and its largest call."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from snakefuse.frontends.torch.interception import wrapping_methods
from snakefuse.frontends.torch.results import flatten
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.trace import NO_AUTOCAST, Autocast, autocast_now, mapped, tensors_in
from snakefuse.frontends.torch.work import work_of

_CONVOLUTIONS = ("conv1d", "conv_transpose1d")
_MOST_RUNS = 4
_DECIDING = ("__bool__", "__int__", "__index__", "item", "tolist", "arange", "repeat_interleave")


@dataclass(eq=False)
class Method:
    """All the calls of one method of one module."""

    module: nn.Module
    name: str
    seconds: float = 0.0
    work: int = 0  # see work.py
    convolving: int = 0  # of that work
    convolutions: int = 0
    # It runs a layer over and over, or takes a length or a branch from what its layers compute. No capture holds that.
    generates: bool = False
    callees: dict["Method", None] = field(default_factory=dict)
    example: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    autocast: Autocast = NO_AUTOCAST
    # A running sum of its results, as of a phase or of durations, makes other audio of the least change in rounding.
    is_summed: bool = False


def survey(run: Callable[[], Any]) -> Method:
    """The pipeline itself, as a method of no module."""
    surveyor, start = _Surveyor(), time.perf_counter()
    with torch.no_grad(), Sandbox(), surveyor, wrapping_methods(surveyor.wrap):
        run()
    surveyor.root.seconds = _now() - start
    return surveyor.root


class _Surveyor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.root = Method(nn.Module(), "")
        self._stack, self._methods = [self.root], dict[tuple[int, str], Method]()
        # For a tensor, the methods whose results it is made from. The root stands for any layer's.
        self._makers = WeakIdKeyDictionary()
        self._runs = [Counter[Method]()]  # within each call on the stack, of the methods that did work
        self._is_over = False

    def __exit__(self, *details: Any) -> None:
        self._is_over = True
        super().__exit__(*details)

    def wrap(self, method: MethodType, name: str) -> Callable[..., Any]:
        module = method.__self__
        assert isinstance(module, nn.Module)
        noted = self._methods.setdefault((id(module), name), Method(module, name))
        return update_wrapper(partial(self._call, noted, method), method)

    def _call(self, noted: Method, method: MethodType, /, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        if self._is_over or not given or noted in self._stack:
            return method(*args, **kwargs)
        is_largest = sum(map(Tensor.numel, given)) > sum(map(Tensor.numel, tensors_in(noted.example)))
        has_layers = is_largest and any(True for _ in noted.module.children())
        example = (
            mapped(lambda it: it.clone() if isinstance(it, Tensor) else it, (args, kwargs)) if has_layers else None
        )
        self._stack.append(noted)
        self._runs.append(Counter())
        start, work = _now(), noted.work
        try:
            result = method(*args, **kwargs)
        finally:
            self._stack.pop()
            runs = self._runs.pop()
        noted.generates |= max(runs.values(), default=0) > _MOST_RUNS
        self._runs[-1].update(runs + Counter({noted: noted.work > work}))
        noted.seconds += _now() - start
        if noted.convolutions > 1:
            self._stack[-1].callees[noted] = None
            if example:
                noted.example, noted.autocast = example, autocast_now()
            for each in (each for each in flatten(result)[0] if isinstance(each, Tensor)):
                self._makers[each] = self._makers.get(each, frozenset()) | {noted}
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        makers = frozenset().union(*(self._makers.get(each, ()) for each in tensors_in((args, kwargs))))
        if work := work_of(name, args, result):
            makers |= {self.root}
            for each in self._stack:
                each.work += work
                each.convolving += work * (name in _CONVOLUTIONS)
                each.convolutions += name in _CONVOLUTIONS
        if self.root in makers and name in _DECIDING and (name != "repeat_interleave" or self._decides_count(args)):
            for each in self._stack:
                each.generates = True
        for each in makers if name == "cumsum" and args and args[0].is_floating_point() else ():
            each.is_summed = True
        written = pytree.tree_leaves(args[0] if name == "__setitem__" else result) if makers else ()
        self._makers.update((each, makers) for each in written if isinstance(each, Tensor))
        return result

    def _decides_count(self, args: Any) -> bool:
        return any(self.root in self._makers.get(each, ()) for each in tensors_in(args[1:]))


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()
