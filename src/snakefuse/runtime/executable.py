"""A fused graph on its back ends, at no size in particular: what they have claimed, and what its bindings share."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from snakefuse import backends
from snakefuse.backends.protocol import Backend, Kernel
from snakefuse.ir.graph import Graph, Node, Value
from snakefuse.ir.ops.sources import Weight
from snakefuse.passes import memory
from snakefuse.passes.claims import Claim, Claimer, apply_claims
from snakefuse.passes.overlap import Assignment, assign_streams
from snakefuse.passes.pipeline import run_pass
from snakefuse.passes.storage import Storage
from snakefuse.runtime.shapes import Shapes, Target


class Schedule(NamedTuple):
    assignments: list[list[Assignment]]  # by stage
    lifetimes: memory.Lifetimes


class Executable:
    def __init__(self, graph: Graph, target: Target, parent: "Executable | None" = None) -> None:
        """It shares packed weights with a `parent` whose graph has the same weights, as a stream's has its model's."""
        self.target, self.forced = target, backends.with_helpers(target.backend)
        candidates = list(backends.available(target.device, self.forced))
        self.device = candidates[0].open(target.device)
        self.bookkeeping = next(filter(None, (each.bookkeeping(target.device) for each in candidates)), None)
        # Only the fastest back end claims, or a slower one would take what that runs better in parts.
        for claimer in candidates[0].claims:
            claim = partial(
                _accepted, claimer, candidates[0], Shapes(Storage(graph), graph.weights, target, target.example), target
            )
            graph = run_pass(apply_claims, graph, claim)
        self.graph = graph
        self.storage = Storage(self.graph)
        self._schedules: dict[tuple[tuple[bool, ...], ...], Schedule] = {}
        self._packed: dict[Hashable, Any] = parent._packed if parent else {}

    def schedule(self, sizes: Mapping[Value, int]) -> Schedule:
        """For buffers of so many bytes."""
        storage = self.storage

        def is_short(node: Node) -> bool:
            buffers = storage.read_by(node) + storage.written_by(node)
            return max(sizes[each] for each in buffers) <= self.device.overlap_bytes

        are_short = tuple(tuple(map(is_short, stage.kernels)) for stage in storage.stages)
        if are_short not in self._schedules:
            pairs = zip(storage.stages, are_short, strict=True)
            assignments = [assign_streams(stage.kernels, each, storage) for stage, each in pairs]
            self._schedules[are_short] = Schedule(
                assignments, memory.lifetimes(storage, assignments, self.device.has_arena)
            )
        return self._schedules[are_short]

    def weights_for(self, node: Node, kernel: Kernel) -> Sequence[Any]:
        """As its `run` takes them."""
        keys = [each.op.key for each in node.inputs[1 : 1 + node.op.weight_count] if isinstance(each.op, Weight)]
        tensors = [self.graph.weights[key] for key in keys]
        if kernel.weight_format is None:
            return tensors
        if (key := (*keys, kernel.weight_format)) not in self._packed:
            self._packed[key] = kernel.pack(tensors)
        return [self._packed[key]]


def _accepted(claimer: Claimer, backend: Backend, example: Shapes, target: Target, node: Node) -> Claim | None:
    if not (found := claimer(node)):
        return None
    if target.is_step and target.example.batch * example.rows[node.length] < found.fewest_rows:
        return None
    return None if backend.declines(example.problem(found.op, found.inputs, found.results, node.length)) else found
