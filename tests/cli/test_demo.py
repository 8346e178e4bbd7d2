import json
import os
import re
import socket
import sys
import wave

import numpy
import pytest
import torch
from cli.running import DEVICES, assert_fails_in_one_line, fastest_backend, run
from engines import seeded
from harness import run_python
from onnx_models.exports import Model, exported
from zoo import peer

import snakefuse as sf
from snakefuse.cli.demo.vocoder import KOKORO, PIPER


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
    assert len(re.findall(r"ms, eager torch [\d.]+ ms", output)) == 1


def read_wav(path):
    with wave.open(str(path)) as file:
        assert file.getparams()[:2] == (1, 2)
        return file.getframerate(), numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16) / 32767


def save_format_1(path, voice, weights, audio, **inputs):
    tensors = {f"weights/{name}": each for name, each in weights.items()} | inputs | {"audio": audio.detach().flatten()}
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
    generator, latents = sf.models.HiFiGAN(PIPER).remove_weight_norm(), torch.randn(1, 192, 6)
    generator.load_state_dict(weights)
    with sf.use_backend("reference"):
        return save_format_1(tmp_path / "voice.npz", "piper", weights, generator(latents), latents=latents)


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
    """Its audio is from Kokoro's own generator, on the source that that made."""
    theirs, sources = peer("kokoro.istftnet").Generator(**KOKORO).eval(), []
    theirs.noise_convs[1].register_forward_pre_hook(lambda layer, args: sources.extend(args))
    inputs = {"latents": torch.randn(1, 512, 3), "style": torch.randn(1, 128), "f0": torch.full((1, 3), 150.0)}
    audio = seeded(theirs, *inputs.values())
    torch.save(theirs.state_dict(), tmp_path / "generator.pt")
    (tmp_path / "config.json").write_text(json.dumps(KOKORO))
    weights = sf.models.ISTFTNet.from_pretrained(tmp_path).remove_weight_norm().state_dict()
    saved = save_format_1(tmp_path / "voice.npz", "kokoro", weights, 1.5 * audio, **inputs, source=sources[0])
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
        (lambda path: numpy.savez(path, **{**numpy.load(path), "version": 3}), "newer snakefuse"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "voice": "hal"}), "holds hal.*newer snakefuse"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "weights/ups.0.bias": 0}), "weights/ups.0.bias"),
        (lambda path: numpy.savez(path, **{**numpy.load(path), "latents": 0}), "array latents"),
        (
            lambda path: numpy.savez(
                path, version=2, voice="piper", text="", ids=numpy.int64([1]), ends=numpy.int64([1])
            ),
            "array model",
        ),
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


def test_an_old_file_cannot_say_other_words(piper, tmp_path):
    result = demo("--from", piper, "--text", "Hello", "--out", tmp_path / "out.wav")
    assert_fails_in_one_line(result, "holds only a vocoder")


@pytest.mark.network
def test_a_trained_voice_speaks_the_user_s_words(tmp_path, monkeypatch):
    peer("piper")
    monkeypatch.setattr("snakefuse.cli.commands.demo.beside_onnxruntime", lambda *_: "")  # timing is most of the run
    saved, options = tmp_path / "voice.npz", ("--device", "cpu")
    result = demo("--text", "Hi. Off we go!", "--out", tmp_path / "a.wav", "--save", saved, *options)
    if "cannot download" in result.output and "CI" not in os.environ:
        pytest.skip("no network")
    assert decibels(result.output) >= 100
    rate, samples = read_wav(tmp_path / "a.wav")
    assert 0.5 < len(samples) / rate < 3
    assert abs(samples).max() > 0.1
    demo("--from", saved, "--out", tmp_path / "again.wav", *options)
    assert (tmp_path / "again.wav").read_bytes() == (tmp_path / "a.wav").read_bytes()
    # The CPU's kernels round where a GPU's do.
    in_half = demo("--from", saved, "--out", tmp_path / "b.wav", "--precision", "fp16", *options).output
    assert '"Hi. Off we go!"' in in_half
    assert 55 <= decibels(in_half) < 100
    numpy.testing.assert_allclose(read_wav(tmp_path / "b.wav")[1], samples, atol=1e-2)


def test_check_takes_an_onnx_file(tmp_path):
    (tmp_path / "voice.onnx").write_bytes(exported(Model(), torch.randn(1, 8, 9)))
    output = run("check", tmp_path / "voice.onnx", "--device", "cpu").output
    assert "in0 (1, 8, 40)" in output
    assert "In onnxruntime: nothing" in output
    assert decibels(output) > 100
    assert re.search(r"Speed: .* onnxruntime on the CPU", output)
    assert_fails_in_one_line(run("check", tmp_path / "missing.onnx"), "doesn't exist")
