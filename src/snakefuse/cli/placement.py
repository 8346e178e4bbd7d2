"""Where a command runs: the device, the back end and the adapter."""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, NamedTuple

import torch
import typer

import snakefuse as sf
from snakefuse.backends import BACKENDS, FORCEABLE, key_for
from snakefuse.backends.webgpu import WebGpuBackend
from snakefuse.cli.common import fail, in_one_line

DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default a CUDA GPU, if there is one.")
]
BackendOption = Annotated[str | None, typer.Option(help=f"One of {', '.join(BACKENDS)}. By default the fastest.")]
AdapterOption = Annotated[
    str | None, typer.Option(help="A WebGPU adapter: its number in `snakefuse info`, or part of its name.")
]


class Placement(NamedTuple):
    device: torch.device  # of the tensors, and of eager torch
    name: str  # of what snakefuse runs on
    backend: str | None = None
    adapter: str | None = None

    @property
    def key(self) -> str:
        """Of its back end, in FORCEABLE."""
        return key_for(str(self.backend), _options(self.adapter))

    def forced(self) -> AbstractContextManager[None]:
        return sf.use_backend(self.backend, **_options(self.adapter)) if self.backend else nullcontext()


def place(device: str | None, backend: str | None, adapter: str | None) -> Placement:
    """An adapter implies webgpu. A back end implies the first device that it takes."""
    backend = "webgpu" if backend is None and adapter is not None else backend
    if backend is None:
        where = pick_device(device)
        return Placement(where, device_name(where))
    if backend not in BACKENDS:
        fail(f"there is no back end {backend!r}; the back ends are: {', '.join(BACKENDS)}")
    if adapter is not None and backend != "webgpu":
        fail(f"--adapter is for --backend webgpu, not {backend}")
    chosen = FORCEABLE[key_for(backend, _options(adapter))]
    usable = (each for each in devices() if device is None and not chosen.rejects_device(each))
    where = next(usable, None) or pick_device(device)
    with in_one_line():
        if reason := chosen.rejects_device(where) or chosen.toolchain_fault():
            fail(f"the {backend} back end cannot run: {reason}")
    name = str(chosen.gpu.adapter) if isinstance(chosen, WebGpuBackend) else device_name(where)
    return Placement(where, name, backend, adapter)


def _options(adapter: str | None) -> dict[str, object]:
    return {} if adapter is None else {"adapter": adapter}


def devices() -> list[torch.device]:
    """The fastest kind first."""
    gpus = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    return [*gpus, torch.device("cpu"), *([torch.device("mps")] if torch.backends.mps.is_available() else [])]


def pick_device(name: str | None) -> torch.device:
    for device in devices():
        if name in (None, str(device), device.type):
            return device
    fail(f"there is no device {name!r}; this machine has {', '.join(map(str, devices()))}")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)" if device.type == "cpu" else "Apple GPU"
