"""Runs TorchScript's graph from Python, call by call, where the recorder can see it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.aten import spelling_of

# On numbers and lists, where the sizes must stay the recorder's symbols.
_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "pow", "__getitem__")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "ceil": math.ceil,
    "floor": math.floor,
    "len": len,
    "list": list,
    "append": lambda items, item: items.append(item) or items,
    "slice": lambda items, start, end, step: items[start:end:step],
    "format": str.format,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__contains__": operator.contains,
    "Int": math.trunc,
    "Float": lambda number: number * 1.0,
    "Bool": bool,
}
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "TupleIndex": operator.getitem,
    "Uninitialized": lambda: None,
    "dtype": operator.attrgetter("dtype"),
    "device": operator.attrgetter("device"),
    # A trace wraps each size in a tensor, and later unwraps it.
    **dict.fromkeys(("NumToTensor", "unchecked_cast", "ListUnpack", "TupleUnpack"), lambda value: value),
}
_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double)
_LAYOUT = ("layout", "pin_memory", "memory_format")  # which change no value


def run_script(graph: Any, args: Sequence[Any], read: Callable[[Any, str], Any]) -> Any:
    """`graph` has its calls inlined, and `read` gets an attribute of a scripted module."""
    (result,) = _run_block(graph, args, {}, read)
    return result


def _run_block(block: Any, args: Sequence[Any], values: dict[int, Any], read: Callable[[Any, str], Any]) -> list[Any]:
    values.update(zip((each.unique() for each in block.inputs()), args, strict=True))
    for node in block.nodes():
        (space, _, name), inputs = node.kind().partition("::"), [values[each.unique()] for each in node.inputs()]
        if node.kind() == "prim::If":
            results = _run_block([*node.blocks()][not inputs[0]], (), values, read)
        elif node.kind() == "prim::Loop":
            (most, goes_on, *results), turn = inputs, 0
            while goes_on and turn < most:
                goes_on, *results = _run_block(next(node.blocks()), [turn, *results], values, read)
                turn += 1
        else:
            if space != "prim":
                result = _call(node, name, inputs)
            elif name in ("Constant", "GetAttr"):
                result = read(inputs[0], node.s("name")) if inputs else node.output().toIValue()
            else:
                result = _known(_PRIMITIVES, name)(*inputs)
            results = result if node.outputsSize() > 1 or name.endswith("Unpack") else [result][: node.outputsSize()]
        values.update(zip((each.unique() for each in node.outputs()), results, strict=True))
    return [values[each.unique()] for each in block.outputs()]


def _call(node: Any, name: str, inputs: Sequence[Any]) -> Any:
    schema = torch._C.parse_schema(node.schema())
    args, kwargs = [], {}
    for parameter, value in zip(schema.arguments, inputs, strict=False):
        if parameter.name == "dtype" and type(value) is int:
            value = torch.bool if value == 11 else _DTYPES[value]
        is_default = parameter.has_default_value() and type(value) in (int, float, bool, type(None))
        is_default = is_default and value == parameter.default_value
        if not (parameter.kwarg_only or (parameter.name == "alpha" and name.startswith(("add", "sub")))):
            args.append(value)
        elif not is_default and parameter.name not in _LAYOUT:
            kwargs[parameter.name] = value
    args += inputs[len(schema.arguments) :]
    if name == "div" and kwargs and not isinstance(args[0], Tensor):  # as a trace writes //
        name, kwargs = "floordiv", {}
    if name in ("__is__", "__isnot__") or (name in _PYTHON and not (kwargs or isinstance(args[0], Tensor))):
        # Beside a size, a trace has each constant as a tensor with no axes.
        is_arithmetic = not isinstance(args[0], (list, str, Tensor, type(None)))
        return _PYTHON[name](
            *(it.item() if is_arithmetic and isinstance(it, Tensor) and not it.dim() else it for it in args)
        )
    function = getattr(
        getattr(getattr(torch.ops, schema.name.partition("::")[0]), name), schema.overload_name or "default"
    )
    return (spelling_of(function) or function)(*args, **kwargs)


def _known(table: dict[str, Callable[..., Any]], name: str) -> Callable[..., Any]:
    if name not in table:
        raise NotImplementedError(f"TorchScript's `{name}` cannot be followed")
    return table[name]
