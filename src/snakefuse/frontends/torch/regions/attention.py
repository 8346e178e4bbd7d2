"""Self-attention, through `scaled_dot_product_attention` or as two products around a softmax."""

from collections.abc import Sequence
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch.excerpts import frames_for
from snakefuse.frontends.torch.regions.masks import Mask, as_bias, read_mask
from snakefuse.frontends.torch.regions.region import Region, as_tensor, noise
from snakefuse.frontends.torch.regions.rotary import find_rotary, is_sinusoidal
from snakefuse.frontends.torch.trace import Ref, filled, refs_in
from snakefuse.frontends.torch.views import axes_of
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Condition, Length, Size
from snakefuse.ir.ops.attention import UNBOUNDED, Attention
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder

_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_MASKING = ("masked_fill", "where")
_TURNING = ("arange", "cos", "sin", "polar", "ones_like", "outer", "einsum", "matmul", "new_empty")
_CHECKED_ROWS = 150  # at least: enough for rotary positions that are slightly off to show
_PROBE_ELEMENTS = 2**21


class _Core(NamedTuple):
    """The calls that make the queries, the keys and the values, each (batch, heads, time, width).

    Or time may be two axes, of blocks and of their rows. Then each block attends only to itself.
    """

    heads: Sequence[int]
    mixed: int  # the call that gives the heads' results
    scores: int | None = None  # if it is written by hand, the first product, whose keys come transposed


def recognise(build: Builder, region: Region) -> Value | None:
    if not (core := _core_of(region)):
        return None
    sources = [region.source_of(each) for each in core.heads]
    signals = [region.views[each].signal for each in sources]
    length, axes = signals[0].length, axes_of(region.capture.seen[region.end], region.capture.sizes)
    require(length.slope > 0 and all(each.length == length for each in signals), "it attends to another signal")

    block = _block_of(region, core)
    (queries, next_queries), (keys, _), (values, _) = (
        _linear_maps(region, head, source, block, is_transposed=head == core.heads[1] and core.scores is not None)
        for head, source in zip(core.heads, sources, strict=True)
    )
    (heads, width, _), rotary = queries.shape, find_rotary(queries[0], next_queries[0])
    require(keys.shape[:2] == values.shape[:2] and keys.shape[1] == width, "its keys and values differ in shape")
    if rotary:
        queries, keys = queries[:, rotary.order], keys[:, rotary.order]
    keys, values = _without_repeats(keys, values)
    scale, mask = (_sdpa_settings if core.scores is None else _written_settings)(region, core, length, heads, width)
    if block > 1:
        require((mask.past, mask.future, mask.block) == (UNBOUNDED, UNBOUNDED, 1), "its blocks have a mask")
        mask = Mask(0, 0, mask.slopes, block)
    extras = rotary is not None, mask.slopes is not None, mask.block
    op = Attention(heads, len(keys), width, scale, mask.past, mask.future, *extras)
    maps = [each.flatten(0, 1) for each in (queries, keys, values)]
    operands = [each for each in (rotary and rotary.frequencies, mask.slopes) if each is not None]

    whole = region.excerpt([region.end], sources, also=(region.call(region.core).name, "matmul", *_MASKING))
    region.require_no_thresholds(region.excerpt([region.end], [core.mixed]), ())
    cuts = whole.whole_numbers(["__getitem__", "narrow"])  # as of a cache that keeps the latest keys
    for table in whole.sliced_tables:
        require(is_sinusoidal(table), "its table of positions is not rotary throughout")
    require(max(cuts, default=0) <= 1024, "it cuts its keys too far out to check")
    size = Size(2, frames_for(length, max(_CHECKED_ROWS, max(cuts, default=0) + 9), block))
    given = {each: noise(2, region.views[each].signal.channels, length.at(size.frames), seed=each) for each in sources}
    packed = torch.cat([matrix @ given[source] for matrix, source in zip(maps, sources, strict=True)], 1)
    require(heads % len(keys) == 0, "its keys do not serve equal groups of heads")
    region.check(whole, size, given, as_tensor(op.compose(packed, operands)[0], axes))
    if block > 1:
        build.conditions.setdefault(Condition(length % block, eq), f"it is no whole number of blocks of {block} rows")
    columns = [build.column("positions", each.to(build.device)) for each in operands]
    return build.add(op, _projected(build, signals, maps), *columns)


def _core_of(region: Region) -> _Core | None:
    """None if the values have not come in yet."""
    call = region.call(region.core)
    if call.name != "softmax":
        given = dict(zip(_SDPA_PARAMETERS, call.args, strict=False)) | call.kwargs
        core = _Core(refs_in([given["query"], given["key"], given["value"]]), region.core)
    else:
        scores, mixed = _last_product(region, region.core), _last_product(region, region.end)
        require(scores is not None, "there is no kernel for it")
        if scores is None or mixed is None or mixed == scores:
            return None
        core = _Core([*region.call(scores).refs, *region.call(mixed).refs[1:]], mixed, scores)
    ranks = {len(region.shape(each)) for each in core.heads}
    require(len(core.heads) == 3 and ranks in ({4}, {5} if core.scores is None else {4}), "its heads are no axis")
    return core


def _block_of(region: Region, core: _Core) -> int:
    blocks = {shape[3] if len(shape) == 5 else 1 for shape in region.capture.seen[core.heads[0]].shapes}
    require(len(blocks) == 1, "its blocks grow with the input")
    return blocks.pop()


