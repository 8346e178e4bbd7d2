"""A GPU as the planners see it, and the way from a source to a launch on it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from snakefuse.backends.cuda import driver, modules, nvrtc
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.source import Source

# A processor's shared memory in KiB, by compute capability. A newer one is taken to have the least of recent ones.
SHARED_KIB = {75: 64, 80: 164, 86: 100, 87: 164, 89: 100, 90: 228, 100: 228, 103: 228, 110: 228, 120: 100, 121: 100}
OLDEST = min(SHARED_KIB)


class Chip(NamedTuple):
    """All that a plan depends on."""

    architecture: int  # such as 86
    processors: int

    @property
    def has_async_copies(self) -> bool:
        """And tensor cores for bf16 and TF32, which came with them."""
        return self.architecture >= 80

    def room_for(self, blocks: int) -> int:
        """The bytes of shared memory that each of so many blocks on one processor can have."""
        return SHARED_KIB.get(self.architecture, 100) * 1024 // blocks - 1024 * self.has_async_copies

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether its tensor cores take these numbers as they are."""
        return dtype == torch.float16 or (dtype == torch.bfloat16 and self.has_async_copies)


@dataclass(frozen=True)
class Gpu:
    index: int
    chip: Chip
    target: str  # NVRTC's
    actual: Chip  # unless it is imitating an older one, this is `chip`

    def launcher(self, source: Source, grid: Grid) -> Callable[[bytes], None]:
        """The result takes the kernel's argument."""
        function = modules.load(source, self.target, self.index)
        return driver.Launcher(function, self._as_crowded(grid), overlaps=self.chip.architecture >= 90)

    def start_loading(self, sources: Iterable[Source]) -> None:
        modules.start_loading(sources, self.target, self.index)

    def load_all(self, sources: Sequence[Source]) -> None:
        self.start_loading(sources[1:])
        for source in sources:
            modules.load(source, self.target, self.index)

    def _as_crowded(self, grid: Grid) -> Grid:
        """An imitation asks for enough shared memory that no more blocks fit on a processor than on the older card."""
        if self.chip == self.actual or not grid.shared_bytes:
            return grid
        blocks = max(each for each in range(1, 33) if self.chip.room_for(each) >= grid.shared_bytes)
        return grid._replace(shared_bytes=max(grid.shared_bytes, self.actual.room_for(blocks + 1) + 1))


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def gpu_of(device: torch.device, imitated: int | None = None) -> Gpu:
    actual = Chip(architecture_of(device), torch.cuda.get_device_properties(device).multi_processor_count)
    chip = actual._replace(architecture=imitated or actual.architecture)
    target = target_for(chip.architecture, chip != actual, nvrtc.architectures(), nvrtc.version(), driver.version())
    return Gpu(device.index, chip, target, actual)


def target_for(
    architecture: int, is_imitated: bool, known: Sequence[int], compiler: tuple[int, int], newest: tuple[int, int]
) -> str:
    """Machine code, which any driver of the compiler's major version loads. For a GPU that is newer than the compiler,
    and for an imitation, it is PTX: the driver compiles that, and must be as new as the compiler.

    `newest` is the driver's CUDA.
    """
    is_native = architecture in known and not is_imitated
    needed = (compiler[0], 0) if is_native else compiler
    if newest < needed:
        raise RuntimeError(
            "NVIDIA's driver is too old for torch's compiler: it runs CUDA {}.{}, and this needs {}.{}. ".format(
                *newest, *needed
            )
            + "Update the driver, or install a torch that was built for that older CUDA"
        )
    return f"sm_{architecture}" if is_native else f"compute_{max(each for each in known if each <= architecture)}"


@cache
def toolchain_fault(oldest: tuple[int, int]) -> str | None:
    try:
        version = nvrtc.version()
    except OSError as error:
        return f"NVRTC, which comes with torch's CUDA builds, cannot be loaded ({error})"
    return None if version >= oldest else "it needs NVRTC {}.{} or newer, found {}.{}".format(*oldest, *version)
