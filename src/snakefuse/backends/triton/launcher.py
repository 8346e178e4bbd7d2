"""Compiles a generated module at its first launch, and launches it."""

import threading
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy
import torch
import triton

from snakefuse.backends.triton import is_interpreting, storage
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.source import entry_point

# Neither Triton's compiler nor its interpreter may be entered by two threads at once.
_lock = threading.Lock()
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
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        index = self._device.index
        if self._device.type == "cuda" and index != torch._C._cuda_getDevice():
            with torch.cuda.device(self._device):
                self(*arguments)
        elif compiled := self._compiled:
            # As Triton's own runner, less its profiler's hooks, which take longer than a small kernel.
            stream, hooks = torch._C._cuda_getCurrentRawStream(index), (None, None, None)
            compiled.run(*self._grid, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments)
        else:
            tensors = [(each.dtype, each.data_ptr() % 16 == 0) for each in arguments if isinstance(each, torch.Tensor)]
            key = (self._text, self._device, *self._options.items(), *tensors)
            self._compiled = _compiled.get(key)
            if self._compiled:
                self(*arguments)
            else:
                self._compiled = _compiled[key] = self._compile_and_launch(*arguments)

    def _compile_and_launch(self, *arguments: Any) -> Any:
        # The interpreter is numpy, which would warn of overflow in the branches that `where` discards.
        with _lock, storage.in_our_cache(), numpy.errstate(all="ignore"):
            if not is_interpreting():
                _start_triton()
            compiled = entry_point(self._text, self._overlaps)[self._grid](*arguments, **self._options)
        return None if is_interpreting() else compiled


def options_for(warps: int, stages: int, registers: int | None, overlaps: bool) -> dict[str, int]:
    """Triton refuses NVIDIA's options on other GPUs, even with their default values."""
    nvidias = {"maxnreg": registers, "launch_pdl": overlaps}
    common = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}  # from 3.10 not the default
    return common | {name: value for name, value in nvidias.items() if value}


@cache
def _start_triton() -> None:
    """Before its first kernel Triton hashes its own library and builds a C extension. Each takes half a second."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: triton.runtime.cache.triton_key())  # only warms a cache, so its errors do not matter
        triton.runtime.driver.active.get_current_device()


@cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(shared_bytes=64 * 1024, has_tma=True, is_nvidia=False)
    if torch.version.hip:
        return Target(shared_bytes=64 * 1024, has_tma=False, is_nvidia=False)
    properties: Any = torch.cuda.get_device_properties(device)
    return Target(properties.shared_memory_per_block_optin, has_tma=properties.major >= 9, is_nvidia=True)
