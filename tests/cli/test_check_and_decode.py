import io
import re
import shutil
import sys
from pathlib import Path

import numpy
import pytest
import torch
from cli.published import RATE
from cli.running import DEVICES, assert_fails_in_one_line, fastest_backend, room_for, run

import snakefuse as sf
from snakefuse.cli.codecs.load import load
from snakefuse.cli.main import main


@pytest.fixture
def soundfile(tmp_path, monkeypatch):
    """It leaves in.wav and an old out.wav in the working folder."""
    pytest.importorskip("av")
    soundfile = pytest.importorskip("soundfile")
    monkeypatch.chdir(tmp_path)
    soundfile.write("in.wav", numpy.random.default_rng(0).normal(0, 0.2, (1001, 2)), RATE, "FLOAT")
    Path("out.wav").write_text("precious")
    return soundfile


@pytest.fixture
def unaccelerated(monkeypatch):
    """For the tests of files, which need not wait for a capture each."""

    def accelerate(decoder, example, precision):
        decoder.report = lambda: type("Report", (), {"precision": "fp32"})
        return decoder

    monkeypatch.setattr(sf, "accelerate", accelerate)


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("device", DEVICES)
def test_check(device, saved):
    result = run("check", saved("bigvgan")[0], "--seconds", 0.1, "--device", device)
    assert result.exit_code == 0, result.output
    assert re.search(r"Model: +BigVGAN, 8000 Hz.*Input: +100 frames, 0.10 s", result.output, re.DOTALL)
    assert fastest_backend(device) in re.search(r"Launches: .*", result.output)[0]
    assert "In torch: nothing" in result.output
    precision, snr = re.search(r"Precision: +(\w+)\nSNR: +(\S+) dB", result.output).groups()
    assert precision == ("fp32" if device == "cpu" else "fp16")
    assert float(snr) >= (100 if device == "cpu" else 50)
    speeds = re.findall(r"([\d.]+) ms, eager torch ([\d.]+) ms: ([\d.]+)× \(eager in (\w+)\)", result.output)
    assert [speed[-1] for speed in speeds] == (["fp32"] if device == "cpu" else ["fp32", "fp16"])
    ours, theirs, ratio = map(float, speeds[0][:3])
    assert ratio == pytest.approx(theirs / ours, rel=0.2, abs=0.01)


@pytest.mark.parametrize("kind", ["dac", "encodec", "encodec_48k", "snac", "snac_attention", "oobleck", "bigvgan"])
def test_decode_equals_eager_torch(kind, saved, soundfile):
    folder, _ = saved(kind)
    result = run("decode", folder, "in.wav", "out.wav", "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert re.fullmatch(r"Wrote out.wav: 0.13 s, 2 channel\(s\) at 8000 Hz, through \w+ in fp32 on .*\n", result.output)
    codec = load(str(folder))
    torch.manual_seed(0)
    expected = codec.resynthesise(torch.tensor(soundfile.read("in.wav", dtype="float32")[0]).T, codec.decoder)
    numpy.testing.assert_allclose(soundfile.read("out.wav")[0].T, expected.clamp(-1, 1), atol=1e-4)


@pytest.mark.usefixtures("unaccelerated")
@pytest.mark.parametrize(
    ("source", "rate", "shape", "out", "samples"),
    [
        ("a.flac", 44100, (4410, 1), "é b.OGG", 800),
        ("take:1.mp3", 48000, (9600, 2), "take:2.flac", 1600),
        ("a.wav", 96000, (1, 5), "b.wav", 1),
    ],
)
def test_decode_keeps_the_duration_and_the_channels(source, rate, shape, out, samples, saved, soundfile):
    soundfile.write(source, numpy.full(shape, 0.1), rate)
    assert run("decode", saved("oobleck")[0], source, out).exit_code == 0
    written = soundfile.info(out)
    assert (written.samplerate, written.frames, written.channels) == (RATE, samples, shape[1])
    assert written.format == out.partition(".")[2].upper()


@pytest.mark.usefixtures("unaccelerated")
def test_a_warning_is_one_line(saved, soundfile):
    soundfile.write("in.wav", [0.1, numpy.nan, 0.2], RATE, "FLOAT")
    result = run("decode", saved("snac")[0], "in.wav", "out.wav")
    assert result.stderr == "snakefuse: warning: in.wav has 1 NaN or infinite sample(s), which are read as silence\n"
    assert soundfile.info("out.wav").frames == 3


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("in.wav", "in.wav", "would overwrite the input"),
        ("in.wav", "hard.wav", "would overwrite the input"),
        ("soft.wav", "in.wav", "would overwrite the input"),
        ("in.wav", "dangling.wav", "no folder .*gone"),
        ("in.wav", "no/out.wav", "no folder no"),
        ("in.wav", "x" * 300 + ".wav", "too long"),
        ("in.wav", "out.m4a", "must end in one of .wav"),
        ("missing.wav", "out.wav", "cannot read missing.wav: No such file"),
        (".", "out.wav", "cannot read .: Is a directory"),
        ("cut.wav", "out.wav", "cannot read cut.wav: it is damaged"),
        ("in.wav", "out.wav", "no folder 'nowhere'"),
    ],
    ids=range(11),
)
def test_the_files_are_checked_before_the_model(source, out, message, soundfile):
    Path("hard.wav").hardlink_to("in.wav")
    Path("soft.wav").symlink_to("in.wav")
    Path("dangling.wav").symlink_to("gone/out.wav")
    Path("cut.wav").write_bytes(Path("in.wav").read_bytes()[:30])
    before = files()
    assert_fails_in_one_line(run("decode", "nowhere", source, out), message)
    assert files() == before


