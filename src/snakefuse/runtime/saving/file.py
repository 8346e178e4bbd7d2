"""A saved model as one safetensors file. Its tensors are the weights, and its metadata has the rest as text."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import safetensors.torch
import torch
from torch import Tensor

from snakefuse.drafts import draft_of
from snakefuse.runtime.saving.description import Description

FORMAT, VERSION = "snakefuse model", "1"
_MOST_TEXT = 8 * 2**20  # ten times that of the largest codec


class Contents(NamedTuple):
    description: Description
    graph: str
    weights: Mapping[str, Tensor]


def write(contents: Contents, path: Path) -> None:
    """An old file is replaced whole, or not at all."""
    weights = {
        key: each.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, each in contents.weights.items()
    }
    texts = {"description": json.dumps(_plain(contents.description)), "graph": contents.graph}
    metadata = {"format": FORMAT, "version": VERSION, "checksum": checksum(texts, weights), **texts}
    with draft_of(path) as draft:
        draft.write_bytes(safetensors.torch.save(weights, metadata))


def read(path: Path) -> Contents:
    """Raises ValueError, or another error if the file is not as the format has it."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError("it is a safetensors file, but not one that `save` wrote")
        if metadata.get("version") != VERSION:
            raise ValueError(f"it has the format {metadata.get('version')!r:.20}, which needs a newer snakefuse")
        texts = {name: metadata[name] for name in ("description", "graph")}
        if sum(map(len, texts.values())) > _MOST_TEXT:
            raise ValueError("its graph is too large")
        weights = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 - it is no dict
    if checksum(texts, weights) != metadata["checksum"]:
        raise ValueError("it has been damaged or edited since it was saved")
    return Contents(_typed(Description, json.loads(texts["description"])), texts["graph"], weights)


def checksum(texts: Mapping[str, str], weights: Mapping[str, Tensor]) -> str:
    """Against accidents. Anyone can make it again, so nothing else trusts it."""
    shapes = {key: [str(each.dtype), *each.shape] for key, each in weights.items()}
    total = zlib.crc32(json.dumps([texts, shapes], sort_keys=True).encode())
    for key in sorted(weights):
        total = zlib.crc32(weights[key].flatten().view(torch.uint8).numpy(), total)  # type: ignore[arg-type]
    return f"{total:08x}"


def _plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _typed(kind: Any, value: Any) -> Any:
    if hasattr(kind, "_fields") and type(value) is dict:
        return kind(**{name: _typed(each, value[name]) for name, each in get_type_hints(kind).items()})
    if get_origin(kind) is list and type(value) is list:
        return [_typed(get_args(kind)[0], each) for each in value]
    if kind is Any or type(value) in (get_args(kind) if isinstance(kind, UnionType) else [kind]):
        return value
    raise ValueError(f"its description has {value!r:.40} in the place of {getattr(kind, '__name__', kind)}")
