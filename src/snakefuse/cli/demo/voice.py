"""A vocoder's trained weights, its inputs, and what onnxruntime makes of those inputs, as a file."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor

from snakefuse.cli.demo.vocoder import VOCODERS

FORMAT_VERSION = 1


class VoiceError(RuntimeError):
    """A voice cannot be had. The message is one line."""


@dataclass(frozen=True)
class Voice:
    name: str
    text: str
    weights: dict[str, Tensor]
    inputs: dict[str, Tensor]
    audio: Tensor  # onnxruntime's, (samples,)


def to_bytes(voice: Voice) -> bytes:
    """A numpy .npz archive, with no pickles."""
    tensors = {f"weights/{name}": each for name, each in voice.weights.items()} | voice.inputs | {"audio": voice.audio}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    archive = io.BytesIO()
    numpy.savez(archive, version=FORMAT_VERSION, voice=voice.name, text=voice.text, **arrays)  # type: ignore[arg-type]
    return archive.getvalue()


def load(path: Path) -> Voice:
    try:
        with path.open("rb") as file, numpy.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except OSError as error:
        raise VoiceError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise VoiceError(f"{path} is damaged, or is not a voice that --save wrote") from None

    if not {"version", "voice", "text", "latents"} <= arrays.keys():
        raise VoiceError(f"{path} is not a voice that --save wrote")
    voice = str(arrays["voice"])
    if arrays["version"].tolist() != FORMAT_VERSION or voice not in VOCODERS:
        raise VoiceError(f"{path} holds {voice} in format {arrays['version']}: it needs a newer snakefuse")

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in arrays or arrays[name].shape != shape or arrays[name].dtype != numpy.float32:
            raise VoiceError(f"{path} is damaged: it has no float32 array {name} of the shape {shape}")
        return torch.tensor(arrays[name])

    vocoder, frames = VOCODERS[voice], max((1, *arrays["latents"].shape[-1:]))
    weights = {name: tensor(f"weights/{name}", shape) for name, shape in vocoder.weight_shapes().items()}
    inputs = {name: tensor(name, shape) for name, shape in vocoder.input_shapes(frames).items()}
    return Voice(voice, str(arrays["text"]), weights, inputs, tensor("audio", (frames * vocoder.hop,)))
