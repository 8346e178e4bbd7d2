"""Whether a model's codes name rows of its tables. Kernels pass over one that does not, so it is reported here."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch.rules.codes import CODE_DTYPES
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.ir.ops.lookup import LARGEST_CODE, Lookup
from snakefuse.ir.ops.sources import Input
from snakefuse.runtime.plan import ModelPlan


class LargeCodeError(OtherPathError, ValueError):
    """The original can take it. A stream cannot."""


class CodeRange(NamedTuple):
    """Of one argument. The bounds are inclusive, and broadcast to it."""

    argument: int
    least: Tensor
    most: Tensor
    is_the_models: bool = True  # or else it is only what arithmetic in fp32 can take

    def strays(self, args: Sequence[Any]) -> Tensor:
        codes: Tensor = args[self.argument]
        return codes.clamp(self.least, self.most) != codes

    def check(self, args: Sequence[Any], item: int = 0) -> None:
        """Raises ValueError for the first code out of range. It waits for the device. `item` is their first."""
        for place in map(tuple, self.strays(args).nonzero()[:1].tolist()):
            codes = args[self.argument]
            least, most = (int(each.expand_as(codes)[place]) for each in (self.least, self.most))
            where = (place[0] + item, *place[1:]) if place else ()
            found = f"argument {self.argument} has the code {int(codes[place])} at {where}"
            if not self.is_the_models:
                raise LargeCodeError(f"{found}, and kernels compute only with {least} to {most}")
            raise ValueError(f"{found}, but its codebook takes only {least} to {most}")


def code_ranges(plan: ModelPlan) -> Iterator[CodeRange]:
    """Those of the tables first."""
    computed = {
        each.base.op.port
        for node in plan.graph.nodes
        for each in (node.inputs if node.is_kernel and not isinstance(node.op, Lookup) else ())
        if isinstance(each.base.op, Input)
    }
    ports = [each for each in plan.stages[0].imports if each.dtype in CODE_DTYPES]
    for port in ports:
        limits = torch.iinfo(port.dtype)
        least, most = [limits.min] * port.channels, [limits.max] * port.channels
        for _, channel, low, high in (found := [each for each in plan.code_limits if each[0] == port.index]):
            least[channel], most[channel] = max(least[channel], low), min(most[channel], high)
        bounds = torch.tensor([least, most], dtype=port.dtype, device=plan.arguments.device)
        yield from [CodeRange(port.index, *bounds.view(2, *port.arranged(1, port.channels, 1)))] * bool(found)
    for port in (each for each in ports if each.index in computed):
        bounds = torch.tensor([-LARGEST_CODE, LARGEST_CODE], dtype=port.dtype, device=plan.arguments.device)
        yield CodeRange(port.index, bounds[0], bounds[1], is_the_models=False)
