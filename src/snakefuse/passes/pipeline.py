"""The passes that every graph goes through."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch

from snakefuse import debug
from snakefuse.ir.graph import Graph
from snakefuse.ir.text import to_text
from snakefuse.ir.verify import InvalidGraphError, verify
from snakefuse.passes.fuse import fuse
from snakefuse.passes.linear_maps import fold_linear_maps
from snakefuse.passes.lookups import merge_lookups
from snakefuse.passes.norm_gains import fold_norm_gains
from snakefuse.passes.norms import find_norms
from snakefuse.passes.overflow import show_overflow
from snakefuse.passes.prepare import copy_inputs, decompose, share_sums
from snakefuse.passes.schedule import schedule
from snakefuse.passes.siblings import merge_siblings

Options = ParamSpec("Options")


def optimise(graph: Graph, dtype: torch.dtype) -> Graph:
    """`dtype` is what convolutions read."""
    graph = checked(graph, "the front end")
    for each in (
        decompose,
        merge_lookups,
        find_norms,
        fold_linear_maps,
        copy_inputs,
        share_sums,
        merge_siblings,
        fold_norm_gains,
    ):
        graph = run_pass(each, graph)
    graph = run_pass(schedule, run_pass(fuse, graph, dtype))
    return run_pass(show_overflow, graph) if dtype == torch.float16 else graph


def run_pass(
    function: Callable[Concatenate[Graph, Options], Graph], graph: Graph, *args: Options.args, **kwargs: Options.kwargs
) -> Graph:
    return checked(function(graph, *args, **kwargs), function.__name__)


def checked(graph: Graph, maker: str) -> Graph:
    if debug.level >= debug.GRAPHS:
        debug.show(f"the graph after {maker}:\n{to_text(graph)}")
    try:
        verify(graph)
    except InvalidGraphError as error:
        raise InvalidGraphError(f"after {maker}, {error}") from None
    return graph
