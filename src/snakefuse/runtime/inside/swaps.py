"""What stands in a method's place, and how to list those and take them out again."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from snakefuse.frontends.torch.interception import is_recording
from snakefuse.frontends.torch.trace import tensors_in
from snakefuse.runtime.accelerated import Accelerated
from snakefuse.runtime.methods import or_original
from snakefuse.runtime.report import Report, printable

_pipelines = weakref.WeakKeyDictionary["Swap", Callable[[], Any]]()  # one may be no module, and hold its own anywhere


class Original:
    """A module's method as it was, for a list of arguments and a dict of keywords."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.__self__, self.name, self.own = module, name, vars(module).get(name)

    @property
    def method(self) -> Callable[..., Any]:
        method: Callable[..., Any] = self.own or getattr(type(self.__self__), self.name).__get__(self.__self__)
        return method

    def __call__(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.method(*args, **kwargs)


class Swap:
    """It lies among the module's own attributes, in front of its class's method."""

    def __init__(self, original: Original, path: str, share: float, pipeline: Any) -> None:
        self.original, self.path, self.share = original, path, share
        self.fast: Accelerated | None = None
        self.keywords: list[str] = []  # in the example's order
        vars(original.__self__)[original.name] = self
        _pipelines[self] = weakref.ref(_root_of(pipeline))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original.method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.fast is None or is_recording():
            return self.original.method(*args, **kwargs)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in((args, kwargs))):
            warnings.warn(
                f"snakefuse: `{self.path}` ran as it was, for its gradients. Use torch.no_grad()", stacklevel=2
            )
        in_order = {name: kwargs[name] for name in self.keywords if name in kwargs} | kwargs
        return or_original(self.fast, self.original, ([*args], in_order), {})

    def undo(self) -> None:
        _pipelines.pop(self, None)
        attributes, self.fast = vars(self.original.__self__), None
        if attributes.get(self.original.name) is self:
            del attributes[self.original.name]
            attributes.update({self.original.name: self.original.own} if self.original.own else {})


@dataclass(frozen=True)
class Part:
    path: str  # of the method
    share: float  # of the pipeline's time before the swap
    report: Report


class PipelineReport(list[Part]):
    def __str__(self) -> str:
        lines = [
            f"{each.path}: {each.share:.0%} of the time, now {len(each.report.launches)} launches in "
            f"{each.report.precision}, {each.report.snr:.1f} dB against the original"
            for each in self
        ]
        return printable(lines or ["No part is accelerated"])


def report(model: Any) -> PipelineReport:
    """The parts that `accelerate(model, example, inside=True)` has swapped, the largest first. Print it."""
    parts = (Part(each.path, each.share, each.fast.report()) for each in _swaps_in(model) if each.fast)
    return PipelineReport(sorted(parts, key=lambda each: -each.share))


def restore(model: Any) -> None:
    """Undo `accelerate(model, example, inside=True)`."""
    for each in _swaps_in(model):
        each.undo()


def _swaps_in(model: Any) -> set[Swap]:
    root = _root_of(model)
    modules = root.modules() if isinstance(root, nn.Module) else ()
    inside = {each for module in modules for each in vars(module).values() if isinstance(each, Swap)}
    return inside | {swap for swap, pipeline in _pipelines.items() if pipeline() is root}


def _root_of(model: Any) -> Any:
    return getattr(model, "__self__", model)
