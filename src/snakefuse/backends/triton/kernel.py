"""A plan bound to its generated module."""

import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy
import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from snakefuse.backends.contraction import with_bias
from snakefuse.backends.protocol import Problem
from snakefuse.backends.triton import is_interpreting, storage
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.plan import make_plan
from snakefuse.backends.triton.source import entry_point

# Neither Triton's compiler nor its interpreter may be entered by two threads at once.
_lock = threading.Lock()


class TritonKernel:
    def __init__(self, problem: Problem) -> None:
        self.plan = make_plan(problem, target_of(problem.device))
        self.weight_format: Hashable | None = self.plan.packing
        self._device = problem.device
        self._compiled: Any = None

    def pack(self, weight: Tensor) -> Tensor:
        packing = self.plan.packing
        if packing is None:
            return weight
        packed = weight.new_empty_strided(packing.shape, packing.strides, dtype=packing.dtype)
        packed.copy_(weight.as_strided(packing.shape, packing.source_strides))
        if packing.rounds_to_tf32:
            rounded = (packed.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)
            packed.copy_(torch.where(packed.isnan(), packed, rounded))
        return packed

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> list[Tensor]:
        plan = self.plan
        outputs = plan.outputs.allocate()
        descriptors = [TensorDescriptor(base, *each) for base, each in zip((x, weight), plan.descriptors, strict=False)]
        arguments = (x, weight, *with_bias(operands, bias), *outputs, *descriptors, *plan.scalars)
        with self._on_device():
            if self._compiled:
                self._compiled(*arguments)
            else:
                self._first_launch(arguments)
        return plan.outputs.finish(outputs)

    def _first_launch(self, arguments: Sequence[Any]) -> None:
        plan, grid = self.plan, (self.plan.grid, 1, 1)
        # The interpreter is numpy, which would warn of overflow in the branches that `where` discards.
        with _lock, storage.in_our_cache(), numpy.errstate(all="ignore"):
            if not is_interpreting():
                _start_triton()
            launch = entry_point(plan.text)[grid]
            compiled = launch(*arguments, num_warps=plan.blocks.warps, num_stages=plan.blocks.stages)
            # A problem fixes all that Triton specialises on, so later calls can skip its look-up.
            if not is_interpreting():
                self._compiled = compiled[grid]

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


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
