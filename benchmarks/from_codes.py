"""Times whole codecs from codes to audio, at their published sizes, beside eager torch and torch.compile.

python benchmarks/from_codes.py --codecs mimi --compiled
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import snakefuse as sf
from snakefuse.cli.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from whole_codecs import CODECS

SECONDS, BATCH = 10, 16


def milliseconds(call: Call, device: torch.device) -> float:
    repeats = 10 if device.type == "cuda" else 1
    wall_microseconds(call, device, repeats)
    return statistics.median(wall_microseconds(call, device, repeats) for _ in range(3)) / 1e3


def snr(got: Tensor, expected: Tensor) -> float:
    return 20 * (expected.norm() / (got.float() - expected).norm()).log10().item()


def prepared(name: str, device: torch.device) -> tuple[nn.Module, nn.Module, Tensor, float]:
    """The model, its accelerated form, ten seconds of codes, and the seconds that `accelerate` took."""
    codec = CODECS[name]
    model, codes = (
        codec.build(full=True).to(device),
        codec.codes(1, round(SECONDS * codec.frames_per_second)).to(device),
    )
    start = time.perf_counter()
    fast = sf.accelerate(model, codes, strict=True)
    return model, fast, codes, time.perf_counter() - start


def figures(model: nn.Module, fast: nn.Module, codes: Tensor, compiled: bool) -> Iterator[str]:
    device, expected = codes.device, model(codes)
    yield f"ours {milliseconds(partial(fast, codes), device):.2f} ms in {len(fast.report().launches)} launches"
    yield f"eager fp32 {milliseconds(partial(model, codes), device):.2f} ms"
    yield f"SNR {snr(fast(codes), expected):.1f} dB"
    if device.type != "cuda":
        return
    half = copy.deepcopy(model).half()
    with torch.autocast("cuda"):  # some keep a table in fp32
        yield f"the original's in fp16 {snr(half(codes), expected):.1f} dB"
        if compiled:
            graphed = torch.compile(half, mode="reduce-overhead")
            yield f"compiled fp16 + graph {milliseconds(partial(graphed, codes), device):.2f} ms"
    batch, frames = codes.expand(BATCH, -1, -1).contiguous(), codes.shape[-1]
    lengths = [frames - item * frames // (2 * BATCH) for item in range(BATCH)]
    full, ragged = (milliseconds(partial(fast, batch, lengths=each), device) for each in (None, lengths))
    yield f"batch {BATCH} {full:.2f} ms, and ragged {ragged:.2f} ms"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=list(CODECS), choices=list(CODECS))
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile, which takes minutes")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    for name in options.codecs:
        model, fast, codes, seconds = prepared(name, torch.device(options.device))
        print(f"{name}: built in {seconds:.0f} s", *figures(model, fast, codes, options.compiled), sep="; ", flush=True)


if __name__ == "__main__":
    main()
