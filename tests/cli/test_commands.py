import json
import os
import re
import socket
import wave

import numpy
import pytest
import torch
from harness import run_python
from typer.testing import CliRunner

from snakefuse.bench import workloads
from snakefuse.cli import app
from snakefuse.demo import vocoder
from snakefuse.demo import voice as voices

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_fails_in_one_line(result, message):
    assert result.exit_code == 1
    assert re.fullmatch(f"snakefuse: .*{message}.*\n", result.output)


def decibels(output):
    return float(re.search(r"SNR: +([\d.]+) dB", output)[1])


def fastest_backend(device):
    return "reference" if device == "cpu" else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "triton"


def test_info_says_why_a_back_end_is_missing():
    result = run_python("-m", "snakefuse", "info", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0
    assert re.search(r"hopper +missing: it needs an NVIDIA Hopper GPU", result.stdout)
    assert re.search(r"reference +available", result.stdout)


def test_importing_loads_no_toolchain():
    script = "import sys, torch; before = set(sys.modules); import snakefuse; print(*set(sys.modules) - before)"
    loaded = {name.split(".")[0] for name in run_python("-c", script).stdout.split()}
    assert "snakefuse" in loaded
    assert not loaded & {"triton", "cuda", "typer", "matplotlib", "onnx"}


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
        assert [(row["dilation"], row["backend"]) for row in document["rows"]] == [
            (d, fastest_backend(device)) for d in (1, 3)
        ]
        for row in document["rows"]:
            assert 0 < row["snakefuse"]["max_error"] <= 2 * row["eager"]["max_error"]
            assert row["speedup"] == row["eager"]["microseconds"] / row["snakefuse"]["microseconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--plot", "chart.gif"], "--plot takes"),
        (["bench", "out.json"], "--json was not given"),
        (["bench", "--device", "tpu"], "no device 'tpu'"),
        (["demo", "--voice", "hal"], "no voice 'hal'"),
        (["demo", "--out", "no/such/folder/speech.wav"], "no folder"),
        (["demo", "--out", "."], "it is a folder"),
        (["demo", "--from", "missing.npz"], "cannot read missing.npz"),
        (["demo", "--from", "voice.npz", "--out", "voice.npz"], "would overwrite"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_fails_in_one_line(run(*arguments), message)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def saved(tmp_path):
    """A voice in format 1, with random weights."""
    weights = {name: torch.randn(shape) * 0.02 for name, shape in vocoder.weight_shapes().items()}
    latents = torch.randn(1, 192, 6)
    arrays = {"version": 1, "voice": "piper", "text": "Noise", "latents": latents.numpy()}
    exact = vocoder.EagerVocoder({name: each.double() for name, each in weights.items()})(latents.double())
    arrays |= {"audio": exact.float().flatten().numpy()}
    numpy.savez(tmp_path / "voice.npz", **arrays, **{f"weights/{name}": each.numpy() for name, each in weights.items()})
    return tmp_path / "voice.npz"


@pytest.mark.parametrize("device", DEVICES)
def test_demo_from_a_saved_voice(device, saved, tmp_path):
    output = run("demo", "--from", saved, "--out", tmp_path / "out.wav", "--device", device).output
    assert f"Back end:  {fastest_backend(device)}" in output
    assert decibels(output) >= (100 if device == "cpu" else 55)
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.getparams()[:4] == (1, 2, 22050, 6 * 256)
        samples = numpy.frombuffer(file.readframes(6 * 256), numpy.int16) / 32767
    numpy.testing.assert_allclose(samples, numpy.load(saved)["audio"], atol=2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:100_000]), "damaged"),
        (lambda path: numpy.savez(path, other=1), "not a voice"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "version": 2}), "newer snakefuse"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "weights/ups.0.bias": 0}), "weights/ups.0.bias"),
    ],
)
def test_a_bad_voice_leaves_the_old_output(change, message, saved, tmp_path):
    change(saved)
    (tmp_path / "out.wav").write_text("precious")
    assert_fails_in_one_line(run("demo", "--from", saved, "--out", tmp_path / "out.wav"), message)
    assert (tmp_path / "out.wav").read_text() == "precious"


def test_demo_with_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": tmp_path, "NO_PROXY": "*"}
        result = run_python("-m", "snakefuse", "demo", "--out", tmp_path / "out.wav", **hub)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch("snakefuse: cannot download.*no network.*\n", result.stderr)


@pytest.mark.network
def test_demo_speaks_with_pipers_trained_voice(tmp_path):
    result = run(
        "demo", "--voice", "piper", "--out", tmp_path / "a.wav", "--save", tmp_path / "piper.npz", "--device", "cpu"
    )
    if "cannot download" in result.output and "CI" not in os.environ:
        pytest.skip("no network")
    assert decibels(result.output) >= 100
    assert voices.load(tmp_path / "piper.npz").audio.abs().max() > 0.1
    run("demo", "--from", tmp_path / "piper.npz", "--out", tmp_path / "b.wav", "--device", "cpu")
    assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "b.wav").read_bytes()
