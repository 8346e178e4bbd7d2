"""The nodes that only move values: views, slices, joins and padding."""

import operator
from itertools import accumulate

import torch
from onnx.numpy_helper import to_array

from snakefuse.frontends.filters import every
from snakefuse.frontends.onnx.site import Extent, Site, Sizes, View, rule
from snakefuse.geometry import ConvSpec, ceil_div
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Condition, Length
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.types import require

_TO_THE_END = 2**31 - 1  # or more, in a slice
_PADDINGS = {"constant": "zeros", "reflect": "reflect", "edge": "replicate"}


@rule("Identity")
def identity(site: Site) -> View:
    return site.view()


@rule("Transpose")
def transpose(site: Site) -> View:
    x = site.view()
    return x._replace(axes="".join(x.axes[each] for each in site.attributes["perm"]))


@rule("Unsqueeze")
def unsqueeze(site: Site) -> View:
    x, added = site.view(), site.setting(1, "axes")
    rank, others = len(x.axes) + len(added), iter(x.axes)
    return x._replace(axes="".join("1" if {at, at - rank} & set(added) else next(others) for at in range(rank)))


@rule("Squeeze")
def squeeze(site: Site) -> View:
    x = site.view()
    dropped = {each % len(x.axes) for each in site.setting(1, "axes")}
    require(all(x.axes[each] in "b1" for each in dropped), "it drops an axis that may be longer")
    site.region.has_one_item |= x.axes.find("b") in dropped
    return x._replace(axes="".join(axis for at, axis in enumerate(x.axes) if at not in dropped))


@rule("Reshape")
def reshape(site: Site) -> View:
    """It may only add and drop axes of size one."""
    x, wanted = site.view(), site.setting(1, "shape")
    wanted = [x.extents[at] if each == 0 else each for at, each in enumerate(wanted)]
    has_one_item = "b" in x.axes and wanted[0] == 1 and None not in wanted
    ours = [each for each in zip(x.axes, x.extents, strict=True) if each[0] not in "1" + "b" * has_one_item]
    theirs = [each for each in wanted if each != 1]
    require(len(ours) == len(theirs), "it rearranges channels or time")
    for (_, size), other in zip(ours, theirs, strict=True):
        if isinstance(size, Length) and isinstance(other, int) and -1 not in wanted:
            site.build.conditions[Condition(size - other, operator.eq)] = "it was exported for another length"
        else:
            require(other in (size, -1), "it rearranges channels or time")
    site.region.has_one_item |= has_one_item
    letters = (axis for axis, _ in ours)
    axes = "".join("1" if each == 1 else next(letters) for each in wanted)
    return x._replace(axes="b" + axes[1:] if has_one_item else axes)


@rule("ConstantOfShape")
def filled(site: Site) -> View:
    """As `zeros_like` is exported."""
    sizes, fill = site.known[site.node.input[0]], torch.tensor(to_array(site.attributes["value"]))
    assert isinstance(sizes, Sizes)
    require(fill.is_floating_point(), "it makes integers")
    views = (each for each in reversed([*site.known.values()]) if isinstance(each, View) and each.region is site.region)
    like = next(each for each in views if each.extents == sizes.extents)
    return like._replace(value=site.build.like(like.value, site.build.constant(fill)), dtype=fill.dtype)


@rule("Slice")
def slice_of(site: Site) -> View:
    x, starts, ends = site.view(), site.setting(1, "starts"), site.setting(2, "ends")
    places, steps = site.setting(3, "axes", range(len(starts))), site.setting(4, "steps", [1] * len(starts))
    value = x.value
    for place, start, end, step in zip(places, starts, ends, steps, strict=True):
        if not (start == 0 and step == 1 and isinstance(end, int) and end >= _TO_THE_END):
            require(x.axes[place] in "ct", "it cuts the batch")
            value = (_channels if x.axes[place] == "c" else _rows)(site, value, start, end, step)
    return x.on(value)


@rule("Split")
def split(site: Site) -> list[View]:
    x, count = site.view(), len(site.node.output)
    require(x.axes[site.attributes.get("axis", 0)] == "c", "only channels can be split")
    ends = [*accumulate(site.setting(1, "split", [ceil_div(x.value.channels, count)] * count))]
    return [x.on(_channels(site, x.value, *each, 1)) for each in zip([0, *ends[:-1]], ends, strict=True)]


@rule("Concat")
def concat(site: Site) -> View:
    positions, place = range(len(site.node.input)), site.attributes["axis"]
    like = next(filter(None, map(site.own, positions)))
    axes = [*like.axes]
    require(axes[place] == "c" or (axes[place] == "1" and "c" not in axes), "only channels can be joined")
    axes[place] = "c"

    def part(position: int) -> Value:
        if view := site.own(position):
            require(view.laid_out_as("".join(axes)), "its inputs' axes differ")
            return view.value
        channels = (site.shape(position) or [None] * len(axes))[place] or 0
        require(channels > 0, "it is not known how many channels it joins")
        return site.imported(position, channels, like.value.length, "".join(axes))

    return like.on(site.build.add(Concat(), *map(part, positions)), "".join(axes))


@rule("Pad")
def pad(site: Site) -> View:
    x, pads, mode = site.view(), site.setting(1, "pads"), _PADDINGS[site.attributes.get("mode", "constant")]
    (value,) = site.setting(2, "", [site.attributes.get("value", 0.0)])
    places = site.setting(3, "axes", range(len(x.axes)))
    sides = {place % len(x.axes): pads[at :: len(places)] for at, place in enumerate(places)}
    left, right = sides.pop(x.axes.index("t"), (0, 0))
    require(not any(map(any, sides.values())), "only time can be padded")
    require(isinstance(left, int) and (mode == "zeros" or min(left, right) >= 0), "it both crops and copies")
    return x.on(site.build.pad(x.value, left, x.value.length + left + right, mode, value))


def _channels(site: Site, x: Value, start: int, end: int, step: int) -> Value:
    taken = range(x.channels)[start:end:step]
    require(len(taken) > 0, "it takes no channel")
    if step == 1:
        return site.build.slice(x, taken.start, len(taken))
    picks = torch.eye(x.channels, device=site.build.device)[list(taken), :, None]
    return site.build.conv(x, picks, None, ConvSpec(), is_exact=True)


def _rows(site: Site, x: Value, start: Extent, end: Extent, step: int) -> Value:
    if isinstance(end, int):
        end = x.length if end >= _TO_THE_END else x.length + end if end < 0 else None
    require(isinstance(start, int) and start >= 0 and step > 0, "it counts from the end")
    require(end is not None and (x.length - end).bounds[0] >= 0, "it may end past the signal")
    assert isinstance(start, int)
    assert end is not None
    return every(site.build, site.build.pad(x, -start, end - start), step)
