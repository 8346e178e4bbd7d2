"""`snakefuse decode` on files of many blocks."""

import gc
import os
import sys
import tracemalloc
from pathlib import Path

import numpy
import pytest
import torch
from cli.published import MEL, RATE
from cli.running import DEVICES, assert_fails_in_one_line, run
from harness import live_storages
from zoo import peer

import snakefuse as sf
from snakefuse.cli.codecs import resynthesis
from snakefuse.cli.codecs.audio import Audio
from snakefuse.cli.codecs.codec import Codec
from snakefuse.cli.codecs.load import load
from snakefuse.cli.codecs.mel import LogMel, MelStream
from snakefuse.cli.main import app
from snakefuse.runtime.accelerate import accelerate


@pytest.fixture(autouse=True)
def _small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resynthesis, "BLOCK_SAMPLES", 1000)


def write_noise(shape, rate=RATE, name="in.wav"):
    peer("av")
    samples = numpy.random.default_rng(0).normal(0, 0.2, shape)
    peer("soundfile").write(name, samples, rate)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["dac", "snac", "oobleck", "bigvgan", "encodec", "snac_attention"])
@torch.no_grad()
def test_blocks_equal_the_whole(kind, device, saved):
    codec = load(str(saved(kind)[0]))
    for block in codec.model.to(device).modules():
        if type(block).__name__ == "NoiseBlock":  # a stream draws other noise
            block.linear.parametrizations.weight.original0.zero_()
    fast = accelerate(codec.decoder, codec.example(0.1), precision="fp32")
    samples = 0.3 * torch.randn(3, 2503)
    torch.manual_seed(1)
    blocks = [*resynthesis.resynthesised(Audio(samples.split(777, -1), 3, 2503, RATE), codec, fast).blocks]
    assert (len(blocks) == 1) == (kind == "snac_attention")
    torch.manual_seed(1)
    expected = codec.resynthesise(samples, codec.decoder)
    torch.testing.assert_close(torch.cat(blocks, -1), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("size", [1, 50, 333])
def test_the_mel_spectrogram_in_chunks(size):
    mel, audio = LogMel(MEL), 0.3 * torch.randn(2, 1, 800)
    stream = MelStream(mel)
    torch.testing.assert_close(torch.cat([*map(stream.push, audio.split(size, -1)), stream.flush()], -1), mel(audio))


def test_the_file_is_the_same_as_in_one_piece(saved, monkeypatch):
    write_noise((40_001, 2), 44100)
    with monkeypatch.context() as patch:
        patch.delattr(Codec, "resynthesise")
        assert run("decode", saved("dac")[0], "in.wav", "blocks.wav", "--device", "cpu").stderr == ""
    monkeypatch.setattr(resynthesis, "BLOCK_SAMPLES", 10**6)
    run("decode", saved("dac")[0], "in.wav", "whole.wav", "--device", "cpu")
    blocks, whole = (peer("soundfile").read(name, dtype="int16")[0] for name in ("blocks.wav", "whole.wav"))
    assert blocks.shape == whole.shape == (7256, 2)
    assert whole.std(0).min() > 100
    assert numpy.abs(blocks - whole).max() <= 1


@pytest.mark.parametrize(("kind", "source"), [("dac", "in.wav"), ("bigvgan", "in.flac")])
def test_memory_does_not_grow_with_the_length(kind, source, saved, monkeypatch):
    """The tensors that are alive as the last samples are written, and the peak of Python and numpy until then."""
    monkeypatch.setattr(resynthesis, "BLOCK_SAMPLES", 8000)
    peer("av")
    from snakefuse.cli.codecs import writing

    folder, held, built = saved(kind)[0], [], {}
    as_frames = writing.as_frames

    def building_once(model, example, **options):
        """A build is slow to trace, and its peak would hide the audio's."""
        if example.shape not in built:
            built[example.shape] = accelerate(model, example, **options)
        return built[example.shape]

    monkeypatch.setattr(sf, "accelerate", building_once)

    def measuring(*arguments):
        for frame in as_frames(*arguments):
            if 1 < frame.samples < 1 << 14:  # the last, and not the trial of the format
                tensors = {each.data_ptr(): each.nbytes() for each in live_storages()}
                held.append(sum(tensors.values()) + tracemalloc.get_traced_memory()[1])
            yield frame

    for seconds in (3, 8, 48):
        write_noise(seconds * 16000, 16000, source)
        gc.collect()
        with monkeypatch.context() as patch:
            patch.setattr(writing, "as_frames", measuring)
            if held:  # the first run only imports and builds, which tracing would slow
                tracemalloc.start()
            try:
                assert run("decode", folder, source, "out.wav", "--device", "cpu").exit_code == 0
            finally:
                tracemalloc.stop()
    assert len(held) == 3
    assert held[2] - held[1] < 40 * RATE  # half of what the extra audio takes in OUT, its smallest form


def test_a_failure_near_the_end_leaves_the_old_output(saved, monkeypatch):
    write_noise(40_000)
    Path("out.wav").write_text("precious")
    monkeypatch.setattr(MelStream, "flush", lambda _: torch.full((1, 10, 9), torch.nan))
    assert_fails_in_one_line(run("decode", saved("bigvgan")[0], "in.wav", "out.wav", "--device", "cpu"), "gave NaN")
    assert sorted(os.listdir()) == ["in.wav", "out.wav"]
    assert Path("out.wav").read_text() == "precious"


def test_a_terminal_gets_a_progress_bar(saved, monkeypatch, capsys):
    write_noise(4000)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    app(["decode", str(saved("bigvgan")[0]), "in.wav", "out.wav", "--device", "cpu"], standalone_mode=False)
    out, err = capsys.readouterr()
    assert out.startswith("Wrote out.wav")
    assert all(each in err for each in ("Decoding", " 47%", "100%"))
