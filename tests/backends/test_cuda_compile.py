"""The portable kernels compile for each architecture, without spills. Unless all is asked for, those take turns."""

import re
from itertools import count

import pytest
import torch
from harness import FLOAT, HALF, IS_EXHAUSTIVE, needs_nvrtc
from layers import audio_problems, gated_problem, last_problem, problems, unit_problem

from snakefuse.backends import cuda
from snakefuse.backends.cuda import alarms, conv, nvrtc, relayout, steps
from snakefuse.backends.cuda.gpu import Chip
from snakefuse.backends.cuda.units import ResidualUnit

pytestmark = needs_nvrtc

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
NO_SPILLS = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
LAYERS = problems() | audio_problems() | {f"unit of {each}": unit_problem(each) for each in (64, 96)}
LAYERS["gated"] = gated_problem()
LAYERS["last"] = last_problem()
LAYERS = {
    name: each
    for name, each in LAYERS.items()
    if isinstance(each.operation, ResidualUnit) or not cuda.CudaBackend().declines(each)
}
OTHERS = {
    "step": steps.step_sources(2, HALF),
    "alarms": [*map(alarms.alarm_source, (FLOAT, torch.int32, torch.int64), range(3))],
    "transpose": [*map(relayout.transpose_source, (torch.bool, HALF, FLOAT, torch.int64))],
}


def sources(name, architecture):
    chip, problem = Chip(architecture, 68), LAYERS.get(name)
    if problem and isinstance(problem.operation, ResidualUnit) and not conv.is_worth_fusing(problem, chip):
        pytest.skip("its shared memory holds no such unit")
    return OTHERS.get(name) or cuda.sources_of(problem, chip)


def cases():
    turn = count()
    for name in [*LAYERS, *OTHERS]:
        takes_all = IS_EXHAUSTIVE or name == "snake"
        yield from ((name, each) for each in (ARCHITECTURES if takes_all else [ARCHITECTURES[next(turn) % 7]]))


@pytest.mark.parametrize(("name", "architecture"), list(cases()))
def test_no_spills(name, architecture):
    found = sources(name, architecture)
    tiles = [each for each in found if each.kernel == "conv"]
    spared = [] if IS_EXHAUSTIVE else sorted(tiles, key=accumulators)[:-1]  # the largest tile spills first
    for source in (each for each in found if each not in spared):
        log = nvrtc.compile_now(source, f"sm_{architecture}").log
        assert NO_SPILLS in log, source.config
        assert "warning" not in log


def accumulators(source):
    rows, columns = (int(re.search(rf"{name} = (\d+)", source.config)[1]) for name in ("kBlocks", "kColumns"))
    return rows * columns


@pytest.mark.parametrize("name", ["attention", "attention, step", "attention, float32 step", "window", "step"])
def test_no_negation_feeds_a_maximum_of_three(name):
    """From sm_90 on, ptxas 13.0 makes one instruction of max(c, max(-a, -b)) on integers, and drops a negation."""
    for source in sources(name, 90):
        ptx = nvrtc.compile_now(source, "compute_90").code.decode()
        negated = set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))
        extremes = re.findall(r"(max|min)\.s32\s+(%r\d+), (\S+), (\S+);", ptx)
        inner = {(kind, result) for kind, result, *pair in extremes if negated.issuperset(pair)}
        assert not [each for each in extremes if inner & {(each[0], each[2]), (each[0], each[3])}]
