"""Which memory a recording has made, and what has been written to it.

A trace names tensors, but a write changes memory, and so every view of it. torch's own count of writes misses those in
inference mode, so they are counted here, from each operator's schema.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from snakefuse.frontends.torch.trace import tensors_in

_NORMS = ("batch_norm", "instance_norm")  # whose schemas hide that they write to their running statistics


@dataclass(eq=False)
class Memory:
    stack: tuple[nn.Module, ...]  # the modules inside which it was made and written to
    depends_on_input: bool = False
    is_constant_of_a_call: bool = False  # the trace holds a view of it
    writes: list[tuple[Any, ...]] = field(default_factory=list)  # where each went


class Storages:
    def __init__(self) -> None:
        self._memories = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> Memory | None:
        """None if it was there before the recording, as a weight was."""
        memory: Memory | None = self._memories.get(storage_of(tensor))
        return memory

    def add(self, tensor: Tensor, memory: Memory) -> None:
        self._memories[storage_of(tensor)] = memory

    def count_writes(self, tensor: Tensor) -> int:
        return len(memory.writes) if (memory := self.of(tensor)) else 0


def storage_of(tensor: Tensor) -> object:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def region_of(tensor: Tensor) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():
        return (tensor.storage_offset(), tensor.shape, tensor.stride()) if tensor.layout == torch.strided else ()


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    names, written = _schema_of(operator)
    if not written:
        return []
    given = dict(zip(names, args, strict=False)) | kwargs
    if "running_mean" in written and not (given.get("training") or given.get("use_input_stats")):
        return []
    return tensors_in([given.get(name) for name in written])


@cache
def _schema_of(operator: Any) -> tuple[list[str], list[str]]:
    """The names of its arguments, and of those that it may write to."""
    arguments = operator._schema.arguments
    names = [each.name for each in arguments]
    if "running_mean" in names and any(each in operator.__name__ for each in _NORMS):
        return names, ["running_mean", "running_var"]
    return names, [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
