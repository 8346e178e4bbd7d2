"""Whether a model's codes name rows of its tables. Kernels pass over one that does not, so it is reported here."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.ops.lookup import Book, Lookup, books_in
from snakefuse.ir.ops.sources import Input, Weight
from snakefuse.runtime.plan import ModelPlan


class CodeRange(NamedTuple):
    """Of one argument. The bounds are inclusive, and broadcast to it."""

    argument: int
    least: Tensor
    most: Tensor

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
            raise ValueError(f"{found}, but its codebook takes only {least} to {most}")


def code_ranges(plan: ModelPlan) -> list[CodeRange]:
    books: dict[int, list[Book]] = defaultdict(list)  # by the argument that they read
    for node in (each for each in plan.graph.nodes if isinstance(each.op, Lookup)):
        codes, _, its_books = (each.op for each in node.inputs)
        assert isinstance(codes, Input)
        assert isinstance(its_books, Weight)
        books[codes.port] += books_in(plan.graph.weights[its_books.key])

    ranges = []
    for port in (each for each in plan.stages[0].imports if each.index in books):
        limits = torch.iinfo(port.dtype)
        least, most = [limits.min] * port.channels, [limits.max] * port.channels
        for channel, low, high, _ in books[port.index]:
            least[channel], most[channel] = max(least[channel], low), min(most[channel], high - 1)
        bounds = torch.tensor([least, most], dtype=port.dtype, device=plan.arguments.device)
        ranges.append(CodeRange(port.index, *bounds.view(2, *port.arranged(1, port.channels, 1))))
    return ranges
