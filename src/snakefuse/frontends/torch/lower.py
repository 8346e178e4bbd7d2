"""Turns each call of a trace into nodes of a graph, where a rule or a region knows it. The rest are left for torch."""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch import sizes
from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.extents import Extents
from snakefuse.frontends.torch.facts import checked_fact, holds_when_long
from snakefuse.frontends.torch.fills import fill_of
from snakefuse.frontends.torch.regions import RECOGNISERS, rearrangement
from snakefuse.frontends.torch.regions.region import Region
from snakefuse.frontends.torch.rounding import SizeArithmetic
from snakefuse.frontends.torch.rules import apply_rule
from snakefuse.frontends.torch.rules.codes import CODE_DTYPES
from snakefuse.frontends.torch.symbols import from_numpy
from snakefuse.frontends.torch.trace import (
    DRAWS,
    Call,
    OtherPathError,
    branch_key,
    calls_on_values,
    expect,
    filled,
    leaves,
    mapped,
    pick,
)
from snakefuse.frontends.torch.views import Fill, Shown, Stacked, View, axes_of, first_signal, view_of
from snakefuse.ir.graph import Value
from snakefuse.ir.length import FRAMES, ONE, Condition, Length, Rounding
from snakefuse.ir.ops.lookup import LARGEST_CODE
from snakefuse.ir.ops.sources import Input
from snakefuse.ir.types import Type, UnsupportedError, require
from snakefuse.passes.fold import Builder

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.bool, *CODE_DTYPES, torch.complex64, torch.complex32)
_SEARCHES = ("argmax", "argmin")
_LONGEST_REGION = 64  # calls after its telltale one


class Lowered(NamedTuple):
    """Each by the call's index."""

    views: dict[int, View]
    numbers: dict[int, Any]  # see sizes.evaluate
    reasons: dict[int, str]  # why a call has no view of its own
    settled: set[int]  # the expectations that became conditions, or always hold
    forks: dict[int, str]  # those that even long inputs may not meet, and where they are
    branches: dict[int, sizes.Branch]  # those that are settled only if all their paths are alike: see paths.py
    checked_sizes: set[int]  # sizes of tensors that are no signals, which probes have shown to be right
    certain: set[int]  # torch's tensors whose shapes are no guess
    build: Builder  # with the weights, and the conditions on the input's length


class _Foreign(NamedTuple):
    """Stands for a value that only torch has."""

    reason: str


def lower(capture: Capture, takes_spectra: bool = False) -> Lowered:
    return _Lowering(capture, takes_spectra).run()


