"""fp16 and bf16 on Hopper's tensor cores: CUDA C++ with TMA and wgmma, compiled by NVRTC.

    variant    which of the kernel's forms a layer needs
    tiles      the tile shapes, and the heuristic that picks one
    memory     how shared memory is divided
    registers  how those are
    plan       a problem's tile and grid
    units      the residual units that it claims, and runs as one kernel
    antialias  which anti-aliased activations run on tensor cores, and their grid
    source     the generated headers
    arguments  the kernel's argument, as bytes
    kernel     a plan bound to compiled code, with packing for its weight and relayout for its other tensors
    modules, nvrtc, driver

The device code is in cuda/; start with conv.cu.
"""

from collections.abc import Sequence

import torch

from snakefuse import forks
from snakefuse.backends.contraction import HALVES, is_conv, lower, unsupported_by_kernels
from snakefuse.backends.device import Device
from snakefuse.backends.hopper import antialias, plan, units
from snakefuse.backends.protocol import Backend, Kernel
from snakefuse.backends.torch_device import torch_device
from snakefuse.ir.graph import Node
from snakefuse.ir.problem import Problem
from snakefuse.passes.claims import Claim


class HopperBackend(Backend):
    name = "hopper"
    precisions = ("fp16", "bf16")
    needs_helpers = True  # triton has the memory-bound kernels

    def rejects_device(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return f"it needs an NVIDIA Hopper GPU, not {device}"
        major, minor = torch.cuda.get_device_capability(device)
        return (
            None if (major, minor) == (9, 0) else f"it needs compute capability 9.0, and {device} has {major}.{minor}"
        )

    def toolchain_fault(self) -> str | None:
        try:
            with forks.postponed:
                from snakefuse.backends.hopper import nvrtc

            version = nvrtc.version()
        except Exception as error:  # a library that will not load fails in many ways
            return f"NVRTC cannot be loaded through the cuda-bindings package ({str(error).partition(chr(10))[0]})"
        return None if version >= (12, 3) else f"it needs NVRTC 12.3 or newer, found {version[0]}.{version[1]}"

    def declines(self, problem: Problem) -> str | None:
        if isinstance(problem.operation, units.ResidualUnit):
            return None if units.is_worth_fusing(problem) else "two kernels are faster than one here"
        if not is_conv(problem):
            return antialias.obstacle(problem)
        if reason := unsupported_by_kernels(problem):
            return reason
        if problem.x.dtype not in HALVES:
            return f"it takes float16 and bfloat16, got {problem.x.dtype}"
        return plan.obstacle(lower(problem))

    def open(self, device: torch.device) -> Device:
        return torch_device(device)

    def claim(self, node: Node) -> Claim | None:
        return units.claim_unit(node)

    def compile_ahead(self, problems: Sequence[Problem]) -> None:
        with forks.postponed:
            from snakefuse.backends.hopper.kernel import compile_ahead

        compile_ahead(problems)

    def bind(self, problem: Problem) -> Kernel:
        with forks.postponed:
            from snakefuse.backends.hopper.kernel import AntialiasKernel, HopperKernel

        return HopperKernel(problem) if problem.weights else AntialiasKernel(problem)
