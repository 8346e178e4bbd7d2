"""Writes an audio file block by block."""

import errno
import io
import os
from pathlib import Path

from snakefuse.codecs.audio import Audio, package, regrouped

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
_BLOCK = 1 << 14  # libsndfile's Vorbis encoder overflows the stack on a long write
_MOST_WAV_BYTES = 2**32 - 1024  # its header counts them in 32 bits


def check_format(audio: Audio, suffix: str) -> None:
    """It takes none of the blocks."""
    soundfile, name = package("soundfile"), _format(audio, suffix)
    try:
        with soundfile.SoundFile(io.BytesIO(), "w", audio.rate, audio.channels, format=name) as file:
            file.buffer_write(bytes(4 * audio.channels), "float32")
    except soundfile.SoundFileError:
        raise ValueError(f"{name} cannot hold {audio.channels} channel(s) at {audio.rate} Hz: write a .wav") from None


def write(path: Path, audio: Audio, suffix: str) -> None:
    """In one of `FORMATS`, clipped to ±1. WAV and FLAC have 16 bits. A failure to write is an OSError."""
    soundfile = package("soundfile")
    # By name: through a Python file, libsndfile's callbacks would swallow errors and Ctrl-C.
    name = str(path) if os.name == "nt" else os.fsencode(path)
    try:
        with soundfile.SoundFile(name, "w", audio.rate, audio.channels, format=_format(audio, suffix)) as file:
            for block in regrouped(audio.blocks, _BLOCK):
                file.write(block.T.clamp(-1, 1).numpy())
    except soundfile.SoundFileError as error:
        _check_room(path)
        raise OSError(errno.EIO, str(error)) from None
    _check_room(path)


def _format(audio: Audio, suffix: str) -> str:
    name = FORMATS[suffix.lower()]
    return "RF64" if name == "WAV" and 2 * audio.channels * audio.length > _MOST_WAV_BYTES else name


def _check_room(path: Path) -> None:
    """libsndfile does not say why a write failed, nor that one did while it closed the file. One more byte does."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b"\0")
        file.truncate(size)
