import json
import re

import pytest
from cli.running import DEVICES, assert_fails_in_one_line, fastest_backend, run
from harness import run_python

from snakefuse.cli.bench import workloads


def test_info_says_why_a_back_end_is_missing():
    result = run_python("-m", "snakefuse", "info", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0
    assert re.match(r"Models on cpu \(.+\) get the cpu back end\. ", result.stdout)
    assert re.search(r"hopper +missing: it needs an NVIDIA Hopper GPU", result.stdout)
    assert re.search(r"reference +available", result.stdout)


def test_importing_loads_no_toolchain_and_no_optional_package():
    script = """
import sys, torch
before = set(sys.modules)
for module in ("snakefuse", "snakefuse.cli.main"):
    __import__(module)
    print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""
    library, command_line = (set(line.split()) for line in run_python("-c", script).stdout.splitlines())
    assert "snakefuse" in library
    assert not library & {"triton", "cuda", "llvmlite", "typer", "matplotlib", "onnx", "wgpu", "jinja2"}
    assert "typer" in command_line
    assert not command_line & {"av", "librosa", "transformers", "diffusers", "snac", "huggingface_hub"}


@pytest.mark.parametrize("device", DEVICES)
def test_bench(device, tmp_path, monkeypatch):
    monkeypatch.setattr(
        workloads, "HEADLINE", [workloads.Workload("conv1d", 200, 32, 32, 7, dilation=d) for d in (1, 3)]
    )
    printed = json.loads(run("bench", "--json", "--device", device).stdout)
    table = run("bench", "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png", "--device", device).stdout
    assert "200×32 d3" in table
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    for document in (printed, json.loads((tmp_path / "out.json").read_text())):
        backend = "reference" if device == "cpu" else fastest_backend(device)  # too small for the CPU's kernels
        assert [(row["dilation"], row["backend"]) for row in document["rows"]] == [(1, backend), (3, backend)]
        for row in document["rows"]:
            assert 0 < row["snakefuse"]["max_error"] <= 2 * row["eager"]["max_error"]
            assert row["speedup"] == row["eager"]["microseconds"] / row["snakefuse"]["microseconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--plot", "chart.gif"], "--plot takes"),
        (["bench", "out.json"], "--json was not given"),
        (["bench", "--device", "tpu"], "no device 'tpu'"),
        (["bench", "--backend", "opencl"], "no back end 'opencl'"),
        (["bench", "--backend", "hopper", "--device", "cpu"], "the hopper back end cannot run: it needs"),
        (["demo", "--backend", "cpu", "--adapter", "0"], "--adapter is for --backend webgpu"),
        (["demo", "--voice", "hal"], "no voice 'hal'"),
        (["demo", "--out", "no/such/folder/speech.wav"], "no folder"),
        (["demo", "--out", "."], "it is a folder"),
        (["demo", "--from", "missing.npz"], "cannot read missing.npz"),
        (["demo", "--from", "voice.npz", "--out", "voice.npz"], "would overwrite"),
        (["check", "no-such-folder"], "no folder 'no-such-folder'"),
        (["check", __file__], "is a file: give the folder"),
        (["check", ".", "--seconds", "nan"], "--seconds must be above 0"),
        (["check", ".", "--precision", "fp8"], "no precision 'fp8'"),
        (["decode", ".", "in.wav", "out.wav", "--precision", "half"], "no precision 'half'"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_fails_in_one_line(run(*arguments), message)
    assert list(tmp_path.iterdir()) == []
