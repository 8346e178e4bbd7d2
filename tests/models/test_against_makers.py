"""Each generator equals its makers' on the same weights, loaded from a folder in their format."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from models import makers
from models.makers import BIGVGAN, ISTFTNET, STAGES, assert_same_audio, assert_same_gradients, inputs_for, seeded

import snakefuse as sf
from snakefuse.models import BigVGAN, HiFiGAN, ISTFTNet

BIGVGAN_V2_24KHZ = BIGVGAN | {
    "num_mels": 100,
    "upsample_initial_channel": 1536,
    "upsample_rates": [4, 4, 2, 2, 2, 2],
    "upsample_kernel_sizes": [8, 8, 4, 4, 4, 4],
}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"resblock": "2", "use_tanh_at_final": True, "use_bias_at_final": True},
        {"activation": "snake"},
        {"activation": "snake", "snake_logscale": False, "resblock": "2"},
        {"snake_logscale": False, "upsample_rates": [5, 3], "upsample_kernel_sizes": [11, 6]},
        {"resblock_kernel_sizes": [5], "resblock_dilation_sizes": [[2]]},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())) or "v2",
)
def test_bigvgan(changes, tmp_path):
    theirs = makers.bigvgan(BIGVGAN | changes)
    theirs._save_pretrained(tmp_path)
    ours = BigVGAN.from_pretrained(tmp_path)
    assert list(ours.state_dict()) == list(theirs.state_dict())  # in order, so an optimiser's state fits too
    for frames in (1, 9):
        x = torch.randn(2, 10, frames)
        assert_same_audio(ours(x), theirs(x))

    seed = torch.randn_like(theirs(x))
    ours(x).backward(seed)
    theirs(x).backward(seed)
    assert_same_gradients(ours, theirs, 1e-4)


def test_bigvgan_clamps():
    theirs, ours, x = makers.bigvgan(), BigVGAN(BIGVGAN), torch.randn(1, 10, 9)
    theirs.conv_post.weight_g.data *= 8
    ours.load_state_dict(theirs.state_dict())
    assert (ours(x).abs() == 1).any()
    assert_same_audio(ours(x), theirs(x))


def test_bigvgan_is_one_launch_for_each_convolution_and_activation():
    model = BigVGAN(BIGVGAN)
    with sf.record() as launches:
        model(torch.randn(1, 10, 4))
    assert {launch.backend for launch in launches} == {"reference"}
    ops = [launch.op for launch in launches]
    assert [ops.count(op) for op in ("conv1d", "conv_transpose1d", "antialias")] == [38, 2, 37]
    assert len(ops) == 77


@pytest.mark.parametrize("removes_weight_norm", [False, True])
def test_the_bigvgan_package_reads_what_we_save(removes_weight_norm, tmp_path):
    ours, theirs, x = makers.randomise(BigVGAN(BIGVGAN)), makers.bigvgan(), torch.randn(1, 10, 9)
    if removes_weight_norm:
        ours.remove_weight_norm()
        theirs.remove_weight_norm()
    ours.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == BIGVGAN
    theirs.load_state_dict(torch.load(tmp_path / "bigvgan_generator.pt", weights_only=True)["generator"])
    assert_same_audio(ours(x), theirs(x))


@pytest.mark.gpu
def test_bigvgan_in_fp16_on_the_gpu_stays_near_fp32_on_the_cpu():
    model, x = makers.randomise(BigVGAN(BIGVGAN_V2_24KHZ)).freeze(), torch.randn(1, 100, 200) * 2 - 5
    expected = model(x)
    assert expected.std() > 0.1
    assert (expected.abs() == 1).float().mean() < 0.1  # a clipped sample has no error
    with sf.record() as launches:
        with torch.autocast("cuda", torch.float16):
            under_autocast = model.cuda()(x.cuda())
        halved = model.half()(x.cuda().half())
    assert len(launches) == 2 * (116 + 109)
    assert {launch.backend for launch in launches} <= {"hopper", "cuda", "triton"}
    for audio in (under_autocast, halved):
        error = (audio.cpu().float() - expected).abs()
        assert error.mean() <= 2.5e-3
        assert error.max() <= 1.5e-2


@pytest.mark.parametrize(
    "changes",
    [{}, {"upsample_rates": [2, 2, 3], "upsample_kernel_sizes": [4, 4, 7], "gen_istft_n_fft": 16}],
    ids=["two stages", "three stages"],
)
def test_istftnet(changes):
    theirs, ours, inputs = makers.kokoro(ISTFTNET | changes), ISTFTNet(ISTFTNET | changes), inputs_for(ISTFTNet)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    got, expected = seeded(ours, *inputs), seeded(theirs, *inputs)
    assert_same_audio(got, expected, 1e-4)

    seed = torch.randn_like(expected)
    got.backward(seed)
    expected.backward(seed)
    assert_same_gradients(ours, theirs, 1e-3)


def test_istftnet_from_kokoros_release(tmp_path):
    """It holds the whole model, saved from DataParallel, and no affine maps for the norms."""
    theirs, inputs = makers.kokoro(), inputs_for(ISTFTNet)
    for module in theirs.modules():
        if isinstance(module, torch.nn.InstanceNorm1d):
            module.reset_parameters()
    decoder = {f"module.generator.{name}": each for name, each in theirs.state_dict().items() if ".norm." not in name}
    other = {"module.encode.weight": torch.ones(3)}
    torch.save({"bert": other, "decoder": other | decoder}, tmp_path / "kokoro-v1_0.pth")
    config = {"istftnet": {key: value for key, value in ISTFTNET.items() if key != "style_dim"}, "style_dim": 6}
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_mels": 80}))
    assert_same_audio(seeded(ISTFTNet.from_pretrained(tmp_path), *inputs), seeded(theirs, *inputs), 1e-4)


def with_signal(model):
    """transformers starts its convolutions near zero."""
    for module in model.modules():
        if isinstance(module, (torch.nn.Conv1d, torch.nn.ConvTranspose1d)):
            module.reset_parameters()
            module.weight.data *= 1.5
    return model


@pytest.mark.parametrize("normalize_before", [True, False])
def test_hifigan_from_speecht5(normalize_before, tmp_path):
    transformers = makers.peer("transformers")
    config = transformers.SpeechT5HifiGanConfig(
        model_in_dim=10, leaky_relu_slope=0.2, normalize_before=normalize_before, **STAGES
    )
    theirs, x = with_signal(transformers.SpeechT5HifiGan(config)), torch.randn(2, 10, 9)
    theirs.mean.normal_()
    theirs.scale.uniform_(0.5, 2)
    theirs.save_pretrained(tmp_path)
    ours = HiFiGAN.from_pretrained(tmp_path)
    got, expected = ours(x), theirs(x.mT)[:, None]
    assert_same_audio(got, expected)

    seed = torch.randn_like(expected)
    got.backward(seed)
    expected.backward(seed)
    theirs.ups = theirs._modules.pop("upsampler")
    assert_same_gradients(ours, theirs, 1e-4)


@pytest.mark.parametrize("speaker_channels", [0, 4])
def test_hifigan_from_a_whole_vits(speaker_channels, tmp_path):
    transformers = makers.peer("transformers")
    small = {"hidden_size": 8, "num_hidden_layers": 1, "ffn_dim": 8, "spectrogram_bins": 8, "num_speakers": 2}
    config = transformers.VitsConfig(flow_size=10, speaker_embedding_size=speaker_channels, **small, **STAGES)
    whole = transformers.VitsModel(config)
    with_signal(whole.decoder).apply_weight_norm()
    makers.randomise(whole).save_pretrained(tmp_path)
    x, speaker = torch.randn(2, 10, 9), torch.randn(2, speaker_channels, 1) if speaker_channels else None
    assert_same_audio(HiFiGAN.from_pretrained(tmp_path)(x, speaker), whole.decoder(x, speaker))


def test_the_training_benchmark_runs(tmp_path, monkeypatch, capsys):
    makers.peer("bigvgan")
    (tmp_path / "config.json").write_text(json.dumps(BIGVGAN | {"resblock": "2"}))
    options = ["--config", str(tmp_path / "config.json"), "--device", "cpu", "--frames", "8", "--repeats", "1"]
    monkeypatch.setattr(sys, "argv", ["training.py", *options])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is restored
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "training.py"), run_name="__main__")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["`bigvgan`", "snakefuse"]
    theirs, ours = (float(row[-1]) for row in rows)
    assert 0 < ours <= 2 * theirs
