"""What this machine has, and what snakefuse makes of it."""

import platform
import shutil
from importlib import metadata

import torch

import snakefuse
from snakefuse.backends import BACKENDS, available
from snakefuse.backends.cuda import driver
from snakefuse.cli.placement import device_name, devices


def versions() -> str:
    tools = ", ".join(f"{name} {_version(name)}" for name in ("triton", "llvmlite", "wgpu"))
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return f"snakefuse {snakefuse.__version__}, {python}, torch {torch.__version__}, {tools}"


def driver_of(device: torch.device) -> str:
    """To follow the device's name."""
    if device.type != "cuda" or torch.version.hip:
        return ""
    capability = "compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    return ", {}, with a driver for CUDA {}.{}".format(capability, *driver.version())


def fastest_backend(device: torch.device) -> str:
    return next(available(device, None)).name


def outlook() -> str:
    """One line: what a model on the fastest device gets, and how it could get better."""
    device = devices()[0]
    first = fastest_backend(device)
    return f"Models on {device} ({device_name(device)}) get the {first} back end. {_advice(device, first)}"


def _advice(device: torch.device, first: str) -> str:
    faster = [*BACKENDS.values()][: [*BACKENDS].index(first)]
    if missed := [each for each in faster if each.is_default_on(device)]:
        return f"For {missed[0].name}, which is faster: {missed[0].toolchain_fault()}."
    if device.type == "cuda":
        if first == "reference":
            return f"That is torch's own speed, since {BACKENDS['cuda'].rejects_device(device)}."
        fault = BACKENDS["triton"].toolchain_fault()
        return f"For training and for operators outside a model, triton is missing: {fault}." if fault else _NOTHING
    if shutil.which("nvidia-smi"):
        cause = (
            "finds no GPU through it" if torch.version.cuda else "is built without CUDA: see pytorch.org/get-started"
        )
        return f"NVIDIA's driver is installed, but this torch {cause}."
    return "Any other GPU can run them through --backend webgpu, with `pip install 'snakefuse[webgpu]'`."


_NOTHING = "Nothing more is needed."


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
