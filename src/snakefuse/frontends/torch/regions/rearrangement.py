"""Calls that only move values about, through tensors that are no signals: channels shuffled into time or out of it,
reordered, interleaved, or folded into the batch.

They are run on a signal whose values number its places, which shows where each one ends up.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import chain, groupby
from operator import eq

import torch
from torch import Tensor

from snakefuse.frontends.torch.excerpts import Excerpt, frames_for
from snakefuse.frontends.torch.regions.region import Region, as_signal, as_tensor, noise
from snakefuse.frontends.torch.views import Folded, axes_of
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Condition, Size
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder

MOVES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose"}
MOVES |= {"permute", "movedim", "swapaxes", "mT", "contiguous", "clone", "detach", "expand", "repeat", "tile", "flip"}
MOVES |= {"getitem", "narrow", "select", "split", "chunk", "unbind", "pick", "cat", "concat", "stack", "index_select"}
_MOST_FOLDS = 8  # each has launches of its own
_MOST_SLICES = 8  # to join; more are one product
_FURTHEST_CUT = 4096


def recognise(build: Builder, region: Region) -> Value | Folded:
    sources = region.sources_of(region.end, through=MOVES)
    views = [region.views[each] for each in sources]
    parts = [view.value.parts if isinstance(view.value, Folded) else [view.signal] for view in views]
    signals, widths = [*chain(*parts)], [sum(part.channels for part in each) for each in parts]
    length, capture = signals[0].length, region.capture
    require(all(each.length == length for each in signals), "it joins signals of different lengths")
    require(length.slope > 0 and not any("r" in each.axes for each in views), "it has no time axis")

    seen, size = capture.seen[region.end], capture.sizes[0]
    batches = [each.batch for each in capture.sizes]
    columns = [list(each) for each in zip(*seen.shapes, strict=False) if len(set(each)) > 1]
    folds = next((n for n in range(1, _MOST_FOLDS + 1) if [n * each for each in batches] in columns), 1)
    axes = axes_of(seen, capture.sizes, folds)
    require("t" in axes, "its result has no time axis")
    rate = Fraction(seen.shapes[0][axes.index("t")], length.at(size.frames))
    up, down = rate.as_integer_ratio()
    require(min(up, down) == 1, "it rearranges channels or time")

    excerpt = region.excerpt([region.end], sources, also=MOVES)
    region.require_no_thresholds(excerpt, {*MOVES, "zeros", "new_zeros"})

    def by_source(joined: Tensor) -> dict[int, Tensor]:
        return dict(zip(sources, joined.split(widths, 1), strict=True))

    # Place 0 stands for a zero. The others count the channels of each of `down` rows.
    channels, small = sum(widths), Size(size.batch, frames_for(length, 2 * down, down))
    numbered = 1 + torch.arange(down * channels, dtype=torch.float32, device="cpu").view(down, channels).T
    numbered = numbered.repeat(small.batch, 1, length.at(small.frames) // down)
    found = excerpt(small, region.tensors(by_source(numbered)))[region.end]
    is_interleaved = torch.equal(*as_signal(found, axes, folds, True)[[0, -1]])
    places = as_signal(found, axes, folds, is_interleaved)[0, :, :up].long()
    require(int(places.min()) >= 0 and int(places.max()) <= down * channels, "it joins a constant")

    for checked in _sizes_to_check(excerpt, region, small, down, signals[0]):
        given = noise(checked.batch, channels, length.at(checked.frames))
        blocks = torch.nn.functional.pad(given.unflatten(2, (-1, down)).permute(0, 2, 3, 1).flatten(2), (1, 0))
        expected = as_tensor(blocks[:, :, places].transpose(1, 2).flatten(2), axes, folds, is_interleaved)
        region.check(excerpt, checked, by_source(given), expected)
    if down > 1:
        build.conditions.setdefault(Condition(length % down, eq), f"it is no whole number of blocks of {down} rows")
    results = [_gathered(build, signals, each, down) for each in places.chunk(folds)]
    return Folded(results, is_interleaved) if folds > 1 else results[0]


def _sizes_to_check(excerpt: Excerpt, region: Region, small: Size, down: int, signal: Value) -> list[Size]:
    """Longer, and with more items, than any constant at which it may cut."""
    cut = max(excerpt.whole_numbers(["__getitem__", "narrow", "split", "index_select"]), default=0)
    require(cut <= _FURTHEST_CUT and not excerpt.sliced_tables, "it cuts too far out to check")
    longer = Size(small.batch, frames_for(signal.length, cut + 3 * down + 5, down))
    return [longer, small._replace(batch=cut + 3)] if region.capture.arguments.is_batched else [longer]


def _gathered(build: Builder, signals: Sequence[Value], places: Tensor, down: int) -> Value:
    """`places` is (channels, up): where each of a block's results comes from."""
    (channels, up), flat = places.shape, places.flatten().tolist()
    if up == down == 1 and 0 not in flat:
        origins = [(signal, channel) for signal in signals for channel in range(signal.channels)]
        picked = enumerate(origins[place - 1] for place in flat)
        runs = [[*run] for _, run in groupby(picked, lambda each: (each[1][0], each[1][1] - each[0]))]
        if len(runs) <= _MOST_SLICES:
            slices = [build.slice(run[0][1][0], run[0][1][1], len(run)) for run in runs]
            return build.add(Concat(), *slices) if len(slices) > 1 else slices[0]

    x = build.add(Concat(), *signals) if len(signals) > 1 else signals[0]
    ones = torch.nn.functional.one_hot(places, 1 + down * x.channels)[..., 1:].unflatten(2, (down, -1))
    weight = ones.flatten(1, 2).mT.float()  # (channels, x's channels, taps)
    common = math.gcd(channels, x.channels)
    for groups in (each for each in range(common, 0, -1) if common % each == 0):
        blocks = weight.unflatten(1, (groups, -1)).unflatten(0, (groups, -1)).diagonal(dim1=0, dim2=2).movedim(-1, 0)
        if blocks.sum() == weight.sum():
            break
    weight = (blocks.transpose(1, 2) if up > 1 else blocks).flatten(0, 1).to(build.device)
    return build.conv(x, weight, None, ConvSpec(up * down, groups=groups, transposed=up > 1), is_exact=True)
