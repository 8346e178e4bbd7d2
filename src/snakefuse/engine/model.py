"""One capture of a model, and the ways to run it: whole, ragged, in pieces, or in the original."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.engine import ragged
from snakefuse.engine.calling import checked_arguments, plain_torch
from snakefuse.engine.cuda_graphs import is_capturing
from snakefuse.engine.replay import upload
from snakefuse.engine.report import Report
from snakefuse.engine.runner import Runner
from snakefuse.engine.streaming.streamer import Streamer
from snakefuse.engine.streaming.streams import Stream, decode_in_pieces
from snakefuse.engine.streaming.timing import UnstreamableError
from snakefuse.graph.arguments import Size
from snakefuse.graph.trace import OtherPathError, mapped, refs_in

# An input is decoded in pieces, if it can be, once one item's activations would take more than this.
MAX_ITEM_BYTES = 900 * 10**6


class CapturedModel:
    def __init__(self, original: Callable[..., Any], runner: Runner, snr: float) -> None:
        self._original, self.runner, self._snr, self._plan = original, runner, snr, runner.plan
        self._warned: set[str] = set()
        binding = runner.workspace.binding(self._plan.arguments.size)
        self._most_frames = MAX_ITEM_BYTES * binding.size.batch * binding.size.frames // max(1, binding.bytes)

    @cached_property
    def streamer(self) -> Streamer:
        with torch.inference_mode(False), plain_torch(self._plan.arguments.device):
            return Streamer(self.runner)

    def report(self) -> Report:
        plan, workspace = self._plan, self.runner.workspace
        steps = [each for stage in workspace.binding(plan.arguments.size).stages for each in stage]
        launches, fused = tuple(each.launch for each in steps), tuple(each.step.description for each in steps)
        return Report(plan.precision, self._snr, launches, fused, tuple(plan.in_torch), workspace.bytes)

    def __call__(self, args: Sequence[Any], lengths: Tensor | Sequence[int] | None = None) -> Any:
        if lengths is not None:
            return self._ragged(args, lengths)
        try:
            args, size = checked_arguments(self._plan.arguments, args)
            with plain_torch(self._plan.arguments.device):
                return self._whole(args, size)
        except OtherPathError as error:
            reason = str(error)
        return self._in_the_original(args, reason)

    def only_tensor(self, *args: Any) -> Tensor:
        return next(each for each in pytree.tree_leaves(self(args)) if isinstance(each, Tensor))

    def _whole(self, args: Sequence[Any], size: Size) -> Any:
        if 0 in size:
            raise OtherPathError("it is empty")
        plan = self._plan
        if size.frames > self._most_frames and (streamer := self._streamer_for_long_inputs()):
            audio = decode_in_pieces(Stream(streamer, self.only_tensor), streamer, args, size.frames)
            leaves = [audio if refs_in(each) else each for each in plan.results]
        else:
            leaves = self.runner.run_batch(args, size)
        return pytree.tree_unflatten(leaves, plan.structure)

    def _streamer_for_long_inputs(self) -> Streamer | None:
        """Not if it would draw other noise than the original."""
        draws = any(call.is_random for stage in self._plan.stages for _, call, _ in stage.calls)
        if not draws and not is_capturing(self._plan.arguments.device):
            with suppress(UnstreamableError):
                return self.streamer
        return None

    def _ragged(self, args: Sequence[Any], lengths: Tensor | Sequence[int]) -> tuple[Any, Tensor]:
        arguments, axes = self._plan.arguments, self._plan.result_axes
        if arguments.has_fixed_batch:
            arguments, axes = arguments.for_any_batch, ragged.with_batch(axes)
        args, size = checked_arguments(arguments, args)
        frames, timed = ragged.checked_lengths(lengths, size), ragged.timed_result(axes)
        with plain_torch(arguments.device):
            alone = (pytree.tree_leaves(self(arguments.item(args, *each))) for each in enumerate(frames))
            leaves, counts = self._together(args, frames, timed) or ragged.stacked(axes, list(alone))
            lengths = upload(counts, leaves[timed].new_empty(len(counts), dtype=torch.int64))
        return pytree.tree_unflatten(leaves, self._plan.structure), lengths

    def _together(self, args: Sequence[Any], frames: list[int], timed: int) -> tuple[list[Any], list[int]] | None:
        """A ragged batch's leaves and lengths, or None if the capture does not hold for all its items at once."""
        plan = self._plan
        if plan.arguments.has_fixed_batch:
            return None
        exports = {port.index: port for stage in plan.stages for port in stage.exports}
        try:
            if not self.runner.has_calls and (port := exports.get(plan.results[timed].index)):
                longest = Size(len(frames), max(frames))
                leaves = self.runner.run_batch(plan.arguments.cut(args, longest.frames), longest, frames)
                return leaves, [port.window.length.at(each) for each in frames]
            return ragged.stacked(plan.result_axes, self.runner.run_items(args, frames))
        except OtherPathError:
            return None

    def _in_the_original(self, args: Sequence[Any], reason: str) -> Any:
        with plain_torch(self._plan.arguments.device):
            result = self._original(*mapped(lambda each: each.clone() if isinstance(each, Tensor) else each, [*args]))
        if reason not in self._warned:
            self._warned.add(reason)
            shape = next(tuple(each.shape) for each in args if isinstance(each, Tensor))
            warnings.warn(
                f"snakefuse: the original model ran this input of shape {shape}, because {reason}", stacklevel=6
            )
        return result
