"""Times published voices from text to audio, through their own packages, on our session and on onnxruntime's.

    pip install piper-tts kokoro-onnx
    python benchmarks/onnx_voices.py --threads 2

The two take turns, and each figure is the median of its turns.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import page
from huggingface_hub import hf_hub_download
from kokoro_onnx import Kokoro
from piper import PiperVoice, SynthesisConfig

import snakefuse as sf
from snakefuse.cli.demo.voice import SCRIPT, VOICES

TEXT = "The ferry leaves at half past six, so we should be at the harbour a little before the sun comes up."
MODELS = {
    "Piper medium": VOICES["piper"][:2],
    "Piper high": (VOICES["piper"].repository, "en/en_GB/cori/high/en_GB-cori-high.onnx"),
    "Kokoro": VOICES["kokoro"][:2],
}
Speak = Callable[[], Any]


def with_piper(path: str, session: Any) -> Speak:
    voice, quiet = PiperVoice.load(path), SynthesisConfig(noise_scale=0, noise_w_scale=0)  # so that both say the same
    voice.session = session
    return lambda: numpy.concatenate([each.audio_float_array for each in voice.synthesize(TEXT, quiet)])


def with_kokoro(path: str, session: Any) -> Speak:
    styles = numpy.tile(numpy.float32(SCRIPT["kokoro_style"]), (510, 1, 1))
    with tempfile.TemporaryDirectory() as folder:
        numpy.savez(Path(folder, "voices.npz"), demo=styles)
        create = partial(Kokoro.from_session(session, f"{folder}/voices.npz").create, TEXT, styles)
    return lambda: create()[0]


def seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(0.1)  # until the other's threads have stopped spinning
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure(name: str, threads: int, turns: int) -> dict[str, str]:
    (repository, file), speakers, loads = MODELS[name], [], []
    path = hf_hub_download(repository, file)
    if name != "Kokoro":
        hf_hub_download(repository, f"{file}.json")
    for kind in (sf.onnx.InferenceSession, onnxruntime.InferenceSession):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        taken, session = seconds(partial(kind, path, options))
        loads.append(taken)
        speakers.append((with_kokoro if name == "Kokoro" else with_piper)(path, session))
    (first, got), (_, expected) = map(seconds, speakers)
    ours, theirs = map(
        statistics.median, zip(*([seconds(it)[0] for it in speakers] for _ in range(turns)), strict=True)
    )
    return {
        "Text to audio": name,
        "snakefuse, ms": f"{1e3 * ours:,.0f}",
        "onnxruntime, ms": f"{1e3 * theirs:,.0f}",
        "Gain": f"{theirs / ours:.2f}×",
        "SNR, dB": f"{20 * numpy.log10(numpy.linalg.norm(expected) / numpy.linalg.norm(got - expected)):.0f}",
        "Loading, s: ours, theirs": "{:.1f}, {:.1f}".format(*loads),
        "Our first call, s": f"{first:.1f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    given = parser.parse_args()
    print(page.table([measure(name, given.threads, given.turns) for name in MODELS]))
