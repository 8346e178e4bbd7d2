"""What the subcommands share: one-line failures, the choice of device, and safe output files."""

import os
import platform
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from snakefuse.cache import publish

DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default a CUDA GPU, if there is one.")
]


def fail(message: str) -> NoReturn:
    typer.echo(f"snakefuse: {message}", err=True)
    raise typer.Exit(1)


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


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def check_writable(path: Path | None) -> None:
    """Called before the work, so that none is lost."""
    if path is None:
        return
    if path.is_dir():
        fail(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        fail(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        fail(f"cannot write {path}: permission denied")


def write_file(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # a pipe or a device must not be replaced
        else:
            publish(path.resolve(), content)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
