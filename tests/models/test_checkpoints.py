import json
import sys
from fractions import Fraction

import pytest
import torch
from models import makers
from models.makers import BIGVGAN, CONFIGS, HIFIGAN, ISTFTNET, assert_same_audio, inputs_for, randomise, seeded
from safetensors.torch import save_file
from zoo import peer

from snakefuse.models import BigVGAN, HiFiGAN, ISTFTNet
from snakefuse.models.checkpoint_names import choose_checkpoint

WEIGHTS = "bigvgan_generator.pt"


@pytest.fixture
def folder(tmp_path):
    randomise(BigVGAN(BIGVGAN)).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    torch.save({"generator": change(torch.load(folder / WEIGHTS)["generator"])}, folder / WEIGHTS)


def cut(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_trained_model_comes_back_bit_for_bit(model_type, tmp_path):
    model, inputs = model_type(CONFIGS[model_type]), inputs_for(model_type)
    untrained = seeded(model, *inputs)
    untrained.square().mean().backward()
    torch.optim.Adam(model.parameters()).step()
    assert not torch.equal(seeded(model, *inputs), untrained)
    for prepare in (model.train, model.freeze):
        prepare().save_pretrained(tmp_path)
        loaded = model_type.from_pretrained(str(tmp_path))
        assert loaded.config == model.config
        assert loaded.state_dict().keys() == model.state_dict().keys()
        assert torch.equal(seeded(loaded, *inputs), seeded(model, *inputs))


@pytest.mark.parametrize("form", ["hook", "parametrization", "removed"])
def test_every_form_of_weight_norm_loads(form, folder):
    theirs, x = makers.bigvgan(), torch.randn(1, 10, 9)
    if form != "hook":
        theirs.remove_weight_norm()
    if form == "parametrization":
        for module in list(theirs.modules()):
            if isinstance(module, (torch.nn.Conv1d, torch.nn.ConvTranspose1d)):
                torch.nn.utils.parametrizations.weight_norm(module)
        randomise(theirs)
    theirs._save_pretrained(folder)
    assert_same_audio(BigVGAN.from_pretrained(folder)(x), theirs(x))
    for model in (BigVGAN(BIGVGAN), BigVGAN(BIGVGAN).remove_weight_norm(), BigVGAN(BIGVGAN).freeze()):
        model.load_state_dict(theirs.state_dict())
        assert_same_audio(model(x), theirs(x))


def test_a_pruned_filter_survives_weight_norm():
    pruned, model, x = HiFiGAN(HIFIGAN).remove_weight_norm(), HiFiGAN(HIFIGAN), torch.randn(1, 10, 9)
    pruned.conv_pre.weight.data[3] = 0
    model.load_state_dict(pruned.state_dict())
    assert_same_audio(model(x), pruned(x))


def test_a_training_folder_of_hifigans_authors(tmp_path):
    """Their files have no suffix, and are in torch's format from before 1.6."""
    old, new, x = randomise(HiFiGAN(HIFIGAN)), randomise(HiFiGAN(HIFIGAN)), torch.randn(1, 10, 9)
    (tmp_path / "config.json").write_text(json.dumps(HIFIGAN | {"learning_rate": 2e-4}))
    torch.save({"steps": 5000}, tmp_path / "do_00005000")
    torch.save({"generator": old.state_dict()}, tmp_path / "g_00005000", _use_new_zipfile_serialization=False)
    assert torch.equal(HiFiGAN.from_pretrained(tmp_path)(x), old(x))

    torch.save({"generator": new.state_dict()}, tmp_path / "g_00010000")
    assert torch.equal(HiFiGAN.from_pretrained(tmp_path)(x), new(x))
    assert torch.equal(HiFiGAN.from_pretrained(tmp_path, filename="g_00005000")(x), old(x))


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("generator.pt", "model.safetensors g_00000001"),
        ("model.safetensors", "model.fp16.safetensors model.safetensors.index.json pytorch_model.bin"),
        ("pytorch_model.bin", "model.fp16.safetensors"),
        ("model.fp32.safetensors", "model.bf16.safetensors model.fp16.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16-00001-of-00002.safetensors"),
        ("model.safetensors.ema.index.json", "model-00001-of-00002.ema.safetensors"),
        ("g_100", "g_99 g_101.part do_200 g_best"),
        ("g_00000002.pt", "g_00000001.pt do_00000002.pt"),
        ("mine.ckpt", "._mine.ckpt optimizer.pt discriminator.pth config.json"),
    ],
)
def test_which_file_is_the_checkpoint(chosen, others):
    assert choose_checkpoint([*others.split(), chosen], ["generator.pt"]) == chosen


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: {"generator": torch.nn.DataParallel(model).state_dict()},
        lambda model: {f"_orig_mod.module.{key}": each for key, each in model.state_dict().items()},
        lambda model: {key.replace("ups.0.", "ups.0._orig_mod."): each for key, each in model.state_dict().items()},
        lambda model: {"state_dict": {f"generator._orig_mod.{key}": each for key, each in model.state_dict().items()}},
        lambda model: {"model": model.state_dict(), "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    ],
)
def test_keys_as_training_scripts_save_them(wrap, folder):
    model = BigVGAN.from_pretrained(folder)
    torch.save(wrap(model), folder / WEIGHTS)
    torch.testing.assert_close(BigVGAN.from_pretrained(folder).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("variant", "shard_size"), [("fp16", "1GB"), (None, "20KB"), ("fp16", "10KB")])
