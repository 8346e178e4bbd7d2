"""From a folder, a checkpoint or a hub id to a `Codec`. No code is fetched or unpickled."""

import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

from snakefuse.cli.codecs.bigvgan import BigVGAN
from snakefuse.cli.codecs.codec import Codec
from snakefuse.cli.codecs.packaged import Dac, Encodec, Oobleck, Snac
from snakefuse.models.checkpoint import CONFIG_NAME, read_json
from snakefuse.models.checkpoint_names import choose_checkpoint, is_checkpoint
from snakefuse.models.config import Entries
from snakefuse.models.source import Source, open_source

KINDS: tuple[type[Codec], ...] = (Dac, BigVGAN, Snac, Oobleck, Encodec)
# A diffusers pipeline keeps its codec in vae/, and a training run of descript's in dac/.
_SUBFOLDERS = ("", "vae/", "dac/")


def load(model: str) -> Codec:
    """On the CPU. What goes wrong is a ValueError or a RuntimeError."""
    filename = Path(model).name if os.path.isfile(model) else None
    if filename and not is_checkpoint(filename):
        raise ValueError(f"{model} is a file: give the folder that holds the model's {CONFIG_NAME}, or its checkpoint")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log each retry
    source = open_source(Path(model).parent if filename else model)
    kind, subfolder, config = _recognise(source, filename)
    Entries(config).count("sampling_rate", default=1)  # no constructor checks it
    if kind.package and importlib.util.find_spec(kind.package) is None:
        raise RuntimeError(f"{kind.name} needs {kind.package}: pip install {kind.package}")
    try:
        filename = filename or choose_checkpoint(source.names(subfolder), kind.weight_names)
    except LookupError as error:
        raise ValueError(f"{source} holds {error} for {kind.name}: give a checkpoint's path as MODEL") from None
    try:
        return kind(config, weights=source.fetch_checkpoint(subfolder + filename))
    except ImportError as error:
        raise RuntimeError(f"cannot import {kind.name} ({error}): pip install -U {kind.package}") from None


def _recognise(source: Source, filename: str | None) -> tuple[type[Codec], str, dict[str, Any]]:
    """The kind of model, the subfolder that holds it, and its config."""
    fault = f"{source} holds no {CONFIG_NAME}"
    for subfolder in ("",) if filename else _SUBFOLDERS:
        names = source.names(subfolder)
        if CONFIG_NAME in names:
            config = read_json(source.fetch(subfolder + CONFIG_NAME))
            for kind in KINDS:
                if kind.recognises(config):
                    return kind, subfolder, config
            what = config.get("model_type") or config.get("_class_name") or "a model of another kind"
            fault = f"the {subfolder}{CONFIG_NAME} of {source} describes {what}"
        # Descript's checkpoint holds its own config.
        weights = [filename] if filename else names
        if "weights.pth" in weights or (CONFIG_NAME not in names and any(name.endswith(".pth") for name in weights)):
            return Dac, subfolder, {}
    raise ValueError(f"{fault}; the models that can be loaded are {', '.join(kind.name for kind in KINDS)}")
