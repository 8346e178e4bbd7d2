"""Compiles the files in kernels/, through the disk cache. Needs no GPU, no nvcc and no CUDA headers."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snakefuse import cache as disk_cache
from snakefuse.backends.cuda.source import Source
from snakefuse.backends.cuda_language import INCLUDE

_PRIMITIVES = "snakefuse/primitives.hpp"
_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--diag-suppress=177",  # generated code declares constants that it may not use
    "--ptxas-options=-v",
)


class Compiled(NamedTuple):
    code: bytes  # a cubin, or for a target such as compute_86, PTX
    log: str  # for a cubin, with ptxas's count of registers and spills


def library_files(platform: str, major: int, torch_folder: Path, search_path: list[str]) -> list[str]:
    """What to load, in order: NVRTC comes last, and looks for its builtins by name alone.

    torch's Windows wheels hold both. Its Linux wheels depend on NVIDIA's, whose folder changed with CUDA 13. With a
    torch from conda or for a Jetson, the system knows where they are.
    """
    if platform == "win32":
        name, builtins, folders = f"nvrtc64_{major}0_0.dll", f"nvrtc-builtins64_{major}*.dll", [torch_folder / "lib"]
    else:
        name, builtins = f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}.*"
        roots = [torch_folder.parent, *map(Path, search_path)]
        folders = [root / "nvidia" / each / "lib" for root in roots for each in (f"cu{major}", "cuda_nvrtc")]
    folder = next((each for each in folders if (each / name).exists()), None)
    return [*map(str, [*folder.glob(builtins), folder / name])] if folder else [name]


@cache
def _library() -> ctypes.CDLL:
    """Of torch's own CUDA. Beside a torch for CPUs, kernels can still be compiled with CUDA 13's."""
    major = int((torch.version.cuda or "13").partition(".")[0])
    *_, nvrtc = map(ctypes.CDLL, library_files(sys.platform, major, Path(torch.__file__).parent, sys.path))
    nvrtc.nvrtcGetErrorString.restype = c_char_p
    return nvrtc


@cache
def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _check(_library().nvrtcVersion(byref(major), byref(minor)))
    return major.value, minor.value


@cache
def architectures() -> list[int]:
    """That it knows, such as 86."""
    count = c_int()
    _check(_library().nvrtcGetNumSupportedArchs(byref(count)))
    numbers = (c_int * count.value)()
    _check(_library().nvrtcGetSupportedArchs(numbers))
    return [*numbers]


def code_of(source: Source, target: str) -> bytes:
    files = files_of(source)
    key = [source.kernel, target, str(version()), *_OPTIONS, *files.values()]
    return disk_cache.fetch(source.backend, key, lambda: compile_now(source, target).code)


def compile_now(source: Source, target: str) -> Compiled:
    nvrtc, program, headers, entry = _library(), c_void_p(), files_of(source), f"{source.kernel}.cu"
    text, options = headers.pop(entry), [f"--gpu-architecture={target}", *_OPTIONS]
    texts, names = _strings([*headers.values()]), _strings([*headers])
    _check(nvrtc.nvrtcCreateProgram(byref(program), text.encode(), entry.encode(), len(headers), texts, names))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {entry} for {target}:\n{log}")
        return Compiled(_read(program, "CUBIN" if target.startswith("sm_") else "PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def files_of(source: Source) -> dict[str, str]:
    """By the names that they are included by. Another back end's come before those here."""
    shared = {**_files("cuda"), **_files(source.backend)}
    return shared | {"config.h": source.config, "programs.cuh": source.programs}


@cache
def _files(backend: str) -> dict[str, str]:
    paths = {each.name: each for each in sorted((Path(__file__).parents[1] / backend / "kernels").glob("*.cu*"))}
    paths[_PRIMITIVES] = INCLUDE / _PRIMITIVES
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}


def _strings(texts: list[str]) -> Any:
    return (c_char_p * len(texts))(*(each.encode() for each in texts))


def _read(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _check(getattr(_library(), f"nvrtcGet{what}Size")(program, byref(size)))
    content = ctypes.create_string_buffer(size.value)
    _check(getattr(_library(), f"nvrtcGet{what}")(program, content))
    return content.raw


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"NVRTC failed: {_library().nvrtcGetErrorString(status).decode()}")
