"""Every tile that the heuristic may pick compiles without spills. ptxas would not fail on them, and they cost 10×."""

import re

import pytest
from layers import problems

from snakefuse.backends.contraction import lower
from snakefuse.backends.hopper import HopperBackend, plan, source, tiles
from snakefuse.backends.hopper.variant import variant_of

nvrtc = pytest.importorskip("snakefuse.backends.hopper.nvrtc")


def configurations():
    for channels in (192, 96):  # chunks of 64 and of 32
        for name, problem in problems(channels).items():
            if HopperBackend().declines(problem) is None and (channels == 192 or name in ("snake", "prologue", "matmul")):
                variant = variant_of(lower(problem), weight_is_snapshot=False)
                for tile in tiles.TILES:
                    if plan.fits_registers(variant, tile):
                        yield pytest.param(variant, tile, id=f"{name}-{channels}-{'x'.join(map(str, tile))}")


@pytest.mark.parametrize(("variant", "tile"), list(configurations()))
def test_no_spills(variant, tile):
    log = nvrtc.compile_now("conv.cu", source.conv_headers(variant, tile)).log
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert not re.search("warning|serialized|ignored", log)
    # setmaxnreg waits forever for registers that the block was not launched with.
    gathers = variant.gather is not None
    consumer, producer = tile.registers(gathers)
    claimed = 128 * tile.warpgroups * consumer + (tile.threads(gathers) - 128 * tile.warpgroups) * producer
    assert int(re.search(r"Used (\d+) registers", log)[1]) * tile.threads(gathers) >= claimed
