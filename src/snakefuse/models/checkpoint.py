"""Reads a config and a checkpoint. No pickle's code is run."""

import json
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from snakefuse.models import legacy_format
from snakefuse.models.layers import hook_style

CONFIG_NAME = "config.json"
# What DistributedDataParallel, DataParallel and torch.compile add to the keys of a module that they wrap, at any depth.
WRAPPERS = r"(?<![^.])(?:(?:module|_orig_mod)\.)+"
_HOLDERS = ("state_dict.", "model_state_dict.", "model.", "")  # where a training script keeps a model's tensors


def read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is truncated, or is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config


def is_index(name: str) -> bool:
    """Whether this file lists the shards of a checkpoint, as model.safetensors.index.json does."""
    return name.endswith(".json") and ".index." in name


def shard_names(index: Path) -> list[str]:
    """The files that an index lists, which lie beside it."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise ValueError(f"{index} must have a weight_map, from each tensor's name to the file that holds it")
    return sorted(set(shards.values()))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor in a checkpoint, or in the shards that an index lists."""
    files = [path.parent / name for name in shard_names(path)] if is_index(path.name) else [path]
    return {name: tensor for file in files for name, tensor in tensors_in(read_file(file)).items()}


def read_file(path: Path) -> object:
    """What a safetensors file or a torch pickle holds."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its folder")
    return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)


def _read_safetensors(path: Path) -> object:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a checkpoint: {error}") from None


def _read_pickle(path: Path) -> object:
    try:
        return _load_safely(path)
    except MemoryError:
        raise
    except Exception as error:  # a cut file fails in the zip reader, the unpickler or struct, each in its own way
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise ValueError(
                f"{path} holds a pickled {refused[1]}, and loading that could run code: save only the state dict"
            ) from None
        raise ValueError(f"{path} is truncated, or is not a checkpoint") from error


def _load_safely(path: Path) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" not in str(error):
            raise
    return legacy_format.read(path.read_bytes())


def tensors_in(content: object) -> dict[str, Tensor]:
    """Each tensor in nested dictionaries, under the `plain_key` of its dotted path."""
    return {plain_key(name): tensor for name, tensor in _flatten(content).items()}


def plain_key(key: str) -> str:
    """A state-dict key without the wrappers' prefixes, and with weight norm as weight_g and weight_v."""
    return hook_style(re.sub(WRAPPERS, "", key))


def _flatten(content: object, prefix: str = "") -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {prefix.removesuffix("."): content}
    if not isinstance(content, Mapping):
        return {}
    return {name: each for key, value in content.items() for name, each in _flatten(value, f"{prefix}{key}.").items()}


def under_prefix(tensors: Mapping[str, Tensor], prefixes: Sequence[str] = ()) -> dict[str, Tensor]:
    """A model's tensors out of a larger checkpoint: those under the first prefix that has any, or else all."""
    for prefix in (holder + each for each in (*prefixes, "") for holder in _HOLDERS):
        if found := {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}:
            return found
    return {}


def differences(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    """How a checkpoint's tensors fail to fit a model's."""
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    shapes = [(name, found[name].shape, tensor.shape) for name, tensor in wanted.items() if name in found]
    integers = [f"{name} is {each.dtype}" for name, each in found.items() if not each.is_floating_point()]
    return misfits(missing, extra, shapes) + ([some(integers)] if integers else [])


def misfits(
    missing: Sequence[str], extra: Sequence[str], shapes: Sequence[tuple[str, Sequence[int], Sequence[int]]]
) -> list[str]:
    """A phrase for each kind of fault. `shapes` holds tensors' names, with the shape found and the shape wanted."""
    misshapen = [
        f"{name} is {tuple(found)} and not {tuple(wanted)}" for name, found, wanted in shapes if found != wanted
    ]
    kinds = (("it lacks {}", missing), ("the model has no {}", extra), ("{}", misshapen))
    return [phrase.format(some(names)) for phrase, names in kinds if names]


def some(items: Sequence[str], shown: int = 3) -> str:
    """The first few, for a message."""
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")
