"""A voice as a numpy .npz archive, with no pickles. docs/cli.md has the formats."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from snakefuse.cli.demo.vocoder import Vocoder, read_vocoder
from snakefuse.cli.demo.voice import VOICES, Voice, VoiceError

FORMAT_VERSION = 2


def to_bytes(voice: Voice) -> bytes:
    archive, ids = io.BytesIO(), numpy.concatenate(voice.sentences, dtype=numpy.int64)
    texts: dict[str, Any] = {"version": FORMAT_VERSION, "voice": voice.name, "text": voice.text, "config": voice.config}
    ends = numpy.cumsum(list(map(len, voice.sentences)), dtype=numpy.int64)
    numpy.savez(archive, model=numpy.frombuffer(voice.model, numpy.uint8), ids=ids, ends=ends, **texts)
    return archive.getvalue()


def load(path: Path) -> Voice | Vocoder:
    try:
        with path.open("rb") as file, numpy.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except OSError as error:
        raise VoiceError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise VoiceError(f"{path} is damaged, or is not a voice that --save wrote") from None

    if not {"version", "voice", "text"} <= arrays.keys():
        raise VoiceError(f"{path} is not a voice that --save wrote")
    version, name, text = arrays["version"].tolist(), str(arrays["voice"]), str(arrays["text"])
    if version not in (1, FORMAT_VERSION) or name not in VOICES:
        raise VoiceError(f"{path} holds {name} in format {version}: it needs a newer snakefuse")

    def array(key: str, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
        """By default, a vector."""
        found = arrays.get(key)
        if found is None or found.dtype != dtype or found.shape != (shape or (found.size,)):
            raise VoiceError(f"{path} is damaged: it has no {dtype} array {key} of the shape {tuple(shape or 'n')}")
        return found

    def tensor(key: str, shape: tuple[int, ...]) -> Tensor:
        return torch.tensor(array(key, "float32", shape))

    if version == 1:
        return read_vocoder(name, text, max((1, *numpy.shape(arrays.get("latents", 0))[-1:])), tensor)
    sentences = [each.tolist() for each in numpy.split(array("ids", "int64"), array("ends", "int64")[:-1])]
    return Voice(name, array("model", "uint8").tobytes(), str(arrays.get("config", "")), text, sentences)