def test_shards_and_variants_with_a_byte_order_mark(variant, shard_size, tmp_path):
    transformers = peer("transformers")
    shape = {"upsample_initial_channel": 32, "upsample_rates": [4], "upsample_kernel_sizes": [8]}
    config = transformers.SpeechT5HifiGanConfig(model_in_dim=10, normalize_before=False, initializer_range=0.1, **shape)
    theirs, x = transformers.SpeechT5HifiGan(config).eval().half(), torch.randn(1, 10, 3)
    theirs.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
    assert any(tmp_path.glob("*.index.*")) == (shard_size != "1GB")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert_same_audio(HiFiGAN.from_pretrained(tmp_path)(x)[:, 0], theirs.float()(x.mT))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "model.safetensors"])
def test_a_truncated_checkpoint(name, share, folder):
    tensors = torch.load(folder / WEIGHTS)["generator"]
    if name.endswith(".pt"):
        torch.save(tensors, folder / name, _use_new_zipfile_serialization=name == "zip.pt")
    else:
        save_file(tensors, folder / name)
    BigVGAN.from_pretrained(folder, filename=name)
    cut(folder / name, share)
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        BigVGAN.from_pretrained(folder, filename=name)


def with_files(contents):
    """In place of the weights."""

    def damage(folder):
        (folder / WEIGHTS).unlink()
        for name, text in contents.items():
            (folder / name).write_text(text)

    return damage


