"""Finds residual units: a convolution whose result goes only to the next step, a convolution of one tap.

With such a pair as one kernel, that result is never stored. At a narrow stage that is a third of the traffic.
"""

from collections import Counter
from collections.abc import Callable

from snakefuse.frontends.torch.length import ONE
from snakefuse.frontends.torch.steps import Buffer, Step
from snakefuse.geometry import ConvSpec
from snakefuse.reference.contraction import Operation
from snakefuse.runtime.plan import Plan, Stage


def with_units(plan: Plan, is_taken: Callable[[Step], bool]) -> Plan:
    """`is_taken` says whether a back end will run a unit."""
    uses = Counter(window.buffer for stage in plan.stages for window in stage.windows)

    def merged(stage: Stage) -> Stage:
        steps: list[Step] = []
        for step in stage.steps:
            unit = _unit_of(steps[-1], step, uses) if steps else None
            if unit and is_taken(unit):
                steps[-1] = unit
            else:
                steps.append(step)
        return stage._replace(steps=steps)

    return plan._replace(stages=list(map(merged, plan.stages)))


def _unit_of(first: Step, second: Step, uses: Counter[Buffer]) -> Step | None:
    wide, narrow, between = first.operation, second.operation, second.x
    if not (isinstance(wide, Operation) and isinstance(narrow, Operation)):
        return None
    assert second.weight is not None
    is_unit = (
        first.outputs == [between]
        and uses[between.buffer] == 2
        and first.second_weight is None
        and not wide.spec.transposed
        and narrow.spec._replace(right=0) == ConvSpec()
        and second.weight.shape == (between.channels, between.channels, 1)
        and first.x.buffer.dtype == between.buffer.dtype
        and second.length == between.length != ONE
        and not between.buffer.history
    )
    if not is_unit:
        return None
    activation, operands = wide.epilogue, first.operands
    if first.bias is not None:
        activation, operands = activation.after_bias(), [*operands, first.bias[:, None]]
    return first._replace(
        operation=wide._replace(prologue=activation, epilogue=narrow.epilogue),
        operands=[*operands, *second.operands],
        outputs=second.outputs,
        description=f"{first.description}; then {second.description}",
        bias=second.bias,
        second_weight=second.weight,
    )
