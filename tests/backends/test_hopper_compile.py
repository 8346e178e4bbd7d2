"""Every kernel that the heuristic may pick compiles without spills. ptxas would not fail on them, and they cost 10×."""

import re
import subprocess
from functools import cache, partial
from pathlib import Path

import pytest
from harness import IS_EXHAUSTIVE, needs_nvrtc
from layers import gated_problem, problems, unit_problem

from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda import nvrtc, relayout
from snakefuse.backends.hopper import HopperBackend, registers, source, tiles
from snakefuse.backends.hopper.variant import variant_of

pytestmark = needs_nvrtc

NO_SPILLS = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
compiled = cache(partial(nvrtc.compile_now, target="sm_90a"))  # some layers take the same kernel


def tightest_part(variant):
    """If the estimate of a program's registers is too low, this spills first."""

    def spare(part):
        operands = registers.octets_ahead(variant, part) * variant.epilogue.operand_registers
        return registers.register_split(variant, part).consumer - part.registers - variant.epilogue_registers - operands

    return min((part for part in tiles.PARTS if registers.register_split(variant, part)), key=spare)


def configurations():
    for channels in (192, 96):  # chunks of 64 and of 32
        for name, problem in problems(channels).items():
            if HopperBackend().declines(problem) is None and (
                channels == 192 or name in ("snake", "prologue", "matmul")
            ):
                variant = variant_of(lower(relayout.with_adjacent_channels(problem)), weight_is_snapshot=False)
                has_every_part = IS_EXHAUSTIVE or (channels, name) == (192, "snake")
                for part in tiles.PARTS if has_every_part else [tightest_part(variant)]:
                    if registers.register_split(variant, part):
                        yield pytest.param(variant, part, id=f"{name}-{channels}-{part.columns}x{part.blocks}")
    variant = variant_of(lower(gated_problem()._replace(is_step=True)), weight_is_snapshot=True)
    for part in tiles.PARTS if IS_EXHAUSTIVE else [tightest_part(variant)]:
        if registers.register_split(variant, part):
            yield pytest.param(variant, part, id=f"gated-{part.columns}x{part.blocks}")
    for part in tiles.PARTS:
        variant = variant_of(lower(unit_problem(part.columns)), weight_is_snapshot=True)
        if registers.register_split(variant, part):
            yield pytest.param(variant, part, id=f"unit-{part.columns}x{part.blocks}")


@pytest.mark.parametrize(("variant", "part"), list(configurations()))
def test_no_spills(variant, part):
    log = compiled(source.conv_source(variant, part)).log
    assert NO_SPILLS in log
    assert not re.search("warning|serialized|ignored", log)
    # setmaxnreg waits forever for registers that the block was not launched with.
    split, producers = registers.register_split(variant, part), variant.producer_warpgroups
    at_launch = int(re.search(r"Used (\d+) registers", log)[1])
    for consumers in range(2, split.warpgroups + 1):
        assert consumers * split.consumer + producers * split.producer <= (consumers + producers) * at_launch


@pytest.mark.parametrize("name", ["snake", "residual, ragged", "matmul", "unit"])
def test_the_main_loop_keeps_its_addresses_in_uniform_registers(name, tmp_path):
    """A harmless change to the control flow around it can make ptxas move them there before every multiply."""
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    problem = unit_problem(96) if name == "unit" else problems(96)[name]
    cubin = tmp_path / "conv.cubin"
    cubin.write_bytes(compiled(source.conv_source(variant_of(lower(problem), True), tiles.Part(96, 2))).code)
    listing = subprocess.check_output([tool, "-sass", cubin], text=True, env={"PATH": str(Path(tool).parent)})
    assert "R2UR" not in listing[listing.index("HGMMA") : listing.index("gsb0, 0x0")]
