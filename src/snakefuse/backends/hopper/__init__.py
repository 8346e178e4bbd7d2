"""fp16 and bf16 convolutions and products on Hopper's tensor cores, with TMA and wgmma.

It builds on the `cuda` back end, which has the compiler, the programs, the epilogue and every other operator.

    variant      which of the kernel's forms a layer needs
    tiles        the tile shapes, and the heuristic that picks one
    memory       how shared memory is divided
    registers    how those are
    plan         a problem's tile and grid
    units        the residual units that it takes, with `packing` for their weights
    source       the generated headers
    arguments    the kernel's argument, as bytes, with `tensor_maps` for TMA
    kernel       a plan bound to compiled code

The device code is in kernels/; start with conv.cu.
"""

from collections.abc import Sequence

import torch

from snakefuse.backends.contraction import HALVES, is_conv, lower, unsupported_by_kernels
from snakefuse.backends.cuda import gpu
from snakefuse.backends.cuda.units import ResidualUnit, claim_unit
from snakefuse.backends.device import Device
from snakefuse.backends.hopper import kernel, plan, units
from snakefuse.backends.protocol import Backend, Kernel
from snakefuse.backends.torch_device import torch_device
from snakefuse.ir.graph import Node
from snakefuse.ir.problem import Problem
from snakefuse.passes.claims import Claim


class HopperBackend(Backend):
    name = "hopper"
    precisions = ("fp16", "bf16")
    needs_helpers = True

    def rejects_device(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return f"it needs an NVIDIA Hopper GPU, not {device}"
        major, minor = torch.cuda.get_device_capability(device)
        return (
            None if (major, minor) == (9, 0) else f"it needs compute capability 9.0, and {device} has {major}.{minor}"
        )

    def toolchain_fault(self) -> str | None:
        return gpu.toolchain_fault(oldest=(12, 3))

    def declines(self, problem: Problem) -> str | None:
        if isinstance(problem.operation, ResidualUnit):
            return None if units.is_worth_fusing(problem) else "two kernels are faster than one here"
        if not is_conv(problem):
            return "it has kernels only for convolutions and products"
        if reason := unsupported_by_kernels(problem):
            return reason
        if problem.x.dtype not in HALVES:
            return f"it takes float16 and bfloat16, got {problem.x.dtype}"
        return plan.obstacle(lower(problem))

    def is_worthwhile(self, problem: Problem) -> bool:
        return not (is_conv(problem) and plan.is_mostly_empty(lower(problem)))

    def open(self, device: torch.device) -> Device:
        return torch_device(device)

    def claim(self, node: Node) -> Claim | None:
        return claim_unit(node)

    def compile_ahead(self, problems: Sequence[Problem]) -> None:
        kernel.compile_ahead(problems)

    def bind(self, problem: Problem) -> Kernel:
        return kernel.HopperKernel(problem)
