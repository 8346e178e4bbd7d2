import json
import os
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from cli.published import KINDS
from zoo import old_weight_norm, peer, randomise

import snakefuse as sf
from snakefuse.cli.codecs.load import load
from snakefuse.cli.codecs.mel import LogMel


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


def assert_same_weights(source, model):
    torch.testing.assert_close(load(str(source)).model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["dac", "encodec", "oobleck"])
@pytest.mark.parametrize(("variant", "shard_size"), [("fp16", "1GB"), (None, "8KB"), ("fp16", "4KB"), ("ema", "1GB")])
def test_shards_and_variants_as_the_makers_save_them(kind, variant, shard_size, saved, tmp_path):
    model = load(str(saved(kind)[0])).model.half()
    model.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
    assert any(tmp_path.glob("*.index.*")) == (shard_size != "1GB")
    assert_same_weights(tmp_path, model.float())


@pytest.mark.parametrize(
    ("kind", "name"),
    [("dac", "pytorch_model"), ("snac", "pytorch_model"), ("oobleck", "diffusion_pytorch_model")],
)
def test_sharded_pickles(kind, name, saved, tmp_path):
    model = load(str(saved(kind)[0])).model
    shutil.copy(saved(kind)[0] / "config.json", tmp_path)
    shards = {key: f"{name}-0000{index % 2 + 1}-of-00002.bin" for index, key in enumerate(model.state_dict())}
    for shard in set(shards.values()):
        torch.save({key: each for key, each in model.state_dict().items() if shards[key] == shard}, tmp_path / shard)
    (tmp_path / f"{name}.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    assert_same_weights(tmp_path, model)
    (tmp_path / shard).unlink()
    with pytest.raises(ValueError, match=f"cannot read .*{shard}: No such file"):
        load(str(tmp_path))


@pytest.mark.parametrize("kind", ["dac", "encodec", "snac", "oobleck"])
def test_keys_from_compile_and_ddp_and_a_config_from_notepad(kind, copy):
    model = load(str(folder := copy(kind))).model
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    (path,) = set(folder.iterdir()) - {config}
    files = peer("safetensors.torch")
    read, write = (torch.load, torch.save) if path.suffix == ".bin" else (files.load_file, files.save_file)
    wrapped = {
        "_orig_mod.module." + key.replace("decoder.", "decoder._orig_mod."): tensor.clone()
        for key, tensor in read(path).items()
    }
    path.unlink()  # the model's tensors may be mapped from it
    write(wrapped, path)
    assert_same_weights(folder, model)


def test_a_training_run_gives_its_latest_generator_unless_one_is_named(copy):
    first = load(str(folder := copy("bigvgan"))).model
    weights = torch.load(path := (folder / "bigvgan_generator.pt").rename(folder / "g_00005000"))
    weights["generator"]["conv_pre.bias"].fill_(0.25)
    torch.save(weights, folder / "g_00010000")
    torch.save({"steps": 10000}, folder / "do_00010000")
    assert load(str(folder)).decoder.layers.conv_pre.bias.unique().tolist() == [0.25]
    assert_same_weights(path, first)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("weights.pth", {}),
        ("dac/weights.pth", {"latent_dim": 12, "decoder_rates": [2, 2, 2]}),
        ("weights_44khz_8kbps_0.0.1.pth", {"encoder_rates": [2, 5], "decoder_rates": [5, 2]}),
    ],
)
@torch.no_grad()
def test_descripts_own_checkpoint(name, options, tmp_path):
    peer("transformers")
    arguments = {"encoder_dim": 4, "encoder_rates": [2, 4], "decoder_dim": 16, "decoder_rates": [4, 2]}
    arguments |= {"n_codebooks": 2, "codebook_size": 64, "quantizer_dropout": 0.5} | options
    with old_weight_norm(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(peer("dac.model.dac").DAC, "get_delay", lambda _: 0)
        theirs = randomise(peer("dac.model.dac").DAC(**arguments).eval())
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    torch.save({"state_dict": theirs.state_dict(), "metadata": {"kwargs": arguments}}, path)
    audio = 0.3 * torch.randn(1, 1, 400)
    latents = theirs.encode(audio)[0]
    assert latents.std(-1).min() > 1e-3  # the audio reaches the codes
    for source in (tmp_path, path):
        codec = load(str(source))
        assert codec.sample_rate == 44100
        torch.testing.assert_close(codec.encode(audio), latents, atol=2e-5, rtol=0)
        torch.testing.assert_close(codec.decoder(latents), theirs.decode(latents), atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["dac", "oobleck"])
def test_code_that_a_config_names_is_not_run(kind, copy):
    model = load(str(folder := copy(kind))).model
    (folder / "custom.py").write_text("raise SystemExit")
    edit_config(
        folder,
        auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
        attn_implementation="custom",
        quantization_config={"quant_method": "custom"},
    )
    assert_same_weights(folder, model)


def only(name, content):
    """Replaces a folder's safetensors with a pickle."""

    def change(folder):
        next(folder.glob("*.safetensors")).unlink()
        torch.save(content, folder / name)

    return change


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("dac", lambda folder: cut(folder / "model.safetensors"), "model.safetensors is truncated"),
        ("dac", lambda folder: cut(folder / "config.json"), "config.json is truncated"),
        ("dac", lambda folder: (folder / "model.safetensors").unlink(), "holds no model.safetensors .* for DAC"),
        ("dac", lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        ("dac", lambda folder: edit_config(folder, n_codebooks=3), "does not fit.*lacks quantizer.quantizers.2"),
        ("dac", lambda folder: edit_config(folder, downsampling_ratios="2"), "not a valid config"),
        ("dac", lambda folder: edit_config(folder, model_type="bert"), "describes bert; .* DAC, BigVGAN"),
        ("dac", lambda folder: edit_config(folder, n_codebooks=1), "the model has no quantizer.quantizers.1"),
        ("dac", lambda folder: edit_config(folder, codebook_size=32), r"weight is \(64, 8\) and not \(32, 8\)"),
        ("dac", only("pytorch_model.bin", {"a": os.getcwd}), "could run code"),
        ("dac", only("weights.pth", {"a": os.getcwd}), "could run code"),
        ("dac", only("weights.pth", {"a": 1}), "not a checkpoint of descript-audio-codec"),
        ("dac", only("mine.bin", {}), "mine.bin has a name that .* use model.safetensors"),
        ("oobleck", only("diffusion_pytorch_model.bin", {"a": os.getcwd}), "could run code"),
        ("oobleck", only("diffusion_pytorch_model.bin", {"a": torch.ones(1)}), "it lacks .* the model has no a$"),
        ("oobleck", lambda folder: edit_config(folder, decoder_channels=4), r"does not fit.* and not \("),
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
