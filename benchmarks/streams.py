"""Times streams from codes, at the codecs' published sizes with random weights, and prints Markdown tables.

    python benchmarks/streams.py                      # all the parts that suit the device
    python benchmarks/streams.py --parts omni churn

omni   GPU: Qwen3-TTS's step beside vllm-omni's, each in a CUDA graph of the caller's
churn  GPU: `streams().push` for 64 streams, of which one leaves and one joins each time
steps  Mimi's and VibeVoice's step
soak   GPU: memory over 100,000 steps with churn
hour   GPU: an hour of DAC 44k in one call, beside ten seconds
one    CPU: one stream of Mimi and of SNAC, beside the model's own streaming decode or a sliding window

Each time is by the wall clock around one synchronised call, Python included.
"""

import argparse
import gc
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import page
import torch
from from_codes import snr
from torch import Tensor
from torch.utils._pytree import tree_map_only

import snakefuse as sf
from snakefuse.cli.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from whole_codecs import DECODERS, omni_streaming
from zoo import ZOO, module_of

Rows = Iterator[dict[str, str]]
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SETTLING = 130 if DEVICE.type == "cpu" else 260  # steps that fill every window
SNAC_WINDOW = 4  # frames, as Orpheus decodes them again for each new one


def draw(name: str, streams: int, frames: int) -> tuple[Any, ...]:
    return tree_map_only(Tensor, lambda each: each.to(DEVICE), DECODERS[name].draw(streams, frames))


@cache
def built(name: str) -> tuple[Any, Any]:
    model = DECODERS[name].build(full=True)
    module_of(model).to(DEVICE)
    return model, sf.accelerate(model, draw(name, 1, 16), time_dim=DECODERS[name].time_dim, strict=True)


def milliseconds(call: Call, repeats: int = 30, warm_ups: int = SETTLING) -> float:
    for _ in range(warm_ups):
        call()
    return wall_microseconds(call, DEVICE, repeats) / 1e3


def captured(call: Callable[[], Any]) -> Callable[[], Any]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


def beside_omni(streams: int, frames: int) -> dict[str, str]:
    (model, fast), omni = built("qwen_tts"), omni_streaming()
    (chunk,), index = draw("qwen_tts", streams, frames), torch.arange(streams, dtype=torch.int32, device=DEVICE)
    start, positions, turned = torch.ones_like(index, dtype=torch.bool), torch.zeros_like(index), chunk.mT.int()
    ours = captured(partial(fast.slots(streams, max_frames=frames).step, chunk, index, start=start))
    decoder = omni.StreamingCodecDecoder(module_of(model), max(streams, 2), torch.bfloat16)
    theirs = partial(omni.StreamingDecodeGraphs(decoder, [streams], frames), turned.contiguous(), index, positions)

    pieces = []
    for _ in range(8):
        pieces.append((ours()[0][0].flatten().clone(), theirs()[0].clone()))
        start.zero_()
        positions += frames
    expected = model(chunk[:1].repeat(1, 1, len(pieces))).flatten()
    our_snr, their_snr = (snr(torch.cat(each), expected) for each in zip(*pieces, strict=True))
    positions.fill_(1000)
    our_time, their_time = map(milliseconds, (ours, theirs))
    return {
        "Qwen3-TTS, streams × frames": f"{streams}×{frames}",
        "snakefuse, ms": f"{our_time:.2f}",
        "vllm-omni in bf16, ms": f"{their_time:.2f}",
        "SNR, dB": f"{our_snr} and {their_snr}",
    }


def omni() -> Rows:
    return (beside_omni(*each) for each in [(1, 1), (1, 4), (16, 1), (64, 1), (64, 4), (256, 1)])


def churn() -> Rows:
    streams, (chunk,) = built("qwen_tts")[1].streams(), draw("qwen_tts", 1, 1)
    streams.push(dict.fromkeys(range(64), chunk))

    def push(leaving: int) -> None:
        streams.flush(leaving)
        streams.push(dict.fromkeys(range(leaving + 1, leaving + 65), chunk))

    times = [milliseconds(partial(push, leaving), 1, 0) for leaving in range(300)]
    yield {
        "Qwen3-TTS": "64×1 with churn",
        "Median, ms": f"{statistics.median(times):.2f}",
        "Worst": f"{max(times):.2f}",
    }


def steps() -> Rows:
    many = 64 if DEVICE.type == "cuda" else 16
    for name, streams in [("mimi", 1), ("mimi", many), ("vibevoice", 1), ("vibevoice", many)]:
        slots, chunk = built(name)[1].slots(streams), draw(name, streams, 1)
        index = torch.arange(streams, device=DEVICE)
        slots.step(chunk, index, start=[True] * streams)
        step = partial(slots.step, chunk, index)
        yield {
            "A step of one frame": f"{name}, {streams} stream(s)",
            "ms": f"{milliseconds(step, 10, SETTLING if name == 'mimi' else 5):.2f}",
            "MB for each slot": f"{slots.bytes_per_slot / 1e6:.1f}",
        }


def soak() -> Rows:
    slots, chunk, index = built("qwen_tts")[1].slots(4), draw("qwen_tts", 4, 1), torch.arange(4, device=DEVICE)
    slots.step(chunk, index, start=[True] * 4)

    def megabytes_after(count: int) -> float:
        for step in range(count):
            slots.step(chunk, index, start=index == step % 101)
        gc.collect()
        return torch.cuda.memory_allocated() / 1e6

    yield {"Qwen3-TTS": "GPU memory, MB", **{f"{n:,} steps": f"{megabytes_after(n):.2f}" for n in (1000, 100_000)}}


def hour() -> Rows:
    entry = ZOO["dac_44k"]
    (example,) = entry.inputs(1, round(10 * entry.frames_per_second), full=True)
    fast = sf.accelerate(entry.build(full=True).to(DEVICE), example.to(DEVICE))
    for seconds in (10, 3600):
        latents = torch.randn(1, example.shape[1], round(seconds * entry.frames_per_second), device=DEVICE)
        weights_and_input = torch.cuda.memory_allocated() - fast.report().activation_bytes
        torch.cuda.reset_peak_memory_stats()
        output = fast(latents).nbytes
        peak = torch.cuda.max_memory_allocated() - weights_and_input - output
        yield {
            "DAC 44k": f"{seconds:,} s",
            "× real time": f"{seconds * 1e3 / milliseconds(partial(fast, latents), 3, 2):,.0f}",
            "MB beside weights, input and output": f"{peak / 1e6:.0f}",
        }


def one() -> Rows:
    for name in ("moshi", "snac_24k"):
        (model, fast), chunk = built(name), draw(name, 1, 1)
        first = milliseconds(partial(fast.stream().push, *chunk), 1, 0)
        later = milliseconds(partial(fast.stream().push, *chunk))
        if name == "moshi":
            with module_of(model).streaming(1):
                eager = milliseconds(partial(model, *chunk))
        else:
            eager = milliseconds(partial(model, *draw(name, 1, SNAC_WINDOW)), warm_ups=3)
        times = {"The first push": first, "A later one": later, "Eager fp32": eager}
        yield {"One frame, ms": name, **{column: f"{each:.1f}" for column, each in times.items()}}


PARTS = {each.__name__: each for each in ([omni, churn, steps, soak, hour] if DEVICE.type == "cuda" else [one, steps])}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    torch.backends.cudnn.allow_tf32 = False
    for part in parser.parse_args().parts:
        print(page.table([*PARTS[part]()]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
