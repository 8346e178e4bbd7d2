"""From a model and its example to a checked capture. The model, and the rest of the process, are left as they were."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from snakefuse.backends import FORCEABLE
from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.frontends.torch.analyse import analyse
from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.paths import Analysis
from snakefuse.frontends.torch.reads import Reads
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.snapshot import Snapshot
from snakefuse.frontends.torch.trace import NO_AUTOCAST, on_a_copy
from snakefuse.ir.text import to_text
from snakefuse.ops.context import Context, switched_to
from snakefuse.runtime.agreement import judged_by
from snakefuse.runtime.calling import plain_torch
from snakefuse.runtime.checks import Checks
from snakefuse.runtime.model import CapturedModel
from snakefuse.runtime.nesting import Nesting
from snakefuse.runtime.pickling import modules_of
from snakefuse.runtime.plan import make_plan, precision_on
from snakefuse.runtime.saving.description import describe
from snakefuse.runtime.saving.file import Contents
from snakefuse.runtime.saving.model import SavedModel
from snakefuse.runtime.verify import Candidate, verified_runner

_MOST_OF_A_PART = 0.2  # of its work, that may stay in torch


class Recipe(NamedTuple):
    """What `accelerate` was given."""

    example: Example
    precision: str | None
    backend: str | None
    is_strict: bool
    is_part: bool = False  # of a pipeline, whose inner parts can be taken in its place

    @property
    def device(self) -> torch.device:
        return Arguments(self.example.args, self.example.time_dim).device

    @property
    def saved(self) -> SavedModel | None:
        """The model, if it was loaded from a file."""
        owner = getattr(self.example.model, "__self__", self.example.model)
        return owner if isinstance(owner, SavedModel) else None

    @property
    def first_precision(self) -> str:
        return precision_on(self.device, self.precision)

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
    with _plainly(recipe.device):
        if model := recipe.saved:
            judge = judged_by(each.dtype for each in model.example if isinstance(each, torch.Tensor))
            return _checked(recipe, Candidate(model.plan, [model.trial], judge, model.smooth_plan), Snapshot(Reads()))
        with _analysed(recipe.example, recipe.is_strict) as analysis:
            recipe.check_strictly(analysis.partition.misses)
            if recipe.is_part and (share := analysis.partition.share_in_torch) > _MOST_OF_A_PART:
                raise RuntimeError(f"{share:.0%} of its work would stay in torch")
            captured = _checked(recipe, Candidate.of(analysis), analysis.capture.snapshot)
    if complaint := analysis.partition.complaint:
        warnings.warn(f"snakefuse: {complaint}. For a whole pipeline, use inside=True", stacklevel=7)
    return captured


def contents_of(recipe: Recipe, nesting: Nesting, function: Callable[..., Any]) -> Contents:
    """To save. A capture keeps only its fused graph, so the model is recorded again."""
    if recipe.saved:
        return recipe.saved.contents
    with (
        _plainly(recipe.device),
        _analysed(recipe.example._replace(autocast=NO_AUTOCAST), recipe.is_strict) as analysis,
    ):
        parts = analysis.partition
        description = describe(make_plan(analysis, "fp32"), parts.misses, recipe.example.model, nesting, function)
        return Contents(description, to_text(parts.graph), parts.graph.weights)


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    # Operators of ours in the original run only to be recorded, which is not worth a GPU's kernels, or Triton.
    context = Context("reference" if device.type == "cuda" else None, ())
    with torch.inference_mode(False), plain_torch(device), NO_AUTOCAST.entered(), switched_to(context):
        yield


@contextmanager
def _analysed(example: Example, is_strict: bool) -> Iterator[Analysis]:
    if any(isinstance(each, LazyModuleMixin) and each.has_uninitialized_params() for each in modules_of(example.model)):
        on_a_copy(example.model, *example.args)  # its first call makes its weights
    analysis = analyse(example, takes_spectra=is_strict)
    try:
        yield analysis
    finally:
        analysis.capture.undo()


def _checked(recipe: Recipe, candidate: Candidate, snapshot: Snapshot) -> CapturedModel:
    runner, snr, floors = verified_runner(recipe.example, candidate, recipe.first_precision, recipe.backend)
    captured = CapturedModel(recipe.example.model, runner, snr, Checks(snapshot, runner, floors))
    with Sandbox():
        captured.get_ready(at_other_lengths=not recipe.saved)  # a server that loads a file wants to start at once
    return captured
