"""Times whole codecs from codes to audio, at their published sizes, beside eager torch and torch.compile.

    python benchmarks/from_codes.py --codecs mimi moshi --compiled mimi

On a GPU the codecs get ready side by side, and take turns to be timed. On a CPU they go one after the other.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import page
import torch
import turns
from jobs import Bench
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import snakefuse as sf
from snakefuse.cli.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from whole_codecs import DECODERS, Codec
from zoo import module_of

SECONDS, BATCH, TURNS = 10, 16, 3
COMPILED = "Compiled fp16 + graph"


def milliseconds(device: torch.device, *calls: Call, repeats: int = 10) -> Iterator[str]:
    """The calls take turns, so that a busy machine slows all alike."""
    repeats = repeats if device.type == "cuda" else 1
    rounds = [[wall_microseconds(call, device, repeats) for call in calls] for _ in range(1 + TURNS)]
    return (f"{statistics.median(each) / 1e3:,.{2 if repeats > 1 else 0}f}" for each in zip(*rounds[1:], strict=True))


def audio_of(model: Callable[..., Any], args: tuple[Any, ...]) -> Tensor:
    torch.manual_seed(0)
    return tree_leaves(model(*args))[0].float()


def snr(got: Tensor, expected: Tensor) -> str:
    return f"{20 * (expected.norm() / (got - expected).norm()).log10():.1f}"


def prepared(codec: Codec, device: torch.device) -> tuple[Any, tuple[Any, ...]]:
    """The model, and ten seconds of its input."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    model = codec.build(full=True)
    module_of(model).to(device)
    return model, drawn(codec, device, 1)


def frames_of(codec: Codec) -> int:
    return round(SECONDS * codec.frames_per_second / codec.step) * codec.step


def drawn(codec: Codec, device: torch.device, batch: int) -> tuple[Any, ...]:
    return tree_map_only(Tensor, lambda each: each.to(device), codec.draw(batch, frames_of(codec)))


def ours(name: str, device: torch.device, host: turns.Host) -> None:
    codec = DECODERS[name]
    model, args = prepared(codec, device)
    expected, start = audio_of(model, args), time.perf_counter()  # a first call may fill a cache, which is a change
    fast = sf.accelerate(model, args, time_dim=codec.time_dim, strict=True)
    seconds = time.perf_counter() - start
    calls = {"Eager fp32": partial(model, *args), "snakefuse": partial(fast, *args)}
    cells = {"SNR, dB": snr(audio_of(fast, args), expected), "Launches": str(len(fast.report().launches))}
    with Bench(host, device).turn():
        host.send((name, dict(zip(calls, milliseconds(device, *calls.values()), strict=True)) | cells))
    if device.type != "cuda":
        host.send((name, {"Built in, s": f"{seconds:.0f}"}))
        return

    batch, frames = drawn(codec, device, BATCH), frames_of(codec)
    lengths = [frames - item * frames // (2 * BATCH * codec.step) * codec.step for item in range(BATCH)]
    calls = {f"Batch {BATCH}": partial(fast, *batch), "Ragged": partial(fast, *batch, lengths=lengths)}
    for call in calls.values():
        call()
    with Bench(host, device).turn():
        host.send((name, dict(zip(calls, milliseconds(device, *calls.values(), repeats=3), strict=True))))
    module_of(model).half()
    with torch.autocast("cuda"):  # some keep a table in fp32
        host.send((name, {"The original's SNR in fp16": snr(audio_of(model, args), expected)}))


def compiled(name: str, device: torch.device, host: turns.Host) -> None:
    model, args = prepared(DECODERS[name], device)
    module_of(model).half()
    with torch.autocast("cuda"):
        model(*args)  # what it caches must not lie in a graph's memory
        call = partial(torch.compile(model, mode="reduce-overhead"), *args)
        for _ in range(3):
            call()
        with Bench(host, device).turn():
            host.send((name, {COMPILED: next(milliseconds(device, call))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--codecs", nargs="+", default=list(DECODERS), choices=list(DECODERS))
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument("--compiled", nargs="*", metavar="CODEC", help="also time torch.compile on these, or on all")
    parser.add_argument("--limit", type=float, default=math.inf, metavar="SECONDS", help="then print what there is")
    options = parser.parse_args()
    peers = [] if options.compiled is None else options.compiled or options.codecs
    work = [*((ours, name) for name in options.codecs), *((compiled, name) for name in peers)]
    jobs = [turns.Job(f"{name}, {job.__name__}", partial(job, name, options.device)) for job, name in work]
    groups = [jobs] if options.device.type == "cuda" else [[job] for job in jobs]
    tabulate("Ten seconds, ms", groups, options.limit)


def tabulate(heading: str, groups: list[list[turns.Job]], seconds: float) -> None:
    """Prints a table from jobs that send a row's name and some of its cells, and fails if one did not finish."""
    rows: dict[str, dict[str, str]] = {}
    unfinished = []
    for event in (event for jobs in groups for event in turns.run(jobs, seconds)):
        print(event, file=sys.stderr, flush=True)
        if isinstance(event, turns.Unfinished):
            unfinished.append(str(event))
        else:
            name, cells = event
            rows.setdefault(name, {heading: name}).update(cells)
    if rows:
        print(page.table([rows[name] for name in sorted(rows)]))
    sys.exit("\n".join(unfinished) or None)


if __name__ == "__main__":
    main()
