"""An executable's kernels and buffers for one batch size and one capacity. It serves every length up to that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from snakefuse import backends
from snakefuse.backends.bound import BoundKernel
from snakefuse.forks import cached_property
from snakefuse.ir.graph import Node
from snakefuse.ir.length import Size
from snakefuse.passes import memory
from snakefuse.passes.overlap import STREAMS, Assignment
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.shapes import Shapes


class BoundNode(NamedTuple):
    node: Node
    bound: BoundKernel
    weights: Sequence[Any]  # packed for it
    assignment: Assignment


class Binding:
    def __init__(self, executable: Executable, size: Size) -> None:
        self.executable, self.size, storage = executable, size, executable.storage
        shapes = self.shapes = Shapes(storage, executable.graph.weights, executable.target, size)
        sizes = {buffer: memory.bytes_of(info) for buffer, info in shapes.buffers.items()}
        self.assignments, lifetimes = executable.schedule(sizes)
        place = memory.in_one_block if executable.device.has_arena else memory.in_many_blocks
        self.placement = place(sizes, lifetimes)
        kernels = (node for stage in storage.stages for node in stage.kernels)
        self._problems = {node: shapes.problem(node.op, node.inputs, node.outputs, node.length) for node in kernels}

    @property
    def bytes(self) -> int:
        return sum(self.placement.block_sizes)

    def compile_ahead(self) -> None:
        by_backend = defaultdict(list)
        for problem in dict.fromkeys(self._problems.values()):
            by_backend[backends.choose(problem, self.executable.forced)].append(problem)
        for backend, problems in by_backend.items():
            backend.compile_ahead(problems)

    @cached_property
    def stages(self) -> list[list[BoundNode]]:
        """On each stream, the kernels that can do so run in alternate directions."""
        forwards = {
            each: backends.bind(each, self.executable.forced) for each in dict.fromkeys(self._problems.values())
        }
        backwards = {problem: bound.kernel.reversed() for problem, bound in forwards.items()}

        def bound_nodes(kernels: Sequence[Node], assignments: Sequence[Assignment]) -> Iterator[BoundNode]:
            was_reversed = [False] * STREAMS
            for node, assignment in zip(kernels, assignments, strict=True):
                bound, stream = forwards[self._problems[node]], assignment.stream or 0
                twin = None if was_reversed[stream] else backwards[bound.problem]
                bound, was_reversed[stream] = bound._replace(kernel=twin or bound.kernel), twin is not None
                yield BoundNode(node, bound, self.executable.weights_for(node, bound.kernel), assignment)

        pairs = zip(self.executable.storage.stages, self.assignments, strict=True)
        return [[*bound_nodes(stage.kernels, assignments)] for stage, assignments in pairs]
