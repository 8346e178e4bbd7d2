"""What a saved model says of itself beside its graph. Its fields are the format: a later one only adds to them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from snakefuse.expr.program import DTYPE_NAMES
from snakefuse.frontends.torch.arguments import Argument
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.trace import DRAWS, Call, Ref, expect, on_a_copy
from snakefuse.runtime.calling import parameters_of
from snakefuse.runtime.nesting import Nesting
from snakefuse.runtime.plan import ROUNDING_TRIALS, ModelPlan
from snakefuse.runtime.ports import Port
from snakefuse.runtime.saving.trees import Tree, encoded


class SavedTensor(NamedTuple):
    """An argument of the example. Its values are the user's, so only their spread is kept."""

    dtype: str
    shape: list[int]
    time_axis: int | None
    spread: list[float]  # the mean, the standard deviation, the least and the greatest


class SavedPort(NamedTuple):
    """See Port. The graph has its channels and its length."""

    number: int
    axes: str
    dtype: str
    order: list[int]
    is_pooled: bool
    draw: str  # "randn" or "rand" for noise, and otherwise empty


class SavedCondition(NamedTuple):
    amount: str
    comparison: str
    expected: bool
    reason: str


class Description(NamedTuple):
    parameters: list[str]  # the arguments' names, if they can be given by keyword
    arguments: Tree  # whose leaves are constants, or {"tensor": its number among `tensors`}
    tensors: list[SavedTensor]
    is_batched: bool
    inputs: list[SavedPort]  # an argument's number is its place among the flattened ones. Draws keep their order.
    outputs: list[SavedPort]
    result: Tree  # whose leaves are constants, or {"port": its number}
    conditions: list[SavedCondition]
    code_limits: list[list[int]]


def describe(
    plan: ModelPlan, misses: list[str], model: Callable[..., Any], nesting: Nesting, function: Callable[..., Any]
) -> Description:
    """`model` takes the flattened arguments, and `function` has their names. Raises if the graph is not all of it."""
    calls = {index: call for stage in plan.stages for index, call, _ in stage.calls}
    _check_is_whole(plan, calls, misses)
    arguments, tensors = plan.arguments, list[SavedTensor]()
    by_tensor = {id(each.example): each for each in arguments.each}

    def argument(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensors.append(_saved_tensor(by_tensor[id(value)]))
        return {"tensor": len(tensors) - 1}

    def port(each: Port) -> SavedPort:
        draw = calls[each.index].name.removesuffix("_like") if each.index in calls else ""
        return SavedPort(each.index, each.axes, DTYPE_NAMES[each.dtype], [*each.order], each.is_pooled, draw)

    leaves = ({"port": each.index} if type(each) is Ref else each for each in plan.results)
    with Sandbox():  # only the original makes a result of its own classes
        result = on_a_copy(model, *arguments.resized(arguments.size))
    return Description(
        _names(function, nesting.arguments),
        encoded(nesting.unflatten([each.example for each in arguments.each]), argument),
        tensors,
        not arguments.has_fixed_batch,
        [port(each) for each in sorted(plan.stages[0].imports, key=lambda each: each.index)],
        [port(each) for each in plan.stages[0].exports],
        encoded(result, lambda _: next(leaves)),
        [SavedCondition(str(it.amount), it.holds.__name__, it.expected, why) for it, why in plan.conditions.items()],
        list(map(list, plan.code_limits)),
    )


def _check_is_whole(plan: ModelPlan, calls: dict[int, Call], misses: list[str]) -> None:
    def refuse(faults: Sequence[str]) -> None:
        if faults:
            raise RuntimeError("this model cannot be saved, because " + "\n  ".join(list(dict.fromkeys(faults))[:11]))

    draws = {index for index, call in calls.items() if call.name in DRAWS and "generator" not in call.kwargs}
    left = [*(plan.in_torch if any(stage.imports for stage in plan.stages[1:]) else misses)]
    left += [f"{calls[index].scope}: {calls[index].name}" for index in calls.keys() - draws if calls[index].is_random]
    left += [f"the code at {call.args[2]}" for call in calls.values() if call.function is expect]
    refuse(["these calls stay in torch:", *left] if left or plan.guesses else [])
    ours = {each.index for each in plan.stages[0].exports}
    foreign = (each.index not in ours if type(each) is Ref else isinstance(each, Tensor) for each in plan.results)
    refuse(["it returns something that the kernels do not make"] * any(foreign))
    refuse(["it writes to its argument" for each in plan.effects if not each.place])
    usable = [each for each in ROUNDING_TRIALS if all(it.is_met(each) for it in plan.conditions)]
    refuse(
        [f"at {each} frames {reason}" for agrees, reason in plan.roundings for each in usable if not agrees(each)][:1]
    )


def _saved_tensor(argument: Argument) -> SavedTensor:
    values = argument.example.double().flatten()
    spread = [values.mean(), values.std(correction=0), values.min(), values.max()] if len(values) else [0] * 4
    dtype = DTYPE_NAMES[argument.example.dtype]
    return SavedTensor(dtype, [*argument.example.shape], argument.time_axis, list(map(float, spread)))


def _names(function: Callable[..., Any], count: int) -> list[str]:
    parameters = list(parameters_of(function).values())[:count]
    return [each.name for each in parameters] if all(it.kind == it.POSITIONAL_OR_KEYWORD for it in parameters) else []
