"""Orders a stage's steps so that fewer buffers are alive at once."""

from collections.abc import Sequence

from snakefuse.frontends.torch.length import ONE
from snakefuse.frontends.torch.steps import Buffer, Step
from snakefuse.reference.pointwise import Pointwise


def scheduled(steps: Sequence[Step]) -> list[Step]:
    """A pointwise step waits until its result is read, if what it reads stays alive that long anyway.

    So of several branches that start from one signal, only the one that runs holds its activated copy.
    """
    order: list[Step] = []  # last to first
    for step in reversed(steps):
        place = len(order)
        if isinstance(step.operation, Pointwise) and step.outputs[0].length != ONE:
            reader = next((at for at in reversed(range(place)) if step.outputs[0].buffer in _read(order[at])), place)
            if reader < place - 1:
                kept = {buffer for later in order[: reader + 1] for buffer in _read(later)}
                place = reader + 1 if all(each in kept or each.length == ONE for each in _read(step)) else place
        order.insert(place, step)
    return order[::-1]


def _read(step: Step) -> list[Buffer]:
    return [window.buffer for window in step.windows[: -len(step.outputs)]]
