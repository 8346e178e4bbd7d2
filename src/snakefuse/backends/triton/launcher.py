"""Compiles a generated module at its first launch, and launches it."""

from collections.abc import Hashable
from concurrent.futures import wait
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy
import torch
import triton

from snakefuse import forks
from snakefuse.backends import pool
from snakefuse.backends.triton import is_interpreting, storage
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.source import entry_point

# On ROCm, Triton addresses a tensor with 32-bit offsets if its whole storage has at most this many bytes.
_SMALL_STORAGE_BYTES = 2**31 - 1

# Neither Triton's compiler nor its interpreter may be entered by two threads at once.
_lock = forks.new_lock()
# By all that Triton specialises on. Its own look-up takes some hundred microseconds, at every new length.
_compiled: dict[Hashable, Any] = {}


class Launcher:
    """For one problem: every call's tensors must have the same dtypes and alignment."""

    def __init__(
        self, text: str, grid: int, warps: int, stages: int, device: torch.device, registers: int | None = None
    ) -> None:
        self._text, self._grid, self._device = text, (grid, 1, 1), device
        self._overlaps = target_of(device).can_overlap_launches  # see device/overlap.py
        self._options = options_for(warps, stages, registers, self._overlaps)
        self._is_rocm = bool(torch.version.hip)
        self._compiled: dict[tuple[bool, ...], Any] = {}  # by `_small_storages`, which the problem does not fix

    def __call__(self, *arguments: Any) -> None:
        index = self._device.index
        if self._device.type == "cuda" and index != torch._C._cuda_getDevice():
            with torch.cuda.device(self._device):
                return self(*arguments)
        sizes = _small_storages(arguments) if self._is_rocm else ()
        if compiled := self._compiled.get(sizes):
            # As Triton's own runner, less its profiler's hooks, which take longer than a small kernel.
            stream, hooks = torch._C._cuda_getCurrentRawStream(index), (None, None, None)
            compiled.run(*self._grid, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments)
        else:
            tensors = [(each.dtype, each.data_ptr() % 16 == 0) for each in arguments if isinstance(each, torch.Tensor)]
            key = (self._text, self._device, *self._options.items(), *tensors, sizes)
            if compiled := _compiled.get(key):
                self._compiled[sizes] = compiled
                self(*arguments)
            else:
                self._compiled[sizes] = _compiled[key] = self._compile_and_launch(*arguments)

    def _compile_and_launch(self, *arguments: Any) -> Any:
        # The interpreter is numpy, which would warn of overflow in the branches that `where` discards.
        with _lock, storage.in_our_cache(), numpy.errstate(all="ignore"):
            if not is_interpreting():
                _start_triton()
            # The interpreter patches Triton as it runs. A compile needs no waiting for: a child cannot use the GPU.
            with forks.postponed if is_interpreting() else nullcontext():
                compiled = entry_point(self._text, self._overlaps)[self._grid](*arguments, **self._options)
        return None if is_interpreting() else compiled


def _small_storages(arguments: tuple[Any, ...]) -> tuple[bool, ...]:
    tensors = (each for each in arguments if isinstance(each, torch.Tensor))
    return tuple(each.untyped_storage().nbytes() <= _SMALL_STORAGE_BYTES for each in tensors)


def options_for(warps: int, stages: int, registers: int | None, overlaps: bool) -> dict[str, int]:
    """Triton refuses NVIDIA's options on other GPUs, even with their default values."""
    nvidias = {"maxnreg": registers, "launch_pdl": overlaps}
    common = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}  # from 3.10 not the default
    return common | {name: value for name, value in nvidias.items() if value}


@cache
def _start_triton() -> None:
    """Before its first kernel Triton hashes its own library and builds a C extension. Each takes half a second."""
    hashing = pool.submit(lambda: triton.runtime.cache.triton_key())  # only warms a cache, so its errors do not matter
    triton.runtime.driver.active.get_current_device()
    if not hashing.cancel():
        wait([hashing])


@cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(shared_bytes=64 * 1024, is_nvidia=False, warp_size=64)
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(shared_bytes=64 * 1024, is_nvidia=False, warp_size=properties.warp_size)
    return Target(properties.shared_memory_per_block_optin, is_nvidia=True, can_overlap_launches=properties.major >= 9)
