"""One capture of a model, and the ways to run it: whole, ragged, in pieces, or in the original."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.backends.alarm import STALE_WEIGHTS, STRAY_CODE
from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.backends.torch_device import upload
from snakefuse.forks import cached_property
from snakefuse.frontends.torch.results import flatten
from snakefuse.frontends.torch.trace import OtherPathError, refs_in, tensors_in
from snakefuse.ir.length import Size
from snakefuse.ir.operator import UnstreamableError
from snakefuse.runtime import ragged
from snakefuse.runtime.calling import Original, checked_arguments, plain_torch
from snakefuse.runtime.checks import ChangedError, Checks, RangeError
from snakefuse.runtime.noise import noise_of
from snakefuse.runtime.report import Report
from snakefuse.runtime.runner import Byproducts, Runner
from snakefuse.runtime.streaming.check import checked_streamer
from snakefuse.runtime.streaming.streamer import Streamer
from snakefuse.runtime.streaming.streams import decode_in_pieces

# An input is decoded in pieces, if it can be, once one item's activations would take more than this.
MAX_ITEM_BYTES = 900 * 10**6

Lengths = Tensor | Sequence[int] | None


class _TooLongError(OtherPathError):
    """It is to be decoded in pieces."""


class CapturedModel:
    def __init__(self, original: Callable[..., Any], runner: Runner, snr: float, checks: Checks) -> None:
        self._original, self.runner, self._snr, self._plan = Original(original), runner, snr, runner.plan
        self.checks, self._noise = checks, noise_of(runner.plan)
        self._has_own_effects = bool(refs_in([each.value for each in runner.plan.effects]))  # one input's
        binding = runner.workspace.binding(self._plan.arguments.size)
        self._most_frames = MAX_ITEM_BYTES * binding.size.batch * binding.size.frames // max(1, binding.bytes)

    def report(self) -> Report:
        plan, workspace = self._plan, self.runner.workspace
        nodes = [each for stage in workspace.binding(plan.arguments.size).stages for each in stage]
        launches = tuple(filter(None, (each.bound.launch for each in nodes)))
        fused = tuple(each.node.label for each in nodes)
        return Report(plan.precision, self._snr, launches, fused, tuple(plan.in_torch), workspace.bytes)

    def __call__(self, args: Sequence[Any], lengths: Lengths = None, is_checked: bool = True) -> Any:
        """Unless the caller has checked the model, this raises ChangedError if it has changed, and has no effect."""
        checks, snapshot = self.checks, self.checks.snapshot
        checks_late = not is_checked and checks.may_wait
        if not (is_checked or checks_late or snapshot.holds()):
            raise ChangedError
        marks, alarm = self._noise.mark() if self._noise else (), checks.new_alarm()
        try:
            try:
                made = Byproducts(alarm)
                result, items = self._fused(args, lengths, made)
                if checks_late and not snapshot.holds_on_the_host():
                    raise ChangedError
                checks.launch(alarm, items, checks_late)
            finally:
                faults = alarm.hand_back()
            if faults & STRAY_CODE and not faults & STALE_WEIGHTS:
                self._name_stray_code(args, lengths)
            if faults:
                raise ChangedError if faults & STALE_WEIGHTS else RangeError
            if made.effects:
                self._apply(made.effects, args)
            return result
        except Exception as error:
            for rewind in marks:
                rewind()
            if checks_late and not isinstance(error, ChangedError) and not snapshot.holds():
                raise ChangedError from None
            if not isinstance(error, OtherPathError):
                raise
            failure = error.with_traceback(None)  # whose frames hold the dropped result
        return self._otherwise(args, lengths, failure, self)

    def in_callers_graph(self, args: Sequence[Any], lengths: Lengths, flag: Tensor) -> Any:
        """The caller has checked all of the model that the host can see."""
        made = Byproducts(alarm := self.checks.alarm_on(flag))
        try:
            result, items = self._fused(args, lengths, made)
        except OtherPathError as error:
            return self._otherwise(args, lengths, error, lambda item: self.in_callers_graph(item, None, flag))
        self.checks.launch(alarm, items, checks_weights=True)
        self._apply(made.effects, args)
        return result

    def get_ready(self, at_other_lengths: bool) -> None:
        """For calls like the example. It compiles the checks too."""
        alarm = self.checks.new_alarm()
        self.runner.get_ready(alarm, at_other_lengths)
        self.checks.launch(alarm, [self._plan.arguments.resized(self._plan.arguments.size)], checks_weights=True)
        alarm.hand_back()

    @cached_property
    def streamer(self) -> Streamer:
        with torch.inference_mode(False), plain_torch(self._plan.arguments.device):
            return checked_streamer(self.runner, self.checks, self._original)

    def _name_stray_code(self, args: Sequence[Any], lengths: Lengths) -> None:
        """Raises as `CodeRange.check` does. Past its length an item may hold anything."""
        arguments = self._plan.arguments
        args, size = checked_arguments(arguments, args)
        for item, frames in enumerate(() if lengths is None else ragged.checked_lengths(lengths, size)):
            for codes in self.checks.codes:
                codes.check(arguments.item(args, item, frames), item)
        for codes in self.checks.codes:
            codes.check(args)

    def _fused(self, args: Sequence[Any], lengths: Lengths, made: Byproducts) -> tuple[Any, Iterable[Sequence[Any]]]:
        """The result, and the arguments without their padding. Raises OtherPathError if the capture does not hold."""
        plan, arguments = self._plan, self._plan.arguments
        if lengths is not None and (arguments.has_fixed_batch or self._has_own_effects):
            raise OtherPathError("its items have to be decoded one by one")
        args, size = checked_arguments(arguments, args)
        frames = [size.frames] if lengths is None else ragged.checked_lengths(lengths, size)
        if 0 in size:
            raise OtherPathError("it is empty")
        with plain_torch(arguments.device):
            if max(frames) > self._most_frames and self._can_decode_in_pieces():
                raise _TooLongError
            if lengths is None:
                return pytree.tree_unflatten(self.runner.run_batch(args, size, (), made), plan.structure), [args]
            items = (arguments.item(args, *each) for each in enumerate(frames))
            return self._ragged_result(*self._together(args, frames, made)), items

    def _together(self, args: Sequence[Any], frames: list[int], made: Byproducts) -> tuple[list[Any], list[int]]:
        """A ragged batch's leaves and lengths."""
        plan = self._plan
        exports = {port.index: port for stage in plan.stages for port in stage.exports}
        timed = plan.results[ragged.timed_result(plan.result_axes)]
        are_apart = self.runner.has_calls or any(each.is_pooled for each in exports.values())
        if not are_apart and (port := exports.get(timed.index)):
            longest = Size(len(frames), max(frames))
            leaves = self.runner.run_batch(plan.arguments.cut(args, longest.frames), longest, frames, made)
            return leaves, [port.length.at(each) for each in frames]
        return ragged.stacked(plan.result_axes, self.runner.run_items(args, frames, made))

    def _otherwise(
        self, args: Sequence[Any], lengths: Lengths, failure: OtherPathError, decode: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """`decode` takes one item of a ragged batch."""
        plan, arguments, axes = self._plan, self._plan.arguments, self._plan.result_axes
        if lengths is not None:
            if arguments.has_fixed_batch:
                arguments, axes = arguments.for_any_batch, ragged.with_batch(axes)
            args, size = checked_arguments(arguments, args)
            frames = ragged.checked_lengths(lengths, size)
            items = [flatten(decode(arguments.item(args, *each)))[0] for each in enumerate(frames)]
            return self._ragged_result(*ragged.stacked(axes, items))
        if isinstance(failure, _TooLongError):
            audio = decode_in_pieces(self.streamer, args, checked_arguments(arguments, args)[1].frames)
            self._apply([each.value for each in plan.effects], args)
            return pytree.tree_unflatten([audio if refs_in(each) else each for each in plan.results], plan.structure)
        # NaN in the input is no fault of the precision's.
        is_expected = isinstance(failure, RangeError) and any(each.isnan().any() for each in tensors_in([*args]))
        return self._original(args, "" if is_expected else str(failure))

    def _ragged_result(self, leaves: list[Any], counts: list[int]) -> tuple[Any, Tensor]:
        timed = leaves[ragged.timed_result(self._plan.result_axes)]
        lengths = upload(counts, timed.new_empty(len(counts), dtype=torch.int64))
        return pytree.tree_unflatten(leaves, self._plan.structure), lengths

    def _can_decode_in_pieces(self) -> bool:
        """Not if it would draw other noise than the original, or lose an effect."""
        if not (self._noise or self._has_own_effects or is_capturing(self._plan.arguments.device)):
            with suppress(UnstreamableError):
                return bool(self.streamer)
        return False

    def _apply(self, values: Sequence[Any], args: Sequence[Any]) -> None:
        for (place, key, _), value in zip(self._plan.effects, values, strict=True):
            if place:
                self.checks.snapshot.store(place, key, value)
            else:
                args[key].detach().copy_(value)
