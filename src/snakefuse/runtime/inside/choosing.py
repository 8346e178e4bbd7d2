"""Takes the outermost methods of a pipeline that become kernels."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import nn

from snakefuse.runtime.accelerated import Accelerated
from snakefuse.runtime.inside.survey import Method, survey
from snakefuse.runtime.inside.swaps import Original, Swap, restore

Build: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...]], Accelerated]

_LEAST_SHARE = 0.03  # of the pipeline's time, or of its work
_LEAST_CONVOLVING = 0.1  # of a method's work. Under that it is mostly products, where torch is as fast.


def swap_inside(pipeline: Callable[..., Any], run: Callable[[], Any], build: Build) -> None:
    """`build` raises if much of a method would stay in torch."""
    restore(pipeline)
    root, swaps, reasons = survey(run), list[Swap](), list[str]()
    owner = getattr(pipeline, "__self__", pipeline)
    paths = {each: path for path, each in owner.named_modules()} if isinstance(owner, nn.Module) else {}
    tried = set[Method]()

    def take(method: Method) -> None:
        tried.add(method)
        path = f"{paths.get(method.module) or type(method.module).__name__}.{method.name}".removesuffix(".forward")
        if method.is_summed:
            reasons.append(f"{path}: a running sum would magnify any change in its rounding")
        elif any(method.example) and not method.generates and method.convolving >= _LEAST_CONVOLVING * method.work:
            swaps.append(Swap(Original(method.module, method.name), path, method.seconds / root.seconds, pipeline))
            if not (reason := _fill(swaps[-1], method, build)):
                return
            swaps.pop().undo()
            reasons.append(f"{path}: {reason}")
        for each in callees(method):
            take(each)

    def callees(method: Method) -> Iterator[Method]:
        shares = {each: max(each.seconds / root.seconds, each.work / root.work) for each in method.callees}
        return (each for each, share in shares.items() if each not in tried and share >= _LEAST_SHARE)

    try:
        for each in callees(root):
            take(each)
    except BaseException:
        restore(pipeline)
        raise
    if not swaps:
        causes = "; ".join(reasons[:3]) or "none of its modules spends its time in 1-D convolutions"
        warnings.warn(f"snakefuse: nothing in the pipeline was accelerated: {causes}", stacklevel=3)


def _fill(swap: Swap, method: Method, build: Build) -> str:
    """Returns why not."""
    args, kwargs = method.example
    example, swap.keywords = ([*args], kwargs), list(kwargs)
    with torch.no_grad(), method.autocast.entered():
        try:
            swap.fast = build(swap.original, example)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:  # the method's own, on made-up arguments, may be of any class
            return str(error).partition("\n")[0]
    return ""
