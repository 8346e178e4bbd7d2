"""From a folder or a hub id to a `Codec`. No code is fetched or unpickled."""

import importlib.util

from snakefuse.codecs.bigvgan import BigVGAN
from snakefuse.codecs.codec import Codec
from snakefuse.codecs.packaged import Dac, Encodec, Oobleck, Snac
from snakefuse.codecs.source import Folder, Repository, open_source
from snakefuse.models.checkpoint import CONFIG_NAME, read_config
from snakefuse.models.config import Entries

KINDS: tuple[type[Codec], ...] = (Dac, BigVGAN, Snac, Oobleck, Encodec)
_CONFIGS = (CONFIG_NAME, f"vae/{CONFIG_NAME}")  # a diffusers pipeline keeps its codec in a subfolder


def load(model: str) -> Codec:
    """On the CPU. What goes wrong is a ValueError or a RuntimeError."""
    source = open_source(model)
    if isinstance(source, Repository):
        _require("huggingface_hub", f"{model} is no folder, and the hub")
    kind, subfolder, config = _recognise(model, source)
    Entries(config).count("sampling_rate", default=1)  # no constructor checks it
    if kind.package:
        _require(kind.package, kind.name)
    names = [subfolder + name for name in kind.weight_names]
    found = source.find(names)
    if found is None:
        raise ValueError(f"{model} has the config of {kind.name}, but no {' or '.join(names)}")
    try:
        return kind(config, weights=found[1])
    except ImportError as error:
        raise RuntimeError(f"cannot import {kind.name} ({error}): pip install -U {kind.package}") from None


def _require(package: str, user: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise RuntimeError(f"{user} needs {package}: pip install {package}")


def _recognise(model: str, source: Folder | Repository) -> tuple[type[Codec], str, dict[str, object]]:
    untried, fault = list(_CONFIGS), f"{model} holds no {CONFIG_NAME}"
    while found := source.find(untried):
        name, path = found
        untried.remove(name)
        config = read_config(path)
        for kind in KINDS:
            if kind.recognises(config):
                return kind, name.removesuffix(CONFIG_NAME), config
        what = config.get("model_type") or config.get("_class_name") or "a model of another kind"
        fault = f"the {name} of {model} describes {what}"
    raise ValueError(f"{fault}; the models that can be loaded are {', '.join(kind.name for kind in KINDS)}")
