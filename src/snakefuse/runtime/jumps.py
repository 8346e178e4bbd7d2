"""How a model that reads a spectrum's phase is checked.

A phase jumps by 2π on the last bit of its input, so no two ways to compute it agree on every bin. The check therefore
runs on a twin of the graph, and of the original, in which the imaginary part stands in for the phase.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snakefuse.ir.graph import Graph, rewrite
from snakefuse.ir.ops.angle import Angle


def has_jumps(graph: Graph) -> bool:
    return any(isinstance(node.op, Angle) for node in graph.nodes)


def without_jumps(graph: Graph) -> Graph:
    return rewrite(graph, lambda build, node, inputs: inputs[1:] if isinstance(node.op, Angle) else None)


class WithoutJumps(TorchFunctionMode):
    """The same for torch's own calls."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.angle, torch.Tensor.angle) and (z := [*args, *(kwargs or {}).values()][0]).is_complex():
            return z.imag.clone()
        return func(*args, **kwargs or {})
