import json
from pathlib import Path

import pytest
from harness import IS_EXHAUSTIVE, run_python, slow
from layers import audio_problems, problems

pytest.importorskip("triton")
from snakefuse.backends.triton.audio.kernel import make_audio_plan
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.plan import make_plan

SCRIPT = Path(__file__).with_name("cross_compile.py")


def cross_compile(*arguments, cache):
    result = run_python(
        SCRIPT, *arguments, TRITON_INTERPRET=None, SNAKEFUSE_CACHE_DIR=cache, TRITON_CACHE_DIR="/dev/null/x"
    )
    assert result.returncode == 0, result.stderr
    return {report.pop("case"): report for report in map(json.loads, result.stdout.splitlines())}


GPUS = ["sm_86", "sm_90", "sm_120", "gfx942", "gfx1100"]
ON_TENSOR_CORES = ["snake", "bfloat16", "transposed", "matmul", "prologue", "attention"]
WITH_WIDE_LOADS = ["snake alone", "snake alone, channels first", "clamp", "pad", "moments", "merging", "one row"]
ON_EVERY_GPU = ["snake", "float32", "tf32", "snake, widest"]
MADE_BY_THE_SCRIPT = ["merging", "finite", "equal", "matmul, widest", "prologue, widest", "tf32, widest"]
THIN = {"depthwise": "depthwise", "narrow": "narrow", "one row": "one_row"}


@pytest.mark.parametrize("gpu", GPUS)
def test_compiles_for(gpu, tmp_path):
    others = [case for case in (*problems(), *audio_problems(), *MADE_BY_THE_SCRIPT) if case not in ON_EVERY_GPU]
    cases = ON_EVERY_GPU + (others if IS_EXHAUSTIVE else others[GPUS.index(gpu) :: len(GPUS)])
    reports = cross_compile(gpu, *cases, cache=tmp_path)
    assert list(reports) == cases
    assert all(report["fits"] for report in reports.values())
    assert {case: report["spilled"] for case, report in reports.items() if report["spilled"]} == {}
    assert all(reports[case]["contraction"] == kind for case, kind in THIN.items() if case in cases)
    assert all(
        report["overlaps"] == report["waits_first"] == (gpu in ("sm_90", "sm_120")) for report in reports.values()
    )
    assert all(reports[case]["tensor_cores"] for case in ON_TENSOR_CORES if case in cases)
    assert all(reports[case]["wide_loads"] for case in WITH_WIDE_LOADS if case in cases)
    if gpu.startswith("sm_"):
        assert reports["snake"]["async_loads"]
        assert reports["tf32"]["tensor_cores"]
        assert not reports["float32"]["tensor_cores"]


def test_kernels_compile_with_any_triton(tmp_path):
    """The one that .ci/floors runs. These have what Triton 3.4 stumbles on: the wait, and recursion."""
    reports = cross_compile("sm_120", "snake", "antialias", cache=tmp_path)
    assert [report["fits"] and report["waits_first"] for report in reports.values()] == [True, True]


@slow
def test_a_damaged_cache_is_rebuilt(tmp_path):
    healthy = cross_compile("sm_86", "clamp", cache=tmp_path)
    entries = {path: path.stat().st_size for path in (tmp_path / "triton").iterdir()}
    largest = max(entries, key=entries.get)
    largest.write_bytes(largest.read_bytes()[:100])
    assert cross_compile("sm_86", "clamp", cache=tmp_path) == healthy
    assert largest.stat().st_size > 100


def test_no_length_is_compiled_in():
    target = Target(100 * 1024, is_nvidia=True)
    texts = [
        {name: make_plan(problem, target).text for name, problem in problems(length=length).items()}
        for length in (16, 17, 33, 4096)
    ]
    assert all(each == texts[0] for each in texts)


def test_an_audio_kernel_knows_of_its_length_only_whether_it_is_a_multiple_of_8():
    target = Target(100 * 1024, is_nvidia=True)
    plans = [audio_problems(length=length) for length in (17, 33, 4099, 16, 4096)]
    odd, *odds, even, large = [
        {name: make_audio_plan(each, target).text for name, each in plan.items()} for plan in plans
    ]
    assert odds == [odd, odd]
    assert even == large
    assert {name for name in odd if odd[name] != even[name]} == {
        "snake alone, channels first",
        "snake alone, channels first backward",
    }
