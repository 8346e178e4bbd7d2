"""Triton kernels: any GPU that Triton supports, fp32, and the layers that the hopper back end declines.

plan, blocks  which kernel a convolution takes, with what blocks and arguments
conv_source   its generated module: prologue, epilogue and entry point
kernel        a plan bound to that module
audio/        the same for the operators with no weight
alarm         the checks that an accelerated model makes on every call
source        what modules are printed with
launcher      compiles and launches one
storage       keeps Triton's compiled files in our cache
device/       the kernels themselves
"""

import importlib.util
import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from snakefuse import forks
from snakefuse.backends.contraction import conv_of, is_conv, unsupported_by_kernels
from snakefuse.backends.device import Device
from snakefuse.backends.protocol import Alarms, Backend, Kernel
from snakefuse.backends.torch_device import torch_device
from snakefuse.backends.triton import audio
from snakefuse.ir.problem import Problem


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TritonBackend(Backend):
    name = "triton"

    def rejects_device(self, device: torch.device) -> str | None:
        if device.type == "cpu" and is_interpreting():
            return None
        if device.type != "cuda":
            return f"it needs a CUDA or ROCm GPU, not {device} (TRITON_INTERPRET=1 lets it take CPU tensors)"
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8 and not torch.version.hip:
            return f"Triton needs compute capability 8.0 or newer, and {device} has {major}.{minor}"
        return None

    def toolchain_fault(self) -> str | None:
        return _toolchain_fault(is_interpreting())

    def declines(self, problem: Problem) -> str | None:
        if is_interpreting() and _uses_bfloat16(problem):
            return "Triton's interpreter computes bfloat16 wrongly"
        return unsupported_by_kernels(problem) if is_conv(problem) else audio.obstacle(problem)

    def is_default_on(self, device: torch.device) -> bool:
        return not is_interpreting() and self.rejects_device(device) is None

    def bind(self, problem: Problem) -> Kernel:
        with forks.postponed:
            from snakefuse.backends.triton.audio.kernel import bind
            from snakefuse.backends.triton.kernel import TritonKernel

        return TritonKernel(problem) if is_conv(problem) else bind(problem)

    def open(self, device: torch.device) -> Device:
        return torch_device(device)

    @property
    def alarms(self) -> Alarms | None:
        return None if is_interpreting() else self

    def alarm_unless_finite(self, values: Tensor, flag: Tensor, bit: int) -> None:
        _alarm().launch("unless_finite", (values,), flag, bit)

    def alarm_unless_equal(self, memory: Tensor, places: Tensor, expected: Tensor, flag: Tensor, bit: int) -> None:
        _alarm().launch("unless_equal", (memory, places, expected), flag, bit)

    def alarm_unless_within(self, codes: Tensor, least: Tensor, most: Tensor, flag: Tensor, bit: int) -> bool:
        return False


@cache
def _alarm() -> ModuleType:
    with forks.postponed:
        return importlib.import_module(f"{__name__}.alarm")


@cache
def _toolchain_fault(interpreting: bool) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if interpreting or sys.platform == "win32":  # triton-windows brings a C compiler, and finds the headers itself
        return None
    # Triton builds a small C extension before its first launch.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and found no {' or '.join(compilers)}: install one, or set CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return "Triton needs Python's C headers: install them (python3-dev on Debian and Ubuntu)"
    return None


def _uses_bfloat16(problem: Problem) -> bool:
    tensors = [problem.x, *problem.weights, *problem.operands, *problem.outputs]
    nodes = problem.operation.program.nodes if hasattr(problem.operation, "program") else ()
    nodes += conv_of(problem).prologue.nodes if is_conv(problem) else ()
    return any(info.dtype == torch.bfloat16 for info in tensors) or any(node.op == "to_bfloat16" for node in nodes)
