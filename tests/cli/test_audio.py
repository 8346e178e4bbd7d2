import io
import math
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from cli.running import room_for

from snakefuse.cli.codecs.audio import Audio

av = pytest.importorskip("av")
soundfile = pytest.importorskip("soundfile")  # another implementation, to check FFmpeg's against

from snakefuse.cli.codecs import reading, resampling, writing  # noqa: E402


def tones(rate=16000, seconds=1.0, channels=2):
    """(samples, channels), with another pitch in each channel: 40 Hz, 80 Hz, and so on."""
    time = numpy.arange(round(rate * seconds))[:, None] / rate
    return (0.5 * numpy.sin(2 * math.pi * time * 40 * numpy.arange(1, channels + 1))).astype("f")


def pitches(got):
    """Of each channel, as its place among `tones`."""
    hertz = torch.fft.rfft(got.samples).abs().argmax(-1) * got.rate / got.samples.shape[-1]
    return (hertz / 40).round().tolist()


def encoded(samples, form, subtype=None, rate=16000):
    content = io.BytesIO()
    soundfile.write(content, samples, rate, subtype, format=form)
    return content.getvalue()


def muxed(container, codec, tracks, rate=16000, default=None, picture=None, title=None):
    """A file by FFmpeg with an audio track for each array, after a track with one picture in that codec."""
    content = io.BytesIO()
    with av.open(content, "w", container) as file:
        file.metadata.update({"title": title} if title else {})
        video = picture and file.add_stream(picture, 1, width=16, height=16)
        if picture == "png":
            video.codec_context.pix_fmt, video.disposition = "rgb24", av.stream.Disposition.attached_pic
        streams = [file.add_stream(codec, rate, layout=f"{samples.shape[1]}c") for samples in tracks]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        if video:
            file.mux([*video.encode(av.VideoFrame.from_ndarray(numpy.zeros((16, 16, 3), "B"))), *video.encode(None)])
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", stream.codec_context.layout)
            frame.sample_rate, frame.pts = rate, 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
    data = content.getvalue()
    return data.replace(title.encode(), title.encode("latin-1").ljust(len(title.encode()))) if title else data


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, name="in.wav"):  # whatever it holds
        Path(name).write_bytes(content)
        with reading.read(Path(name)) as got:
            samples = got.whole()
        assert samples.shape == (got.channels, got.length)
        return SimpleNamespace(samples=samples, rate=got.rate, layout=got.layout)

    return read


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
        ("CAF", "PCM_24", 2e-7),
        ("FLAC", "PCM_24", 2e-7),
        ("OGG", "VORBIS", 0.1),
        ("MP3", None, 0.1),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_each_format_is_read_whole(form, subtype, tolerance, read, capfd):
    samples = tones(seconds=4)  # FFmpeg ends a Vorbis file of a single page 256 samples early
    got = read(encoded(samples, form, subtype))
    assert (got.rate, got.samples.shape) == (16000, (2, 64000))
    assert numpy.abs(got.samples.T.numpy() - samples)[400:-400].max() <= tolerance
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("container", "codec", "options", "tolerance"),
    [
        ("ipod", "aac", {}, 0.1),
        ("mp4", "aac", {"picture": "mpeg4"}, 0.1),
        ("webm", "libopus", {}, 0.1),
        ("ogg", "libopus", {}, 0.1),
        ("mp3", "libmp3lame", {"picture": "png"}, 0.1),
        ("ipod", "alac", {}, 2e-7),
        ("wav", "pcm_s64le", {"title": "café in Latin-1"}, 1e-7),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_what_ffmpeg_writes_starts_on_time(container, codec, options, tolerance, read):
    sweep = 0.5 * numpy.sin(numpy.linspace(10, 40, 12000, dtype="f") ** 2)[:, None]  # no shift of it is like it
    got = read(muxed(container, codec, [sweep], 48000, **options))
    assert got.rate == 48000
    assert 0 <= got.samples.shape[-1] - len(sweep) < 1024  # AAC fills its last frame
    assert numpy.abs(got.samples.T.numpy()[: len(sweep)] - sweep)[1000:-1000].max() <= tolerance


@pytest.mark.parametrize(("default", "expected"), [(None, [1]), (1, [1, 2])])
def test_the_default_track_is_read_or_else_the_first(default, expected, read):
    assert pitches(read(muxed("matroska", "flac", [tones(channels=1), tones()], default=default))) == expected


def test_vorbis_channels_come_in_the_order_of_a_wav(read):
    got = read(encoded(tones(channels=6), "OGG"))  # left, centre, right, the two at the back, and the subwoofer
    assert (got.layout, pitches(got)) == ("5.1", [1, 3, 2, 6, 4, 5])


def test_a_change_of_format_midway_is_converted_to_the_first(read):
    first, second = tones(seconds=1.024, channels=1), tones(32000, 1.024)[:, 1:].repeat(2, 1)
    got = read(muxed("adts", "aac", [first]) + muxed("adts", "aac", [second], 32000))
    assert (got.rate, got.samples.shape) == (16000, (1, 2 * 16384 + 1024 + 512))  # each has a frame of delay
    halves = got.samples.tensor_split(2, -1)
    assert [pitches(SimpleNamespace(samples=half, rate=16000)) for half in halves] == [[1], [2]]


@pytest.mark.parametrize("form", ["WAV", "AIFF", "FLAC", "OGG", "MP3"])
@pytest.mark.filterwarnings("ignore:FFmpeg reads")
def test_a_truncated_file_is_read_as_far_as_it_goes(form, read, capfd):
    content = encoded(numpy.random.default_rng(0).normal(0, 0.1, 64000), form)
    whole, cut = read(content).samples, read(content[: len(content) * 3 // 4]).samples
    assert 32000 < cut.shape[-1] < 50000
    assert torch.equal(cut[:, :32000], whole[:, :32000])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("form", ["FLAC", "OGG", "MP3"])
def test_a_hole_is_skipped_with_a_warning(form, read):
    content = encoded(numpy.random.default_rng(0).normal(0, 0.1, 128000), form)
    middle = len(content) // 2
    with pytest.warns(UserWarning, match=r"FFmpeg reads [67]\.\d\d s of in\.wav, and reports: \w"):
        got = read(content[:middle] + bytes(2000) + content[middle + 2000 :])
    late = read(content).samples[0, -8000:-7990]
    assert (got.samples[0].unfold(0, 10, 1) == late).all(-1).any()  # what follows the hole is there


def test_joined_files_are_read_to_the_end_at_their_own_level(read):
    """Where they meet, the Opus decoder overshoots."""
    got = read(2 * encoded(tones(), "OGG", "OPUS"))
    assert got.samples.shape == (2, 96000)
    for start in (0, 48000):
        assert numpy.abs(got.samples.T.numpy()[start : start + 48000] - tones(48000))[9600:-1200].max() <= 0.1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "is not audio that FFmpeg knows"),
        (encoded(tones(), "FLAC")[:30], "it is damaged"),
        (muxed("mp4", "aac", [], picture="mpeg4"), "it has no audio track"),
        (encoded(numpy.zeros(0), "WAV"), "it holds no samples"),
        (encoded(numpy.zeros((9, 65)), "WAV"), "it has 65 channels"),
        (encoded(numpy.full(9, math.nan), "WAV", "FLOAT"), "every sample is NaN"),
    ],
    ids=range(7),
)
def test_files_that_cannot_be_read(content, message, read, capfd):
    with pytest.raises(ValueError, match=f"^cannot read in.wav: .*{message}"):
        read(content)
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(os.name != "posix", reason="Windows allows no colon in a name")
@pytest.mark.parametrize("name", ["12:30.wav", "data:,a.wav", "concat:a|b", "-", "100%d.wav", "声 é.wav"])
def test_a_name_is_only_a_name(name, read):
    writing.write(Path(name), in_blocks(torch.full((1, 3), 0.25), 8000), ".wav")
    assert os.listdir() == [name]
    assert read(Path(name).read_bytes(), name).samples.tolist() == [[0.25] * 3]