def test_a_format_that_cannot_hold_the_audio_is_refused_early(saved, soundfile, monkeypatch):
    monkeypatch.delattr(sf, "accelerate")
    soundfile.write("in.wav", numpy.zeros((10, 3)), RATE)
    assert_fails_in_one_line(run("decode", saved("snac")[0], "in.wav", "out.mp3"), "MP3 cannot hold 3 channel")


@pytest.mark.usefixtures("unaccelerated")
def test_a_full_disk_leaves_the_old_output(saved, soundfile):
    folder, before = saved("snac")[0], files()
    with room_for(2000):
        result = run("decode", folder, "in.wav", "out.wav")
    assert_fails_in_one_line(result, "cannot write out.wav: File too large")
    assert files() == before


@pytest.mark.usefixtures("unaccelerated")
def test_a_model_that_gives_nan_leaves_the_old_output(saved, soundfile):
    path = shutil.copytree(saved("bigvgan")[0], Path("model")) / "bigvgan_generator.pt"
    weights = torch.load(path)
    weights["generator"]["conv_pre.bias"][0] = torch.nan
    torch.save(weights, path)
    assert_fails_in_one_line(run("decode", "model", "in.wav", "out.wav"), "gave NaN")
    assert Path("out.wav").read_text() == "precious"


@pytest.mark.usefixtures("unaccelerated")
@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_a_console_that_lacks_a_character_gets_an_escape(encoding, saved, soundfile, monkeypatch):
    def on_console(*arguments):
        console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ending:  # noqa: PT012
            for name, value in {"stdout": console, "stderr": console, "argv": ["", *map(str, arguments)]}.items():
                patch.setattr(sys, name, value)
            main()
        return ending.value.code, console.buffer.getvalue().decode(encoding)

    status, printed = on_console("decode", saved("snac")[0], "in.wav", "é声.wav")
    assert (status, printed.partition(":")[0]) == (0, r"Wrote é\u58f0.wav")
    assert soundfile.info("é声.wav").frames == 1001
    status, printed = on_console("check", "声")
    assert (status, printed.partition(",")[0]) == (1, r"snakefuse: there is no folder '\u58f0'")


def test_without_pyav_decode_says_how_to_get_it(soundfile, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "snakefuse.cli.codecs.reading", raising=False)
    monkeypatch.delattr("snakefuse.cli.codecs.reading", raising=False)
    assert_fails_in_one_line(run("decode", "nowhere", "in.wav", "out.wav"), "need PyAV .*: pip install av")
