import io
import math
import os
from types import SimpleNamespace

import numpy
import pytest
import torch
from cli.running import room_for

from snakefuse.codecs import audio, reading, writing

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")


def tones(rate=16000, seconds=1.0):
    """(samples, 2), with another pitch in each channel."""
    time = numpy.arange(round(rate * seconds))[:, None] / rate
    return (0.5 * numpy.sin(2 * math.pi * time * [440, 660])).astype("f")


def encoded(samples, form, subtype=None, rate=16000):
    content = io.BytesIO()
    soundfile.write(content, samples, rate, subtype, format=form)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "in.wav").write_bytes(content)  # whatever it holds
        with reading.read(tmp_path / "in.wav") as got:
            samples = got.whole()
        assert samples.shape == (got.channels, got.length)
        return SimpleNamespace(samples=samples, rate=got.rate)

    return read


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a cut AIFF seeks to before its start
@pytest.mark.parametrize(
    ("form", "subtype", "tolerance"),
    [
        ("WAV", "PCM_U8", 1e-2),
        ("WAV", "PCM_16", 4e-5),
        ("WAV", "PCM_24", 2e-7),
        ("WAV", "PCM_32", 1e-7),
        ("WAV", "FLOAT", 0),
        ("WAV", "DOUBLE", 0),
        ("WAV", "ULAW", 2e-2),
        ("WAVEX", "PCM_24", 2e-7),
        ("RF64", "PCM_16", 4e-5),
        ("AIFF", "PCM_16", 4e-5),
        ("FLAC", "PCM_24", 2e-7),
        ("OGG", "VORBIS", 0.1),
        ("OGG", "OPUS", 0.1),
        ("MP3", None, 0.1),
    ],
)
def test_each_format_is_read_whole_and_refused_when_cut(form, subtype, tolerance, read, capfd):
    samples = tones(seconds=2)
    content = encoded(samples, form, subtype)
    got = read(content)
    assert (got.rate, got.samples.shape) == (16000, (2, 32000))
    assert numpy.abs(got.samples.T.numpy() - samples)[400:-400].max() <= tolerance
    for kept in (30, len(content) * 3 // 4, len(content) - 20):
        with pytest.raises(ValueError, match=r"in\.wav .*truncated"):
            read(content[:kept])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("form", ["FLAC", "OGG", "MP3"])
def test_a_hole_is_refused(form, read):
    content = encoded(numpy.random.default_rng(0).normal(0, 0.1, 64000), form)
    middle = len(content) // 2
    with pytest.raises(ValueError, match="damaged"):
        read(content[:middle] + bytes(2000) + content[middle + 2000 :])


@pytest.mark.parametrize("form", ["OGG", "MP3"])
def test_joined_files_are_not_cut_to_the_first(form, read):
    with pytest.raises(ValueError, match="several recordings"):
        read(2 * encoded(tones(seconds=4), form))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not audio"),
        (encoded(numpy.zeros(0), "WAV"), "holds no samples$"),
        (encoded(numpy.zeros(0), "WAV") + bytes(4000), "never finished"),
        (encoded(numpy.full(9, math.nan), "WAV", "FLOAT"), "every sample is NaN"),
    ],
    ids=range(5),
)
def test_files_with_no_audio(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_files_written_to_a_pipe_state_no_length(read):
    wav, flac = bytearray(encoded(tones(), "WAV")), bytearray(encoded(tones(), "FLAC"))
    wav[4:8] = wav[40:44] = b"\xff" * 4
    flac[22:26] = bytes(4)
    for content in (wav, flac):
        numpy.testing.assert_allclose(read(content).samples.T, tones(), atol=4e-5)


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_an_mp3_of_unstated_length_is_read_to_its_end(rate, read):
    """It starts with its largest frames, so a guess from the first is far too short."""
    samples = numpy.random.default_rng(0).normal(0, 0.1, 2 * rate) * (numpy.arange(2 * rate) < rate // 4)
    content = encoded(samples, "MP3", rate=rate)
    stated, tag = read(content).samples, b"ID3\3\0\0\0\0\1\0" + bytes(128)
    unstated = read(tag + content[content.index(content[:2], 4) :]).samples
    delay = 1105  # of the encoder and the decoder, which only the first frame tells of
    torch.testing.assert_close(unstated[:, delay : delay + 2 * rate], stated)


def test_samples_that_are_not_finite_are_silenced(read):
    with pytest.warns(UserWarning, match="3 NaN or infinite"):
        got = read(encoded(numpy.array([0.5, math.nan, math.inf, -math.inf, -1.25]), "WAV", "FLOAT"))
    assert got.samples.tolist() == [[0.5, 0, 0, 0, -1.25]]


def test_floats_on_an_integer_scale_are_scaled_down(read):
    with pytest.warns(UserWarning, match="scaled down"):
        assert read(encoded(numpy.array([8000.0, -32000]), "WAV", "FLOAT")).samples.tolist() == [[0.25, -1]]


@pytest.mark.skipif(os.name != "posix", reason="opens a pipe by name")
def test_a_pipe_is_read():
    out, into = os.pipe()
    with open(into, "wb") as file:
        file.write(encoded(tones(seconds=0.01), "WAV", "FLOAT"))
    with open(out), reading.read(f"/dev/fd/{out}") as got:
        assert got.whole().T.tolist() == tones(seconds=0.01).tolist()


def test_a_file_that_is_cut_after_its_check_is_refused(tmp_path):
    (path := tmp_path / "in.raw").write_bytes(encoded(tones(), "WAV"))
    with reading.read(path) as got:
        os.truncate(path, 1000)
        with pytest.raises(ValueError, match=r"in\.raw changed while"):
            got.whole()


def in_blocks(samples, rate, size=777):
    return audio.Audio(samples.split(size, -1), *samples.shape, rate)


@pytest.mark.parametrize("rate", [8000, 11025, 96000])
def test_resampling_keeps_pitch_and_timing_whatever_the_blocks(rate):
    samples = torch.tensor(tones(rate)).T
    got, at_once = (audio.resample(in_blocks(samples, rate, size), 24000).whole() for size in (777, rate))
    assert got.shape == (2, 24000)
    numpy.testing.assert_allclose(got.T[500:-500], tones(24000)[500:-500], atol=1e-3)
    torch.testing.assert_close(got, at_once, atol=1e-6, rtol=0)


def test_resampling_keeps_a_single_sample():
    assert audio.resample(in_blocks(torch.ones(1, 1), 192000), 16000).whole().shape == (1, 1)


@pytest.mark.parametrize("suffix", [*writing.FORMATS, ".WAV"])
def test_writing_clips(suffix, read, tmp_path):
    loud = torch.tensor(tones()).T * 2.2
    writing.write(tmp_path / "out", in_blocks(loud, 16000), suffix)
    got = read((tmp_path / "out").read_bytes())
    torch.testing.assert_close(got.samples[:, 400:-400], loud.clamp(-1, 1)[:, 400:-400], atol=0.2, rtol=0)


@pytest.mark.parametrize("suffix", writing.FORMATS)
def test_running_out_of_room_is_an_error_up_to_the_last_byte(suffix, tmp_path):
    noise, path = in_blocks(0.1 * torch.randn(2, 64000), 16000), tmp_path / "out"
    writing.write(path, noise, suffix)
    size = path.stat().st_size
    for room in (10, size // 2, size - 1):
        with pytest.raises(OSError, match="too large"), room_for(room):
            writing.write(path, noise, suffix)


def test_what_is_too_long_for_a_wav_header_is_written_as_rf64(tmp_path):
    writing.write(tmp_path / "out", audio.Audio([torch.zeros(2, 9)], 2, 2**30, 16000), ".wav")
    assert soundfile.info(tmp_path / "out").format == "RF64"
