"""Records one call of a model, with what it leaves behind, and puts the model back as it was.

A call may change the model in three ways. It may store a value that it does not read, which becomes an effect of the
trace. It may fill a cache, which shows itself as one by changing neither the result nor itself in a second call. Or it
may keep state, and then no trace can stand for it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.bytecode import keeping_symbols
from snakefuse.frontends.torch.interception import intercepting
from snakefuse.frontends.torch.places import MISSING, Entries, Place
from snakefuse.frontends.torch.reads import Change, Reads, reachable
from snakefuse.frontends.torch.recorder import WHOLE_MODEL, Recorder, StatefulError, UnrecordableError
from snakefuse.frontends.torch.results import LEAVES, flatten
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.symbols import Symbol, plain
from snakefuse.frontends.torch.trace import Answers, Autocast, Effect, Trace, calls_on_values, expect, leaves
from snakefuse.ir.length import Size


class ResultError(TypeError):
    """The model returns something that cannot be rebuilt."""


class Recording(NamedTuple):
    trace: Trace
    modules: dict[int, nn.Module | None]  # that made each call
    reads: Reads
    guards: set[int]  # see Recorder
    keeps_symbols: bool  # see bytecode.keeping_symbols
    touched: set[tuple[Place, Any]]  # what it changed, but for constant tensors such as weight norm's hook stores

    def undo(self) -> None:
        """Also where later runs have done the same, and what opaque modules have done."""
        self.reads.generators.rewind()
        for change in self.reads.changes():
            is_ours = (change.place, change.key) in self.touched or self.reads.has_only_opaque_users(change)
            if is_ours and not change.is_tally:
                change.undo()


class _Run(NamedTuple):
    recording: Recording
    values: list[Any]  # that it returned
    changes: list[Change]  # to what it had read
    dependent: dict[int, bool]  # by their places in that list, those that follow from the input: True if its values
    printing: Exception | None
    unwrapping: list[FunctionType]  # see Recorder


def record(
    model: Callable[..., Any],
    arguments: Arguments,
    sizes: Sequence[Size],
    opaque: Mapping[Hashable, str],
    autocast: Autocast,
    answers: Answers,
) -> Recording:
    """At the first size. A module of an `opaque` kind is recorded as one call. Caches of constants are left filled."""

    def run(kinds: Mapping[Hashable, str], is_longer: bool = False) -> _Run:
        with autocast.entered(), Sandbox():
            return _run(model, arguments.resized(sizes[-is_longer]), kinds, answers)

    first = run(opaque)
    first.recording.undo()
    if first.unwrapping:
        with suppress(UnrecordableError), keeping_symbols(first.unwrapping):
            again = run(opaque)
            again.recording.undo()
            keeps_symbols = any({"int", "len"}.intersection(each.__code__.co_names) for each in first.unwrapping)
            return _settled(again, run, opaque)._replace(keeps_symbols=keeps_symbols)
    return _settled(first, run, opaque)


def _settled(first: _Run, run: Callable[..., _Run], opaque: Mapping[Hashable, str]) -> Recording:
    """The first run's recording, or if that changed the model, one for which the changes are accounted for."""
    if first.printing:  # a warning may come just once
        first = run(opaque)
        first.recording.undo()
        if first.printing:
            raise first.printing
    if not first.changes:
        return first.recording
    reads = first.recording.reads
    calls = first.recording.trace.calls.values()
    has_plain_values = any(call.function is expect and type(call.args[1]) is not bool for call in calls)
    are_constants = not (first.dependent or has_plain_values) and not any(map(reads.is_for_opaque_calls, first.changes))
    try:
        for place in (place for place, is_on_values in first.dependent.items() if is_on_values):
            raise StatefulError(f"it keeps values of one call in `{first.changes[place].name}`")
        run_whole = partial(run, {WHOLE_MODEL: "it is being checked"})
        _check_caches(run_whole, keeps_them=are_constants)
        of_sizes = (first.changes[place] for place in first.dependent)
        if names := {each.name for each in of_sizes if not any(isinstance(key, Symbol) for key in leaves(each.key))}:
            _check_follows_the_size(run_whole, names)
    except StatefulError as error:
        for tally in (each for each in first.changes if each.is_tally):  # which may be that state
            tally.undo()
        error.reads = reads
        raise
    final = run(opaque) if are_constants else first
    final.recording.undo()
    for place, change in enumerate(final.changes):
        # The trace does for itself what a cache of sizes would spare it, and an opaque module reads its own.
        is_live = place in final.dependent or final.recording.reads.is_for_opaque_calls(change)
        if is_live and type(change.place) is Entries:  # a cache, which will gain other keys
            change.place.watched = set()
        elif is_live or change.is_tally:
            change.place.ignored.add(change.key)
        elif change.is_repeat:
            change.place.recomputed.add(change.key)
    return final.recording


def lasting(changes: Sequence[Change]) -> list[Change]:
    """Those that a later call could tell."""
    return [each for each in changes if each.place.is_watched(each.key) and not (each.is_tally or each.is_repeat)]


