"""A graph as text, one node to a line. The weights stay outside it, under their names.

    snakefuse graph v1
    %0: float32[80,n] = input() {"port": 0}
    %1: float32<512,80,7> = weight() {"key": "pre.weight"}
    %2: float32[512,n] = conv(%0, %1) {"name": "conv1d", "spec": {"left": 3, "right": 3}, "label": "pre"}
    output 5 = %2

`[channels,length]` is a signal's type, where n is the input's frames, and `<shape>` is a weight's. The braces hold the
operator's settings as JSON, less those at their defaults. Reading looks words up in tables, and runs none of the text.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any, get_type_hints

import torch
from torch import Tensor

from snakefuse.expr.program import DTYPE_NAMES, DTYPES, Program, parse, spell
from snakefuse.ir.graph import Graph, Node, Value
from snakefuse.ir.length import Length
from snakefuse.ir.operator import OPERATORS
from snakefuse.ir.types import Type
from snakefuse.ir.verify import InvalidGraphError, verify

HEADER = "snakefuse graph v1"

_NODE = re.compile(r"(%.+?) = (\w+)\((.*?)\) (\{.*\})")
_OUTPUT = re.compile(r"output (-?\d+) = (%\d+)")
_TYPE = re.compile(r"(\w+)(?:\[(\d+),(\S+)\]|<([\d,]+)>)")


def to_text(graph: Graph) -> str:
    lines, names = [HEADER], dict[Value, str]()
    for node in graph.nodes:
        for output in node.outputs:
            names[output] = f"%{len(names)}"
        outputs = ", ".join(f"{names[each]}: {_type_text(each.type)}" for each in node.outputs)
        settings = _encoded(node.op) | ({"label": node.label} if node.label else {})
        settings.pop("type", None)  # a source's, which stands on the left
        inputs = ", ".join(names[each] for each in node.inputs)
        lines.append(f"{outputs} = {node.op.keyword}({inputs}) {json.dumps(settings)}")
    return "\n".join([*lines, *(f"output {port} = {names[value]}" for port, value in graph.outputs.items()), ""])


def from_text(text: str, weights: Mapping[str, Tensor]) -> Graph:
    """The graph, verified. Raises InvalidGraphError, with the line that is wrong."""
    header, *lines = text.removeprefix("\ufeff").splitlines() or [""]
    if header.strip() != HEADER:
        raise InvalidGraphError(f"not a graph that this release reads: it starts with {header[:30]!r}, not {HEADER!r}")
    nodes, values, outputs = list[Node](), dict[str, Value](), dict[int, Value]()
    for number, line in enumerate(map(str.strip, lines), 2):
        try:
            if output := _OUTPUT.fullmatch(line):
                outputs[int(output[1])] = values[output[2]]
            elif line:
                nodes.append(_read_node(line, values))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is not defined" if isinstance(error, KeyError) else error
            raise InvalidGraphError(f"line {number} of the graph is wrong: {cause}") from None
    graph = Graph(tuple(nodes), outputs, weights)
    verify(graph)
    return graph


def _read_node(line: str, values: dict[str, Value]) -> Node:
    results, keyword, arguments, braces = _matched(_NODE, line, "node")
    names, texts = zip(*(each.split(": ") for each in results.split(", ")), strict=True)
    kind, types, settings = OPERATORS[keyword], tuple(map(_read_type, texts)), json.loads(braces)
    label = _decoded(str, settings.pop("label", ""))
    op = _decoded(kind, settings | ({"type": types[0]} if "type" in get_type_hints(kind.__init__) else {}))
    node = Node(op, tuple(values[each] for each in arguments.split(", ") if each), types, label)
    if not values.keys().isdisjoint(names):
        raise ValueError(f"{', '.join(names)} is defined twice")
    values.update(zip(names, node.outputs, strict=True))
    return node


def _type_text(type: Type) -> str:
    sizes = f"<{','.join(map(str, type.shape))}>" if type.shape else f"[{type.channels},{type.length}]"
    return DTYPE_NAMES[type.dtype] + sizes


def _read_type(text: str) -> Type:
    dtype, channels, length, sizes = _matched(_TYPE, text, "type")
    if sizes is None:
        return Type(DTYPES[dtype], int(channels), Length.parse(length))
    shape = tuple(map(int, sizes.split(",")))
    return Type(DTYPES[dtype], shape[0], shape=shape)


def _matched(pattern: re.Pattern[str], text: str, what: str) -> tuple[Any, ...]:
    if match := pattern.fullmatch(text):
        return match.groups()
    raise ValueError(f"{text[:40]!r} is no {what}")


def _encoded(setting: Any) -> Any:
    if isinstance(setting, torch.dtype):
        return DTYPE_NAMES[setting]
    if isinstance(setting, (Program, Length)):
        return spell(setting) if isinstance(setting, Program) else str(setting)
    if isinstance(setting, Type) or not _has_fields(type(setting)):
        return setting
    fields = inspect.signature(type(setting)).parameters
    given = {name: getattr(setting, name) for name in fields}
    return {name: _encoded(value) for name, value in given.items() if repr(value) != repr(fields[name].default)}


def _decoded(kind: Any, setting: Any) -> Any:
    if kind is torch.dtype:
        return DTYPES[setting]
    if kind in (Program, Length):
        return (parse if kind is Program else Length.parse)(_decoded(str, setting))
    if _has_fields(kind) and type(setting) is dict:
        kinds = get_type_hints(kind)
        return kind(**{name: _decoded(kinds[name], value) for name, value in setting.items()})
    if type(setting) is not kind and (kind, type(setting)) != (float, int):
        raise TypeError(f"a setting must be of the type {kind.__name__}, got {setting!r:.40}")
    return setting


def _has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
