"""Reads torch's file format from before 1.6, in which HiFi-GAN's authors published. New torch reads it only unsafely.

A file is five pickles: a magic number, a version, the machine, the content and the keys of its storages. Each storage
follows, as its count of elements and then their bytes. The pickles get to build nothing but descriptions of tensors.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _View(NamedTuple):
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")  # as torch words it

    def persistent_load(self, description: Any) -> Any:
        _, dtype, key, _, _, part_of_another = description
        if part_of_another is not None:
            raise pickle.UnpicklingError("a storage is part of another")
        self._dtypes[key] = dtype
        return key


def read(data: bytes) -> object:
    """Tensors in nested dictionaries. A damaged file raises whatever it trips."""
    file, storages = io.BytesIO(data), {}
    dtypes: dict[str, torch.dtype] = {}
    if _Unpickler(file, dtypes).load() != _MAGIC:
        raise pickle.UnpicklingError("the magic number is not torch's")
    *_, content, keys = (_Unpickler(file, dtypes).load() for _ in range(4))
    for key in keys:
        size = int.from_bytes(_take(file, 8), "little") * dtypes[key].itemsize
        stored = _take(file, size)
        storages[key] = torch.frombuffer(stored, dtype=dtypes[key]) if size else torch.empty(0, dtype=dtypes[key])

    def filled(value: object) -> object:
        if isinstance(value, _View):
            return storages[value.key].as_strided(value.shape, value.strides, value.offset)  # which checks the bounds
        return {name: filled(each) for name, each in value.items()} if isinstance(value, Mapping) else value

    return filled(content)


def _take(file: io.BytesIO, size: int) -> bytearray:
    if len(data := file.read(size)) < size:
        raise EOFError("a storage is cut short")
    return bytearray(data)