class _Lowering:
    def __init__(self, capture: Capture, takes_spectra: bool) -> None:
        self._capture = capture
        self._build = Builder(capture.arguments.device, takes_spectra)
        self._result = Lowered({}, {}, {}, set(), {}, {}, set(), set(), self._build)
        self._arithmetic, self._extents = SizeArithmetic(), Extents(capture)
        self._values: dict[int, Any] = {}  # a View, a constant, a number or a _Foreign
        self._fills: dict[int, Fill] = {}  # what some of those are as well
        self._on_values = calls_on_values(capture.trace.calls, len(capture.arguments.each))
        self._regions: dict[int, int] = {}  # the telltale call of each call that is in a region with no end so far

    def run(self) -> Lowered:
        for index, argument in enumerate(self._capture.arguments.each):
            if index in self._capture.seen:
                value = self._values[index] = self._imported(index, [argument.length or FRAMES])
                if (
                    isinstance(value, View)
                    and value.dtype in CODE_DTYPES
                    and argument.example.abs().max() > LARGEST_CODE
                ):
                    self._build.magnitudes[value.signal] = math.inf
        for index, call in self._capture.trace.calls.items():
            self._build.label = call.scope
            try:
                self._values[index] = self._end_of_region(index, call) or self._first_that_works(index, call)
            except UnsupportedError as error:
                self._result.reasons[index] = str(error)
                self._values[index] = self._imported(index, self._extents.likely(call, self._values))
            self._note_what_it_holds(index, call)
        self._build.roundings.extend(self._arithmetic.rounding())
        numbers, calls = self._result.numbers, self._capture.trace.calls
        made = (
            index
            for index in numbers.keys() - self._result.checked_sizes
            if calls[index].refs[0] not in self._on_values
        )
        self._result.checked_sizes.update([index for index in made if holds_when_long(self._capture, numbers, index)])
        return self._result

    def _first_that_works(self, index: int, call: Call) -> Any:
        """Of a rule on the values of its Fills, a rule on its tensors, and a rearrangement. It raises as the second."""
        ways: list[Callable[[], Any]] = [partial(self._lower, index, call, self._values)]
        if is_filled := any(ref in self._fills for ref in call.refs):
            ways.insert(0, partial(self._lower, index, call, ChainMap(self._fills, self._values)))
        if call.name.strip("_") in rearrangement.MOVES and index in self._on_values and index in self._capture.seen:
            ways.append(partial(self._recognised, rearrangement.recognise, index, index))
        failures, conditions = [], len(self._build.conditions)
        for way in ways:
            try:
                return way()
            except UnsupportedError as error:
                failures.append(error)
                while len(self._build.conditions) > conditions:  # of one that gave up halfway
                    self._build.conditions.popitem()
        raise failures[is_filled]

    def _note_what_it_holds(self, index: int, call: Call) -> None:
        seen, value = self._capture.seen.get(index), self._values[index]
        if seen is None or call.opaque:
            return
        given = [self._values[ref] for ref in call.refs]
        first = given[0] if given and isinstance(given[0], View) else None
        if isinstance(value, View) and first and self._build.first_rows.get(first_signal(value.value)) == first.value:
            self._fills[index] = Fill(first, seen, is_timed=False)
        elif isinstance(value, (View, _Foreign)) and (fill := fill_of(call, seen, ChainMap(self._fills, self._values))):
            self._fills[index] = fill
        if index not in self._result.reasons:
            return

        sums_time = call.name == "cumsum" and first and _sums_time(first, *call.args[1:], **call.kwargs)
        if sums_time and first and isinstance(value, View):
            self._build.running_sums[value.signal] = first.signal
        cuts_batch = call.name == "__getitem__" and first and first.axes[0] == "b" and call.args[1] == slice(1)
        is_made = call.name in DRAWS or index in self._fills
        if (sums_time or cuts_batch or is_made) and not any(isinstance(each, _Foreign) for each in given):
            self._result.certain.add(index)

    def _end_of_region(self, index: int, call: Call) -> View | None:
        """Its result, if with this call an operator is complete that takes many to write: see regions/."""
        earlier = (self._regions[ref] for ref in call.refs if ref in self._regions)
        core = index if call.name in RECOGNISERS and not call.is_random else max(earlier, default=None)
        if core is None or index not in self._on_values or index > core + _LONGEST_REGION:
            return None
        self._regions[index] = core
        try:
            self._axes(index)
        except (UnsupportedError, KeyError):  # it is no signal yet
            return None
        try:
            if not (view := self._recognised(RECOGNISERS[self._capture.trace.calls[core].name], core, index)):
                return None
        except UnsupportedError as error:
            view = None
            self._result.reasons.update({core: str(error)} if core < index else {})
        self._regions = {each: its_core for each, its_core in self._regions.items() if its_core != core}
        return view

    def _recognised(self, recognise: Callable[[Builder, Region], Shown | None], core: int, end: int) -> View | None:
        region = Region(self._capture, self._result.views, self._result.numbers, self._on_values, set(), core, end)
        try:
            self._build.label = region.call(core).scope
            value = recognise(self._build, region)
        except (RuntimeError, TypeError, ValueError, LookupError, OtherPathError) as error:
            # Like a rule, a recogniser counts on the usual types and shapes.
            raise UnsupportedError("there is no kernel for it in this form") from error
        finally:
            self._build.label = region.call(end).scope
        view = self._viewed(end, value) if value else None
        self._result.checked_sizes.update(region.checked_sizes)
        return view

    def _lower(self, index: int, call: Call, values: Mapping[int, Any]) -> Any:
        args, kwargs = mapped(from_numpy, filled((call.args, call.kwargs), values))
        given, seen = leaves((args, kwargs)), self._capture.seen.get(index)
        require(not call.opaque, call.opaque)
        if call.function is expect:
            return self._expect(index, call, *args)
        if call.function is Tensor.size:
            self._result.numbers[index] = self._extents.size(call.args[0].index, args[1])
            return self._result.numbers[index]
        if call.function is Tensor.dim and isinstance(args[0], View):
            self._result.numbers[index] = len(args[0].axes)
            return self._result.numbers[index]
        if call.function is pick and isinstance(args[0], list):
            picked = args[0][args[1]] if args[1] < len(args[0]) else None
            require(picked is not None, "this one of its results has no kernel")
            return self._viewed(index, picked)  # type: ignore[arg-type]
        require(not call.is_random, "it may draw random numbers")
        if not any(isinstance(each, (View, Fill, Stacked, _Foreign, Length, Condition, sizes.Items)) for each in given):
            return call.run(values)  # it depends only on sizes that never change
        if seen is None or seen.shapes == [()] * len(seen.shapes):
            number = sizes.evaluate(call.name, args, kwargs, seen and seen.dtype)
            if seen and isinstance(number, (int, float)):
                number = torch.tensor(number, dtype=seen.dtype, device=seen.device)
            if number is not None:
                if not any(isinstance(each, sizes.Items) for each in given):
                    self._arithmetic.add(index, call, ChainMap({index: number}, self._values))
                return number

        for each in given:
            if isinstance(each, _Foreign):
                raise UnsupportedError(each.reason)
        result = apply_rule(self._build, call, args, kwargs, seen, self._capture.sizes)
        if call.name in ("expand", "repeat") and isinstance(result, Value) and not result.type.is_timed:
            result = self._over_time(result, given)
        if isinstance(result, Stacked):
            self._result.reasons[index] = "it has two axes of channels"
            self._extents.lengths[index] = result.parts[0].length
            return result
        if seen and seen.dtype in CODE_DTYPES and call.name not in _SEARCHES:
            require(any(each.dtype in CODE_DTYPES for each in given if isinstance(each, View)), "it makes integers")
        return result if isinstance(result, list) else self._viewed(index, result)

    def _over_time(self, vector: Value, given: list[Any]) -> Value:
        """At the length among these, if any. Only a signal can give a kernel a length, so the latest does."""
        lengths = [each for each in given if isinstance(each, Length)]
        signals = (first_signal(view.value) for view in reversed(self._result.views.values()))
        timed = next((each for each in signals if each.type.is_timed and each.length in lengths), None)
        return self._build.like(self._build.slice(timed, 0, 1), vector) if timed else vector

    def _viewed(self, index: int, value: Shown) -> View:
        self._check_kind(index)
        view = self._result.views[index] = view_of(value, self._capture.seen[index], self._capture.sizes)
        self._extents.lengths[index] = first_signal(value).length
        return view

    def _check_kind(self, index: int) -> None:
        seen = self._capture.seen[index]
        require(seen.dtype in _DTYPES, f"it works on {seen.dtype}")
        require(seen.device == self._build.device, f"it works on another device, {seen.device}")

    def _axes(self, index: int) -> str:
        self._check_kind(index)
        return axes_of(self._capture.seen[index], self._capture.sizes)

    def _imported(self, index: int, known: Iterable[Length]) -> View | _Foreign:
        seen = self._capture.seen.get(index)
        if seen is None:
            return _Foreign(self._result.reasons[index])
        length = self._extents.guess(index, known)
        try:
            axes = self._axes(index)
            require(not seen.dtype.is_complex, "it takes complex numbers from torch")
            is_argument = index not in self._capture.trace.calls  # only an argument's codes are checked
            require(seen.dtype not in CODE_DTYPES or is_argument, f"it works on {seen.dtype}")
            require("t" not in axes or length is not None, "its input's length does not follow from the model's")
        except UnsupportedError as error:
            return _Foreign(str(error))
        channels = seen.shapes[0][axes.index("c")] if "c" in axes else 1
        signal = self._build.add(Input(index, Type(torch.float32, channels, length if "t" in axes and length else ONE)))
        view = self._result.views[index] = View(signal, axes, seen)
        return view

    def _expect(self, index: int, call: Call, value: Any, expected: Any, where: str) -> None:
        (subject,), compared = call.refs, value.condition if isinstance(value, sizes.OnBatch) else value
        if index in self._capture.branches and isinstance(compared, Condition) and compared.amount.slope:
            key = branch_key(self._capture.trace.calls[subject], where)
            self._result.branches[index] = sizes.Branch(
                key, where, compared._replace(expected=expected), compared is not value
            )
            self._result.settled.add(index)
            return
        is_fact = isinstance(value, _Foreign) and subject not in self._on_values and index not in self._capture.branches
        if is_fact and (fact := checked_fact(self._capture, self._result.numbers, subject, expected, where)):
            self._build.roundings.append(fact)
            self._result.settled.add(index)
            return
        if isinstance(value, Length):
            value, expected = Condition(value - expected, operator.eq), True
        is_certain = isinstance(value, (int, float))
        if isinstance(value, Condition):
            condition, reason = value._replace(expected=expected), f"the code at {where} goes another way"
            is_certain = condition.is_met_when_long or index in self._capture.guards
            if is_certain and condition.amount.slope and not condition.is_met_when_long:
                # A longest input, past which the model raises. A stream, which has no such limit, need not meet it.
                self._build.roundings.append(Rounding(condition.is_met, reason))
            else:
                self._build.conditions.setdefault(condition, reason)
        if isinstance(value, (Condition, int, float)):
            self._result.settled.add(index)
        if not is_certain:
            self._result.forks[index] = where


def _sums_time(x: View, dim: Any = None, **options: Any) -> bool:
    is_plain = x.exported == x.value and x.dtype.is_floating_point and not options
    return is_plain and isinstance(dim, int) and x.axes[dim] == "t"
