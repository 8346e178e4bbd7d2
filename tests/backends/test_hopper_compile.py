"""Every kernel that the heuristic may pick compiles without spills. ptxas would not fail on them, and they cost 10×."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from harness import IS_EXHAUSTIVE, problem_of
from layers import problems, unit_problem

import snakefuse as sf
from snakefuse.backends.contraction import lower
from snakefuse.backends.hopper import HopperBackend, antialias, registers, source, tiles
from snakefuse.backends.hopper.variant import variant_of

nvrtc = pytest.importorskip("snakefuse.backends.hopper.nvrtc")
relayout = pytest.importorskip("snakefuse.backends.hopper.relayout")

NO_SPILLS = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
compiled = cache(nvrtc.compile_now)  # some layers take the same kernel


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_anti_aliased_activation_has_no_spills(dtype):
    x, (alpha, gain, shift) = torch.empty(2, 99, 96, dtype=dtype).mT, torch.empty(3, 96, 1)
    problem = problem_of(lambda: sf.antialias(x, lambda v: v + gain * torch.sin(v * alpha + shift) ** 2))
    problem = problem._replace(is_ragged=True)
    assert antialias.obstacle(problem) is None
    assert NO_SPILLS in nvrtc.compile_now(antialias.launch_of(problem, 132).source).log


@pytest.mark.parametrize("name", ["snake", "residual, ragged", "matmul", "unit"])
def test_the_main_loop_keeps_its_addresses_in_uniform_registers(name, tmp_path):
    """A harmless change to the control flow around it can make ptxas move them there before every multiply."""
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    problem = unit_problem(96) if name == "unit" else problems(96)[name]
    cubin = tmp_path / "conv.cubin"
    cubin.write_bytes(compiled(source.conv_source(variant_of(lower(problem), True), tiles.Part(96, 2))).cubin)
    listing = subprocess.check_output([tool, "-sass", cubin], text=True, env={"PATH": str(Path(tool).parent)})
    assert "R2UR" not in listing[listing.index("HGMMA") : listing.index("gsb0, 0x0")]


def test_the_helper_kernels_compile():
    helpers = [source.transpose_source(dtype) for dtype in (torch.bool, torch.half, torch.float, torch.int64)]
    helpers += [source.pack_source(lower(problems()["snake"]), chunk) for chunk in (32, 64)]
    for helper in helpers:
        assert NO_SPILLS in nvrtc.compile_now(helper).log
