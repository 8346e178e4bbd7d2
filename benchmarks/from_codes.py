"""Times whole codecs from codes to audio, at their published sizes, beside eager torch and torch.compile.

python benchmarks/from_codes.py --codecs mimi moshi --compiled
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import page
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import snakefuse as sf
from snakefuse.cli.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from whole_codecs import DECODERS, Codec
from zoo import module_of

SECONDS, BATCH, TURNS = 10, 16, 3


def milliseconds(device: torch.device, *calls: Call) -> Iterator[str]:
    """The calls take turns, so that a busy machine slows all alike."""
    repeats = 10 if device.type == "cuda" else 1
    turns = [[wall_microseconds(call, device, repeats) for call in calls] for _ in range(1 + TURNS)]
    return (f"{statistics.median(each) / 1e3:,.{2 if repeats > 1 else 0}f}" for each in zip(*turns[1:], strict=True))


def audio_of(model: Callable[..., Any], args: tuple[Any, ...]) -> Tensor:
    torch.manual_seed(0)
    return tree_leaves(model(*args))[0].float()


def snr(got: Tensor, expected: Tensor) -> str:
    return f"{20 * (expected.norm() / (got - expected).norm()).log10():.1f}"


def measure(codec: Codec, device: torch.device, compiled: bool) -> Iterator[tuple[str, str]]:
    frames, model = round(SECONDS * codec.frames_per_second / codec.step) * codec.step, codec.build(full=True)
    args, batch = (tree_map_only(Tensor, lambda each: each.to(device), codec.draw(size, frames)) for size in (1, BATCH))
    module_of(model).to(device)
    start = time.perf_counter()
    fast = sf.accelerate(model, args, time_dim=codec.time_dim, strict=True)
    seconds, expected = time.perf_counter() - start, audio_of(model, args)
    yield from zip(
        ("Eager fp32", "snakefuse"), milliseconds(device, partial(model, *args), partial(fast, *args)), strict=True
    )
    yield "SNR, dB", snr(audio_of(fast, args), expected)
    yield "Launches", str(len(fast.report().launches))
    yield "Built in, s", f"{seconds:.0f}"
    if device.type != "cuda":
        return

    lengths = [frames - item * frames // (2 * BATCH * codec.step) * codec.step for item in range(BATCH)]
    calls = (partial(fast, *batch, lengths=each) for each in (None, lengths))
    yield from zip((f"Batch {BATCH}", "Ragged"), milliseconds(device, *calls), strict=True)
    module_of(model).half()
    with torch.autocast("cuda"):  # some keep a table in fp32
        yield "The original's SNR in fp16", snr(audio_of(model, args), expected)
        if compiled:
            graphed = torch.compile(model, mode="reduce-overhead")
            yield "Compiled fp16 + graph", next(milliseconds(device, partial(graphed, *args)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=list(DECODERS), choices=list(DECODERS))
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile, which takes minutes")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    rows = []
    for name in options.codecs:
        rows.append({"Ten seconds, ms": name, **dict(measure(DECODERS[name], options.device, options.compiled))})
        print(rows[-1], file=sys.stderr, flush=True)
    print(page.table(rows))


if __name__ == "__main__":
    main()
