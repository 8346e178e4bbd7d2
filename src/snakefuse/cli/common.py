"""What the subcommands share: one-line failures, the choice of precision, and safe output files."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from snakefuse.drafts import draft_of
from snakefuse.runtime.plan import PRECISIONS

PrecisionOption = Annotated[
    str | None, typer.Option(help="fp16, bf16, tf32 or fp32. By default fp16 on a CUDA GPU, and otherwise fp32.")
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub id, a folder or a checkpoint: DAC, BigVGAN, SNAC, Oobleck or EnCodec.",
        show_default=False,
    ),
]


def fail(message: str) -> NoReturn:
    _tell(message)
    raise typer.Exit(1)


@contextmanager
def in_one_line() -> Iterator[None]:
    """Print each warning as one line, and end on one for an error of the kinds that the library raises."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {str(message).removeprefix('snakefuse: ')}")
        try:
            yield
        except typer.Exit:  # which is a RuntimeError
            raise
        except (ValueError, TypeError, RuntimeError, MemoryError) as error:
            if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error):
                fail("there is not enough memory for this model and this much audio")
            fail(str(error))
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):  # whose errors share no class
                raise
            fail(str(error))


def _tell(message: str) -> None:
    typer.echo(f"snakefuse: {' '.join(line.strip() for line in message.splitlines())}", err=True)


def check_precision(name: str | None) -> None:
    if name is not None and name not in PRECISIONS:
        fail(f"there is no precision {name!r}; the precisions are: {', '.join(PRECISIONS)}")


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def check_writable(path: Path | None) -> None:
    """Called before the work, so that none is lost."""
    if path is None:
        return
    try:
        if path.is_dir():
            fail(f"cannot write {path}: it is a folder")
        folder = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
        if path.exists() and not path.is_file():
            needed = [path]
        elif folder.is_dir():
            needed = [folder, path] if path.exists() else [folder]  # a file is replaced by way of its folder
        else:
            fail(f"cannot write {path}: there is no folder {folder}")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    if not all(os.access(each, os.W_OK) for each in needed):
        fail(f"cannot write {path}: permission denied")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """`draft_of`, with its errors in one line."""
    try:
        with draft_of(path) as draft:
            yield draft
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")


def write_file(path: Path, content: bytes) -> None:
    with drafting(path) as draft:
        draft.write_bytes(content)
