"""The adapters that wgpu finds, and the choice among them."""

import os
import warnings
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from snakefuse import forks

_APIS = {"Vulkan": "Vulkan", "Metal": "Metal", "D3D12": "DirectX 12"}  # the preferred first; OpenGL lacks too much
_KINDS = {"DiscreteGPU": "discrete GPU", "IntegratedGPU": "integrated GPU", "Unknown": "GPU", "CPU": "software"}

_owner: int | None = None  # the process that started wgpu


class Adapter(NamedTuple):
    name: str
    api: str
    kind: str
    handle: Any  # wgpu's

    @property
    def is_software(self) -> bool:
        return self.kind == _KINDS["CPU"]

    def __str__(self) -> str:
        return f"{self.name} ({self.api}, {self.kind})"


@cache
def adapters() -> tuple[Adapter, ...]:
    """The best first. Raises RuntimeError if there is none."""
    global _owner
    refuse_forked_child()
    try:
        with forks.postponed:
            import wgpu
            from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError as error:
        raise RuntimeError(f"it needs wgpu: install snakefuse with its extra [webgpu] ({error})") from None
    _owner = os.getpid()
    # Looking for OpenGL adapters loads Mesa's LLVM for the whole process, after which importing Triton crashes it.
    with suppress(RuntimeError):  # the program has started wgpu itself
        set_instance_extras(backends=["Primary"])
    found = [
        Adapter(each.info["device"], _APIS[api], _KINDS.get(each.info["adapter_type"], _KINDS["Unknown"]), each)
        for each in wgpu.gpu.enumerate_adapters_sync()
        if (api := each.info["backend_type"]) in _APIS
    ]
    if not found:
        raise RuntimeError(
            "wgpu finds no adapter for Vulkan, Metal or DirectX 12: install the GPU's driver, and on Linux the Vulkan "
            "loader (libvulkan1)"
        )
    kinds, apis = list(_KINDS.values()), list(_APIS.values())
    return tuple(sorted(found, key=lambda each: (kinds.index(each.kind), apis.index(each.api))))


def refuse_forked_child() -> None:
    """The driver's threads and locks do not survive a fork, and a call that needs them would hang."""
    if _owner not in (None, os.getpid()):
        raise RuntimeError("WebGPU cannot be used in a forked process once it is open: start workers with 'spawn'")


def pick(choice: str | None) -> Adapter:
    """By its number in `adapters()` or by part of its description, or else the best."""
    known = adapters()
    if choice is None:
        if known[0].is_software:
            warnings.warn(f"snakefuse: WebGPU has no GPU here, so it runs slowly on {known[0]}", stacklevel=2)
        return known[0]
    for index, adapter in enumerate(known):
        if int(choice) == index if choice.isdecimal() else choice.casefold() in str(adapter).casefold():
            return adapter
    listed = "; ".join(f"{index}: {adapter}" for index, adapter in enumerate(known))
    raise RuntimeError(f"there is no adapter {choice!r}; the adapters are {listed}")
