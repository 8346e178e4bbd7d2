"""The makers' own models, small and with weights that give a signal."""

import torch
from zoo import old_weight_norm, peer, randomise

import snakefuse as sf

STAGES = {
    "upsample_initial_channel": 32,
    "upsample_rates": [4, 2],
    "upsample_kernel_sizes": [8, 4],
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
}
HIFIGAN = STAGES | {"num_mels": 10, "resblock": "1"}
BIGVGAN = HIFIGAN | {"activation": "snakebeta", "snake_logscale": True}
BIGVGAN |= {"use_tanh_at_final": False, "use_bias_at_final": False}
ISTFTNET = STAGES | {"style_dim": 6, "gen_istft_n_fft": 20, "gen_istft_hop_size": 5}
CONFIGS = {sf.models.BigVGAN: BIGVGAN, sf.models.HiFiGAN: HIFIGAN, sf.models.ISTFTNet: ISTFTNET}


def bigvgan(config=BIGVGAN):
    with old_weight_norm():
        return randomise(peer("bigvgan").BigVGAN(peer("bigvgan.env").AttrDict(config)))


def kokoro(config=ISTFTNET):
    with old_weight_norm():
        return randomise(peer("kokoro.istftnet").Generator(**config))


def inputs_for(model_type, batch=2, frames=9):
    if model_type is not sf.models.ISTFTNet:
        return (torch.randn(batch, 10, frames),)
    f0 = torch.rand(batch, frames) * 200 + 80
    f0[:, 1] = 0  # unvoiced
    return torch.randn(batch, 32, frames), torch.randn(batch, 6), f0


def seeded(model, *inputs):
    torch.manual_seed(1)
    return model(*inputs)


def assert_same_audio(got, expected, tolerance=1e-5):
    """The worst sample's error, as a share of the peak."""
    assert got.shape == expected.shape
    assert expected.std() > 0.01
    assert (got.cpu().double() - expected).abs().max() <= tolerance * expected.abs().max()


def assert_same_gradients(ours, theirs, tolerance):
    """Each parameter's worst error, as a share of its largest gradient, or of a typical one where that is noise."""
    expected = {name: each.grad for name, each in theirs.named_parameters() if each.grad is not None}
    got = {name: each.grad for name, each in ours.named_parameters() if each.requires_grad}
    assert got.keys() == expected.keys()
    typical = torch.stack([each.abs().max() for each in expected.values()]).median()
    assert typical > 0
    for name, gradient in expected.items():
        assert (got[name].cpu() - gradient).abs().max() <= tolerance * max(gradient.abs().max(), typical), name
