"""Runs the `cuda` back end's kernels on CPU tensors, compiled by the host's C++ compiler. ptx.cuh says how."""

import ctypes
import hashlib
import platform
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

from snakefuse import cache as disk_cache
from snakefuse.backends.cuda import CudaBackend, nvrtc
from snakefuse.backends.cuda.gpu import Chip, Gpu

HERE = Path(__file__).parent
IS_AVAILABLE = platform.machine() == "x86_64" and platform.system() == "Linux" and bool(shutil.which("g++"))
_PROCESSORS = 6  # few, so that small tensors take large tiles too
_one_launch = threading.Lock()


def _library(files, entry, *options, mode=ctypes.DEFAULT_MODE):
    files = files | {"ptx.cuh": (HERE / "ptx.cuh").read_text()}
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, hashlib.sha256(repr((files, options)).encode()).hexdigest())

        def build():
            for name, text in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text)
            command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", *options, entry]
            subprocess.run([*command, "-o", built], cwd=folder, check=True)
            return built.read_bytes()

        built.write_bytes(disk_cache.fetch("emulator", [built.name], build))
        return ctypes.CDLL(built, mode)


@cache
def _fibers():
    files = {"fibers.cpp": (HERE / "fibers.cpp").read_text()}
    return _library(files, "fibers.cpp", "-O2", "-mf16c", mode=ctypes.RTLD_GLOBAL)


@cache
def _entry(source, architecture):
    _fibers()
    main = f"""
        #include "{source.kernel}.cu"
        extern "C" __attribute__((visibility("default"))) void entry(const void* bytes, u32 size) {{
          call({source.kernel}, bytes, size);
        }}"""
    files = nvrtc.files_of(source) | {"main.cpp": main}
    options = "-O0", f"-DARCHITECTURE={architecture}", "-fvisibility=hidden", "-fno-builtin-sinf"
    return _library(files, "main.cpp", *options).entry


class EmulatedGpu(Gpu):
    def launcher(self, source, grid):
        assert grid.shared_bytes <= self.chip.room_for(1)

        def launch(argument):
            sizes = len(argument), grid.blocks, grid.threads, grid.shared_bytes, grid.is_cooperative
            entry = _entry(source, self.chip.architecture)
            with _one_launch:
                _fibers().launch(entry, argument, *sizes)

        return launch

    def start_loading(self, sources):
        """Only what is launched is compiled."""

    load_all = start_loading


class EmulatedBackend(CudaBackend):
    alarms = None  # a flag on the host would need a GPU's pinned memory

    def gpu_of(self, device):
        chip = Chip(self._imitated, _PROCESSORS)
        return EmulatedGpu(0, chip, "host", chip)

    def rejects_device(self, device):
        return None

    def toolchain_fault(self):
        return None
