"""Times the `cuda` back end with the instructions and the shared memory of older GPUs, on whichever GPU is here.

    python benchmarks/older_gpus.py --architectures 86 75

It shows what those kernels lose by their instructions. An older card has also fewer processors and slower memory.
"""

import argparse
import math
from functools import partial

import streams
import torch
import turns
from from_codes import audio_of, milliseconds, snr, tabulate
from jobs import Bench
from model_jobs import Subject
from model_tables import MODELS

import snakefuse as sf

GPU = torch.device("cuda", 0)
STREAMS = 64


@torch.no_grad()
def model(name: str, architecture: int, host: turns.Host) -> None:
    torch.backends.cudnn.allow_tf32 = False
    subject = Subject(name, GPU, True)
    original, args = subject.build(), subject.inputs(10, 1)
    with sf.use_backend("cuda", architecture=architecture):
        fast = sf.accelerate(original, args)
    quality = snr(audio_of(fast, args), audio_of(original, args))
    with Bench(host, GPU).turn():
        time = next(milliseconds(GPU, partial(fast, *args)))
    host.send((f"{MODELS[name]}, ten seconds", {f"sm_{architecture}, ms": time, f"sm_{architecture}, dB": quality}))


@torch.no_grad()
def step(architecture: int, host: turns.Host) -> None:
    with sf.use_backend("cuda", architecture=architecture):
        slots = streams.built("qwen_tts")[1].slots(STREAMS)
    chunk, index = streams.draw("qwen_tts", STREAMS, 1), torch.arange(STREAMS, dtype=torch.int32, device=GPU)
    slots.step(chunk, index, start=[True] * STREAMS)
    call = streams.captured(partial(slots.step, chunk, index))
    with Bench(host, GPU).turn():
        time = streams.milliseconds(call)
    host.send((f"Qwen3-TTS, a step of {STREAMS} streams", {f"sm_{architecture}, ms": f"{time:.2f}"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architectures", nargs="+", type=int, default=[86, 75])
    parser.add_argument("--limit", type=float, default=math.inf, metavar="SECONDS", help="then print what there is")
    options = parser.parse_args()
    work = {name: partial(model, name) for name in ("dac", "bigvgan", "hifigan")} | {"step": step}
    jobs = [turns.Job(f"{name}, {it}", partial(work[name], it)) for name in work for it in options.architectures]
    tabulate("Model", [jobs], options.limit)


if __name__ == "__main__":
    main()
