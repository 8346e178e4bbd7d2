"""Makes a voice from a published ONNX model. onnxruntime runs all of it once, and what enters its vocoder is kept.

The voices are Piper's en_US-ljspeech-medium (https://huggingface.co/rhasspy/piper-voices), trained on the LJ Speech
data set, and hexgrad's Kokoro-82M (https://huggingface.co/onnx-community/Kokoro-82M-v1.0-ONNX). Kokoro's style vector
is none of its published voices: it was fitted to Piper's spectrum.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy
import torch
from torch import Tensor

from snakefuse.cli.demo.vocoder import VOCODERS
from snakefuse.cli.demo.voice import Voice, VoiceError


@dataclass(frozen=True)
class _Export:
    repository: str
    file: str
    prefix: str  # of the vocoder's weights
    inputs: dict[str, str]  # the graph's name for each of the vocoder's inputs
    output: str
    feed: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]  # of the script and one of its sentences


_EXPORTS = {
    "piper": _Export(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        prefix="dec.",
        inputs={"latents": "/Mul_7_output_0"},
        output="output",
        feed=lambda script, sentence: {
            "input": numpy.array([sentence["piper_ids"]], numpy.int64),
            "input_lengths": numpy.array([len(sentence["piper_ids"])], numpy.int64),
            "scales": numpy.array(script["piper_scales"], numpy.float32),
        },
    ),
    "kokoro": _Export(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        prefix="decoder.decoder.generator.",
        inputs={
            "latents": "/decoder/decoder/decode.3/Div_4_output_0",
            "style": "/decoder/Slice_output_0",
            "f0": "/decoder/decoder/Unsqueeze_output_0",
            "source": "/decoder/decoder/generator/Concat_3_output_0",
        },
        output="waveform",
        feed=lambda script, sentence: {
            "input_ids": numpy.array([sentence["kokoro_ids"]], numpy.int64),
            "style": numpy.array([script["kokoro_style"]], numpy.float32),
            "speed": numpy.ones(1, numpy.float32),
        },
    ),
}


def fetch(name: str) -> Voice:
    try:
        import huggingface_hub  # noqa: F401
        import onnx
        import onnxruntime
    except ImportError as error:
        raise VoiceError(f"the demo needs {error.name}: install snakefuse with its extra [demo]") from None

    export, vocoder = _EXPORTS[name], VOCODERS[name]
    path = _download(name, export)
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's errors share no base class
        raise VoiceError(f"{path} is damaged ({type(error).__name__}): delete it and run again") from None
    weights = _weights(model.graph, export.prefix, vocoder.weight_shapes(), path)
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in export.inputs.values())
    onnxruntime.set_seed(0)  # Piper draws its prosody
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    script = json.loads(resources.files(__package__).joinpath("sentences.json").read_text(encoding="utf-8"))
    sentence = script["sentences"][0]
    audio, *values = session.run([export.output, *export.inputs.values()], export.feed(script, sentence))
    arrays = dict(zip(export.inputs, values, strict=True))
    shapes = vocoder.input_shapes(arrays["latents"].shape[-1])
    inputs = {key: torch.tensor(array).view(shapes[key]) for key, array in arrays.items()}
    return Voice(name, sentence["text"], weights, inputs, torch.tensor(audio).flatten())


def _weights(graph: Any, prefix: str, shapes: dict[str, tuple[int, ...]], path: str) -> dict[str, Tensor]:
    """The export left some weights nameless. Those are found by way of their biases."""
    from onnx.numpy_helper import to_array

    stored = {tensor.name: tensor for tensor in graph.initializer}
    producers = {output: node for node in graph.node for output in node.output}
    found = {name: to_array(stored[prefix + name]) for name in shapes if prefix + name in stored}
    for node in graph.node:
        for bias in [each for each in node.input if each.startswith(prefix) and each.endswith(".bias")]:
            name = bias.removeprefix(prefix).removesuffix("bias") + "weight"
            if node.op_type in ("Conv", "ConvTranspose"):
                found[name] = to_array(stored[node.input[1]])
            elif node.op_type == "Add":
                found[name] = to_array(stored[producers[node.input[1]].input[1]]).T
    # The export's norms have no affine map.
    found |= {name: numpy.full(shapes[name], name.endswith("weight"), "f") for name in shapes if ".norm." in name}
    for name, shape in shapes.items():
        if name not in found or found[name].shape != shape:
            raise VoiceError(f"{path} is not the model that the demo knows: it has no {name} of the shape {shape}")
    return {name: torch.tensor(found[name]) for name in shapes}


def _download(name: str, export: _Export) -> str:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    cached = try_to_load_from_cache(export.repository, export.file)
    if isinstance(cached, str):
        return cached
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log each retry
    try:
        get_hf_file_metadata(hf_hub_url(export.repository, export.file))  # fails at once, where a download would retry
        return hf_hub_download(export.repository, export.file)
    except Exception as error:  # the hub's errors depend on its version and its HTTP client
        cause = error.strerror if isinstance(error, OSError) and error.filename else "no network, or the hub refused"
        raise VoiceError(
            f"cannot download {name.title()}'s voice from huggingface.co ({cause}); "
            "a saved copy runs offline with --from FILE"
        ) from None
