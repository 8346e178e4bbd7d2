"""The back ends, and the one way from a problem to a kernel: `bind`.

    protocol      what a back end is asked, and what it answers
    device        its memory and queue; torch_device is that of all but webgpu, with cuda_graphs and cuda_driver
    alarm         checks of values that run on the device
    bound         a kernel that has been picked
    contraction   the one form of conv, transposed conv and matmul that kernels see
    audio         what they share of the operators with no weight
    pool          background threads, to compile and to compute on
    hopper, triton, cpu, webgpu, reference
    cutlass       prints an epilogue as C++, and runs nothing; it shares `cuda_language` with hopper

Importing a back end loads no toolchain; that waits for its first kernel.
"""

import warnings
from collections.abc import Iterator

import torch

from snakefuse.backends.bound import BoundKernel, Launch
from snakefuse.backends.contraction import is_conv, lower
from snakefuse.backends.cpu import CpuBackend
from snakefuse.backends.hopper import HopperBackend
from snakefuse.backends.protocol import Backend
from snakefuse.backends.reference import ReferenceBackend
from snakefuse.backends.triton import TritonBackend
from snakefuse.backends.webgpu import WebGpuBackend
from snakefuse.ir.problem import Problem

# Fastest first.
BACKENDS: dict[str, Backend] = {
    each.name: each for each in (HopperBackend(), TritonBackend(), CpuBackend(), WebGpuBackend(), ReferenceBackend())
}


class _Forceable(dict[str, Backend]):
    def __missing__(self, key: str) -> Backend:
        """Any adapter's name can follow "webgpu:", and an accelerated model takes its key to other processes."""
        return self.setdefault(key, WebGpuBackend(adapter=key.removeprefix("webgpu:")))


# What can be forced. A key holds the options too, so whatever is remembered under it keeps them apart.
FORCEABLE = _Forceable(BACKENDS | {"cpu:direct": CpuBackend(winograd=False)})

_OPTIONS = {"cpu": ["winograd"], "webgpu": ["adapter"]}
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
    if forced is not None:
        backend = FORCEABLE[forced]
        reason = backend.rejects_device(problem.device) or backend.declines(problem) or backend.toolchain_fault()
        if reason:
            raise RuntimeError(f"the {backend.name} back end cannot run this {problem.operation.name}: {reason}")
        return backend

    is_short = problem.is_step and is_conv(problem) and lower(problem).has_short_items
    for backend in sorted(BACKENDS.values(), key=lambda each: not (is_short and each.shares_tiles)):
        if not backend.is_default_on(problem.device) or backend.declines(problem) or not backend.is_worthwhile(problem):
            continue
        fault = backend.toolchain_fault()
        if fault is None:
            return backend
        if backend.name not in _warned:
            _warned.add(backend.name)
            warnings.warn(f"snakefuse: a slower back end stands in for {backend.name}: {fault}", stacklevel=2)
    raise AssertionError("the reference back end takes everything")


def available(device: torch.device, forced: str | None) -> Iterator[Backend]:
    """Those that may run a model there, the fastest first."""
    if forced is not None:
        return iter([FORCEABLE[forced]])
    return (each for each in BACKENDS.values() if each.is_default_on(device) and not each.toolchain_fault())


def with_helpers(forced: str | None) -> str | None:
    """What to force on a whole model or a backward pass. One that needs helpers is the first choice where it runs."""
    return None if forced and FORCEABLE[forced].needs_helpers else forced
