"""The CUTLASS peer: evt.cu at each of several tilings, built into a folder of shared libraries.

    python benchmarks/evt.py [FOLDER] [--jobs N]    # builds them and stops: it needs nvcc, but no GPU

The folder can be taken to another machine. A library uses the CUDA runtime that torch has loaded, so build it with an
nvcc of the same major version. Empty the folder to try another release of CUTLASS.
"""

import argparse
import ctypes
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
import turns
from torch import Tensor

from snakefuse.cli.bench.measure import Contender
from snakefuse.cli.bench.workloads import Inputs, Workload

SOURCE = Path(__file__).with_suffix(".cu")
FOLDER = Path(__file__).resolve().parents[1] / "build" / "evt"
FLAGS = [
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a"),
    "-DCUTLASS_ENABLE_GDC_FOR_SM90=1",  # for programmatic dependent launch, which ours use too
    *("-shared", "-cudart=shared", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--strip-all"),
]


@dataclass(frozen=True)
class Tiling:
    tile: tuple[int, int, int]  # rows, columns, depth
    cluster: tuple[int, int]
    pingpong: bool  # or else cooperative
    swapped: bool = False  # the rows are channels, and the columns time

    def __str__(self) -> str:
        tile, cluster = ("×".join(map(str, sizes)) for sizes in (self.tile, self.cluster))
        return f"{tile} {'ping-pong' if self.pingpong else 'cooperative'}, {cluster}{', swapped' * self.swapped}"

    @property
    def flags(self) -> list[str]:
        names = ["TILE_ROWS", "TILE_COLUMNS", "TILE_DEPTH", "CLUSTER_ROWS", "CLUSTER_COLUMNS", "PINGPONG", "SWAPPED"]
        values = [*self.tile, *self.cluster, int(self.pingpong), int(self.swapped)]
        return [*FLAGS, *(f"-D{name}={value}" for name, value in zip(names, values, strict=True))]


# Each is tried on every shape. They are grouped by the shape whose tiles they fit to 132 multiprocessors.
TILINGS = [
    # 1200×768
    Tiling((128, 64, 64), (2, 1), pingpong=False),
    Tiling((128, 64, 128), (2, 2), pingpong=False),
    Tiling((128, 64, 64), (1, 2), pingpong=True),
    Tiling((64, 128, 128), (2, 1), pingpong=True),
    # 6000×384
    Tiling((192, 96, 64), (1, 2), pingpong=True),
    Tiling((128, 192, 64), (2, 1), pingpong=False),
    # 24000×192
    Tiling((64, 192, 64), (2, 1), pingpong=True),
    Tiling((128, 96, 64), (1, 2), pingpong=True),
    # 48000×96
    Tiling((128, 96, 64), (2, 1), pingpong=True),
    Tiling((128, 96, 64), (1, 1), pingpong=True),
    Tiling((192, 96, 64), (2, 1), pingpong=True),
    # 6000×384, as 126 tiles
    Tiling((128, 144, 64), (1, 2), pingpong=False, swapped=True),
]


def build(tiling: Tiling, folder: Path) -> Path:
    """The library's path. It is compiled only if the folder lacks it, so a full folder needs no nvcc or CUTLASS."""
    key = hashlib.sha256(repr((SOURCE.read_text(encoding="utf-8"), tiling.flags)).encode())
    library = folder.resolve() / f"{key.hexdigest()[:16]}.so"
    if library.exists():
        return library
    if (package := importlib.util.find_spec("cutlass_library")) is None:
        raise RuntimeError(f"needs nvidia-cutlass to build {library}")
    headers = Path(package.origin).parent / "source" / "include"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch) / library.name
        command = ["nvcc", *tiling.flags, f"-I{headers}", SOURCE, "-o", output]
        if (nvcc := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            raise RuntimeError(f"nvcc could not build {tiling}\n{nvcc.stderr}")
        output.replace(library)
    return library


def build_all(folder: Path, jobs: int | None = None) -> Iterator[Path]:
    """One process builds at a time, and the others then find its libraries."""
    folder.mkdir(parents=True, exist_ok=True)
    with turns.locked(folder), ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        yield from pool.map(partial(build, folder=folder), TILINGS)


def candidates(folder: Path) -> dict[str, Contender]:
    """Every tiling, with programmatic dependent launch and without."""
    return {
        f"{tiling}{', PDL' * dependent_launch}": partial(_prepare, library, dependent_launch)
        for tiling, library in zip(TILINGS, build_all(folder), strict=True)
        for dependent_launch in (False, True)
    }


@cache
def _load(library: Path) -> Callable[..., bytes | None]:
    run = ctypes.CDLL(str(library)).run
    run.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int] * 6 + [ctypes.c_void_p]
    run.restype = ctypes.c_char_p
    return run


def _prepare(library: Path, dependent_launch: bool, workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    """The input is padded here, which is not timed."""
    run, padding = _load(library), workload.geometry["padding"]
    x = F.pad(inputs.x[0], (padding, padding)).T.contiguous()
    alpha = inputs.alpha.float()
    operands = x, inputs.weight.transpose(1, 2).contiguous(), inputs.bias.float(), alpha, alpha.reciprocal()
    sizes = workload.length, workload.channels, workload.columns, workload.taps
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count

    def call() -> Tensor:
        y = x.new_empty(workload.length, workload.columns)
        pointers = (tensor.data_ptr() for tensor in (*operands, y))
        stream = torch.cuda.current_stream().cuda_stream
        if failure := run(*pointers, *sizes, multiprocessors, dependent_launch, stream):
            raise RuntimeError(f"CUTLASS says: {failure.decode()}")
        return y.T

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument("--jobs", type=int, help="compilers at once; by default one for each core")
    arguments = parser.parse_args()
    for tiling, library in zip(TILINGS, build_all(arguments.folder, arguments.jobs), strict=True):
        print(f"{library.name}  {tiling}", flush=True)


if __name__ == "__main__":
    main()
