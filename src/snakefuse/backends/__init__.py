"""The back ends, and the choice among them.

    protocol     what a back end is asked, and what it answers
    contraction  the one form of conv, transposed conv and matmul that kernels see
    audio        what they share of the operators with no weight
    pool         background threads, to compile and to compute on
    hopper, triton, cpu, webgpu, reference
    cutlass      prints an epilogue as C++; it shares `cuda_language` with hopper

Importing a back end loads no toolchain; that waits for its first kernel.
"""

import warnings

import torch

from snakefuse.backends.cpu import CpuBackend
from snakefuse.backends.hopper import HopperBackend
from snakefuse.backends.protocol import AudioProblem, Backend, FusesUnits, Problem, RaisesAlarms, WeighsItsUse
from snakefuse.backends.reference import ReferenceBackend
from snakefuse.backends.triton import TritonBackend
from snakefuse.backends.webgpu import WebGpuBackend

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


def choose(problem: Problem | AudioProblem, forced: str | None) -> Backend:
    """The back end whose key is `forced`, or else the fastest that can do the work."""
    if forced is not None:
        backend = FORCEABLE[forced]
        reason = backend.rejects_device(problem.device) or backend.declines(problem) or backend.toolchain_fault()
        if reason:
            raise RuntimeError(f"the {backend.name} back end cannot run this {problem.operation.name}: {reason}")
        return backend

    for backend in BACKENDS.values():
        if not backend.is_default_on(problem.device) or backend.declines(problem):
            continue
        if isinstance(backend, WeighsItsUse) and not backend.is_worthwhile(problem):
            continue
        fault = backend.toolchain_fault()
        if fault is None:
            return backend
        if backend.name not in _warned:
            _warned.add(backend.name)
            warnings.warn(f"snakefuse: a slower back end stands in for {backend.name}: {fault}", stacklevel=2)
    raise AssertionError("the reference back end takes everything")


def choose_for_unit(problem: Problem, forced: str | None) -> Backend | None:
    """None if it is to run as two convolutions."""
    for backend in BACKENDS.values() if forced is None else [FORCEABLE[forced]]:
        if not isinstance(backend, FusesUnits) or not backend.is_default_on(problem.device):
            continue
        if backend.takes_unit(problem) and not backend.toolchain_fault():
            return backend
    return None


def choose_for_alarms(device: torch.device, forced: str | None) -> RaisesAlarms | None:
    """None if torch is to do the checks."""
    for backend in BACKENDS.values() if forced is None else [FORCEABLE[forced]]:
        if isinstance(backend, RaisesAlarms) and backend.is_default_on(device) and not backend.toolchain_fault():
            return backend
    return None
