"""Turns each call of a trace into nodes of a graph, where a rule knows it. The rest are left for torch."""

import operator
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch import sizes
from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.facts import checked_fact, holds_when_long
from snakefuse.frontends.torch.regions import RECOGNISERS
from snakefuse.frontends.torch.regions.region import Region
from snakefuse.frontends.torch.rounding import SizeArithmetic
from snakefuse.frontends.torch.rules import apply_rule
from snakefuse.frontends.torch.rules.codes import CODE_DTYPES
from snakefuse.frontends.torch.trace import Call, Ref, branch_key, calls_on_values, expect, filled, leaves, pick
from snakefuse.frontends.torch.views import Complex, Stacked, View, Zeros, axes_of
from snakefuse.ir.graph import Value
from snakefuse.ir.length import FRAMES, ONE, Condition, Length
from snakefuse.ir.ops.sources import Input
from snakefuse.ir.types import Type, UnsupportedError
from snakefuse.passes.fold import Builder

_REAL = (torch.float16, torch.bfloat16, torch.float32, torch.bool)
_CONCATENATIONS = ("cat", "concat", "concatenate")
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
    build: Builder  # with the weights, and the conditions on the input's length


class _Foreign(NamedTuple):
    """Stands for a value that only torch has."""

    reason: str


def lower(capture: Capture) -> Lowered:
    return _Lowering(capture).run()


