"""--backend and --adapter, and `verify`."""

import json
import re

import pytest
import torch
from cli.running import assert_fails_in_one_line, run
from harness import ADAPTER, CPU, FLOAT, GPU_BACKENDS, WEBGPU

from snakefuse.backends import BACKENDS
from snakefuse.backends.webgpu import gpu
from snakefuse.cli import machine
from snakefuse.cli.bench import workloads
from snakefuse.cli.verify import codec, operators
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


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), pytest.param(WEBGPU, id="webgpu"), *GPU_BACKENDS])
def test_verify(target, monkeypatch):
    on = target.or_skip()
    if on.is_spared:
        monkeypatch.setattr(operators, "_FLOORS", {FLOAT: operators._FLOORS[FLOAT]})
    result = run("verify", *(("--adapter", ADAPTER) if on == WEBGPU else ("--backend", on.backend)))
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__}" in result.output
    for name in ("sigmoid", "codec, fp16", "stream, fp16"):
        assert re.search(rf"ok +{name} .* on (cuda and )?{on.backend}\n", result.output)
    assert f"All {34 if on.is_spared else 51 if on.backend == 'hopper' else 54} checks passed" in result.output


def test_verify_finds_an_adapter_that_drops_nan(adapter, monkeypatch):
    source_of = gpu.source_of
    monkeypatch.setattr(gpu, "source_of", lambda shader: source_of(shader).replace("0x7fc00000u", "0u"))
    monkeypatch.setattr(WEBGPU.implementation.gpu, "_pipelines", {})
    monkeypatch.setattr(dispatch, "bound_calls", {})
    monkeypatch.setattr(operators, "_FUNCTIONS", {"clamp": operators._FUNCTIONS["clamp"]})
    monkeypatch.setattr(operators, "_FLOORS", {})
    monkeypatch.setattr(codec, "checks", lambda trial: [])
    result = run("verify", "--adapter", ADAPTER)
    assert result.exit_code == 1
    assert re.search(r"WRONG clamp.*1 of 1 checks failed on .*: clamp", result.output, re.DOTALL)


def test_verify_reports_a_kernel_that_cannot_be_built(monkeypatch):
    def fail(problem):
        raise RuntimeError("no registers\nleft")

    monkeypatch.setattr(BACKENDS["cpu"], "bind", fail)
    monkeypatch.setattr(dispatch, "bound_calls", {})
    monkeypatch.setattr(codec, "checks", lambda trial: [])
    result = run("verify", "--device", "cpu")
    assert result.exit_code == 1
    assert re.search(r"Checking cpu on .*WRONG pad1d, bfloat16 +RuntimeError: no registers left\n", result.output, re.S)


@pytest.mark.parametrize(
    ("capability", "missing", "said"),
    [
        ((9, 0), None, "get the hopper back end. Nothing more is needed."),
        ((8, 6), "triton", "get the cuda back end. For training and for operators outside a model, triton is missing"),
        ((8, 6), "cuda", "get the triton back end. For cuda, which is faster: install it."),
        ((6, 1), None, "get the reference back end. That is torch's own speed, since it needs compute capability 7.5"),
    ],
)
def test_what_a_gpu_gets_is_one_line(capability, missing, said, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(machine, "devices", lambda: [torch.device("cuda", 0)])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for name in ("hopper", "cuda", "triton"):
        monkeypatch.setattr(BACKENDS[name], "toolchain_fault", lambda name=name: "install it" * (name == missing))
    assert run("info").stdout.startswith(f"Models on cuda:0 (a card) {said}")
