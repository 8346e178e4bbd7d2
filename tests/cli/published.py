"""Small random codecs, saved by their makers' code as their makers publish them."""

import json
from functools import partial

import torch
from zoo import old_weight_norm, peer, randomise

RATE = 8000
MEL = {"n_fft": 64, "num_mels": 10, "sampling_rate": RATE, "hop_size": 8, "win_size": 48, "fmin": 0, "fmax": None}
BIGVGAN = MEL | {
    "upsample_initial_channel": 16,
    "upsample_rates": [4, 2],
    "upsample_kernel_sizes": [8, 4],
    "resblock": "1",
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1, 3]],
    "activation": "snakebeta",
    "snake_logscale": True,
    "use_tanh_at_final": False,
    "use_bias_at_final": False,
    "learning_rate": 1e-4,
}


def save(kind, folder):
    """Returns the makers' own resynthesis, of (1, channels, samples)."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), old_weight_norm():
        torch.manual_seed(0)
        return KINDS[kind](folder)


def _dac(folder):
    transformers = peer("transformers")
    config = transformers.DacConfig(
        encoder_hidden_size=4,
        decoder_hidden_size=16,
        downsampling_ratios=[2, 5],
        n_codebooks=2,
        codebook_size=64,
        sampling_rate=RATE,
    )
    model = transformers.DacModel(config).eval()
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Conv1d, torch.nn.ConvTranspose1d, torch.nn.Embedding)):
            layer.reset_parameters()  # transformers' own are so small that the signal dies
    randomise(model).save_pretrained(folder)
    return lambda audio: model(audio).audio_values[:, None]


def _encodec(folder, **options):
    transformers = peer("transformers")
    config = transformers.EncodecConfig(
        hidden_size=8,
        num_filters=4,
        upsampling_ratios=[5, 4],
        codebook_size=64,
        target_bandwidths=[2.4, 7.2],
        sampling_rate=RATE,
        **options,
    )
    model = randomise(transformers.EncodecModel(config).eval())
    for name, parameter in model.named_parameters():
        if name.endswith("original0"):
            parameter.mul_(1.6)  # or the signal dies
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_(0, 0.3)
    model.save_pretrained(folder)

    # The published weights have the keys of the old weight norm.
    files, path = peer("safetensors.torch"), folder / "model.safetensors"
    tensors = {name.replace("parametrizations.weight.", ""): each for name, each in model.state_dict().items()}
    files.save_file(
        {name.replace("original0", "weight_g").replace("original1", "weight_v"): x for name, x in tensors.items()}, path
    )
    return lambda audio: model(audio, bandwidth=7.2).audio_values


def _snac(folder, window=None):
    config = {
        "sampling_rate": RATE,
        "encoder_dim": 16 if window else 4,
        "encoder_rates": [2, 4],
        "decoder_dim": 64 if window else 16,
        "decoder_rates": [4, 2],
        "attn_window_size": window,
        "codebook_size": 64,
        "vq_strides": [2, 1],
    }
    model = randomise(peer("snac").SNAC(**config).eval())
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return lambda audio: model(audio)[0]


def _oobleck(folder):
    model = peer("diffusers").AutoencoderOobleck(
        encoder_hidden_size=8,
        downsampling_ratios=[2, 4],
        channel_multiples=[1, 2],
        decoder_channels=8,
        decoder_input_channels=4,
        sampling_rate=RATE,
    )
    randomise(model.eval()).save_pretrained(folder)
    return lambda audio: model(audio).sample


def _bigvgan(folder, **options):
    config = BIGVGAN | options
    model = randomise(peer("bigvgan").BigVGAN(peer("bigvgan.env").AttrDict(config)).eval())
    model.conv_post.weight_g.mul_(0.3)
    model._save_pretrained(folder)
    return lambda audio: model(peer("bigvgan.meldataset").mel_spectrogram(audio[0], **MEL))


KINDS = {
    "dac": _dac,
    "encodec": _encodec,
    "encodec_48k": partial(
        _encodec,
        audio_channels=2,
        normalize=True,
        chunk_length_s=0.05,
        overlap=0.125,
        use_causal_conv=False,
        norm_type="time_group_norm",
    ),
    "snac": _snac,
    "snac_attention": partial(_snac, window=4),
    "oobleck": _oobleck,
    "bigvgan": _bigvgan,
    "bigvgan_v1": partial(
        _bigvgan,
        resblock="2",
        resblock_kernel_sizes=[3, 5],
        resblock_dilation_sizes=[[1, 3], [2, 1]],
        activation="snake",
        snake_logscale=False,
        use_tanh_at_final=True,
        use_bias_at_final=True,
    ),
}
