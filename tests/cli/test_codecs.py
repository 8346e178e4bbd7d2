import json
import os
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from cli.published import KINDS
from zoo import peer

import snakefuse as sf
from snakefuse.codecs.load import load
from snakefuse.codecs.mel import LogMel


@pytest.fixture
def copy(saved, tmp_path):
    return lambda kind: shutil.copytree(saved(kind)[0], tmp_path / "model")


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_resynthesis_is_the_makers_and_plain_torch(kind, saved):
    folder, theirs = saved(kind)
    codec = load(str(folder))
    audio = 0.3 * torch.randn(codec.channels, 1001)
    torch.manual_seed(1)
    with sf.record() as launches:
        got = codec.resynthesise(audio, codec.decoder)
    assert launches == []

    # The silence that is added: whole frames, or for the 48 kHz EnCodec whole chunks, as its feature extractor adds.
    length = {"dac": 1020, "encodec": 1020, "encodec_48k": 1100, "snac": 1024, "snac_attention": 1024}.get(kind, 1016)
    torch.manual_seed(1)
    expected = theirs(F.pad(audio, (0, length - 1001))[None])[0, :, :1001]
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)
    torch.manual_seed(1)
    assert (codec.resynthesise(audio.flip(-1), codec.decoder) - got).std() > 1e-3  # the audio reaches the output
    assert codec.resynthesise(audio[:, :1], codec.decoder).shape == (codec.channels, 1)


def test_channels_go_through_in_groups(saved):
    mono, stereo = (load(str(saved(kind)[0])) for kind in ("dac", "oobleck"))
    audio = 0.3 * torch.randn(3, 200)
    one_by_one = [mono.resynthesise(channel[None], mono.decoder) for channel in audio]
    assert torch.equal(mono.resynthesise(audio, mono.decoder), torch.cat(one_by_one))
    pair, doubled = (stereo.resynthesise(audio[rows], stereo.decoder) for rows in ([0, 1], [2, 2]))
    assert torch.equal(stereo.resynthesise(audio, stereo.decoder), torch.cat([pair, doubled.mean(0, keepdim=True)]))


@pytest.mark.parametrize(
    "entries",
    [
        (1024, 100, 24000, 256, 1024, 0, None),
        (1024, 80, 22050, 256, 1024, 0, 8000),
        (2048, 128, 44100, 512, 1600, 40, None),
    ],
)
def test_the_mel_spectrogram_is_bigvgans(entries):
    config = dict(
        zip(("n_fft", "num_mels", "sampling_rate", "hop_size", "win_size", "fmin", "fmax"), entries, strict=True)
    )
    audio = F.pad(0.2 * torch.randn(2, 5000), (3000, 0))
    expected = peer("bigvgan.meldataset").mel_spectrogram(audio, **config)
    torch.testing.assert_close(LogMel(config)(audio[:, None]), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("root_config", [None, '{"model_type": "acestep"}'])
def test_oobleck_in_a_pipeline(root_config, saved, tmp_path):
    shutil.copytree(saved("oobleck")[0], tmp_path / "vae")
    if root_config:
        (tmp_path / "config.json").write_text(root_config)
    assert load(str(tmp_path)).name == "Oobleck"


def test_code_that_a_config_names_is_not_run(copy):
    folder = copy("dac")
    (folder / "custom.py").write_text("raise SystemExit")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    assert type(load(str(folder)).model) is peer("transformers").DacModel


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("dac", lambda folder: cut(folder / "model.safetensors"), "model.safetensors is truncated"),
        ("dac", lambda folder: cut(folder / "config.json"), "config.json is truncated"),
        ("dac", lambda folder: (folder / "model.safetensors").unlink(), "config of DAC, but no model.safetensors"),
        ("dac", lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        ("dac", lambda folder: edit_config(folder, n_codebooks=3), "does not fit.*lacks quantizer.quantizers.2"),
        ("dac", lambda folder: edit_config(folder, downsampling_ratios="2"), "not a valid config"),
        ("dac", lambda folder: edit_config(folder, model_type="bert"), "describes bert; .* DAC, BigVGAN"),
        ("snac", lambda folder: edit_config(folder, sampling_rate=0), "sampling_rate must be"),
        ("snac", lambda folder: torch.save({"a": os.getcwd}, folder / "pytorch_model.bin"), "could run code"),
        ("bigvgan", lambda folder: cut(folder / "bigvgan_generator.pt"), "truncated"),
        ("bigvgan", lambda folder: edit_config(folder, hop_size=16), "hop_size must be the product"),
    ],
)
def test_a_bad_folder(kind, change, message, copy):
    change(folder := copy(kind))
    with pytest.raises(ValueError, match=message):
        load(str(folder))


@pytest.mark.parametrize(("kind", "package"), [("dac", "transformers"), ("snac", "snac"), ("oobleck", "diffusers")])
def test_a_missing_package(kind, package, saved, monkeypatch):
    folder, _ = saved(kind)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(RuntimeError, match=f"needs {package}: pip install {package}$"):
        load(str(folder))
