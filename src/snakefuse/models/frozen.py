"""A frozen generator's packed weights. They are packed again whenever a call finds that the weights have changed."""

import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from snakefuse.fingerprint import Fingerprint
from snakefuse.ops.fusion import Weight
from snakefuse.ops.packing import PackedWeight, pack
from snakefuse.ops.watchers import is_watched

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


class PackedWeights:
    def __init__(self, layers: Iterable[torch.nn.Module]) -> None:
        self._layers = [layer for layer in layers if "weight" in layer._parameters]
        self._weights = self._weights_now()
        self._fingerprint = Fingerprint(self._weights)
        self.by_id = {id(weight): pack(weight) for weight in self._weights}

    @property
    def are_current(self) -> bool:
        return all(map(operator.is_, self._weights, self._weights_now())) and self._fingerprint.holds()

    def _weights_now(self) -> list[Any]:
        return [layer._parameters.get("weight") for layer in self._layers]


_in_use: ContextVar[dict[int, PackedWeight] | None] = ContextVar("packed_weights", default=None)


def on_packed_weights(forward: _Forward) -> _Forward:
    """For a generator's `forward`. A compiled or captured call is repeated with no check, so it reads the weights."""

    @wraps(forward)
    def wrapper(generator: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched() or not generator._is_frozen:
            return forward(generator, *args, **kwargs)
        weight = generator.conv_post.weight
        if weight.requires_grad or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return forward(generator, *args, **kwargs)
        token = _in_use.set(generator._packed_weights().by_id)
        try:
            return forward(generator, *args, **kwargs)
        finally:
            _in_use.reset(token)

    return cast(_Forward, wrapper)


def packed_if_frozen(weight: Tensor) -> Weight:
    if torch.compiler.is_compiling() or weight.requires_grad:
        return weight
    return (_in_use.get() or {}).get(id(weight), weight)