@pytest.mark.parametrize(
    "playlist",
    ["#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n", "ffconcat version 1.0\nfile {}\n"],
)
def test_a_playlist_is_not_followed(playlist, read):
    Path("a.mp3").write_bytes(encoded(tones(), "MP3"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for entry in ("a.mp3", f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"):
            with pytest.raises(ValueError, match="is a playlist"):
                read(playlist.format(entry).encode(), "list.m3u8")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):  # nothing has connected
            server.accept()


@pytest.mark.parametrize("size", [bytes(4), b"\xff" * 4])
def test_files_written_to_a_pipe_state_no_length(size, read):
    wav, flac = bytearray(encoded(tones(), "WAV")), bytearray(encoded(tones(), "FLAC"))
    wav[4:8] = wav[40:44] = size
    flac[22:26] = bytes(4)
    for content in (wav, flac):
        numpy.testing.assert_allclose(read(content).samples.T, tones(), atol=4e-5)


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
    with open(out), reading.read(Path(f"/dev/fd/{out}")) as got:
        assert got.whole().T.tolist() == tones(seconds=0.01).tolist()


def test_a_file_that_is_cut_after_its_check_is_refused(tmp_path):
    (path := tmp_path / "in.raw").write_bytes(encoded(tones(), "WAV"))
    with reading.read(path) as got:
        os.truncate(path, 1000)
        with pytest.raises(ValueError, match=r"in\.raw: it changed while"):
            got.whole()


def in_blocks(samples, rate, size=777, layout=None):
    return Audio(samples.split(size, -1), *samples.shape, rate, layout)


@pytest.mark.parametrize("rate", [8000, 11025, 96000])
def test_resampling_keeps_pitch_and_timing_whatever_the_blocks(rate):
    samples = torch.tensor(tones(rate)).T
    got, at_once = (resampling.resample(in_blocks(samples, rate, size), 24000).whole() for size in (777, rate))
    assert got.shape == (2, 24000)
    numpy.testing.assert_allclose(got.T[500:-500], tones(24000)[500:-500], atol=1e-3)
    torch.testing.assert_close(got, at_once, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("hertz", "gain"), [(11000, 1), (12100, 0)])
def test_resampling_keeps_what_the_new_rate_holds_and_nothing_else(hertz, gain):
    before, after = (torch.sin(2 * math.pi * hertz * torch.arange(rate).double() / rate) for rate in (44100, 24000))
    got = resampling.resample(in_blocks(before.float()[None], 44100), 24000).whole()
    assert (got[0] - gain * after)[500:-500].abs().max() < 1e-6


def test_resampling_keeps_a_single_sample():
    assert resampling.resample(in_blocks(torch.ones(1, 1), 192000), 16000).whole().shape == (1, 1)


@pytest.mark.parametrize("suffix", [*writing.FORMATS, ".WAV"])
def test_writing_clips(suffix, tmp_path):
    loud = torch.tensor(tones()).T * 3  # further past 1 than any tolerance
    assert writing.write(tmp_path / "out", in_blocks(loud, 16000), suffix) == 16000
    got, rate = soundfile.read(tmp_path / "out")
    assert (rate, got.shape) == (16000, (16000, 2))
    tolerance = 0.2 if writing.FORMATS[suffix.lower()].bit_rate else 4e-5
    numpy.testing.assert_allclose(got[400:-400], loud.clamp(-1, 1).T[400:-400], atol=tolerance)


@pytest.mark.parametrize(("suffix", "rate", "written"), [(".ogg", 44100, 48000), (".mp3", 96000, 48000)])
def test_a_rate_that_the_format_lacks_is_converted(suffix, rate, written, tmp_path):
    assert writing.write(tmp_path / "out", in_blocks(torch.tensor(tones(rate, 0.25)).T, rate), suffix) == written
    got, _ = soundfile.read(tmp_path / "out")
    numpy.testing.assert_allclose(got[1000:-1000], tones(written, 0.25)[1000:-1000], atol=0.1)


@pytest.mark.parametrize(
    ("layout", "in_opus"),
    [
        *((name, name) for name in ("3.0", "quad", "5.0", "5.1", "6.1", "7.1")),
        ("5.1(side)", "5.1"),
        ("2.1", "3 channels"),
        ("4.0", "4 channels"),
    ],
)
def test_channels_keep_their_order_and_their_speakers(layout, in_opus, read):
    channels = av.AudioLayout(layout).nb_channels
    audio = in_blocks(torch.tensor(tones(8000, 0.25, channels)).T, 8000, layout=layout)
    for suffix, expected in {".wav": layout, ".flac": layout, ".ogg": in_opus}.items():
        writing.write(Path("out"), audio, suffix)
        got = read(Path("out").read_bytes())
        assert (got.layout, pitches(got)) == (expected, list(range(1, channels + 1)))


@pytest.mark.parametrize("suffix", writing.FORMATS)
def test_running_out_of_room_is_an_error_up_to_the_last_byte(suffix, tmp_path):
    noise, path = in_blocks(0.1 * torch.randn(2, 16000), 16000), tmp_path / "out"
    writing.write(path, noise, suffix)
    size = path.stat().st_size
    for room in (10, size // 2, size - 1):
        with pytest.raises(OSError, match="too large"), room_for(room):
            writing.write(path, noise, suffix)


def test_what_is_too_long_for_a_wav_header_is_written_as_rf64(tmp_path):
    writing.write(tmp_path / "out", Audio([torch.zeros(2, 9)], 2, 2**30, 16000), ".wav")
    assert soundfile.info(tmp_path / "out").format == "RF64"
