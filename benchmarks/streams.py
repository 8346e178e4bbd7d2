"""Times streams and long audio, and prints a Markdown table.

    python benchmarks/streams.py
    python benchmarks/streams.py --parts push batch hour    # without the 100,000 pushes
    python benchmarks/streams.py --device cpu --small       # a trial: narrow models and short runs

The models are those of tests/zoo.py, with random weights. The parts:

push   Qwen3's conv stack in 4-frame chunks, beside stateless eager fp16 under a CUDA graph
batch  64 such streams in one step, beside eager fp16 with 25 frames of left context
hour   an hour of DAC 44k in one call, beside ten seconds
soak   memory over 100,000 pushes

Each time is by the wall clock around one synchronised call, Python included. A stream's opening pushes and its flush
also run the ordinary plan, so they have rows of their own.
"""

import argparse
import copy
import gc
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

import snakefuse as sf
from snakefuse.cli.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from zoo import ZOO

CHUNK, CONTEXT = 4, 25  # frames
OPENING_PUSHES = 12  # more than any stream here takes to settle


@dataclass
class Bench:
    device: torch.device
    full: bool

    def row(self, what: str, figure: str) -> None:
        print(f"| {what} | {figure} |", flush=True)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def milliseconds(self, call: Call, repeats: int = 1) -> float:
        return wall_microseconds(call, self.device, repeats) / 1e3

    def warm_milliseconds(self, call: Call, repeats: int) -> float:
        for _ in range(3):
            call()
        return self.milliseconds(call, repeats if self.full else 1)

    def latents(self, name: str, batch: int, frames: int) -> Tensor:
        """Drawn on the device, since an hour of them is over a gigabyte."""
        channels = ZOO[name].inputs(1, 1, self.full)[0].shape[1]
        return torch.randn(batch, channels, frames, device=self.device)

    @cached_property
    def qwen(self) -> nn.Module:
        return ZOO["code2wav_stack"].build(self.full).to(self.device)

    @cached_property
    def fast_qwen(self) -> nn.Module:
        return sf.accelerate(self.qwen, self.latents("code2wav_stack", 1, 4 * CHUNK))

    def eager_qwen(self, batch: int, frames: int) -> Call:
        """In fp16, except on a CPU."""
        dtype = torch.float16 if self.on_gpu else torch.float32
        return partial(copy.deepcopy(self.qwen).to(dtype), self.latents("code2wav_stack", batch, frames).to(dtype))

    def graphed(self, call: Call) -> Call:
        if not self.on_gpu:
            return call
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay


def time_streams(bench: Bench, name: str, push: Call, flush: Call, repeats: int) -> list[float]:
    """Print the opening and the flush, and return the times of the pushes between them."""

    def launches() -> int:
        with sf.record() as recorded:
            push()
        return len(recorded)

    def life() -> tuple[list[float], float]:
        return [bench.milliseconds(push) for _ in range(OPENING_PUSHES)], bench.milliseconds(flush)

    cold, cold_flush = life()
    counts = [launches() for _ in range(OPENING_PUSHES)]
    opening = max((index + 1 for index, count in enumerate(counts) if count != counts[-1]), default=1)
    steady = [bench.milliseconds(push) for _ in range(repeats if bench.full else 3)]
    flush()
    pushes, flushes = zip(*(life() for _ in range(3 if bench.full else 1)), strict=True)
    medians = [statistics.median(each) for each in zip(*pushes, strict=True)]

    def listed(times: list[float]) -> str:
        return ", ".join(f"{each:.2f}" for each in times[:opening])

    bench.row(f"{name}: opening pushes", f"{listed(medians)} ms (the first time: {listed(cold)})")
    bench.row(f"{name}: flush", f"{statistics.median(flushes):.2f} ms (the first time: {cold_flush:.2f})")
    return steady


