"""The back ends, and the one way from a problem to a kernel: `bind`.

    protocol      what a back end is asked, and what it answers
    device        its memory and queue; torch_device is that of all but webgpu, with cuda_graphs and cuda_driver
    alarm         checks of values that run on the device
    steps         the bookkeeping of a stream's step, for a back end with kernels for it
    bound         a kernel that has been picked
    contraction   the one form of conv, transposed conv and matmul that kernels see
    audio         what they share of the operators with no weight
    pool          background threads, to compile and to compute on
    hopper, cuda, triton, cpu, webgpu, reference
    cutlass       prints an epilogue as C++, and runs nothing; it shares `cuda_language` with cuda

Importing a back end loads no toolchain; that waits for its first kernel.
"""

import warnings
from collections.abc import Iterator

import torch

from snakefuse.backends.bound import BoundKernel, Launch
from snakefuse.backends.cpu import CpuBackend
from snakefuse.backends.cuda import CudaBackend
from snakefuse.backends.cuda.gpu import SHARED_KIB
from snakefuse.backends.hopper import HopperBackend
from snakefuse.backends.protocol import Backend
from snakefuse.backends.reference import ReferenceBackend
from snakefuse.backends.triton import TritonBackend
from snakefuse.backends.webgpu import WebGpuBackend
from snakefuse.ir.problem import Problem

# Fastest first.
BACKENDS: dict[str, Backend] = {
    each.name: each
    for each in (HopperBackend(), CudaBackend(), TritonBackend(), CpuBackend(), WebGpuBackend(), ReferenceBackend())
}


class _Forceable(dict[str, Backend]):
    def __missing__(self, key: str) -> Backend:
        """A key's option is any that `key_for` passes, and an accelerated model takes its key to other processes."""
        name, _, option = key.partition(":")
        if name == _FIRST_CHOICE:
            return self[option]
        return self.setdefault(key, CudaBackend(int(option)) if name == "cuda" else WebGpuBackend(adapter=option))


# What can be forced. A key holds the options too, so whatever is remembered under it keeps them apart.
FORCEABLE = _Forceable(BACKENDS | {"cpu:direct": CpuBackend(winograd=False)})

_FIRST_CHOICE = "first"  # before a key: the others take what that back end declines
_OPTIONS = {"cuda": ["architecture"], "cpu": ["winograd"], "webgpu": ["adapter"]}
_warned: set[str] = set()


def key_for(name: str, options: dict[str, object]) -> str:
    """The key in FORCEABLE of a back end with these options."""
    known = _OPTIONS.get(name, [])
    if unknown := [each for each in options if each not in known]:
        raise TypeError(f"the {name} back end takes {', '.join(known) or 'no options'}, got {', '.join(unknown)}")
    if (adapter := options.get("adapter")) is not None:
        if type(adapter) not in (int, str):
            raise TypeError(f"adapter must be a number from `snakefuse info`, or part of a name, got {adapter!r}")
        return f"webgpu:{adapter}"
    if (architecture := options.get("architecture")) is not None:
        if type(architecture) is not int or architecture not in SHARED_KIB:
            raise ValueError(f"architecture must be one of {', '.join(map(str, SHARED_KIB))}, got {architecture!r}")
        return f"cuda:{architecture}"
    winograd = options.get("winograd", True)
    if not isinstance(winograd, bool):
        raise TypeError(f"winograd must be True or False, got {winograd!r}")
    return name if winograd else "cpu:direct"


def bind(problem: Problem, forced: str | None) -> BoundKernel:
    """A kernel of the back end whose key is `forced`, or else of the fastest."""
    if problem.is_empty:  # so no back end is asked, and no launch is recorded
        return BoundKernel(BACKENDS["reference"].bind(problem), problem, None)
    backend = choose(problem, forced)
    return BoundKernel(backend.bind(problem), problem, Launch(problem.operation.name, backend.name))


def choose(problem: Problem, forced: str | None) -> Backend:
    if forced is not None and not forced.startswith(_FIRST_CHOICE):
        backend = FORCEABLE[forced]
        reason = backend.rejects_device(problem.device) or backend.toolchain_fault() or backend.declines(problem)
        if reason:
            raise RuntimeError(f"the {backend.name} back end cannot run this {problem.operation.name}: {reason}")
        return backend

    for backend in _in_order(problem.device, forced):
        fault = backend.toolchain_fault()
        if fault is None and not backend.declines(problem) and backend.is_worthwhile(problem):
            if backend.name == "reference" and problem.device.type == "cuda" and not torch.version.hip:
                _warn_once(BACKENDS["cuda"].name, BACKENDS["cuda"].rejects_device(problem.device))
            return backend
        _warn_once(backend.name, fault)
    raise AssertionError("the reference back end takes everything")


def available(device: torch.device, forced: str | None) -> Iterator[Backend]:
    """Those that may run a model there, the fastest first."""
    if forced is not None and not forced.startswith(_FIRST_CHOICE):
        return iter([FORCEABLE[forced]])
    return (each for each in _in_order(device, forced) if not each.toolchain_fault())


def with_helpers(forced: str | None) -> str | None:
    """What to force on a whole model or a backward pass: one that needs helpers is only the first choice."""
    needs_helpers = forced and FORCEABLE[forced].needs_helpers and not forced.startswith(_FIRST_CHOICE)
    return f"{_FIRST_CHOICE}:{forced}" if needs_helpers else forced


def _in_order(device: torch.device, first_choice: str | None) -> Iterator[Backend]:
    """After a first choice come only slower ones."""
    order = [*BACKENDS.values()]
    if first_choice:
        first = FORCEABLE[first_choice]
        order = [first, *order[[*BACKENDS].index(first.name) + 1 :]]
    return (each for each in order if each.is_default_on(device))


def _warn_once(name: str, reason: str | None) -> None:
    if reason and name not in _warned:
        _warned.add(name)
        warnings.warn(f"snakefuse: a slower back end stands in for {name}: {reason}", stacklevel=3)