def _check_caches(run: Callable[[], _Run], keeps_them: bool) -> None:
    filling, is_cache = run(), False
    try:
        again = run()
        changes = lasting(again.changes)
        again.recording.undo()
        if changes:
            raise StatefulError(f"it changes `{changes[0].name}` on every call")
        is_cache = len(filling.values) == len(again.values) and all(map(_is_close, filling.values, again.values))
        if not is_cache:
            raise StatefulError("its first call is not like its second")
    finally:
        caches = {(each.place, each.key) for each in filling.changes if is_cache and keeps_them}
        _undo(filling.recording.reads, caches)


def _check_follows_the_size(run: Callable[..., _Run], names: set[str]) -> None:
    """What is kept of one input's size is a cache only if a longer input renews it, or would have kept the same."""

    def kept_by(one: _Run) -> dict[str, list[Any]]:
        changes = (each for each in one.changes if each.name in names)
        return {each.name: [getattr(leaf, "shape", leaf) for leaf in leaves(each.value)] for each in changes}

    filling = run()
    try:
        later = run(is_longer=True)
        later.recording.undo()
    finally:
        filling.recording.undo()
    fresh = run(is_longer=True)
    fresh.recording.undo()
    for name, value in kept_by(filling).items():
        if name not in kept_by(later) and value != kept_by(fresh).get(name):
            raise StatefulError(f"it keeps the size of its first input in `{name}`")


def _run(model: Callable[..., Any], args: Sequence[Any], opaque: Mapping[Hashable, str], answers: Answers) -> _Run:
    reads = Reads()
    reads.note_call(model, args)
    recorder = Recorder(model, args, opaque, reads, answers)
    try:
        with intercepting(reads, recorder):
            results, structure = flatten(recorder.run())
        for each in results:
            if not isinstance(each, LEAVES):
                kind = type(each).__name__
                raise ResultError(f"it returns a {kind}, not tensors in tuples, lists, dicts or plain objects")
        changes = reads.changes()
        effects, kept = _effects(recorder, reads, changes, args)
        trace = Trace(dict(recorder.calls), recorder.referenced(results), structure, effects)
    except BaseException as error:
        _undo(reads, set())
        if isinstance(error, StatefulError):
            error.reads = reads
        raise

    touched = {(each.place, each.key) for each in changes} - kept | {
        (each.place, each.key) for each in effects if each.place
    }
    changes = [each for each in changes if each.place.is_watched(each.key)]
    on_values = calls_on_values(trace.calls, len(args))
    dependent = {
        place: any(ref is None or ref.index in on_values for ref in map(recorder.ref_of, found))
        for place, change in enumerate(changes)
        if not reads.is_for_opaque_calls(change)
        and (found := [*filter(recorder.depends_on_input, reachable((change.key, change.value)))])
    }
    recording = Recording(trace, recorder.modules, reads, recorder.guards, False, touched)
    functions = (each for each in reads.followed.values() if isinstance(each, FunctionType))
    unwrapping = [each for each in functions if each.__code__ in recorder.unwrapping] if recorder.unwrapping else []
    return _Run(recording, list(map(plain, results)), changes, dependent, recorder.printing, unwrapping)


def _effects(
    recorder: Recorder, reads: Reads, changes: Sequence[Change], args: Sequence[Any]
) -> tuple[list[Effect], set[tuple[Place, Any]]]:
    """Also the constant tensors that it stored, which need no storing again."""
    stores = {(each.place, each.key): each for each in changes}
    for use in reads.modules.values():  # a store need not have changed anything
        for place, name in ((place, name) for place in use.places for name in use.written if name in place.holder):
            stores[place, name] = Change(place, name, place.holder[name])

    effects, kept = [], set()
    for store in stores.values():
        if store.place.is_watched(store.key) or reads.is_for_opaque_calls(store):
            continue
        contents = reachable(store.value)
        dependent = {id(each) for each in contents if recorder.depends_on_input(each)}
        if store.value is MISSING or dependent - set(map(id, leaves(store.value))):
            raise StatefulError(f"it stores in `{store.name}` what a trace cannot")
        if dependent or not any(isinstance(each, Tensor) for each in contents):
            effects.append(Effect(store.place, store.key, recorder.referenced(store.value)))
        else:
            kept.add((store.place, store.key))

    # The first tensor is the signal, which a leading in-place activation would spoil. Another may be a cache.
    tensors = [(index, each) for index, each in enumerate(args) if isinstance(each, Tensor)]
    written = [(index, each) for index, each in tensors[1:] if recorder.storages.count_writes(each)]
    return effects + [Effect(None, index, recorder.referenced(each)) for index, each in written], kept


def _undo(reads: Reads, kept: set[tuple[Place, Any]]) -> None:
    reads.generators.rewind()
    for change in reads.changes():
        if (change.place, change.key) not in kept and not change.is_tally:
            change.undo()


def _is_close(first: Any, second: Any) -> bool:
    """cuDNN need not give the same bits twice."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    if not first.is_floating_point() or first.shape != second.shape or not first.numel():
        return torch.equal(first, second)
    tolerance = 8 * torch.finfo(first.dtype).eps * first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
