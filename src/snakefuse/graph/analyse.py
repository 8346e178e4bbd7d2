"""From a model to its partition."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from snakefuse.graph.capture import Capture, capture, has_convolutions
from snakefuse.graph.lower import Lowered, lower
from snakefuse.graph.partition import Partition, partition


class Analysis(NamedTuple):
    capture: Capture
    lowered: Lowered
    partition: Partition


def analyse(model: Callable[..., Any], example: Sequence[Any], time_dim: int | Sequence[int | None]) -> Analysis:
    """An input that takes another path than the trace needs the whole original model. So where an `if` may well go
    either way, as in attention past its window, and its module has no convolutions to lose, that module runs whole."""
    opaque: dict[type, str] = {}
    while True:
        captured = capture(model, example, time_dim, opaque)
        lowered = lower(captured)
        modules = ((captured.modules[index], where) for index, where in lowered.forks.items())
        more = {
            type(module): f"the code at {where} depends on the input"
            for module, where in modules
            if module is not None and not has_convolutions(module)
        }
        if more.keys() <= captured.opaque.keys():
            return Analysis(captured, lowered, partition(captured, lowered))
        opaque = captured.opaque | more
