"""CPU kernels, written as LLVM IR and compiled by llvmlite, so that nobody needs a compiler.

scope                    what it cannot do, and where torch is faster
convolution              a product's kernel, from its `layer`, `layout`, `packing` and `winograd` scheme
elementwise, moments, antialias, spectral, rows, sequence, window      the operators with no weight
survey                   whether a weight's values suit Winograd
stages, launch           what those are put together from, and how they are called
machine, compiler, threads
code/                    the kernels themselves
"""

import torch

from snakefuse.backends.audio import SequenceOperator
from snakefuse.backends.cpu import compiler, machine, scope
from snakefuse.backends.cpu.antialias import Resampler
from snakefuse.backends.cpu.convolution import Convolution
from snakefuse.backends.cpu.elementwise import Elementwise
from snakefuse.backends.cpu.moments import TwoPasses
from snakefuse.backends.cpu.rows import RowByRow
from snakefuse.backends.cpu.sequence import AllItems, InverseFft, ItemByItem
from snakefuse.backends.cpu.spectral import Analysis, Synthesis
from snakefuse.backends.cpu.window import WindowCopy
from snakefuse.backends.device import Device
from snakefuse.backends.protocol import Backend, Kernel
from snakefuse.backends.torch_device import torch_device
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward
from snakefuse.ir.ops.attention import AttentionStep
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.recurrence import Recurrence
from snakefuse.ir.ops.spectral import Istft, Stft
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, winograd: bool = True) -> None:
        self._allows_winograd = winograd

    def rejects_device(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"it takes tensors on the CPU, not on {device}"

    def toolchain_fault(self) -> str | None:
        return compiler.fault()

    def declines(self, problem: Problem) -> str | None:
        return scope.obstacle(problem)

    def open(self, device: torch.device) -> Device:
        return torch_device(device)

    def is_worthwhile(self, problem: Problem) -> bool:
        return scope.is_worthwhile(problem)

    def bind(self, problem: Problem) -> Kernel:
        match operation := problem.operation:
            case Conv() if InverseFft.takes(operation, problem):
                return InverseFft(problem)
            case Conv():
                return Convolution(problem, machine.host(), self._allows_winograd)
            case Pointwise() | Pad():
                return Elementwise(operation, problem, machine.host())
            case Moments():
                return TwoPasses(problem, machine.host())
            case Antialias() | AntialiasBackward():
                return Resampler(operation, problem, machine.host())
            case Normalise() | Lookup() | AttentionStep():
                return RowByRow(operation, problem, machine.host())
            case Window():
                return WindowCopy(problem)
            case Recurrence() | Phase(has_state=True):
                return AllItems(problem)
            case _ if isinstance(operation, SequenceOperator):
                return ItemByItem(problem)
            case Stft():
                return Analysis(operation, problem, machine.host())
            case Istft():
                return Synthesis(operation, problem, machine.host())
        raise AssertionError(f"{operation.name} has no kernel")
