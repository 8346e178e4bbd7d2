"""The demo's voices, and the inputs that make one speak.

They are Piper's en_US-ljspeech-medium (https://huggingface.co/rhasspy/piper-voices), trained on the LJ Speech data set,
and hexgrad's Kokoro-82M (https://huggingface.co/onnx-community/Kokoro-82M-v1.0-ONNX). Kokoro's style vector is none of
its published voices: it was fitted to Piper's spectrum.
"""

import json
import logging
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy


class VoiceError(RuntimeError):
    """A voice cannot be had. The message is one line."""


class Published(NamedTuple):
    repository: str
    file: str
    sample_rate: int


VOICES = {
    "piper": Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 22050),
    "kokoro": Published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", 24000),
}
SCRIPT = json.loads(resources.files(__package__).joinpath("sentences.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Voice:
    name: str
    model: bytes
    config: str  # Piper's JSON, which turns text into ids
    text: str
    sentences: list[list[int]]  # as the ids of their phonemes

    def saying(self, text: str) -> "Voice":
        if self.name != "piper":
            raise VoiceError("only the voice piper takes --text")
        try:
            from piper import PiperConfig, PiperVoice
        except ImportError:
            raise VoiceError("--text needs the package piper-tts, which finds the phonemes") from None
        piper = PiperVoice(None, PiperConfig.from_dict(json.loads(self.config)))
        if not (sentences := [piper.phonemes_to_ids(each) for each in piper.phonemize(text) if each]):
            raise VoiceError(f"there is nothing to say in the text {text!r}")
        return replace(self, text=text, sentences=sentences)

    def feeds(self) -> list[dict[str, Any]]:
        """The model's inputs for each sentence."""
        return [feed_of(self.name, each) for each in self.sentences]


def feed_of(name: str, ids: list[int]) -> dict[str, Any]:
    def floats(values: Any) -> Any:
        return numpy.array(values, numpy.float32)

    tokens, count = (numpy.array([each], numpy.int64) for each in (ids, len(ids)))
    if name == "piper":
        return {"input": tokens, "input_lengths": count, "scales": floats(SCRIPT["piper_scales"])}
    return {"input_ids": tokens, "style": floats([SCRIPT["kokoro_style"]]), "speed": floats([1])}


def fetch(name: str) -> Voice:
    (repository, file, _), sentence = VOICES[name], SCRIPT["sentences"][0]
    config = _download(name, repository, f"{file}.json").read_text(encoding="utf-8") if name == "piper" else ""
    return Voice(
        name, _download(name, repository, file).read_bytes(), config, sentence["text"], [sentence[f"{name}_ids"]]
    )


def _download(name: str, repository: str, file: str) -> Path:
    try:
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    except ImportError as error:
        raise VoiceError(f"the demo needs {error.name}: install snakefuse with its extra [demo]") from None

    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return Path(cached)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log each retry
    try:
        get_hf_file_metadata(hf_hub_url(repository, file))  # fails at once, where a download would retry
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub's errors depend on its version and its HTTP client
        cause = error.strerror if isinstance(error, OSError) and error.filename else "no network, or the hub refused"
        raise VoiceError(
            f"cannot download {name.title()}'s voice from huggingface.co ({cause}); "
            "a saved copy runs offline with --from FILE"
        ) from None