def one_stream(bench: Bench) -> None:
    stream, chunk = bench.fast_qwen.stream(), bench.latents("code2wav_stack", 1, CHUNK)

    def flush() -> None:
        stream.flush()
        stream.reset()

    times = sorted(time_streams(bench, "One stream", partial(stream.push, chunk), flush, repeats=500))
    bench.row("One stream: a push, median", f"{statistics.median(times):.3f} ms")
    bench.row("One stream: a push, 99th percentile", f"{times[len(times) * 99 // 100]:.3f} ms")
    eager = bench.eager_qwen(1, CHUNK)  # it must outlive its graph
    theirs = bench.warm_milliseconds(bench.graphed(eager), 100)
    bench.row("Stateless eager fp16 under a CUDA graph", f"{theirs:.3f} ms")

    latents = bench.latents("code2wav_stack", 1, 10 * CHUNK)
    streamed = torch.cat([*map(stream.push, latents.split(CHUNK, -1)), stream.flush()], -1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = bench.qwen(latents).double()
    snr = 20 * (exact.norm() / (streamed - exact).norm()).log10()
    bench.row(
        "One stream: SNR against the full decode in fp32", f"{snr:.1f} dB in {bench.fast_qwen.report().precision}"
    )


def many_streams(bench: Bench) -> None:
    count = 64 if bench.full else 3
    streams, name = bench.fast_qwen.streams(), f"{count} streams"
    chunks = dict(enumerate(bench.latents("code2wav_stack", count, CHUNK).split(1)))
    ours = statistics.median(
        time_streams(bench, name, partial(streams.push, chunks), partial(streams.flush, *chunks), 50)
    )
    bench.row(f"{name}: a step, median", f"{ours:.2f} ms")
    theirs = bench.warm_milliseconds(bench.eager_qwen(count, CONTEXT + CHUNK), 5)
    bench.row(f"Eager fp16, batch {count}, {CONTEXT} frames of left context", f"{theirs:.2f} ms")
    bench.row(f"{name}: throughput over eager's", f"{theirs / ours:.1f}×")


def hour(bench: Bench) -> None:
    entry, durations = ZOO["dac_44k"], (10, 3600) if bench.full else (1, 5)
    short, long = (bench.latents("dac_44k", 1, round(each * entry.frames_per_second)) for each in durations)
    fast = sf.accelerate(entry.build(bench.full).to(bench.device), short)

    def speed(latents: Tensor, milliseconds: float) -> float:
        return latents.shape[-1] / entry.frames_per_second / milliseconds * 1e3

    short_speed = speed(short, bench.warm_milliseconds(partial(fast, short), 20))
    bench.row(f"DAC 44k, {durations[0]} s", f"{short_speed:,.0f}× real time")

    gc.collect()
    if bench.on_gpu:
        weights_and_inputs = torch.cuda.memory_allocated() - fast.report().activation_bytes
        torch.cuda.reset_peak_memory_stats()
    output_bytes = []
    first, again = (bench.milliseconds(lambda: output_bytes.append(fast(long).nbytes)) for _ in range(2))
    name, long_speed = f"DAC 44k, {durations[1]:,} s", speed(long, again)
    bench.row(name, f"{long_speed:,.0f}× real time, in {again / 1e3:.2f} s (the first time: {first / 1e3:.2f})")
    bench.row(f"{name}: share of the short throughput", f"{long_speed / short_speed:.0%}")
    if bench.on_gpu:  # torch counts no other device's memory
        peak = (torch.cuda.max_memory_allocated() - weights_and_inputs - output_bytes[0]) / 1e6
        bench.row(f"{name}: peak memory beside weights, input and output", f"{peak:.0f} MB")


def soak(bench: Bench) -> None:
    stream, chunk = bench.fast_qwen.stream(), bench.latents("code2wav_stack", 1, CHUNK)
    pushes = 100_000 if bench.full else 100

    def megabytes_after(count: int) -> dict[str, float]:
        for _ in range(count):
            stream.push(chunk)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return {"host": resident / 1e6} | ({"GPU": torch.cuda.memory_allocated() / 1e6} if bench.on_gpu else {})

    before, after = megabytes_after(max(OPENING_PUSHES, pushes // 100)), megabytes_after(pushes)
    for where in before:  # the host's allocator wanders by about 2 MB
        growth = after[where] - before[where]
        bench.row(f"{pushes:,} pushes: {where} memory", f"{growth:+.2f} MB, from {before[where]:,.0f}")


PARTS: dict[str, Callable[[Bench], None]] = {"push": one_stream, "batch": many_streams, "hour": hour, "soak": soak}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="narrow models and short runs")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device: try --device cpu --small")
    bench = Bench(torch.device(options.device), not options.small)
    torch.manual_seed(0)

    print(f"{torch.cuda.get_device_name() if bench.on_gpu else 'CPU, with eager in fp32'}, torch {torch.__version__}\n")
    print("| | Measured |\n|---|--:|", flush=True)
    for part in options.parts:
        PARTS[part](bench)


if __name__ == "__main__":
    main()
