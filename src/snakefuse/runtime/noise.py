"""Lets a call take back its random draws, so that the run which replaces it draws what the original would have."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from snakefuse.frontends.torch.sandbox import default_generator
from snakefuse.frontends.torch.trace import leaves
from snakefuse.runtime.plan import ModelPlan

CPU = torch.device("cpu")


class Noise:
    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator] = ()) -> None:
        """`generators` are the model's own."""
        self._generators = [*generators, *map(default_generator, set(devices))]

    def mark(self) -> list[Callable[[], object]]:
        """What to call to come back to here."""
        return [
            partial(each.set_offset, each.get_offset())
            if each.device.type == "cuda"
            else partial(each.set_state, each.get_state())
            for each in self._generators
        ]


def noise_of(plan: ModelPlan) -> Noise | None:
    """None if it draws none."""
    draws = [call for stage in plan.stages for _, call, _ in stage.calls if call.is_random]
    own = {each for call in draws for each in leaves((call.args, call.kwargs)) if isinstance(each, torch.Generator)}
    may_use_cpu = not all(call.is_replayable for call in draws)
    return Noise([plan.arguments.device, *[CPU] * may_use_cpu], own) if draws else None
