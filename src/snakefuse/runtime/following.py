"""Finds, for each call, a capture of the model as it is now. Where there can be none, the original runs.

A few captures are kept, for a model that switches back and forth.
"""

import warnings
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.forks import new_lock
from snakefuse.frontends.torch.recorder import OwnTensorError, StatefulError
from snakefuse.frontends.torch.snapshot import Snapshot
from snakefuse.frontends.torch.trace import NO_AUTOCAST, Autocast, autocast_now
from snakefuse.frontends.torch.watching import watch
from snakefuse.runtime.building import Recipe, build
from snakefuse.runtime.calling import Original, check_needs_no_gradients
from snakefuse.runtime.checks import ChangedError, raise_flagged
from snakefuse.runtime.departures import Departure, Departures
from snakefuse.runtime.model import CapturedModel, Lengths

MAX_CAPTURES = 4

_Anchor: TypeAlias = tuple[torch.device, torch.dtype] | None  # where a model's weights are, by the first


class _Kept(NamedTuple):
    mode: Hashable
    captured: CapturedModel


class Follower:
    def __init__(self, recipe: Recipe, anchor: _Anchor = None) -> None:
        self.recipe, self._original = recipe, Original(recipe.example.model)
        self._device, self._anchor = recipe.device, anchor
        self._kept: list[_Kept] = []  # the latest used comes first
        self._trusted: _Kept | None = None  # that served the last call
        self._in_callers_graphs: list[CapturedModel] = []  # which read their memory for as long as they are replayed
        self._departures = Departures()
        self._reason = ""  # why the original ran the last call, if it did
        self._flags: dict[torch.device, Tensor] = {}
        self._lock = new_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels and graphs belong to a process, so a copy captures the model at its first call."""
        return Follower, (self.recipe, self._anchor)

    def __call__(self, args: Sequence[Any], lengths: Lengths) -> Any:
        mode, trusted = _mode(args, autocast_now()), self._trusted
        if is_capturing(self._device):
            return self._in_callers_graph(mode, args, lengths)
        if self._in_callers_graphs:
            self._raise_flagged()
        self._departures.served += 1
        if trusted and trusted.mode == mode:
            try:
                return trusted.captured(args, lengths, is_checked=False)
            except ChangedError:
                pass
        return self._after_a_change(mode, args, lengths)

    def current(self) -> CapturedModel | str:
        """For calls like the example, or why there is none."""
        self._raise_flagged()
        with self._lock:
            self._follow_parameters()
            example = self.recipe.example
            if autocast_now() != NO_AUTOCAST:
                example = example._replace(autocast=autocast_now())
            mode = _mode(example.args, example.autocast)
            if captured := self._matching(mode):
                return captured
            departure = self._departures.now((mode, _kinds(example.args)))
            return self._try_to_capture(mode, self.recipe._replace(example=example), departure) or departure.reason

    def refresh(self) -> None:
        """Raises if the model cannot be captured for any other reason than its state."""
        with self._lock:
            self._follow_parameters()
            self.recipe.check()
            example = self.recipe.example
            mode = _mode(example.args, example.autocast)
            self._kept, self._trusted, self._departures = [], None, Departures()
            try:
                self._keep(mode, build(self.recipe))
            except OwnTensorError as error:
                raise ValueError(
                    f"the model {str(error).removeprefix('it ')}, so one call is not like the next. "
                    "If it is in training mode, call model.eval()"
                ) from None
            except StatefulError as error:
                if self.recipe.is_part:
                    raise
                self.recipe.check_strictly([f"the whole model: {error}"])
                warnings.warn(f"snakefuse: the whole model stays in torch, because {error}", stacklevel=6)
                self._departures.snapshot = Snapshot(error.reads)
                self._departures.now((mode, _kinds(example.args))).put_off(str(error), may_keep_state=True)

    def drop_outdated(self) -> None:
        """The captures whose weights have been moved or written to, and with them their memory."""
        with self._lock:
            self._kept = [each for each in self._kept if each.captured.checks.snapshot.fingerprint.holds()]
            if self._trusted not in self._kept:
                self._trusted = None
            if (snapshot := self._departures.snapshot) and not snapshot.fingerprint.holds():
                self._departures.snapshot = None
            self._follow_parameters()

    @property
    def latest(self) -> CapturedModel | None:
        """Unchecked."""
        return self._kept[0].captured if self._kept else None

    @property
    def flag(self) -> Tensor:
        if self._device not in self._flags:
            with torch.inference_mode(False):
                self._flags[self._device] = torch.zeros((), dtype=torch.int32, device=self._device)
        return self._flags[self._device]

    def _after_a_change(self, mode: Hashable, args: Sequence[Any], lengths: Lengths) -> Any:
        check_needs_no_gradients(args)
        with self._lock:
            self._trusted = None
            if not (captured := self._matching(mode)):
                departure = self._departures.now((mode, _kinds(args)))
                if departure.is_due and departure.may_keep_state and lengths is None:
                    return self._watch_original(args, departure)
                if departure.is_due or lengths is not None:
                    captured = self._try_to_capture(mode, self._recipe_for(args), departure)
        if captured:
            return captured(args, lengths)
        if lengths is not None:
            raise RuntimeError(f"lengths= cannot be used on the model as it is now, because {departure.reason}")
        self._reason = departure.reason
        return self._original(args, departure.reason)

    def _in_callers_graph(self, mode: Hashable, args: Sequence[Any], lengths: Lengths) -> Any:
        with self._lock:
            for kept_mode, captured in self._kept:
                if kept_mode == mode and captured.checks.snapshot.holds_on_the_host():
                    if captured not in self._in_callers_graphs:
                        self._in_callers_graphs.append(captured)
                    return captured.in_callers_graph(args, lengths, self.flag)
        if lengths is not None or not self._reason:
            self.recipe.check()  # which says that nothing can be captured now
        return self._original(args, self._reason)

    def _raise_flagged(self) -> None:
        for flag in self._flags.values() if self._in_callers_graphs else ():
            raise_flagged(flag)

    def _matching(self, mode: Hashable) -> CapturedModel | None:
        for kept in self._kept:
            if kept.mode == mode and kept.captured.checks.snapshot.holds():
                self._keep(*kept)
                return kept.captured
        return None

    def _watch_original(self, args: Sequence[Any], departure: Departure) -> Any:
        """A capture would show made-up inputs to a new hook, or to a stream's state. So the original goes first."""
        result, effect = watch(self.recipe.example.model, args, lambda: self._original(args, ""))
        if effect:
            departure.put_off(effect, may_keep_state=True)
        else:
            departure.may_keep_state = False  # so the next call captures it
        return result

    def _try_to_capture(self, mode: Hashable, recipe: Recipe, departure: Departure) -> CapturedModel | None:
        recipe.check()
        self.drop_outdated()
        try:
            captured = build(recipe)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            departure.put_off(str(error), may_keep_state=isinstance(error, StatefulError))
            return None
        self._departures.note_capture(departure)
        if recipe.example.autocast == self.recipe.example.autocast:
            self.recipe = recipe
        self._device = recipe.device
        self._keep(mode, captured)
        return captured

    def _keep(self, mode: Hashable, captured: CapturedModel) -> None:
        self._trusted, self._departures.snapshot, self._reason = _Kept(mode, captured), captured.checks.snapshot, ""
        self._kept = [self._trusted, *(each for each in self._kept if each.captured is not captured)][:MAX_CAPTURES]
        self.flag  # noqa: B018 - which makes it, as a caller's graph could not

    def _recipe_for(self, args: Sequence[Any]) -> Recipe:
        """With the example's values in these arguments' dtypes, and on their devices."""
        self._follow_parameters()
        example = self.recipe.example
        pairs = zip(example.args, args, strict=True)
        like = [old.to(new) if isinstance(old, Tensor) and isinstance(new, Tensor) else old for old, new in pairs]
        return self.recipe._replace(example=example._replace(args=like, autocast=autocast_now()))

    def _follow_parameters(self) -> None:
        """The example goes where `.to()` has taken the model."""
        example, was, now = self.recipe.example, self._anchor, _anchor_of(self.recipe.example.model)
        if now and now[0].type == "meta":  # which would lose the example's values
            return
        if was and now and was != now:

            def moved(value: Tensor) -> Tensor:
                return value.to(now[0] if value.device == was[0] else None, now[1] if value.dtype == was[1] else None)

            args = [moved(each) if isinstance(each, Tensor) else each for each in example.args]
            self.recipe = self.recipe._replace(example=example._replace(args=args))
        self._anchor, self._device = now, self.recipe.device


def _mode(args: Sequence[Any], autocast: Autocast) -> Hashable:
    """The settings of torch's that a model's result depends on. Autocast also lets its inputs have any dtype."""
    return torch.get_default_dtype(), autocast, None if autocast == NO_AUTOCAST else _kinds(args)


def _kinds(args: Sequence[Any]) -> Hashable:
    return tuple((each.dtype, each.device) for each in args if isinstance(each, Tensor))


def _anchor_of(model: Any) -> _Anchor:
    root = getattr(model, "__self__", model)
    tensors = chain(root.parameters(), root.buffers()) if isinstance(root, nn.Module) else ()
    return next(((each.device, each.dtype) for each in tensors if each.is_floating_point()), None)