def with_config(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(BIGVGAN | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "cannot read .*config.json: No such file"),
        (lambda folder: cut(folder / "config.json", 0.5), "config.json is truncated, or is not JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), "must hold a JSON object, got list"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"holds no {WEIGHTS}"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda folder: torch.save({"generator": Fraction(1)}, folder / WEIGHTS), "pickled fractions.Fraction"),
        (lambda folder: torch.save([1, 2], folder / WEIGHTS), "lacks conv_pre.bias"),
        (lambda folder: HiFiGAN(HIFIGAN).save_pretrained(folder), "does not describe BigVGAN.*no activation"),
        (with_files({"a.pt": "", "b.pth": ""}), r"several checkpoints \(a.pt, b.pth\).*filename="),
        (with_files({"model.safetensors.index.json": "{}"}), "index.json must have a weight_map"),
        (with_files({"pytorch_model.bin.index.json": '{"weight_map": {"a": "1.bin"}}'}), "1.bin: No such file"),
        (with_config(num_mels=80), r"conv_pre.weight_v is \(32, 10, 7\) and not \(32, 80, 7\)"),
        (with_config(use_bias_at_final=True), "it lacks conv_post.bias$"),
        (with_config(activation="snake"), r"the model has no resblocks.0.activations.0.act.beta, .* and 34 more"),
        (
            lambda folder: rewrite(folder, lambda state: state | {"conv_pre.bias": state["conv_pre.bias"].char()}),
            "conv_pre.bias is torch.int8",
        ),
    ],
)
def test_a_damaged_folder(damage, message, folder):
    damage(folder)
    with pytest.raises(ValueError, match=message):
        BigVGAN.from_pretrained(folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        (BigVGAN, {"activation": "relu"}, "activation must be 'snake' or 'snakebeta', got 'relu'"),
        (BigVGAN, {"snake_logscale": "false"}, "snake_logscale must be true or false, got 'false'"),
        (BigVGAN, {"num_mels": 0}, "num_mels must be an integer of at least 1, got 0"),
        (HiFiGAN, {"resblock": "3"}, "resblock must be '1' or '2', got '3'"),
        (HiFiGAN, {"leaky_relu_slope": None}, "leaky_relu_slope must be a finite number"),
        (HiFiGAN, {"upsample_rates": []}, "upsample_rates must be a list of positive integers"),
        (HiFiGAN, {"upsample_rates": [4]}, r"upsample_kernel_sizes .* upsample_rates \[4\], got \[8, 4\]"),
        (HiFiGAN, {"upsample_rates": [9, 2]}, "no smaller than each of upsample_rates"),
        (HiFiGAN, {"resblock_dilation_sizes": [1, 3, 5]}, "a list of lists"),
        (HiFiGAN, {"resblock_dilation_sizes": [[1]]}, "a list for each of resblock_kernel_sizes"),
        (HiFiGAN, {"resblock_kernel_sizes": [3, 4, 5]}, "must be odd"),
        (HiFiGAN, {"upsample_initial_channel": 3}, "at least 4, got 3"),
        (ISTFTNet, {"upsample_kernel_sizes": [9, 4]}, "by an even number, got 4 and 9"),
        (ISTFTNet, {"gen_istft_n_fft": 15}, "must be even"),
    ],
)
def test_a_bad_config(model_type, changes, message):
    with pytest.raises(ValueError, match=message):
        model_type(CONFIGS[model_type] | changes)


def test_only_a_checkpoint_with_no_affine_norm_gets_identities(tmp_path):
    ISTFTNet(ISTFTNET).save_pretrained(tmp_path)
    checkpoint = torch.load(tmp_path / "generator.pt")
    del checkpoint["generator"]["resblocks.0.adain1.0.norm.bias"]
    torch.save(checkpoint, tmp_path / "generator.pt")
    with pytest.raises(ValueError, match=r"lacks resblocks\.0\.adain1\.0\.norm\.bias"):
        ISTFTNet.from_pretrained(tmp_path)


def test_a_bad_source(folder, monkeypatch):
    with pytest.raises(TypeError, match="config must be a mapping"):
        BigVGAN("config.json")
    with pytest.raises(TypeError, match="source must be a folder or a hub name"):
        BigVGAN.from_pretrained(None)
    with pytest.raises(ValueError, match=r"there is no folder .*missing"):
        BigVGAN.from_pretrained(str(folder / "missing"))
    with pytest.raises(ValueError, match=f"is a file.*filename='{WEIGHTS}'"):
        BigVGAN.from_pretrained(folder / WEIGHTS)
    with pytest.raises(ValueError, match="revision='main' needs a hub name"):
        BigVGAN.from_pretrained(folder, revision="main")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(RuntimeError, match=r"needs huggingface_hub.*\[hub\]"):
        BigVGAN.from_pretrained("maker/model")
