"""The instruction sets that kernels are written for, and which of them this processor has."""

from functools import cache
from typing import NamedTuple

from snakefuse import forks


class Machine(NamedTuple):
    name: str
    processor: str  # as LLVM calls it
    lanes: int  # of fp32 in a vector
    registers: int
    is_modern: bool = True  # it has fused multiply-adds, and converts fp16


AVX512 = Machine("avx512", "x86-64-v4", 16, 32)
AVX2 = Machine("avx2", "x86-64-v3", 8, 16)
NEON = Machine("neon", "generic", 4, 32)
PLAIN = Machine("plain", "", 4, 16, is_modern=False)

_V3 = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@cache
def supported() -> tuple[Machine, ...]:
    """Those that this processor can run, fastest first."""
    with forks.postponed:
        import llvmlite.binding as llvm

        architecture = llvm.get_process_triple().split("-")[0]
        flags = llvm.get_host_cpu_features() if architecture == "x86_64" else {}
    if architecture in ("aarch64", "arm64"):
        return NEON, PLAIN
    if architecture != "x86_64":
        return (PLAIN,)
    features = {name for name, is_present in flags.items() if is_present}
    return *(each for each, needed in ((AVX512, _V4), (AVX2, _V3)) if needed <= features), PLAIN


def host() -> Machine:
    return supported()[0]
