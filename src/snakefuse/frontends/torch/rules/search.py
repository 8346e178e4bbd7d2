"""The search for the nearest code: distances to a codebook, and the channel at which they are least."""

from typing import Any

from torch import Tensor

from snakefuse.frontends.statistics import sum_along
from snakefuse.frontends.torch.rules.table import fixed, rule
from snakefuse.frontends.torch.views import View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder


@rule("cdist")
def distances(build: Builder, x1: View, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Value:
    """By one product, as torch takes them for all but a few rows."""
    fixed(x2)
    x, table = x1.shaped("c"), x2.flatten(0, -2).float()
    require(p == 2 and len(table) == x2.shape[-2], "it is no Euclidean distance to one table")
    products = build.conv(x, -2 * table[:, :, None], table.square().sum(1), ConvSpec(), is_exact=True)
    squares = build.apply("add", products, sum_along(build, build.apply("mul", x, x), "c"))
    return build.apply("sqrt", build.apply("max", squares, 0))


@rule("argmax")
def argmax(build: Builder, input: View, dim: int, keepdim: bool = False) -> Value:
    return build.add(Argmax(), _by_channel(input, dim))


@rule("argmin")
def argmin(build: Builder, input: View, dim: int, keepdim: bool = False) -> Value:
    return build.add(Argmax(), build.apply("neg", _by_channel(input, dim)))


def extreme(build: Builder, name: str, *args: Any, **kwargs: Any) -> list[Value | None]:
    """`max` or `min` along an axis. Of its two results only the indices have a kernel."""
    return [None, (argmax if name == "max" else argmin)(build, *args, **kwargs)]


def _by_channel(x: View, dim: int) -> Value:
    require(x.axis(dim) == "c", "only the channels can be searched")
    return x.signal