class _Lowering:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._build = Builder(capture.arguments.device)
        self._result = Lowered({}, {}, {}, set(), {}, {}, set(), self._build)
        self._arithmetic = SizeArithmetic()
        self._values: dict[int, Any] = {}  # a View, a constant, a number or a _Foreign
        self._lengths: dict[int, Length] = {}  # of each tensor's time axis, where it is known
        self._on_values = calls_on_values(capture.trace.calls, len(capture.arguments.each))
        self._regions: dict[int, int] = {}  # the telltale call of each call that is in a region with no end so far

    def run(self) -> Lowered:
        for index, argument in enumerate(self._capture.arguments.each):
            if index in self._capture.seen:
                self._values[index] = self._imported(index, [argument.length or FRAMES])
        for index, call in self._capture.trace.calls.items():
            self._build.label, conditions = call.scope, len(self._build.conditions)
            try:
                args, kwargs = filled(call.args, self._values), filled(call.kwargs, self._values)
                value = self._end_of_region(index, call) or self._lower(index, call, args, kwargs)
            except UnsupportedError as error:
                self._result.reasons[index] = str(error)
                while len(self._build.conditions) > conditions:  # of a rule that gave up halfway
                    self._build.conditions.popitem()
                value = self._imported(index, [*self._likely_lengths(call), FRAMES])
            self._values[index] = value
        self._build.roundings.extend(self._arithmetic.rounding())
        numbers, calls = self._result.numbers, self._capture.trace.calls
        made = (
            index
            for index in numbers.keys() - self._result.checked_sizes
            if calls[index].refs[0] not in self._on_values
        )
        self._result.checked_sizes.update([index for index in made if holds_when_long(self._capture, numbers, index)])
        return self._result

    def _end_of_region(self, index: int, call: Call) -> View | None:
        """Its result, if with this call an operator is complete that takes many to write: see regions/."""
        earlier = (self._regions[ref] for ref in call.refs if ref in self._regions)
        core = index if call.name in RECOGNISERS and not call.is_random else max(earlier, default=None)
        if core is None or index not in self._on_values or index > core + _LONGEST_REGION:
            return None
        self._regions[index], result = core, self._result
        try:
            self._axes(index)
        except (UnsupportedError, KeyError):  # it is no signal yet
            return None
        region = Region(self._capture, result.views, result.numbers, self._on_values, set(), core, index)
        try:
            self._build.label = region.call(core).scope
            if not (value := RECOGNISERS[region.call(core).name](self._build, region)):
                return None
            view = self._viewed(index, value)
            result.checked_sizes.update(region.checked_sizes)
        except (UnsupportedError, RuntimeError, TypeError, ValueError, LookupError) as error:
            # Like a rule, a recogniser counts on the usual types and shapes.
            reason = str(error) if isinstance(error, UnsupportedError) else "there is no kernel for it in this form"
            view = None
            result.reasons.update({core: reason} if core < index else {})
        finally:
            self._build.label = call.scope
        self._regions = {each: its_core for each, its_core in self._regions.items() if its_core != core}
        return view

    def _lower(self, index: int, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, seen = leaves((args, kwargs)), self._capture.seen.get(index)
        if call.opaque:
            raise UnsupportedError(call.opaque)
        if call.function is expect:
            return self._expect(index, call, *args)
        if call.function is Tensor.size:
            self._result.numbers[index] = self._size(call.args[0].index, args[1])
            return self._result.numbers[index]
        if call.function is Tensor.dim and isinstance(args[0], View):
            self._result.numbers[index] = len(args[0].axes)
            return self._result.numbers[index]
        if call.function is pick and isinstance(args[0], list):
            return self._viewed(index, args[0][args[1]])
        if call.is_random:
            raise UnsupportedError("it may draw random numbers")
        if not any(
            isinstance(each, (View, Stacked, _Foreign, Length, Condition)) or each is sizes.BATCH for each in given
        ):
            return call.run(self._values)  # it depends only on sizes that never change
        if seen is None or seen.shapes == [()] * len(seen.shapes):
            number = sizes.evaluate(call.name, args, kwargs, seen and seen.dtype)
            if seen and isinstance(number, (int, float)):
                number = torch.tensor(number, dtype=seen.dtype, device=seen.device)
            if number is not None:
                if not any(each is sizes.BATCH for each in given):
                    self._arithmetic.add(index, call, ChainMap({index: number}, self._values))
                return number

        if call.name in _CONCATENATIONS and type(call.args[0]) in (list, tuple):
            args = ([self._zeros(each) or value for each, value in zip(call.args[0], args[0], strict=True)], *args[1:])
            given = leaves((args, kwargs))
        for each in given:
            if isinstance(each, _Foreign):
                raise UnsupportedError(each.reason)
        result = apply_rule(self._build, call, args, kwargs, seen, self._capture.sizes)
        if isinstance(result, Stacked):
            self._result.reasons[index], self._lengths[index] = "it has two axes of channels", result.parts[0].length
            return result
        if (
            seen
            and seen.dtype in CODE_DTYPES
            and not any(getattr(each, "dtype", None) in CODE_DTYPES for each in given if isinstance(each, View))
        ):
            raise UnsupportedError(f"it works on {seen.dtype}")
        return result if isinstance(result, list) else self._viewed(index, result)

    def _zeros(self, joined: Any) -> Zeros | None:
        """If this argument of a call is zeros that were made to the batch's size."""
        call = self._capture.trace.calls.get(joined.index) if isinstance(joined, Ref) else None
        if call is None or call.name not in ("zeros", "new_zeros"):
            return None
        is_fixed = not any(isinstance(self._values[ref], (Length, _Foreign, View)) for ref in call.refs)
        return Zeros(self._capture.seen[joined.index].shapes[0]) if is_fixed else None

    def _viewed(self, index: int, value: Value | Complex) -> View:
        """Checks a rule's result against what the call really returned."""
        seen = self._capture.seen[index]
        axes, signal = self._axes(index), value if isinstance(value, Value) else value.real
        if seen.dtype.is_complex == isinstance(value, Value):
            raise UnsupportedError("it takes or gives complex numbers")
        for shape, size in zip(seen.shapes, self._capture.sizes, strict=True):
            extents = dict(zip(axes, shape, strict=True))
            if (extents.get("c", 1), extents.get("t", 1)) != (signal.channels, signal.length.at(size.frames)):
                raise UnsupportedError("it rearranges channels or time")
        self._lengths[index] = signal.length
        view = self._result.views[index] = View(value, axes, seen)
        return view

    def _axes(self, index: int) -> str:
        seen = self._capture.seen[index]
        if seen.dtype not in (*_REAL, *CODE_DTYPES, torch.complex64, torch.complex32):
            raise UnsupportedError(f"it works on {seen.dtype}")
        if seen.device != self._build.device:
            raise UnsupportedError(f"it works on another device, {seen.device}")
        return axes_of(seen, self._capture.sizes)

    def _imported(self, index: int, known: list[Length]) -> View | _Foreign:
        seen = self._capture.seen.get(index)
        if seen is None:
            return _Foreign(self._result.reasons[index])
        columns = zip(*seen.shapes, strict=False)
        if length := next((fit for column in columns for fit in self._fits(column, known)), None):
            self._lengths[index] = length
        try:
            axes = self._axes(index)
            if seen.dtype.is_complex:
                raise UnsupportedError("it takes complex numbers from torch")
            if seen.dtype in CODE_DTYPES and index in self._capture.trace.calls:  # only an argument's are checked
                raise UnsupportedError(f"it works on {seen.dtype}")
            if "t" in axes and not length:
                raise UnsupportedError("its input's length does not follow from the model's")
        except UnsupportedError as error:
            return _Foreign(str(error))
        channels = seen.shapes[0][axes.index("c")] if "c" in axes else 1
        signal = self._build.add(Input(index, Type(torch.float32, channels, length if "t" in axes and length else ONE)))
        view = self._result.views[index] = View(signal, axes, seen)
        return view

    def _fits(self, counts: tuple[int, ...], known: list[Length]) -> Iterator[Length]:
        """Whole multiples of a known length, plus a constant. It is a guess, so it is checked on every call."""
        for length in known:
            base = [length.at(size.frames) for size in self._capture.sizes]
            if len(set(base)) == len(base):
                factor = (counts[1] - counts[0]) // (base[1] - base[0])
                offsets = {count - factor * each for count, each in zip(counts, base, strict=True)}
                if factor > 0 and len(offsets) == 1:
                    yield length * factor + offsets.pop()

    def _likely_lengths(self, call: Call) -> Iterator[Length]:
        """Its arguments' lengths, and those in steps of any number that it was given, as pooling and STFTs have."""
        call = self._capture.trace.calls[call.refs[0]] if call.function is pick else call
        lengths = [self._lengths[ref] for ref in call.refs if ref in self._lengths]
        yield from lengths
        numbers = sorted({each for each in leaves((call.args, call.kwargs)) if type(each) is int and 1 < each <= 4096})
        for length, step in product(lengths[:1], numbers):
            with suppress(ArithmeticError):
                yield from ((length - window) // step for window in (0, 1, *numbers))

    def _size(self, index: int, axis: Any) -> Any:
        shapes = self._capture.seen[index].shapes
        if isinstance(axis, int) and len({len(shape) for shape in shapes}) == 1:
            counts, length = [shape[axis] for shape in shapes], self._lengths.get(index)
            if len(set(counts)) == 1:
                return counts[0]
            if counts == [size.batch for size in self._capture.sizes]:
                return sizes.BATCH
            if length and counts == [length.at(size.frames) for size in self._capture.sizes]:
                return length
        raise UnsupportedError("it depends on a size that only torch knows")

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
        if isinstance(value, Condition):
            condition = value._replace(expected=expected)
            self._build.conditions.setdefault(condition, f"the code at {where} goes another way")
            is_certain = condition.is_met_when_long
        else:
            is_certain = isinstance(value, (int, float))
        if isinstance(value, (Condition, int, float)):
            self._result.settled.add(index)
        if not is_certain:
            self._result.forks[index] = where
