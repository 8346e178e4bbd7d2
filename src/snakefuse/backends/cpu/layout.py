"""How a layer is cut into blocks, bands and products, and where those lie in the scratch memory.

Nothing here depends on the length or on the number of threads, so neither changes a result's bits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from snakefuse.backends.cpu import winograd
from snakefuse.backends.cpu.code.convolution import Geometry, Product
from snakefuse.backends.cpu.code.levels import Screening
from snakefuse.backends.cpu.code.panels import spare_floats
from snakefuse.backends.cpu.code.repair import PIECE_CHANNELS
from snakefuse.backends.cpu.launch import Scratch
from snakefuse.backends.cpu.layer import Layer
from snakefuse.backends.cpu.winograd import Scheme
from snakefuse.geometry import ceil_div, round_up

# In floats. One product's weights stay in the first-level cache, and a block's input and its band in the second.
_PRODUCT_FLOATS, _INPUT_FLOATS, _BAND_FLOATS = 6144, 2**15, 2**15
# Rows that each weight is multiplied with once it is loaded. Fewer would wait for the weights of a large layer.
_FEWEST_ROWS, _MOST_ROWS = 48, 192
# In one register. A sum's rounding error grows with its length, and Winograd's inverse magnifies that.
_LONGEST_SUM, _LONGEST_WINOGRAD_SUM = 256, 96


class Layout(NamedTuple):
    geometry: Geometry[int]
    products: list[Product[int]]
    scratch_floats: int
    depth_step: int
    # For Winograd's rows that are computed directly: how they are found, and the place of a piece of the weight.
    screening: Screening[int] | None
    piece: int


@lru_cache(maxsize=1024)
def lay_out(layer: Layer, scheme: Scheme | None) -> Layout:
    tile, lanes, phases = layer.tile, layer.machine.lanes, len(layer.phases)
    pitch = 1 if layer.channels == 1 else _pitch(layer.channels, lanes)
    if scheme:
        outputs, points, dilation = scheme.outputs, scheme.points, layer.row_step
        halo = scheme.chunks(layer.places) - 1
        span = (halo * outputs + scheme.taps - 1) * dilation + 1
    else:
        outputs, points, dilation, halo, span = 1, 0, 1, 0, layer.span

    # A plane has a row for each of Winograd's tiles. On the direct path the input's panel is the only plane.
    fitting = min(max(_INPUT_FLOATS // (pitch * (points or layer.stride)), _FEWEST_ROWS), _MOST_ROWS)
    if layer.taps > 1:  # half of that is as fast, and gives many threads enough blocks
        fitting //= 2
    # Every block gathers its halo again, so a long halo needs long blocks.
    plane_rows = _in_whole_tiles(max(fitting, span // (4 * outputs * layer.stride)), tile.rows, dilation)
    block_rows, multiplied = plane_rows * outputs, round_up(plane_rows, tile.rows)
    strips = ceil_div(layer.columns, tile.width)
    bands = ceil_div(strips, max(1, _BAND_FLOATS // (block_rows * phases * tile.width)))
    band_columns = ceil_div(strips, bands) * tile.width
    band_pitch = 1 if band_columns == 1 else _pitch(band_columns, lanes)
    plane_floats, sum_floats = _odd_lines((multiplied + halo * dilation) * pitch), _odd_lines(multiplied * tile.width)

    scratch, input_rows = Scratch(), (block_rows - 1) * layer.stride + span
    scratch.take((input_rows + lanes) * pitch)
    planes, sums = scratch.take(points * plane_floats), scratch.take(points * sum_floats)
    band = scratch.take((round_up(block_rows, tile.rows) * phases + lanes) * band_pitch)
    spare = scratch.take(spare_floats(max(input_rows, block_rows * phases, PIECE_CHANNELS)))

    depth_step = layer.row_step * pitch if layer.is_depthwise else 1
    if scheme:
        places = [
            (planes + term.point * plane_floats + term.chunk * dilation * pitch, term.point * sum_floats)
            for term in winograd.terms(scheme, layer.places)
        ]
        products = _products(layer, places, depth_step, _LONGEST_WINOGRAD_SUM)
        before = (outputs - 1) * dilation
        margin = round_up(before, lanes) + lanes
        levels, marks = scratch.take(input_rows + 2 * margin) + margin, scratch.take(1 + block_rows + lanes)
        screening = Screening(
            layer.channels, pitch, phases, dilation, span + before, before, scheme.most_ratio, levels, marks
        )
        piece = scratch.take(PIECE_CHANNELS * tile.width)
    else:
        places = [(tap.row * pitch, phase * band_pitch) for phase, taps in enumerate(layer.phases) for tap in taps]
        silent = [Product(0, phase * band_pitch, 0, 0) for phase, taps in enumerate(layer.phases) if not taps]
        products = _products(layer, places, depth_step, _LONGEST_SUM) + silent
        screening, piece = None, 0

    geometry = Geometry(
        *(layer.spec.groups, layer.channels, layer.columns, phases, layer.stride, span, block_rows, tile.width),
        band_columns=band_columns,
        strip_floats=layer.terms(scheme) * layer.depth * tile.width,
        is_depthwise=int(layer.is_depthwise),
        passes=phases if scheme else 1,
        products=len(products),
        tile_rows=outputs,
        dilation=dilation,
        halo_tiles=halo,
        pitch=pitch,
        planes=planes,
        plane_floats=plane_floats,
        sums=sums,
        sum_floats=sum_floats,
        band=band,
        band_pitch=band_pitch,
        spare=spare,
    )
    return Layout(geometry, products, scratch.floats, depth_step, screening, piece)


def _in_whole_tiles(wanted: int, tile_rows: int, dilation: int) -> int:
    """A multiple of the dilation, and of the register tile's rows as far as can be."""
    step = math.lcm(tile_rows, dilation)
    return round_up(wanted, step if step <= 2 * wanted else dilation)


def _products(layer: Layer, places: list[tuple[int, int]], depth_step: int, longest: int) -> list[Product[int]]:
    """From each weight matrix's source and target. Neighbours are joined, and then cut to a size that stays cached."""
    runs: list[Product[int]] = []
    for source, target in places:
        last = runs[-1] if runs and runs[-1].target == target else None
        if last and last.source + last.depth * depth_step == source:
            runs[-1] = last._replace(depth=last.depth + layer.depth)
        else:
            runs.append(Product(source, target, layer.depth, int(last is not None)))

    unit = layer.machine.lanes if layer.tile.kind == "narrow" else 1
    deepest = min(_PRODUCT_FLOATS // layer.tile.width, longest * unit)
    products = []
    for source, target, depth, adds in runs:
        share = round_up(ceil_div(depth, ceil_div(depth, deepest)), unit)
        for done in range(0, depth, share):
            products.append(Product(source + done * depth_step, target, min(share, depth - done), adds | (done > 0)))
    return products


def _pitch(floats: int, lanes: int) -> int:
    """`multiply` is compiled for its pitch, so there are only four to each doubling."""
    pitch = round_up(floats, max(lanes, 1 << floats.bit_length() >> 3))
    # Rows that lie a large power of two apart would compete for the same few places in the cache.
    return pitch + 16 if pitch % 256 == 0 else pitch


def _odd_lines(floats: int) -> int:
    return round_up(floats, 16) | 16
