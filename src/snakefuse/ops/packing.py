"""Weights that are packed once."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel

# An op sees only tensors, so it finds a snapshot's packed forms by the tensor's identity.
_snapshots: "weakref.WeakValueDictionary[int, PackedWeight]" = weakref.WeakValueDictionary()


class PackedWeight:
    """What `pack` returns. It has the weight's `shape`, `dtype` and `device`."""

    def __init__(self, weight: Tensor) -> None:
        self._forms: dict[Hashable, Any] = {}
        if torch.compiler.is_compiling():
            # Made inside a graph, it is made anew on each run, and there is nothing to keep.
            self._tensor = weight.detach().clone()
            return
        # An inference tensor could not later be saved for the gradient of x.
        with torch.inference_mode(False):
            self._tensor = weight.detach().clone()
        _snapshots[id(self._tensor)] = self

    @property
    def shape(self) -> torch.Size:
        return self._tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    @property
    def device(self) -> torch.device:
        return self._tensor.device

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self._tensor,)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def pack(weight: Tensor | PackedWeight) -> PackedWeight:
    """A snapshot of `weight` that keeps the forms the kernels pack it into. It is accepted wherever a weight is.

    Later changes to `weight` do not reach the snapshot, and it gets no gradient. A plain tensor is read afresh on
    every call, since torch cannot tell us when its data changes.
    """
    if isinstance(weight, PackedWeight):
        return weight
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, got {type(weight).__name__}")
    return PackedWeight(weight)


pack.__module__ = "snakefuse"  # pickles name it, and only the public name is here to stay


def tensor_of(weight: Tensor | PackedWeight) -> Tensor:
    return weight._tensor if isinstance(weight, PackedWeight) else weight


def snapshot_of(tensor: Tensor) -> PackedWeight | None:
    return _snapshots.get(id(tensor))


def packed_form(snapshot: PackedWeight, kernel: Kernel) -> Any:
    form = snapshot._forms.get(kernel.weight_format)
    if form is not None:
        return form
    form = kernel.pack([snapshot._tensor])
    if snapshot._tensor.is_cuda:
        # While a graph is captured nothing runs, so the packing stays in the graph and its result is not kept.
        if torch.cuda.is_current_stream_capturing():
            return form
        # From now on any stream may read it.
        torch.cuda.current_stream(form.device).synchronize()
    return snapshot._forms.setdefault(kernel.weight_format, form)
