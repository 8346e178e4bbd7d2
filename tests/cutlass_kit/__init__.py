"""Builds C++ against snakefuse's headers and the `nvidia-cutlass` package's, with the harnesses in this folder."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

import snakefuse as sf

FOR_HOPPER = ("--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a")


class Toolchain:
    """Builds each text once in `folder`, which test processes share."""

    def __init__(self, folder):
        if shutil.which("nvcc") is None:  # the host's builds need its headers too
            pytest.skip("needs nvcc")
        spec = importlib.util.find_spec("cutlass_library")
        if spec is None:
            (pytest.fail if "CI" in os.environ else pytest.skip)("needs nvidia-cutlass")
        self.folder = folder
        includes = [Path(spec.origin).parent / "source" / "include", sf.get_include(), Path(__file__).parent]
        self.options = ["-std=c++17", "-DNDEBUG", *(f"-I{path}" for path in includes)]

    def nvcc(self, text, *options):
        """The output's path, and what the compiler said."""
        return self._build(text, "nvcc", *FOR_HOPPER, *options)

    def library(self, text, device):
        if device == "cuda":
            return ctypes.CDLL(self.nvcc(text, "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden")[0])
        # CUTLASS's templates name device functions that g++ does not know, and that are never called here.
        options = ["-x", "c++", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fpermissive", "-w"]
        options.append("-Og")  # drops those calls, and builds CuTe faster than -O0 does
        return ctypes.CDLL(self._build(text, "g++", *options, *_cuda_includes())[0])

    def _build(self, text, *command):
        output = self.folder / hashlib.sha256(repr((text, command)).encode()).hexdigest()[:16]
        source, log = output.with_suffix(".cu"), output.with_suffix(".log")
        with FileLock(output.with_suffix(".lock")):
            if not log.exists():
                source.write_text(text, encoding="utf-8")
                log.write_text(_run(*command, *self.options, source, "-o", output), encoding="utf-8")
        assert output.exists(), log.read_text(encoding="utf-8")
        return str(output), log.read_text(encoding="utf-8")


def entry(name, parameters, call):
    return f'extern "C" __attribute__((visibility("default"))) int {name}({parameters}) {{ return {call}; }}\n'


def pasted(header):
    """A header's text, to stand in a source file."""
    return header.replace("#pragma once\n", "")


@functools.cache
def _cuda_includes():
    settings = re.findall(r"INCLUDES=(.*)", _run("nvcc", "--dryrun", "-c", "any.cu"))
    return [f"-I{path}" for path in re.findall(r'"(?:-I)?(/[^"]+)"', " ".join(settings))]


def _run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False).stdout
