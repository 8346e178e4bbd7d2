"""Finds and reads a config and a checkpoint, in a folder or on the Hugging Face hub. No pickle's code is run."""

import json
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snakefuse.models import legacy_format

CONFIG_NAME = "config.json"
# What the makers' training scripts and releases call a generator.
_OTHER_CHECKPOINTS = ("g_[0-9]*", "generator*", "*.pth", "*.pt", "*.safetensors")


def locate(
    source: str | os.PathLike[str], usual_names: Sequence[str], filename: str | None, revision: str | None
) -> tuple[Path, Path]:
    """The config and the checkpoint, which is `filename` or else the first of `usual_names` that is there."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"source must be a folder or a hub name such as 'owner/model', got {type(source).__name__}")
    folder = Path(source)
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} needs a hub name, but {folder} is a folder")
        return folder / CONFIG_NAME, folder / filename if filename else _find(folder, usual_names)
    if folder.exists():
        raise ValueError(f"{folder} is a file: give its folder as the source, and filename={folder.name!r}")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise ValueError(f"there is no folder {folder}; source must be a folder or a hub name such as 'owner/model'")
    config = _download(source, [CONFIG_NAME], revision)
    return config, _download(source, [filename] if filename else usual_names, revision)


def _find(folder: Path, usual_names: Sequence[str]) -> Path:
    for name in usual_names:
        if (folder / name).is_file():
            return folder / name
    others = sorted({path.name for pattern in _OTHER_CHECKPOINTS for path in folder.glob(pattern) if path.is_file()})
    if not others:
        raise ValueError(f"{folder} holds no {' or '.join(usual_names)}: name the checkpoint with filename=")
    if len(others) > 1:
        raise ValueError(f"{folder} holds several checkpoints ({_some(others)}): choose one with filename=")
    return folder / others[0]


def _download(repository: str, names: Sequence[str], revision: str | None) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise RuntimeError(
            f"{repository} is no folder, and the hub needs huggingface_hub: install snakefuse with its extra [hub]"
        ) from None
    for name in names:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except Exception as error:  # the hub's errors depend on its version and its HTTP client
            cause = error
            if not isinstance(error, EntryNotFoundError):
                break
    raise RuntimeError(
        f"{repository} is no folder, and the hub gave no {' or '.join(names)} for that name: {_summary(cause)}"
    ) from cause


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is truncated, or is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file, under its dotted path through the nested dictionaries."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its folder")
    return _flatten(_read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path))


def _read_safetensors(path: Path) -> object:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise RuntimeError(f"reading {path} needs safetensors: install snakefuse with its extra [hub]") from None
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


def _flatten(content: object, prefix: str = "") -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {prefix.removesuffix("."): content}
    if not isinstance(content, Mapping):
        return {}
    return {name: each for key, value in content.items() for name, each in _flatten(value, f"{prefix}{key}.").items()}


def under_prefix(tensors: Mapping[str, Tensor], prefixes: Sequence[str]) -> dict[str, Tensor]:
    """The tensors under the first prefix that has any, or else all. DataParallel's "module." is dropped."""
    tensors = {re.sub(r"(^|(?<=\.))module\.", "", name): tensor for name, tensor in tensors.items()}
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}:
            return found
    return dict(tensors)


def differences(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    """How a checkpoint's tensors fail to fit a model's."""
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    misshapen = [
        f"{name} is {tuple(found[name].shape)} and not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    integers = [f"{name} is {each.dtype}" for name, each in found.items() if not each.is_floating_point()]
    kinds = (("it lacks {}", missing), ("the model has no {}", extra), ("{}", misshapen), ("{}", integers))
    return [sentence.format(_some(names)) for sentence, names in kinds if names]


def _some(items: Sequence[str], shown: int = 3) -> str:
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
