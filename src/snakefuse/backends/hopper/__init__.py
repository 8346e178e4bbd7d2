"""fp16 and bf16 convolutions and products on Hopper's tensor cores, with TMA and wgmma.

It builds on the `cuda` back end, which has the compiler, the programs, the epilogue and every other operator.

    variant      which of the kernel's forms a layer needs
    tiles        the tile shapes, and the heuristic that picks one
    memory       how shared memory is divided
    registers    how those are
    plan         a problem's tile and grid
    chain/       several layers of a narrow stage as one kernel of their own
    units        the residual units that no chain takes, with `packing` for their weights
    source       the generated headers
    arguments    the kernel's argument, as bytes, with `tensor_maps` for TMA
    kernel       a plan bound to compiled code

The device code is in kernels/; start with conv.cu, and then chain.cu.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from snakefuse.backends.contraction import HALVES, is_conv, lower, unsupported_by_kernels
from snakefuse.backends.cuda import gates, gpu, narrow
from snakefuse.backends.cuda.source import Source
from snakefuse.backends.cuda.units import ResidualUnit, claim_unit
from snakefuse.backends.device import Device
from snakefuse.backends.hopper import kernel, plan, units
from snakefuse.backends.hopper.chain import kernel as chain
from snakefuse.backends.hopper.chain.claims import claim_activation, claim_moments, claim_pair
from snakefuse.backends.hopper.chain.operator import Chain
from snakefuse.backends.protocol import Backend, Kernel
from snakefuse.backends.torch_device import torch_device
from snakefuse.ir.problem import Problem

_CHIP = gpu.Chip(architecture=90, processors=132)


class HopperBackend(Backend):
    name = "hopper"
    precisions = ("fp16", "bf16")
    needs_helpers = True
    claims = (claim_pair, claim_unit, claim_activation, claim_moments, gates.claim_gate)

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
        if isinstance(problem.operation, Chain):
            return chain.obstacle(problem.operation, problem)
        if isinstance(problem.operation, ResidualUnit):
            return None if units.is_worth_fusing(problem) else "two kernels are faster than one here"
        if isinstance(problem.operation, gates.GatedProduct):
            return gates.obstacle(problem) or plan.obstacle(lower(problem))
        if not is_conv(problem):
            return "it has kernels only for convolutions and products"
        if reason := unsupported_by_kernels(problem):
            return reason
        if problem.x.dtype not in HALVES:
            return f"it takes float16 and bfloat16, got {problem.x.dtype}"
        return plan.obstacle(lower(problem))

    def is_worthwhile(self, problem: Problem) -> bool:
        """Else `cuda` has the better kernel."""
        is_one_product = is_conv(problem) or isinstance(problem.operation, gates.GatedProduct)
        return not (is_one_product and (plan.is_mostly_empty(lower(problem)) or narrow.fits(problem, _CHIP)))

    def open(self, device: torch.device) -> Device:
        return torch_device(device)

    def compile_ahead(self, problems: Sequence[Problem]) -> None:
        card = _card(problems[0].device)
        card.start_loading(each for problem in problems for each in sources_of(problem, card.chip.processors))

    def bind(self, problem: Problem) -> Kernel:
        card, op = _card(problem.device), problem.operation
        return chain.ChainKernel(op, problem, card) if isinstance(op, Chain) else kernel.HopperKernel(problem, card)


def sources_of(problem: Problem, processors: int) -> list[Source]:
    """All that its layer will need, at this length and at any other."""
    if isinstance(problem.operation, Chain):
        return chain.plan_chain(problem.operation, problem, processors).sources
    return kernel.sources_of(problem, *kernel.planned(problem, processors))


@cache
def _card(device: torch.device) -> gpu.Gpu:
    return replace(gpu.gpu_of(device), target="sm_90a")
