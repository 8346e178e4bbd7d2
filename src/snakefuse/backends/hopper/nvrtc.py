"""Compiles the sources in cuda/ for sm_90a, through the disk cache. Needs no GPU, no nvcc and no CUDA headers."""

from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from snakefuse import cache as disk_cache
from snakefuse.backends.cuda_language import INCLUDE
from snakefuse.backends.hopper.source import Source

_PRIMITIVES = "snakefuse/primitives.hpp"
_OPTIONS = (
    "--gpu-architecture=sm_90a",
    "--std=c++17",
    "--device-as-default-execution-space",
    "--diag-suppress=177",  # generated code declares constants that it may not use
    "--ptxas-options=-v",
)


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with ptxas's count of registers and spills


@cache
def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def cubin(source: Source) -> bytes:
    key = [source.kernel, source.config, source.programs, str(version()), *_OPTIONS, *_sources().values()]
    return disk_cache.fetch("hopper", key, lambda: compile_now(source).cubin)


def compile_now(source: Source) -> Compiled:
    entry = f"{source.kernel}.cu"
    headers = {**_sources(), "config.h": source.config, "programs.cuh": source.programs}
    text = headers.pop(entry)
    names, texts = [name.encode() for name in headers], [header.encode() for header in headers.values()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text.encode(), entry.encode(), len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), [option.encode() for option in _OPTIONS])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC could not compile {entry} ({status.name}):\n{log}")
        return Compiled(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _sources() -> dict[str, str]:
    files = sorted(resources.files(__package__).joinpath("cuda").iterdir(), key=lambda file: file.name)
    own = {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}
    return own | {_PRIMITIVES: (INCLUDE / _PRIMITIVES).read_text(encoding="utf-8")}


def _read(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytearray(*_checked(get_size(program)))
    _checked(get_content(program, content))
    return bytes(content)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[1:]
