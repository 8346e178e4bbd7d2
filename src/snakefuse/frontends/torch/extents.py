"""What is known of the sizes of a trace's tensors, whether they are signals or not."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.sizes import Items
from snakefuse.frontends.torch.trace import Call, leaves, pick
from snakefuse.ir.length import FRAMES, ONE, Length
from snakefuse.ir.types import UnsupportedError


class Extents:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.lengths: dict[int, Length] = {}  # of each tensor's time axis, by the call's index

    def size(self, index: int, axis: Any) -> int | Items | Length:
        shapes, sizes = self._capture.seen[index].shapes, self._capture.sizes
        if isinstance(axis, int) and len({len(shape) for shape in shapes}) == 1:
            counts, length = [shape[axis] for shape in shapes], self.lengths.get(index)
            if len(set(counts)) == 1:
                return counts[0]
            folds = counts[0] // sizes[0].batch
            if counts == [size.batch * folds for size in sizes]:
                return Items(ONE * folds)
            if length and counts == [length.at(size.frames) for size in sizes]:
                return length
            if length and counts == [size.batch * length.at(size.frames) for size in sizes]:
                return Items(length)
        raise UnsupportedError("it depends on a size that only torch knows")

    def guess(self, index: int, known: Iterable[Length]) -> Length | None:
        """A whole multiple of a known length, plus a constant. Unless it is certain, it is checked on every call."""
        columns = [each for each in zip(*self._capture.seen[index].shapes, strict=False) if len(set(each)) > 1]
        fits = (fit for each in (known if columns else ()) for column in columns for fit in self._fit(column, each))
        if length := next(fits, None):
            self.lengths[index] = length
        return length

    def likely(self, call: Call, values: Mapping[int, Any]) -> Iterator[Length]:
        """Its arguments' lengths, and those in steps of any number that it was given, as pooling and STFTs have."""
        call = self._capture.trace.calls[call.refs[0]] if call.function is pick else call
        lengths = [each for ref in call.refs if isinstance(each := self.lengths.get(ref, values[ref]), Length)]
        yield from lengths
        numbers = sorted({each for each in leaves((call.args, call.kwargs)) if type(each) is int and 1 < each <= 4096})
        for length, step in product(lengths[:1], numbers):
            with suppress(ArithmeticError):
                yield from ((length - window) // step for window in (0, 1, *numbers))
        yield FRAMES

    def _fit(self, counts: tuple[int, ...], length: Length) -> Iterator[Length]:
        base = [length.at(size.frames) for size in self._capture.sizes]
        if len(set(base)) == len(base):
            factor = (counts[1] - counts[0]) // (base[1] - base[0])
            offsets = {count - factor * each for count, each in zip(counts, base, strict=True)}
            if factor > 0 and len(offsets) == 1:
                yield length * factor + offsets.pop()
