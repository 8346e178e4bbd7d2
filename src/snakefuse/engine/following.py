"""Finds, for each call, a capture of the model as it is now. Where there can be none, the original runs.

A few captures are kept, for a model that switches back and forth. A state that no capture fits is told by how it
departs from the latest one: which attributes differ, and the types of their values. That stays the same from call to
call while a model streams by itself, so what was learnt about it is not learnt again.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snakefuse.engine.building import Recipe, build
from snakefuse.engine.calling import Original, check_needs_no_gradients
from snakefuse.engine.checks import ChangedError, raise_flagged
from snakefuse.engine.cuda_graphs import is_capturing
from snakefuse.engine.model import CapturedModel, Lengths
from snakefuse.engine.noise import CPU, Noise
from snakefuse.forks import new_lock
from snakefuse.graph.interception import intercepting
from snakefuse.graph.places import is_same
from snakefuse.graph.reads import Change, Reads
from snakefuse.graph.recorder import OwnTensorError, StatefulError
from snakefuse.graph.recording import lasting
from snakefuse.graph.snapshot import Snapshot
from snakefuse.graph.trace import NO_AUTOCAST, Autocast, autocast_now, tensors_in

MAX_CAPTURES = 4
_WORTHWHILE_CALLS = 16  # a capture that serves fewer was wasted
_MOST_WASTED = 3  # for one departure. After that a state has to last for as many calls before it is captured.
_SETTINGS = (bool, int, float, str)  # which cannot be a model's memory of its last call, as objects and code can


@dataclass
class _Departure:
    """What is known of the states that depart in one way."""

    wasted: int = 0  # captures
    patience: float = 0  # the calls for which such a state must last before it is captured
    reason: str = "it changes too often to be captured again each time"
    has_changed_itself: bool = False  # in the last call that was watched
    values: tuple[Any, ...] = ()  # at the last call
    lasted: int = 0


class _Kept(NamedTuple):
    mode: Hashable
    captured: CapturedModel


class Follower:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._original = recipe, Original(recipe.example.model)
        self._device, self._anchor = recipe.device, _anchor_of(recipe.example.model)
        self._kept: list[_Kept] = []  # the latest used comes first
        self._trusted: _Kept | None = None  # that served the last call
        self._in_callers_graphs: list[CapturedModel] = []  # which read their memory for as long as they are replayed
        self._snapshot: Snapshot | None = None  # that departures are from
        self._departures: dict[Hashable, _Departure] = defaultdict(_Departure)
        self._cause, self._served = _Departure(), 0  # of the latest capture, and the calls since
        self._flags: dict[torch.device, Tensor] = {}
        self._lock = new_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels and graphs belong to a process, so a copy captures the model at its first call."""
        self._follow_parameters()
        return Follower, (self.recipe,)

    def __call__(self, args: Sequence[Any], lengths: Lengths) -> Any:
        mode, trusted = _mode(args), self._trusted
        if is_capturing(self._device):
            return self._in_callers_graph(mode, args, lengths)
        if self._in_callers_graphs:
            self._raise_flagged()
        self._served += 1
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
            mode = _mode(self.recipe.example.args, self.recipe.example.autocast)
            if captured := self._matching(mode):
                return captured
            departure, differences = self._departure(mode, self.recipe.example.args)
            if departure.patience == math.inf:
                return departure.reason
            return self._try_to_capture(mode, self.recipe, departure, differences) or departure.reason

    def refresh(self) -> None:
        """Raises if the model cannot be captured for any other reason than its state."""
        with self._lock:
            self._follow_parameters()
            self.recipe.check()
            mode, self._kept, self._trusted = _mode(self.recipe.example.args, self.recipe.example.autocast), [], None
            self._departures.clear()
            try:
                self._keep(mode, build(self.recipe))
            except OwnTensorError as error:
                raise ValueError(
                    f"the model {str(error).removeprefix('it ')}, so one call is not like the next. "
                    "If it is in training mode, call model.eval()"
                ) from None
            except StatefulError as error:
                self.recipe.check_strictly([f"the whole model: {error}"])
                warnings.warn(f"snakefuse: the whole model stays in torch, because {error}", stacklevel=5)
                self._snapshot = Snapshot(error.reads)
                departure, _ = self._departure(mode, self.recipe.example.args)
                departure.patience, departure.reason = math.inf, str(error)

    def drop_outdated(self) -> None:
        """The captures whose weights have been moved or written to, and with them their memory."""
        with self._lock:
            self._kept = [each for each in self._kept if each.captured.checks.snapshot.fingerprint.holds()]
            if self._trusted not in self._kept:
                self._trusted = None
            if self._snapshot and not self._snapshot.fingerprint.holds():
                self._snapshot = None
            self._follow_parameters()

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
                departure, differences = self._departure(mode, args)
                if departure.lasted >= departure.patience:
                    if lengths is None and not all(isinstance(each.value, _SETTINGS) for each in differences):
                        is_answer, result = self._watch_original(args, departure)
                        if is_answer:
                            return result
                    captured = self._try_to_capture(mode, self._recipe_for(args), departure, differences)
        if captured:
            return captured(args, lengths)
        if lengths is not None:
            raise RuntimeError(f"lengths= cannot be used on the model as it is now, because {departure.reason}")
        return self._original(args, departure.reason)

    def _in_callers_graph(self, mode: Hashable, args: Sequence[Any], lengths: Lengths) -> Any:
        with self._lock:
            for kept_mode, captured in self._kept:
                if kept_mode == mode and captured.checks.snapshot.holds_on_the_host():
                    if captured not in self._in_callers_graphs:
                        self._in_callers_graphs.append(captured)
                    return captured.in_callers_graph(args, lengths, self.flag)
            departure, _ = self._departure(mode, args)
        if lengths is not None or departure.patience < math.inf:
            self.recipe.check()  # which says that nothing can be captured now
        return self._original(args, departure.reason)

    def _raise_flagged(self) -> None:
        for flag in self._flags.values() if self._in_callers_graphs else ():
            raise_flagged(flag)

    def _matching(self, mode: Hashable) -> CapturedModel | None:
        for kept in self._kept:
            if kept.mode == mode and kept.captured.checks.snapshot.holds():
                self._keep(*kept)
                return kept.captured
        return None

    def _departure(self, mode: Hashable, args: Sequence[Any]) -> tuple[_Departure, list[Change]]:
        differences = self._snapshot.differences() if self._snapshot else []
        key = frozenset(
            (id(place.holder), name if isinstance(name, str) else None, getattr(value, "__code__", type(value)))
            for place, name, value in differences
        )
        departure = self._departures[mode, _kinds(args), key]
        if departure.patience < math.inf:
            versions = self._snapshot.fingerprint.versions() if self._snapshot else []
            values = (
                *(each.value if isinstance(each.value, _SETTINGS) else id(each.value) for each in differences),
                *versions,
            )
            departure.lasted = departure.lasted + 1 if is_same(values, departure.values) else 0
            departure.values = values
        return departure, differences

    def _watch_original(self, args: Sequence[Any], departure: _Departure) -> tuple[bool, Any]:
        """A capture would show made-up inputs to a new hook, or to a stream's state. So the original goes first.

        If that changes the model, its result is the call's. Otherwise it is as if it had not run.
        """
        reads, marks = Reads(), Noise([tensors_in([*args])[0].device, CPU]).mark()
        reads.note_call(self.recipe.example.model, args)
        with intercepting(reads):
            result = self._original(args, "")
        changes = lasting(reads.changes())
        if not changes:
            departure.has_changed_itself = False
            for rewind in marks:
                rewind()
            return False, None
        if departure.has_changed_itself:  # once may be a cache
            departure.patience, departure.reason = math.inf, f"it changes `{changes[0].name}` on every call"
        departure.has_changed_itself = True
        return True, result

    def _try_to_capture(
        self, mode: Hashable, recipe: Recipe, departure: _Departure, differences: Sequence[Change]
    ) -> CapturedModel | None:
        recipe.check()
        self.drop_outdated()
        try:
            captured = build(recipe)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            is_for_good = isinstance(error, StatefulError) and differences
            departure.patience = math.inf if is_for_good else max(_WORTHWHILE_CALLS, 2 * departure.patience)
            departure.reason, departure.lasted = str(error), 0
            return None

        self._cause.wasted = 0 if self._served >= _WORTHWHILE_CALLS else self._cause.wasted + 1
        departure.patience = _WORTHWHILE_CALLS if departure.wasted + 1 >= _MOST_WASTED else 0
        self._cause, self._served = departure, 0
        if recipe.example.autocast == self.recipe.example.autocast:
            self.recipe = recipe
        self._device = recipe.device
        self._keep(mode, captured)
        return captured

    def _keep(self, mode: Hashable, captured: CapturedModel) -> None:
        self._trusted, self._snapshot = _Kept(mode, captured), captured.checks.snapshot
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
        if was and now and was != now:

            def moved(value: Tensor) -> Tensor:
                return value.to(now[0] if value.device == was[0] else None, now[1] if value.dtype == was[1] else None)

            args = [moved(each) if isinstance(each, Tensor) else each for each in example.args]
            self.recipe = self.recipe._replace(example=example._replace(args=args))
        self._anchor, self._device = now, self.recipe.device


def _mode(args: Sequence[Any], autocast: Autocast | None = None) -> Hashable:
    """The settings of torch's that a model's result depends on. Autocast also lets its inputs have any dtype."""
    autocast = autocast or autocast_now()
    return torch.get_default_dtype(), autocast, None if autocast == NO_AUTOCAST else _kinds(args)


def _kinds(args: Sequence[Any]) -> Hashable:
    return tuple((each.dtype, each.device) for each in args if isinstance(each, Tensor))


def _anchor_of(model: Any) -> tuple[torch.device, torch.dtype] | None:
    """Where its weights are, by the first."""
    root = getattr(model, "__self__", model)
    tensors = chain(root.parameters(), root.buffers()) if isinstance(root, nn.Module) else ()
    return next(((each.device, each.dtype) for each in tensors if each.is_floating_point()), None)
