"""`tensor[key] = value`, for a run of channels, for the first row, and for a run of rows in a tensor of one number."""

from typing import Any

import torch

from snakefuse.frontends.torch.rules.layout import cuts_of, first_row_mask
from snakefuse.frontends.torch.rules.table import operand
from snakefuse.frontends.torch.views import Fill, View
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder


def assign(build: Builder, axes: str, target: View | Fill, key: Any, value: Any) -> Value:
    """`axes` are the target's."""
    cuts = cuts_of(axes, key)
    edited = [(axis, cut) for axis, cut, _ in cuts if axis != "1" and cut != slice(0, None)]
    require(len(edited) <= 1 and "r" not in axes and target.seen.dtype.is_floating_point, "it edits several axes")
    if isinstance(value, (View, torch.Tensor)):
        kept = "".join(axis for axis, _, stays in cuts if stays)
        given = value.axes if isinstance(value, View) else "".join("c1"[size == 1] for size in value.shape)
        lined_up = zip(given[::-1], kept[::-1].ljust(len(given), "1"), strict=False)
        require(all(ours in (theirs, "1") for ours, theirs in lined_up), "the value's axes are not the target's")
    new, (axis, cut) = operand(build, value), edited[0] if edited else ("c", slice(0, None))
    require(
        axis != "b" and all(type(each) in (int, type(None)) for each in (cut.start, cut.stop)), "it edits the batch"
    )
    require(cut.step is None, "it takes steps")

    channels = target.seen.shapes[0][axes.index("c")] if "c" in axes else 1
    if axis == "t" and isinstance(target, Fill):
        require(cut.start >= 0 and (cut.stop or 0) <= 0, "it ends at a time that the signal may not reach")
        return build.pad(new, cut.start, new.length + cut.start - (cut.stop or 0), "zeros", target.number)
    if isinstance(target, View) and axis == "t":
        require(cut == slice(0, 1), "of a signal's rows, only the first can be replaced")
        return build.apply("where", first_row_mask(build, target.signal), new, target.signal)

    old, place = operand(build, target), range(channels)[cut]
    if new.channels == 1 or len(place) == channels:
        is_new = torch.zeros(channels, device=build.device)
        is_new[cut] = 1
        return build.apply("where", build.column("mask", is_new), new, old)
    old = build.apply(
        "where", build.column("mask", torch.zeros(channels, device=build.device)), build.slice(new, 0, 1), old
    )
    before, after = (range(place.start), range(place.stop, channels))
    sides = [[build.slice(old, each.start, len(each))] if each else [] for each in (before, after)]
    return build.add(Concat(), *sides[0], build.like(build.slice(old, 0, 1), new), *sides[1])
