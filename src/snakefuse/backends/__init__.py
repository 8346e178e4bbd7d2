"""The back ends, and the choice among them.

    protocol     what a back end is asked, and what it answers
    contraction  the one form of conv, transposed conv and matmul that kernels see
    hopper, triton, reference

Importing a back end loads no toolchain; that waits for its first kernel.
"""

import warnings

from snakefuse.backends.hopper import HopperBackend
from snakefuse.backends.protocol import AudioProblem, Backend, Problem
from snakefuse.backends.reference import ReferenceBackend
from snakefuse.backends.triton import TritonBackend

# Fastest first.
BACKENDS: dict[str, Backend] = {each.name: each for each in (HopperBackend(), TritonBackend(), ReferenceBackend())}

_warned: set[str] = set()


def choose(problem: Problem | AudioProblem, forced: str | None) -> Backend:
    """The back end named `forced`, or else the fastest that can do the work."""
    if forced is not None:
        backend = BACKENDS[forced]
        reason = backend.rejects_device(problem.device) or backend.declines(problem) or backend.toolchain_fault()
        if reason:
            raise RuntimeError(f"the {forced} back end cannot run this {problem.operation.name}: {reason}")
        return backend

    for backend in BACKENDS.values():
        if not backend.is_default_on(problem.device) or backend.declines(problem):
            continue
        fault = backend.toolchain_fault()
        if fault is None:
            return backend
        if backend.name not in _warned:
            _warned.add(backend.name)
            warnings.warn(f"snakefuse: a slower back end stands in for {backend.name}: {fault}", stacklevel=2)
    raise AssertionError("the reference back end takes everything")
