"""What the generators share: loading, saving, freezing, and the checks on their inputs."""

import copy
import io
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from snakefuse.cache import publish
from snakefuse.models import checkpoint
from snakefuse.models.checkpoint_names import choose_checkpoint
from snakefuse.models.frozen import PackedWeights
from snakefuse.models.layers import Layer
from snakefuse.models.source import open_source
from snakefuse.ops.fusion import autocast_dtype


class Generator(torch.nn.Module):
    _checkpoint_names: ClassVar[tuple[str, ...]]  # in order of preference; `save_pretrained` writes the first
    _checkpoint_prefixes: ClassVar[tuple[str, ...]] = ("generator.",)  # where a larger checkpoint holds the generator
    _is_frozen = False
    _packed: PackedWeights | None = None
    ups: torch.nn.ModuleList
    resblocks: torch.nn.ModuleList

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        if not isinstance(config, Mapping):
            raise TypeError(f"config must be a mapping, as read from config.json, got {type(config).__name__}")
        self.config = copy.deepcopy(dict(config))

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], *, filename: str | None = None, revision: str | None = None
    ) -> Self:
        """Load config.json and a checkpoint from a folder, or from a repository on the Hugging Face hub.

        The checkpoint may be sharded, or a variant such as model.fp16.safetensors. Of a training run's `g_*` files the
        latest is taken, unless `filename` names another. The model is on the CPU in fp32, and has weight norm wherever
        the checkpoint has.
        """
        files = open_source(source, revision)
        config_path = files.fetch(checkpoint.CONFIG_NAME)
        config = checkpoint.read_json(config_path)
        try:
            model = cls(config)
        except ValueError as error:
            raise ValueError(f"{config_path} does not describe {cls.__name__}: {error}") from None
        try:
            filename = filename or choose_checkpoint(files.names(), cls._checkpoint_names)
        except LookupError as error:
            raise ValueError(f"{files} holds {error}: name the checkpoint with filename=") from None
        weights_path = files.fetch_checkpoint(filename)
        tensors = checkpoint.under_prefix(checkpoint.read_tensors(weights_path), cls._checkpoint_prefixes)
        tensors = model._translate(tensors)
        for name, layer in model._layers().items():
            if f"{name}.weight" in tensors:
                layer.fold()
        if differences := checkpoint.differences(tensors, model.state_dict()):
            raise ValueError(
                f"{weights_path} does not fit the {cls.__name__} that its config describes: {'; '.join(differences)}"
            )
        model.load_state_dict(tensors)
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and the weights for `from_pretrained`. Each file is replaced whole or not at all."""
        config, weights = json.dumps(self.config, indent=2) + "\n", io.BytesIO()
        torch.save({"generator": {name: tensor.cpu() for name, tensor in self.state_dict().items()}}, weights)
        Path(folder).mkdir(parents=True, exist_ok=True)
        publish(Path(folder, self._checkpoint_names[0]), weights.getvalue())
        publish(Path(folder, checkpoint.CONFIG_NAME), config.encode())

    def remove_weight_norm(self) -> Self:
        """Replace each `weight_g` and `weight_v` with the `weight` that they make."""
        for layer in self._layers().values():
            layer.fold()
        return self

    def freeze(self) -> Self:
        """Prepare for inference: remove weight norm, turn the parameters' gradients off, and pack the weights once.

        The packed weights follow any later change. `requires_grad_()` makes the model trainable again.
        """
        self._is_frozen, self._packed = True, None
        return self.remove_weight_norm().requires_grad_(False).eval()

    def _packed_weights(self) -> PackedWeights:
        packed = self._packed
        if packed is None or not packed.are_current:
            self._packed = None  # its memory goes first
            packed = self._packed = PackedWeights(self._layers().values())
        return packed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._packed = None
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None}

    def _translate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A maker's tensors under this model's names."""
        return tensors

    def _branches(self, stage: int) -> list[torch.nn.Module]:
        count = len(self.resblocks) // len(self.ups)
        return list(self.resblocks)[stage * count : (stage + 1) * count]

    def _layers(self) -> dict[str, Layer]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Layer)}


def check_input(name: str, value: object, parameter: Any, **axes: int | None) -> None:
    """`value` must be a floating-point tensor on `parameter`'s device, with these axes. None allows any size."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {got}")
    sizes = zip(axes.values(), value.shape, strict=False)
    if value.dim() != len(axes) or any(wanted is not None and wanted != size for wanted, size in sizes):
        shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must have the shape ({shape}), got {tuple(value.shape)}")
    if "frames" in axes and value.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one frame, got the shape {tuple(value.shape)}")
    if value.device != parameter.device:
        raise ValueError(f"{name} is on the device {value.device}, but the model is on {parameter.device}")


def as_operand(x: Tensor, parameter: Any) -> Tensor:
    """(B, C, T) in the dtype that the model's convolutions work in, and in the layout that they are fastest on."""
    dtype = autocast_dtype(x)
    if dtype is None or parameter.dtype == torch.float64:
        dtype = parameter.dtype
    if not x.is_cuda:
        return x.to(dtype)  # torch's own convolutions run, and they prefer torch's layout
    return x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True).transpose(1, 2)
