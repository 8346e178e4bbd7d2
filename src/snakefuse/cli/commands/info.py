"""snakefuse info"""

import torch
import typer

from snakefuse import cache
from snakefuse.backends import BACKENDS
from snakefuse.backends.webgpu.adapters import adapters
from snakefuse.cli import machine
from snakefuse.cli.placement import device_name, devices


def info() -> None:
    """Say what this machine gets. Then list each device's back ends, why any is missing, and the WebGPU adapters."""
    typer.echo(f"{machine.outlook()}\n\n{machine.versions()}")
    typer.echo(f"kernel cache: {cache.directory()}")
    if not torch.cuda.is_available():
        is_gpu_build = torch.version.cuda or torch.version.hip
        typer.echo(
            f"no CUDA GPU: {'torch finds no device or driver' if is_gpu_build else 'this torch is built without CUDA'}"
        )
    for device in devices():
        typer.echo(f"\n{device}: {device_name(device)}{machine.driver_of(device)}")
        for name, backend in BACKENDS.items():
            if name != "webgpu":
                reason = backend.rejects_device(device) or backend.toolchain_fault()
                typer.echo(f"  {name:<10} {f'missing: {reason}' if reason else 'available'}")
    _list_adapters()


def _list_adapters() -> None:
    try:
        found = adapters()
    except RuntimeError as error:
        typer.echo(f"\nwebgpu: missing: {error}")
        return
    typer.echo("\nwebgpu: adapters for --backend webgpu, which takes the first unless --adapter names another")
    for index, adapter in enumerate(found):
        typer.echo(f"  {index:<10} {adapter}")
