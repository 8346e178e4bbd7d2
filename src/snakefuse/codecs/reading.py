"""Reads an audio file twice: once to check it and find its peak, and once for its samples."""

import io
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from snakefuse.codecs import damage, mp3
from snakefuse.codecs.audio import Audio, package

_BLOCK = 1 << 14
_UNKNOWN_LENGTH = 2**63 - 1
_LOUDEST = 2.0  # lossy formats overshoot 1 a little; a float file far above it is on another scale
_SIGNATURES = (b"RIFF", b"RF64", b"FORM", b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xe3")


@contextmanager
def read(path: Path) -> Iterator[Audio]:
    """The format is told from the content. A file that cannot be read whole is a ValueError that says why, at once."""
    with ExitStack() as files:
        with _naming(path):
            raw = files.enter_context(io.FileIO(path))
            raw.name = ""  # or soundfile goes by its suffix
            stream = raw if raw.seekable() else _copy(b"", raw, files)
            frame, added = mp3.silence_for_ample_length(stream)
            audio = _checked(_copy(frame, stream, files) if frame else stream, added, path)
        yield audio


def _copy(start: bytes, rest: IO[bytes], files: ExitStack) -> IO[bytes]:
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(start)
    shutil.copyfileobj(rest, copy)
    return copy


def _checked(stream: IO[bytes], added: int, path: Path) -> Audio:
    """A ValueError holds the end of a sentence about the file."""
    if not (size := stream.seek(0, os.SEEK_END)):
        raise ValueError("is empty")
    if fault := damage.in_ogg(stream):
        raise ValueError(fault)
    length, not_finite, peak = 0, 0, 0.0
    with _opened(stream) as file:
        for block in _decoded(file, added):
            length += block.shape[-1]
            not_finite += int((~block.isfinite()).sum())
            peak = max(peak, float(_finite(block).abs().max()))
        fault = damage.in_log(file.extra_info)

    if fault:
        raise ValueError(fault)
    if length < file.frames < _UNKNOWN_LENGTH and not added:
        raise ValueError(f"is truncated or damaged: it holds {length:,} of its {file.frames:,} samples")
    if not length:
        raise ValueError("holds no samples" + (", or its header was never finished" if size > 1024 else ""))
    if file.format == "MP3" and mp3.continues(stream):
        raise ValueError(damage.SEVERAL_RECORDINGS)
    if not_finite == length * file.channels:
        raise ValueError("is damaged: every sample is NaN or infinite")
    if not_finite:
        warnings.warn(f"{path} has {not_finite:,} NaN or infinite sample(s), which are read as silence", stacklevel=1)
    if peak > _LOUDEST:
        warnings.warn(f"{path} peaks at {peak:.3g}, so it is scaled down to 1", stacklevel=1)

    def blocks(left: int) -> Iterator[Tensor]:
        with _naming(path), _opened(stream) as again:
            for block in _decoded(again, added):
                left -= block.shape[-1]
                yield _finite(block) / (peak if peak > _LOUDEST else 1)
            if left:
                raise ValueError("changed while it was being read")

    return Audio(blocks(length), file.channels, length, file.samplerate)


def _opened(stream: IO[bytes]) -> Any:
    soundfile = package("soundfile")
    stream.seek(0)
    start = stream.read(4)
    stream.seek(0)
    try:
        with _without_stderr():
            file = soundfile.SoundFile(stream, "r")
    except soundfile.SoundFileError:
        if start.startswith(_SIGNATURES):
            raise ValueError("has a truncated or damaged header, or an encoding that cannot be read") from None
        raise ValueError("is not audio in a known format, such as WAV, FLAC, OGG or MP3") from None
    file.seekable = lambda: False  # or it seeks after each block, which fails on a FLAC of unstated length
    return file


def _decoded(file: Any, skipped: int) -> Iterator[Tensor]:
    done = 0
    while True:
        try:
            with _without_stderr():
                block = file.read(_BLOCK, "float32", always_2d=True)
        except package("soundfile").SoundFileError:
            raise ValueError(f"is truncated or damaged: decoding fails after {done / file.samplerate:.1f} s") from None
        if not len(kept := block[max(0, skipped - done) :]):
            return
        done += len(block)
        yield torch.from_numpy(kept).T


def _finite(block: Tensor) -> Tensor:
    """One NaN would spread through the resampler and the model."""
    return block.nan_to_num(0.0, 0.0, 0.0)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as fault:
        raise ValueError(f"{path} {fault}") from None


@contextmanager
def _without_stderr() -> Iterator[None]:
    """The MP3 decoder prints its own complaints, and soundfile prints one for a bad seek."""
    sys.stderr.flush()
    with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2)