def _last_product(region: Region, index: int) -> int | None:
    """On the way to this call, which takes one tensor at each step."""
    while region.call(index).name.strip("_") != "matmul":
        earlier = [ref for ref in region.call(index).refs if ref in region.on_values]
        if len(earlier) != 1 or earlier[0] not in region.capture.trace.calls:
            return None
        (index,) = earlier
    return index


def _linear_maps(region: Region, heads: int, source: int, block: int, is_transposed: bool) -> Sequence[Tensor]:
    """(heads, width, channels), from the source's row 0 to that of the heads, and the same for row 1."""
    view = region.views[source]
    require("b" in view.axes, "it has no batch to probe it with")
    channels, frames = view.signal.channels, frames_for(view.signal.length, 2, block)
    rows = view.signal.length.at(frames)
    impulses = torch.eye(channels, device="cpu")[:, :, None].expand(-1, -1, rows)  # one to an item
    excerpt = region.excerpt([heads], [source])
    region.require_no_thresholds(excerpt, _TURNING)
    maps = []
    for some in impulses.split(max(2, _PROBE_ELEMENTS // (channels * rows))):
        found = excerpt(Size(len(some), frames), {source: as_tensor(some, view.axes)})[heads]
        found = (found.mT if is_transposed else found).flatten(2, -2)
        require((len(found), found.shape[2]) == (len(some), rows), "its axes are not batch, heads, time and width")
        maps.append(found[:, :, :2].clone())
    return torch.cat(maps).permute(2, 1, 3, 0).unbind()


def _without_repeats(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Models repeat grouped keys for each head that they serve."""
    both = torch.cat([keys, values], 2)
    groups = (group for group in range(len(keys), 0, -1) if len(keys) % group == 0)
    group = next(each for each in groups if torch.equal(both[::each].repeat_interleave(each, 0), both))
    return keys[::group], values[::group]


def _sdpa_settings(region: Region, core: _Core, length: Length, heads: int, width: int) -> tuple[float, Mask]:
    call = region.call(region.core)
    given = dict(zip(_SDPA_PARAMETERS, call.args, strict=False)) | call.kwargs
    settings = [given.get("attn_mask"), given.get("is_causal", False), given.get("scale")]
    require(not isinstance(settings[0], Tensor), "its mask is the same at every length")
    excerpt = region.excerpt(refs_in(settings))

    def settings_at(rows: int) -> tuple[Any, ...]:
        frames = frames_for(length, rows, _block_of(region, core))
        return *filled(settings, excerpt(Size(1, frames))), length.at(frames)

    def bias_at(rows: int) -> Tensor:
        mask, is_causal, _, rows = settings_at(rows)
        return as_bias(mask, is_causal, rows)

    scale = settings_at(2)[2]
    return width**-0.5 if scale is None else float(scale), read_mask(bias_at, excerpt.whole_numbers(), heads)


def _written_settings(region: Region, core: _Core, length: Length, heads: int, width: int) -> tuple[float, Mask]:
    """From what becomes of a product of 0, and of 1, on its way to the softmax."""
    logits, scores = region.call(region.core).args[0], core.scores
    assert isinstance(logits, Ref)
    assert scores is not None
    excerpt = region.excerpt([logits.index], [scores], also=_MASKING)

    def logits_at(rows: int, score: float = 0.0) -> Tensor:
        frames = frames_for(length, rows)
        products = torch.full((1, heads, length.at(frames), length.at(frames)), score, device="cpu")
        found: Tensor = excerpt(Size(1, frames), {scores: products})[logits.index]
        return found

    scale = (logits_at(2, 1.0) - logits_at(2))[0, 0, 0, 0].item()

    def bias_at(rows: int) -> Tensor:
        bias = logits_at(rows)
        scales = (logits_at(rows, 1.0) - bias).diagonal(dim1=2, dim2=3)
        require(bool(((scales - scale).abs() <= 1e-3 * abs(scale)).all()), "its scale changes from row to row")
        return bias

    return scale, read_mask(bias_at, excerpt.whole_numbers(), heads)


def _projected(build: Builder, signals: Sequence[Value], maps: Sequence[Tensor]) -> Value:
    """The maps of the signals, side by side. Where those are linear layers of one input, that is one product."""
    layers = [_as_linear(build, each) for each in signals]
    if any(x != layers[0][0] for x, _ in layers):
        parts = (
            build.conv(each, matrix[:, :, None].to(build.device), None, ConvSpec())
            for each, matrix in zip(signals, maps, strict=True)
        )
        return build.add(Concat(), *parts)
    # In float64, which no TF32 switch reaches.
    affine = torch.cat(
        [matrix.to(layer).to_sparse() @ layer for matrix, (_, layer) in zip(maps, layers, strict=True)]
    ).float()
    return build.conv(layers[0][0], affine[:, :-1, None], affine[:, -1] if affine[:, -1].any() else None, ConvSpec())


def _as_linear(build: Builder, signal: Value) -> tuple[Value, Tensor]:
    """An input, and the float64 matrix that makes the signal from that. Its last column is the bias."""
    if isinstance(op := signal.op, ChannelSlice):
        x, whole = _as_linear(build, signal.inputs[0])
        return x, whole[op.start : op.start + op.channels]
    if (
        isinstance(op, Conv)
        and op.spec == ConvSpec()
        and signal.inputs[1].type.shape[2] == 1
        and signal.length == signal.inputs[0].length
    ):
        weight, *bias = (build.tensor_of(each).reshape(signal.channels, -1).double() for each in signal.inputs[1:])
        return signal.inputs[0], torch.cat([weight, *(bias or [weight.new_zeros(len(weight), 1)])], 1)
    return signal, torch.eye(signal.channels, signal.channels + 1, dtype=torch.float64, device=build.device)
