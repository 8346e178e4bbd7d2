"""A vocoder's trained weights, its input, and what onnxruntime makes of that input.

The voice is Piper's en_US-ljspeech-medium (https://huggingface.co/rhasspy/piper-voices), trained on the LJ Speech
data set. onnxruntime runs the whole model once; the tensor that enters its vocoder is kept.
"""

import io
import json
import logging
import zipfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy
import torch
from torch import Tensor

from snakefuse.demo.vocoder import HOP, LATENT_CHANNELS, weight_shapes

SAMPLE_RATE = 22050
FORMAT_VERSION = 1

_REPOSITORY = "rhasspy/piper-voices"
_FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_VOCODER_INPUT = "/Mul_7_output_0"
_VOCODER_PREFIX = "dec."


class VoiceError(RuntimeError):
    """A voice cannot be had. The message is one line."""


@dataclass(frozen=True)
class Voice:
    text: str
    weights: dict[str, Tensor]
    latents: Tensor  # (1, channels, frames)
    audio: Tensor  # onnxruntime's, (samples,)


def fetch() -> Voice:
    try:
        import huggingface_hub  # noqa: F401
        import onnx
        import onnxruntime
    except ImportError as error:
        raise VoiceError(f"the demo needs {error.name}: install snakefuse with its extra [demo]") from None

    path = _download()
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's errors share no base class
        raise VoiceError(f"{path} is damaged ({type(error).__name__}): delete it and run again") from None
    weights = {
        tensor.name.removeprefix(_VOCODER_PREFIX): torch.tensor(onnx.numpy_helper.to_array(tensor))
        for tensor in model.graph.initializer
        if tensor.name.startswith(_VOCODER_PREFIX)
    }
    model.graph.output.append(onnx.ValueInfoProto(name=_VOCODER_INPUT))
    onnxruntime.set_seed(0)  # the model draws its prosody
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    script = json.loads(resources.files(__package__).joinpath("sentences.json").read_text(encoding="utf-8"))
    sentence = script["sentences"][0]
    feed = {
        "input": numpy.array([sentence["piper_ids"]], numpy.int64),
        "input_lengths": numpy.array([len(sentence["piper_ids"])], numpy.int64),
        "scales": numpy.array(script["piper_scales"], numpy.float32),
    }
    latents, audio = session.run([_VOCODER_INPUT, "output"], feed)
    return Voice(sentence["text"], weights, torch.tensor(latents), torch.tensor(audio).flatten())


def _download() -> str:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    cached = try_to_load_from_cache(_REPOSITORY, _FILE)
    if isinstance(cached, str):
        return cached
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log each retry
    try:
        get_hf_file_metadata(hf_hub_url(_REPOSITORY, _FILE))  # fails at once, where the download would retry
        return hf_hub_download(_REPOSITORY, _FILE)
    except Exception as error:  # the hub's errors depend on its version and its HTTP client
        cause = error.strerror if isinstance(error, OSError) and error.filename else "no network, or the hub refused"
        raise VoiceError(
            f"cannot download Piper's voice from huggingface.co ({cause}); a saved copy runs offline with --from FILE"
        ) from None


def to_bytes(voice: Voice) -> bytes:
    """A numpy .npz archive, with no pickles."""
    arrays = {f"weights/{name}": tensor.numpy() for name, tensor in voice.weights.items()}
    arrays |= {"latents": voice.latents.numpy(), "audio": voice.audio.numpy()}
    arrays |= {"version": numpy.array(FORMAT_VERSION), "voice": numpy.array("piper"), "text": numpy.array(voice.text)}
    archive = io.BytesIO()
    numpy.savez(archive, **arrays)  # type: ignore[arg-type]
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
    if (arrays["version"].tolist(), arrays["voice"].tolist()) != (FORMAT_VERSION, "piper"):
        raise VoiceError(f"{path} holds {arrays['voice']} in format {arrays['version']}: it needs a newer snakefuse")

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in arrays or arrays[name].shape != shape or arrays[name].dtype != numpy.float32:
            raise VoiceError(f"{path} is damaged: it has no float32 array {name} of the shape {shape}")
        return torch.tensor(arrays[name])

    frames = max(1, arrays["latents"].size // LATENT_CHANNELS)
    weights = {name: tensor(f"weights/{name}", shape) for name, shape in weight_shapes().items()}
    latents, audio = tensor("latents", (1, LATENT_CHANNELS, frames)), tensor("audio", (frames * HOP,))
    return Voice(str(arrays["text"]), weights, latents, audio)
