"""Loads a checkpoint of descript-audio-codec into transformers' DAC, which is the same network under other names.

Descript's own loader is not used, since it first tries the file as a `torch.package`, which runs the file's code.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snakefuse.cli.codecs import loaders
from snakefuse.models import checkpoint

# For each argument of descript's constructor: transformers' name for it, and descript's default.
_ARGUMENTS = {
    "encoder_dim": ("encoder_hidden_size", 64),
    "encoder_rates": ("downsampling_ratios", [2, 4, 8, 8]),
    "decoder_dim": ("decoder_hidden_size", 1536),
    "n_codebooks": ("n_codebooks", 9),
    "codebook_size": ("codebook_size", 1024),
    "codebook_dim": ("codebook_dim", 8),
    "sample_rate": ("sampling_rate", 44100),
}
_DECODER_RATES = [8, 8, 4, 2]


def load(weights: Path) -> torch.nn.Module:
    match checkpoint.read_file(weights):
        case {"state_dict": state, "metadata": {"kwargs": {**arguments}}}:
            tensors = _without_weight_norm(checkpoint.tensors_in(state))
        case _:
            raise ValueError(
                f"{weights} is not a checkpoint of descript-audio-codec; any other kind of model needs its "
                f"{checkpoint.CONFIG_NAME} beside its weights"
            )
    from transformers import DacConfig, DacModel

    with loaders.building(weights):
        config = DacConfig(**{name: arguments.get(theirs, default) for theirs, (name, default) in _ARGUMENTS.items()})
        # transformers derives these two from the encoder, where descript lets them be chosen.
        config.upsampling_ratios = arguments.get("decoder_rates", _DECODER_RATES)
        config.hidden_size = arguments.get("latent_dim") or config.hidden_size
        if config.sampling_rate < 1:
            raise ValueError(f"sample_rate must be positive, got {config.sampling_rate}")
        model = DacModel(config)
    names = _layer_names(config)
    split = ((key.rpartition("."), tensor) for key, tensor in tensors.items())
    renamed = {f"{names.get(layer, layer)}.{name}": tensor for (layer, _, name), tensor in split}
    return loaders.filled(model, renamed, weights)


def _without_weight_norm(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    folded = dict(tensors)
    for weight in (key.removesuffix("_v") for key in tensors if key.endswith(".weight_v")):
        if f"{weight}_g" in folded:
            direction, length = folded.pop(f"{weight}_v").float(), folded.pop(f"{weight}_g").float()
            folded[weight] = direction * (length / torch.norm_except_dim(direction, 2, 0))
    return folded


def _layer_names(config: Any) -> dict[str, str]:
    """transformers' name for each layer. Descript numbers them, in nested Sequentials, in the order that they run."""
    unit = ["snake1", "conv1", "snake2", "conv2"]
    units = [(f"res_unit{number}", unit) for number in (1, 2, 3)]
    halves = {
        "encoder.block": ("encoder", config.downsampling_ratios, [*units, "snake1", "conv1"]),
        "decoder.model": ("decoder", config.upsampling_ratios, ["snake1", "conv_t1", *units]),
    }
    names: dict[str, str] = {}

    def add(theirs: str, ours: str, layers: list[Any]) -> None:
        """A layer is a name, or a name and the layers in it."""
        for index, layer in enumerate(layers):
            if isinstance(layer, str):
                names[f"{theirs}.{index}"] = f"{ours}.{layer}"
            else:
                add(f"{theirs}.{index}.block", f"{ours}.{layer[0]}", layer[1])

    for theirs, (ours, strides, stage) in halves.items():
        stages = [(f"block.{index}", stage) for index in range(len(strides))]
        add(theirs, ours, ["conv1", *stages, "snake1", "conv2"])
    return names
