"""`load`, for a file that `save` wrote."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError

from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.trace import NO_AUTOCAST
from snakefuse.ops.context import check_backend_name, with_options
from snakefuse.runtime.accelerated import Accelerated
from snakefuse.runtime.building import Recipe
from snakefuse.runtime.plan import check_precision
from snakefuse.runtime.saving.file import read
from snakefuse.runtime.saving.model import SavedModel


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Accelerated:
    """A model that `save` wrote, on this device: by default torch's. It needs neither the model's code nor its package.

    `precision` and `backend` are as for `accelerate`. The kernels are checked against the file's graph in plain torch.
    """
    check_precision(precision)
    if backend is not None:
        check_backend_name(backend)
    Path(path).open("rb").close()  # for the system's own word on a missing file or a folder
    where = torch.empty(0, device=device).device
    try:
        with torch.inference_mode(False):
            model = SavedModel(read(Path(path)), where)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a damaged file can trip anything
        raise _unreadable(path, error) from None
    example = Example(model.nesting.taking_items(model), model.example, model.time_dims, NO_AUTOCAST)
    recipe = Recipe(example, precision, with_options(backend), False)
    recipe.check()
    fast = Accelerated(model, model.nesting, recipe)
    try:
        fast.refresh()
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        raise _unreadable(path, error) from error
    return fast


def _unreadable(path: object, error: Exception) -> ValueError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
    if isinstance(error, SafetensorError):
        cause = f"it is cut short, or no safetensors file ({error})"
    return ValueError(f"cannot load {path}: {cause:.300}")
