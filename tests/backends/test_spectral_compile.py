import json
from pathlib import Path

import pytest
from harness import IS_EXHAUSTIVE, problem_of, run_python

pytest.importorskip("triton")
import torch

import snakefuse as sf
from snakefuse.backends.triton.audio.kernel import make_audio_plan
from snakefuse.backends.triton.blocks import Target

SCRIPT = Path(__file__).with_name("spectral_cross_compile.py")
TARGET = Target(100 * 1024, is_nvidia=True)
GPUS = ["sm_86", "sm_90", "gfx942", "gfx1100"]
PLAIN = ["small_stft", "small_istft", "large_stft", "large_istft"]


@pytest.mark.parametrize("gpu", GPUS)
def test_compiles_for(gpu, tmp_path):
    cases = PLAIN[GPUS.index(gpu) :: len(GPUS)]
    if IS_EXHAUSTIVE:
        cases = PLAIN if gpu != "sm_90" else []  # with none, it compiles them all
    result = run_python(SCRIPT, gpu, *cases, TRITON_INTERPRET=None, SNAKEFUSE_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stderr
    reports = {report["case"]: report for report in map(json.loads, result.stdout.splitlines())}
    assert [report for report in reports.values() if report["spilled"] or report["forbidden"]] == []
    assert reports.keys() >= set(cases)
    assert all(report["fits"] for report in reports.values())
    if "small_istft" in reports:  # one load for each bin of four frames, and for each tap of the window
        assert 0 < reports["small_istft"]["loads"] <= 4 * 11 + 20


def plan_of(function, *arguments):
    return make_audio_plan(problem_of(lambda: function(*arguments)), TARGET)


@pytest.mark.parametrize("n_fft", [20, 1024])
def test_no_length_or_batch_is_compiled_in(n_fft):
    texts = set()
    for batch, frames in [(1, 16), (2, 17), (16, 33), (3, 256)]:
        spectrum = torch.empty(batch, n_fft // 2 + 1, frames, dtype=torch.complex64)
        signal = torch.empty(batch, n_fft + frames)
        texts |= {plan_of(sf.stft, signal, n_fft).text, plan_of(sf.istft, spectrum, n_fft).text}
    assert len(texts) == 2


@pytest.mark.parametrize("n_fft", [20, 1024])
@pytest.mark.parametrize(("batch", "length", "is_wide"), [(4, 2**20, False), (1, 2**30, True), (2**17, 2**14, True)])
def test_offsets_widen_when_they_must(n_fft, batch, length, is_wide):
    signal = torch.zeros(()).expand(batch, length)
    spectrum = torch.zeros((), dtype=torch.complex64).expand(batch, n_fft // 2 + 1, length // (n_fft // 4))
    for plan in (plan_of(sf.stft, signal, n_fft), plan_of(sf.istft, spectrum, n_fft)):
        assert ("tl.int64" in plan.text) == is_wide
