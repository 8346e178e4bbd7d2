"""From a model and its example to a checked capture. The model, and the rest of the process, are left as they were."""

import warnings
from typing import NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from snakefuse.backends import FORCEABLE
from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.frontends.torch.analyse import analyse
from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.trace import NO_AUTOCAST, on_a_copy
from snakefuse.ops.context import Context, switched_to
from snakefuse.runtime.calling import plain_torch
from snakefuse.runtime.checks import Checks
from snakefuse.runtime.model import CapturedModel
from snakefuse.runtime.pickling import modules_of
from snakefuse.runtime.verify import verified_runner


class Recipe(NamedTuple):
    """What `accelerate` was given."""

    example: Example
    precision: str | None
    backend: str | None
    is_strict: bool

    @property
    def device(self) -> torch.device:
        return Arguments(self.example.args, self.example.time_dim).device

    @property
    def first_precision(self) -> str:
        return self.precision or ("fp16" if self.device.type == "cuda" else "fp32")

    def check(self) -> None:
        """Raises if it cannot be built here and now, whatever the model does."""
        if self.backend is not None:
            FORCEABLE[self.backend].check_can_run(self.device, self.first_precision)
        if is_capturing(self.device):
            raise RuntimeError("the model has to be captured again: call it once before the CUDA graph's capture")

    def check_strictly(self, in_torch: list[str]) -> None:
        if self.is_strict and in_torch:
            calls = "\n  ".join(list(dict.fromkeys(in_torch))[:10])
            raise RuntimeError(f"strict=True, but {len(in_torch)} call(s) would stay in torch:\n  {calls}")


def build(recipe: Recipe) -> CapturedModel:
    example, device = recipe.example, recipe.device
    with torch.inference_mode(False), plain_torch(device), NO_AUTOCAST.entered(), switched_to(Context(None, ())):
        if any(
            isinstance(each, LazyModuleMixin) and each.has_uninitialized_params() for each in modules_of(example.model)
        ):
            on_a_copy(example.model, *example.args)  # its first call makes its weights
        analysis = analyse(example)
        recipe.check_strictly(analysis.partition.misses)
        try:
            runner, snr, floors = verified_runner(example, analysis, recipe.first_precision, recipe.backend)
            checks = Checks(analysis.capture.snapshot, runner, floors)
            captured = CapturedModel(example.model, runner, snr, checks)
            with Sandbox():
                captured.get_ready()
        finally:
            analysis.capture.undo()
    if complaint := analysis.partition.complaint:
        warnings.warn(f"snakefuse: {complaint}", stacklevel=5)
    return captured
