"""Means over a whole batch, and their sums, as in the losses that an encoder returns beside its codes.

The items are equally long, so such a mean is that of each item's own. The graph has those, and the runtime pools them.
"""

from typing import Any

from snakefuse.frontends.statistics import mean_along
from snakefuse.frontends.torch.rules.table import operand, rule
from snakefuse.frontends.torch.views import Pooled, View
from snakefuse.ir.graph import Value
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder


@rule("mse_loss")
def squared_error(build: Builder, input: View, target: View, reduction: str = "mean", **unused: None) -> Pooled:
    require(reduction == "mean" and input.axes == target.axes and not any(unused.values()), "it is no plain mean")
    error = build.apply("sub", input.signal, target.signal)
    return _pooled(build, build.apply("mul", error, error))


def combine(build: Builder, name: str, *args: Any) -> Pooled:
    """Only what is linear in the pooled values may be done before they are pooled."""
    name, views = name.strip("_"), [each for each in args if isinstance(each, View)]
    if name in ("detach", "clone", "float"):
        return args[0].value  # type: ignore[no-any-return]
    name = name[1:] if name in ("radd", "iadd", "rmul", "imul") else name
    is_linear = name == "add" or (name == "mul" and len(views) == 1)
    require(is_linear and all(isinstance(each.value, Pooled) for each in views), "it mixes the items of a batch")
    terms = [each.exported if isinstance(each, View) else operand(build, each) for each in args]
    require(all(each and each.channels == 1 for each in terms), "it mixes the items of a batch")
    return Pooled(build.apply(name, *filter(None, terms)))


def _pooled(build: Builder, x: Value) -> Pooled:
    x = mean_along(build, x, "t") if x.type.is_timed else x
    return Pooled(mean_along(build, x, "c") if x.channels > 1 else x)
