"""snakefuse info"""

import platform
from importlib import metadata

import torch
import typer

import snakefuse
from snakefuse import cache
from snakefuse.backends import BACKENDS
from snakefuse.cli.common import device_name, devices


def info() -> None:
    """Show the devices, the back ends that run on each, and why any is missing."""
    tools = ", ".join(f"{name} {_version(name)}" for name in ("triton", "cuda-bindings", "llvmlite"))
    typer.echo(
        f"snakefuse {snakefuse.__version__}, Python {platform.python_version()}, torch {torch.__version__}, {tools}"
    )
    typer.echo(f"kernel cache: {cache.directory()}")
    if not torch.cuda.is_available():
        is_gpu_build = torch.version.cuda or torch.version.hip
        typer.echo(
            f"no CUDA GPU: {'torch finds no device or driver' if is_gpu_build else 'this torch is built without CUDA'}"
        )
    for device in devices():
        typer.echo(f"\n{device}: {device_name(device)}")
        for name, backend in BACKENDS.items():
            reason = backend.rejects_device(device) or backend.toolchain_fault()
            typer.echo(f"  {name:<10} {f'missing: {reason}' if reason else 'available'}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
