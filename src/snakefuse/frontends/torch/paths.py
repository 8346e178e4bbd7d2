"""Joins the paths through a model that all compute the same thing.

Attention code branches on sizes: it leaves the mask out while the input is shorter than the window, and expands its
positions only for a batch. A trace has one path. So each other path is traced too, by giving those branches the other
answer, and where all lead to one graph the branches do not matter.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.excerpts import frames_for
from snakefuse.frontends.torch.lower import Lowered
from snakefuse.frontends.torch.partition import Partition
from snakefuse.frontends.torch.trace import Answers, Ref
from snakefuse.ir.graph import Graph, Node, Value, rewrite
from snakefuse.ir.length import FRAMES, Condition, Size
from snakefuse.ir.ops.attention import Attention
from snakefuse.ir.ops.sources import Weight

_MOST_PATHS = 6
_LONG, _MANY = 2**30, 2**20  # frames and items past every branch


class Analysis(NamedTuple):
    capture: Capture
    lowered: Lowered
    partition: Partition

    def takes(self, size: Size) -> bool:
        return all(each.is_taken(size) for each in self.lowered.branches.values())


def joined(first: Analysis, trace_with: Callable[[Answers], Analysis | None]) -> Analysis | None:
    """`first`, made to hold on every path, or None. `trace_with` follows the path that has these answers."""
    paths, attending = [first], (node for node in first.partition.graph.nodes if isinstance(node.op, Attention))
    least = max([2, *(frames_for(node.length, 2) for node in attending)])
    if not _cover(paths, least, trace_with):
        return None
    # One row often has a path to itself, which a stream's first frame takes. If that differs, the original has it.
    paths = with_one if _cover(with_one := [*paths], 1, trace_with) else paths

    build, sizes = first.lowered.build, list(_sizes(paths))
    longest = next(each for each in paths if each.takes(sizes[0]))
    for path in paths:
        build.conditions |= path.lowered.build.conditions
        known = {each.reason for each in build.roundings}  # which names its line of the model
        build.roundings += [each for each in path.lowered.build.roundings if each.reason not in known]
        first.capture.snapshot.include(path.capture.snapshot)
    if not all(any(path.takes(size) for path in paths) for size in sizes):
        build.conditions[Condition(FRAMES - least, operator.ge)] = "its attention has a path of its own for one row"
    ops = dict(zip(first.partition.graph.nodes, (node.op for node in longest.partition.graph.nodes), strict=True))
    graph = rewrite(
        first.partition.graph,
        lambda build, node, inputs: build.add_node(ops[node], inputs) if isinstance(node.op, Attention) else None,
    )
    return first._replace(partition=first.partition._replace(graph=graph))


def _cover(paths: list[Analysis], least: int, trace_with: Callable[[Answers], Analysis | None]) -> bool:
    """Adds the paths of the other sizes with at least so many frames. Returns whether all compute the same."""
    while missing := next(
        (size for size in _sizes(paths) if size.frames >= least and not any(p.takes(size) for p in paths)), None
    ):
        if len(paths) == _MOST_PATHS or not all(map(_is_whole, paths)):
            return False
        path = trace_with({each.key: each.answer(missing) for path in paths for each in path.lowered.branches.values()})
        if path is None or not path.takes(missing):
            return False
        paths.append(path)

    sizes = list(_sizes(paths))
    longest = next(each for each in paths if each.takes(sizes[0]))
    most_frames = (max((size.frames for size in sizes if path.takes(size)), default=0) for path in paths)
    return all(
        _is_whole(path) and _are_alike(path, longest, most) for path, most in zip(paths, most_frames, strict=True)
    )


def _sizes(paths: Sequence[Analysis]) -> Iterator[Size]:
    """Some on either side of each branch, the largest first."""
    branches = [each for path in paths for each in path.lowered.branches.values()]
    batches = {1, _MANY, *(count for each in branches if each.is_on_batch for count in each.turning_points)}
    frames = {1, 2, _LONG, *(count for each in branches if not each.is_on_batch for count in each.turning_points)}
    return (Size(batch, count) for count in sorted(frames, reverse=True) for batch in sorted(batches, reverse=True))


def _is_whole(path: Analysis) -> bool:
    """Whether its graph is all that it does."""
    return not (path.partition.calls or path.capture.trace.effects)


def _are_alike(path: Analysis, longest: Analysis, frames: int) -> bool:
    """At lengths up to this."""

    def outline(each: Analysis) -> object:
        trace, exports, graph = each.capture.trace, each.partition.exports, each.partition.graph
        numbers = {node: number for number, node in enumerate(graph.nodes)}

        def place(value: Value) -> tuple[int, int]:
            return numbers[value.node], value.number

        results = [
            (place(graph.outputs[leaf.index]), exports[leaf.index].axes, exports[leaf.index].dtype)
            if isinstance(leaf, Ref) and leaf.index in exports
            else leaf
            if isinstance(leaf, (int, float, str, type(None)))
            else object()
            for leaf in trace.results
        ]
        return trace.structure, results, [(node.types, list(map(place, node.inputs))) for node in graph.nodes]

    graphs = path.partition.graph, longest.partition.graph
    pairs = zip(graphs[0].nodes, graphs[1].nodes, strict=False)
    return outline(path) == outline(longest) and all(_do_the_same(pair, graphs, frames) for pair in pairs)


def _do_the_same(nodes: tuple[Node, Node], graphs: tuple[Graph, Graph], frames: int) -> bool:
    one, other = (node.op for node in nodes)
    if isinstance(one, Weight) and isinstance(other, Weight):
        return torch.equal(graphs[0].weights[one.key], graphs[1].weights[other.key])
    if isinstance(one, Attention) and isinstance(other, Attention):  # a window that is longer than the input is none
        most = nodes[0].length.at_most(frames) - 1
        one, other = (replace(op, past=min(op.past, most), future=min(op.future, most)) for op in (one, other))
    return one == other
