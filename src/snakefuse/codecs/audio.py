"""Reads, resamples and writes audio files. Samples are float32, of the shape (channels, samples)."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.codecs import damage, mp3

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}  # that are written
_BLOCK = 1 << 14  # libsndfile's Vorbis encoder overflows the stack on a long write
_UNKNOWN_LENGTH = 2**63 - 1
_LOUDEST = 2.0  # lossy formats overshoot 1 a little; a float file far above it is on another scale
_SIGNATURES = (b"RIFF", b"RF64", b"FORM", b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xe3")


@dataclass(frozen=True)
class Audio:
    samples: Tensor
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples.shape[-1] / self.rate


def read(path: Path) -> Audio:
    """The format is told from the content. A file that cannot be read whole is a ValueError that says why."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        audio = _decode(content)
    except ValueError as fault:
        raise ValueError(f"{path} {fault}") from None
    return Audio(_usable(audio.samples, path), audio.rate)


def resample(audio: Audio, rate: int) -> Audio:
    """The duration is kept to the nearest sample, and at least one is."""
    if rate == audio.rate:
        return audio
    length = max(1, round(audio.seconds * rate))
    padded = F.pad(audio.samples, (0, audio.rate // rate + 1))  # soxr may round down, to nothing
    resampled = _package("soxr").resample(padded.T.numpy(), audio.rate, rate)
    return Audio(torch.from_numpy(resampled[:length]).T.contiguous(), rate)


def to_bytes(audio: Audio, suffix: str) -> bytes:
    """A file of one of `FORMATS`, clipped to ±1. WAV and FLAC have 16 bits."""
    soundfile, content = _package("soundfile"), io.BytesIO()
    channels, name = len(audio.samples), FORMATS[suffix.lower()]
    try:
        with soundfile.SoundFile(content, "w", audio.rate, channels, format=name) as file:
            for block in audio.samples.T.split(_BLOCK):
                file.write(block.clamp(-1, 1).numpy())
    except soundfile.SoundFileError:
        raise ValueError(f"{name} cannot hold {channels} channel(s) at {audio.rate} Hz: write a .wav") from None
    return content.getvalue()


def _decode(content: bytes) -> Audio:
    """A ValueError holds the end of a sentence about the file."""
    if not content:
        raise ValueError("is empty")
    if content.startswith(b"OggS") and (fault := damage.in_ogg(content)):
        raise ValueError(fault)
    soundfile = _package("soundfile")
    content, added = mp3.with_ample_length(content)
    stream, blocks = io.BytesIO(content), []
    with _without_stderr():
        try:
            file = soundfile.SoundFile(stream)
        except soundfile.SoundFileError:
            if content.startswith(_SIGNATURES):
                raise ValueError("has a truncated or damaged header, or an encoding that cannot be read") from None
            raise ValueError("is not audio in a known format, such as WAV, FLAC, OGG or MP3") from None
        with file:
            file.seekable = lambda: False  # or it seeks after each block, which fails on a FLAC of unstated length
            try:
                while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                    blocks.append(block)
            except soundfile.SoundFileError:
                seconds = sum(map(len, blocks)) / file.samplerate
                raise ValueError(f"is truncated or damaged: decoding fails after {seconds:.1f} s") from None
            fault = damage.in_log(file.extra_info)

    length = sum(map(len, blocks))
    if fault:
        raise ValueError(fault)
    if length < file.frames < _UNKNOWN_LENGTH and not added:
        raise ValueError(f"is truncated or damaged: it holds {length:,} of its {file.frames:,} samples")
    if length <= added:
        raise ValueError("holds no samples" + (", or its header was never finished" if len(content) > 1024 else ""))
    if file.format == "MP3" and mp3.continues(stream.read()):
        raise ValueError(damage.SEVERAL_RECORDINGS)
    return Audio(torch.from_numpy(numpy.concatenate(blocks)[added:]).T, file.samplerate)


def _usable(samples: Tensor, path: Path) -> Tensor:
    """One NaN would spread through the resampler and the model."""
    if count := int((~samples.isfinite()).sum()):
        if count == samples.numel():
            raise ValueError(f"{path} is damaged: every sample is NaN or infinite")
        warnings.warn(f"{path} has {count:,} NaN or infinite sample(s), which are read as silence", stacklevel=1)
        samples = samples.nan_to_num(0.0, 0.0, 0.0)
    if (peak := float(samples.abs().max())) > _LOUDEST:
        warnings.warn(f"{path} peaks at {peak:.3g}, so it is scaled down to 1", stacklevel=1)
        samples = samples / peak
    return samples


def _package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise RuntimeError(f"audio files need {name}: pip install {name}") from None
    except OSError as error:  # soundfile without its library
        raise RuntimeError(f"cannot import {name}: {error}") from None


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
