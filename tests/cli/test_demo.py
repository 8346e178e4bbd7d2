import os
import re
import socket
import sys
import wave

import numpy
import pytest
import torch
from cli.running import DEVICES, assert_fails_in_one_line, fastest_backend, run
from harness import IS_EXHAUSTIVE, run_python

import snakefuse as sf
from snakefuse.cli.demo import eager
from snakefuse.cli.demo import voice as voices
from snakefuse.cli.demo.vocoder import VOCODERS


def demo(*arguments):
    return run("demo", *arguments)


def decibels(output):
    return float(re.search(r"SNR: +([\d.]+) dB", output)[1])


def assert_fastest_backend_ran(output, device):
    backends = re.findall(r"(\w+) \(\d+ of \d+ launches\)", output)
    assert fastest_backend(device) in backends
    assert "reference" not in backends
    assert re.search(f"Device: .*, {'fp32' if device == 'cpu' else 'fp16'}\n", output)
    assert "warning" not in output
    assert len(re.findall(r"ms, eager torch [\d.]+ ms", output)) == (1 if device == "cpu" else 2)


def read_wav(path):
    with wave.open(str(path)) as file:
        assert file.getparams()[:2] == (1, 2)
        return file.getframerate(), numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16) / 32767


def save_format_1(path, voice, network, weights, gain=1.0, **inputs):
    exact = network(
        {name: each.double() for name, each in weights.items()},
        **{name: each.double() for name, each in inputs.items() if name != "f0"},
    )
    tensors = {f"weights/{name}": each for name, each in weights.items()} | inputs
    tensors["audio"] = exact.float().flatten() * gain
    numpy.savez(path, version=1, voice=voice, text="Noise", **{name: each.numpy() for name, each in tensors.items()})
    return path


@pytest.fixture
def piper(tmp_path):
    """Random weights under the names that the first release saved, which are written out here so that they stay."""
    layers = {"conv_pre": (256, 192, 7)}
    for stage, (width, taps) in enumerate([(128, 16), (64, 16), (32, 8)]):
        layers[f"ups.{stage}"] = (2 * width, width, taps)
        for branch, size in enumerate((3, 5, 7)):
            layers |= {f"resblocks.{3 * stage + branch}.convs.{depth}": (width, width, size) for depth in (0, 1)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": (shape[name.startswith("ups")],) for name, shape in layers.items()}
    shapes["conv_post.weight"] = (1, 32, 7)
    weights = {name: torch.randn(shape) * 0.02 for name, shape in shapes.items()}
    return save_format_1(tmp_path / "voice.npz", "piper", eager.piper, weights, latents=torch.randn(1, 192, 6))


@pytest.mark.parametrize("device", DEVICES)
def test_piper_from_a_saved_voice(device, piper, tmp_path, monkeypatch):
    for package in ("av", "huggingface_hub", "onnx", "onnxruntime"):
        monkeypatch.setitem(sys.modules, package, None)  # it must need none of them
    output = demo("--from", piper, "--out", tmp_path / "out.wav", "--device", device).output
    assert_fastest_backend_ran(output, device)
    assert decibels(output) >= (100 if device == "cpu" else 55)
    rate, samples = read_wav(tmp_path / "out.wav")
    assert (rate, len(samples)) == (22050, 6 * 256)
    numpy.testing.assert_allclose(samples, numpy.load(piper)["audio"], atol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_kokoro_from_a_saved_voice(device, tmp_path):
    weights = VOCODERS["kokoro"].untrained().remove_weight_norm().state_dict()
    inputs = {"latents": (1, 512, 3), "style": (1, 128), "f0": (1, 3), "source": (1, 22, 181)}
    inputs = {name: torch.randn(shape) for name, shape in inputs.items()}
    saved = save_format_1(tmp_path / "voice.npz", "kokoro", eager.kokoro, weights, gain=1.5, **inputs)
    output = demo("--from", saved, "--out", tmp_path / "out.wav", "--device", device).output
    assert_fastest_backend_ran(output, device)
    assert decibels(output) >= (100 if device == "cpu" else 55)
    rate, samples = read_wav(tmp_path / "out.wav")
    assert (rate, len(samples)) == (24000, 3 * 300)
    numpy.testing.assert_allclose(samples, numpy.load(saved)["audio"].clip(-1, 1), atol=1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:100_000]), "damaged"),
        (lambda path: numpy.savez(path, other=1), "not a voice"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "version": 2}), "newer snakefuse"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "voice": "hal"}), "holds hal.*newer snakefuse"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "weights/ups.0.bias": 0}), "weights/ups.0.bias"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "latents": 0}), "array latents"),
    ],
)
def test_a_bad_voice_leaves_the_old_output(change, message, piper, tmp_path):
    change(piper)
    (tmp_path / "out.wav").write_text("precious")
    assert_fails_in_one_line(demo("--from", piper, "--out", tmp_path / "out.wav"), message)
    assert (tmp_path / "out.wav").read_text() == "precious"


def test_a_saved_voice_must_be_the_one_asked_for(piper, tmp_path):
    result = demo("--voice", "kokoro", "--from", piper, "--out", tmp_path / "out.wav")
    assert result.exit_code == 1
    assert "holds the voice piper, not kokoro" in result.output


def test_with_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": tmp_path, "NO_PROXY": "*"}
        result = run_python("-m", "snakefuse", "demo", "--out", tmp_path / "out.wav", **hub)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch("snakefuse: cannot download.*no network.*\n", result.stderr)


def from_its_first_frames(network, arguments, accelerate=sf.accelerate, **options):
    """A build runs the original on its example several times."""
    frames = arguments[0].shape[-1]
    example = (each[..., : each.shape[-1] // frames * (24 - frames)] if each.dim() == 3 else each for each in arguments)
    return accelerate(network, tuple(example), **options)


@pytest.mark.network
@pytest.mark.parametrize(("name", "in_fp32", "in_fp16"), [("piper", 100, 55), ("kokoro", 95, 55)])
def test_a_trained_voice_speaks(name, in_fp32, in_fp16, tmp_path, monkeypatch):
    monkeypatch.setattr("snakefuse.cli.commands.demo._compare", lambda *_: None)  # timing is most of the run
    if name == "kokoro" and not IS_EXHAUSTIVE:
        monkeypatch.setattr(sf, "accelerate", from_its_first_frames)
    saved = tmp_path / "voice.npz"
    result = demo("--voice", name, "--out", tmp_path / "a.wav", "--save", saved, "--device", "cpu")
    if "cannot download" in result.output and "CI" not in os.environ:
        pytest.skip("no network")
    assert decibels(result.output) >= in_fp32
    assert voices.load(saved).audio.abs().max() > 0.1
    if name == "piper" or IS_EXHAUSTIVE:
        demo("--from", saved, "--out", tmp_path / "b.wav", "--device", "cpu")
        assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "b.wav").read_bytes()

    # The CPU's kernels round where a GPU's do.
    in_half = demo("--from", saved, "--out", tmp_path / "c.wav", "--device", "cpu", "--precision", "fp16").output
    assert in_fp16 <= decibels(in_half) < in_fp32
