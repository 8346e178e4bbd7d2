"""Prints the header. The tree and its arguments come from one list of nodes, so their orders agree."""

from collections.abc import Sequence
from textwrap import indent
from typing import NamedTuple

from snakefuse.backends.cutlass.epilogue import TYPES, Access, Epilogue, Field
from snakefuse.backends.cutlass.functors import functor

_FUSION = "cutlass::epilogue::fusion"
_INITIALISERS = {
    Access.SCALAR: "one value: {data} or {data, batch_stride}",
    Access.ROW: "N values: {data} or {data, batch_stride}",
    Access.COLUMN: "M values: {data} or {data, batch_stride}",
    Access.LOAD: "M x N, row-major: {data, row_stride, batch_stride}",
    Access.STORE: "M x N, row-major: {data, row_stride, batch_stride}",
}


class _Visitor(NamedTuple):
    """A node of the tree. Its `inputs` are places in the list of nodes."""

    type: str
    arguments: str = "{}"
    inputs: Sequence[int] = ()


def header(epilogue: Epilogue) -> str:
    visitors = _visitors(epilogue)
    members = [
        [f"using ElementD = {TYPES[epilogue.output_dtypes[0]]};"],
        *(functor(epilogue, index) for index in range(len(epilogue.program.outputs))),
        [
            "struct Tensors {",
            *(
                f"  {_type(field)} {field.name};  // {_INITIALISERS[field.access]}"
                for field in (*epilogue.loads, *epilogue.stores)
            ),
            "};",
        ],
        ["template <class TileShape>", *_tree(visitors, is_shared=bool(epilogue.stores))],
        [
            "template <class TileShape>",
            "static typename Tree<TileShape>::Arguments arguments([[maybe_unused]] Tensors const& tensors) {",
            "  return {",
            *(f"      {visitor.arguments}," for visitor in visitors),
            "  };",
            "}",
        ],
    ]
    body = indent("\n\n".join("\n".join(lines) for lines in members), "  ")
    return (
        "// Printed by snakefuse.to_cutlass. Build with CUTLASS and snakefuse.get_include() on the include path.\n"
        f"#pragma once\n\n#include <snakefuse/evt.hpp>\n\nstruct {epilogue.name} {{\n{body}\n}};\n"
    )


def _visitors(epilogue: Epilogue) -> list[_Visitor]:
    """Every node comes after its inputs, and the last gives D: the order of CUTLASS's arguments."""
    visitors = [_Visitor(f"{_FUSION}::Sm90AccFetch"), *map(_accessor, epilogue.loads)]
    leaves = range(len(visitors))
    for index, field in enumerate(epilogue.stores, start=1):
        visitors.append(_Visitor(f"snakefuse::evt::Compute<Output{index}>", inputs=leaves))
        visitors.append(_accessor(field)._replace(inputs=[len(visitors) - 1]))
    return [*visitors, _Visitor("snakefuse::evt::Compute<Output0, ElementD>", inputs=leaves)]


def _tree(visitors: Sequence[_Visitor], is_shared: bool) -> list[str]:
    """A plain tree would load each tensor again for each output, so outputs that share their loads make a graph."""
    types = [visitor.type for visitor in visitors]
    if is_shared:
        edges = (f"cute::seq<{', '.join(map(str, visitor.inputs))}>" for visitor in visitors)
        template, parameters = "Sm90TopologicalVisitor", ["float", f"cute::tuple<{_listed(list(edges))}>", *types]
    else:
        template, parameters = "Sm90EVT", [types[-1], *types[:-1]]
    return [f"using Tree = {_FUSION}::{template}<{_listed(parameters)}>;"]


def _listed(parameters: Sequence[str]) -> str:
    return "\n" + indent(",\n".join(parameters), "    ")


def _accessor(field: Field) -> _Visitor:
    return _Visitor(f"{_type(field)}::Node<TileShape>", f"tensors.{field.name}.arguments<TileShape>()")


def _type(field: Field) -> str:
    return f"snakefuse::evt::{field.access.value}<{TYPES[field.dtype]}>"
