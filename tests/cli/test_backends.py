"""--backend and --adapter, and `verify`."""

import json
import re

import pytest
from cli.running import assert_fails_in_one_line, run
from harness import ADAPTER, FLOAT, WEBGPU

from snakefuse.backends.webgpu import gpu
from snakefuse.cli.bench import conformance, workloads
from snakefuse.ops import dispatch


@pytest.fixture
def adapter():
    return WEBGPU.or_skip().implementation.gpu.adapter


def test_info_lists_the_adapters(adapter):
    assert re.search(rf"\n +\d+ +{re.escape(str(adapter))}\n", run("info").stdout)


def test_an_unknown_adapter(adapter):
    assert_fails_in_one_line(run("bench", "--adapter", "voodoo"), "no adapter 'voodoo'; the adapters are 0: ")


def test_bench(adapter, monkeypatch):
    monkeypatch.setattr(workloads, "HEADLINE", [workloads.Workload("conv1d", 50, 8, 8, 7)])
    document = json.loads(run("bench", "--json", "--backend", "webgpu", "--adapter", ADAPTER).stdout)
    assert (document["device"], [row["backend"] for row in document["rows"]]) == (str(adapter), ["webgpu"])
    assert 0 < document["rows"][0]["snakefuse"]["max_error"] < 1e-5


def test_check_and_decode(adapter, saved, tmp_path):
    soundfile, folder = pytest.importorskip("soundfile"), saved("bigvgan")[0]
    checked = run("check", folder, "--seconds", 0.02, "--adapter", ADAPTER).output
    assert re.search(r"Launches: +(\d+) \(\1 on webgpu\)", checked)
    assert "torch on the CPU" in checked

    soundfile.write(tmp_path / "in.wav", [0.3, -0.2, 0.1] * 100, 8000)
    for name, options in {"ours": ["--adapter", ADAPTER], "plain": ["--backend", "reference"]}.items():
        result = run("decode", folder, tmp_path / "in.wav", tmp_path / f"{name}.wav", *options)
        assert (str(adapter) in result.output) == (name == "ours")
    ours, plain = (soundfile.read(tmp_path / f"{name}.wav")[0] for name in ("ours", "plain"))
    assert abs(ours - plain).max() <= 2**-15 < abs(plain).max() / 30


def test_verify(adapter, monkeypatch):
    if WEBGPU.is_spared:
        monkeypatch.setattr(conformance, "_FLOORS", {FLOAT: conformance._FLOORS[FLOAT]})
    result = run("verify", "--adapter", ADAPTER)
    assert result.exit_code == 0, result.output
    count = 30 if WEBGPU.is_spared else 50
    assert re.search(rf"ok +conv1d, float32 .*All {count} checks passed", result.output, re.DOTALL)


def test_verify_finds_an_adapter_that_drops_nan(adapter, monkeypatch):
    source_of = gpu.source_of
    monkeypatch.setattr(gpu, "source_of", lambda shader: source_of(shader).replace("0x7fc00000u", "0u"))
    monkeypatch.setattr(WEBGPU.implementation.gpu, "_pipelines", {})
    monkeypatch.setattr(dispatch, "bound_calls", {})
    monkeypatch.setattr(conformance, "_FUNCTIONS", {"clamp": conformance._FUNCTIONS["clamp"]})
    monkeypatch.setattr(conformance, "_FLOORS", {})
    result = run("verify", "--adapter", ADAPTER)
    assert result.exit_code == 1
    assert re.search(r"WRONG clamp.*1 of 3 checks failed on .*: clamp", result.output, re.DOTALL)
