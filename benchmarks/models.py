"""`sf.accelerate` on six published decoders, beside the other ways to run them, in one run.

    pip install ".[test,peers]" && pip install --no-deps bigvgan kokoro
    python benchmarks/models.py
    python benchmarks/models.py --models dac --parts speed kernels --shapes long --peers eager
    python benchmarks/models.py --device cpu --small --peers eager    # tries the script out

The models are those of tests/zoo.py, with random weights. The parts:

  speed    The median wall-clock time of one synchronised call, the SNR against fp32 without TF32, and the activation
           memory. Peers have their weight norm folded and torch's default switches, so their fp32 convolutions use
           TF32. NVIDIA's kernel for BigVGAN needs nvcc.
  ready    From calling `accelerate` to the first audio, in a new process with empty kernel caches. The chosen models
           do this side by side: choose one to time it alone.
  lengths  Two calls at each of 200 unseen lengths from 1 to 30 s: how much longer one takes than the other, and how
           many files the kernel caches gain meanwhile.
  kernels  The time of each of our kernels, in launch order. It is run only when asked for.

Compiling goes on in many processes at once, and all but one are suspended while anything is timed. Figures go to
stderr as they come, and the tables to stdout at the end, also after --limit or Ctrl-C.
"""

import argparse
import contextlib
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import turns
from decoders import SHAPES, SMALL_SHARE, Failure, Result, Subject, measure_ours, measure_peers, peers_of

from snakefuse.cli.placement import device_name

# Each model's title, and how many times faster than its fastest peer it should be on ten seconds at batch 1.
MODELS = {
    "dac": ("DAC 24k", 2.5),
    "bigvgan": ("BigVGAN v2 24k", 5),
    "code2wav_stack": ("Qwen3 Code2Wav after its transformer", 3.5),
    "hifigan": ("HiFi-GAN", 2.5),
    "snac": ("SNAC 24k", 3),
    "kokoro": ("Kokoro's generator", 2.5),
}
READY_SECONDS = {"dac": 10, "bigvgan": 25}
MEMORY_SHARE = 0.5
EXCESS_MILLISECONDS = 10
PARTS = ["speed", "ready", "lengths", "kernels"]
FAMILIES = ["eager", "compiled", "nvidia"]


def jobs_for(arguments: argparse.Namespace, scratch: Path) -> Iterator[turns.Job]:
    """Ours come first, which gives them the first turns."""
    parts, shapes = arguments.parts, arguments.shapes
    subjects = [Subject(name, arguments.device, full=not arguments.small) for name in arguments.models]
    for subject in subjects:
        work = partial(measure_ours, subject=subject, parts=parts, shapes=shapes, cache=scratch / subject.name)
        yield turns.Job(f"{subject.name}, ours", work, joins="ready" in parts)
    if "speed" not in parts:
        return
    for subject in subjects:
        for family in arguments.peers:
            if peers := [peer for peer in peers_of(subject.name) if peer.family == family]:
                # torch.compile starts again for each shape, so each gets a process.
                for share in [[shape] for shape in shapes] if family == "compiled" else [shapes]:
                    work = partial(measure_peers, subject=subject, peers=peers, shapes=share)
                    yield turns.Job(", ".join([subject.name, family, *share]), work)


class Figures:
    """One model's results, at one shape or at none."""

    def __init__(self, results: Iterable[Result], model: str, shape: str | None = None) -> None:
        self.results = {each.quantity: each for each in results if (each.model, each.shape) == (model, shape)}

    def number(self, quantity: str) -> float | None:
        result = self.results.get(quantity)
        return None if result is None or isinstance(result, Failure) else result.value

    def cell(self, quantity: str, form: str = "") -> str:
        result = self.results.get(quantity)
        if isinstance(result, Failure):
            return "failed: " + result.value.replace("|", "/")
        return "-" if result is None else format(result.value, form)

    def at_most(self, quantity: str, limit: float) -> str:
        value = self.number(quantity)
        return "-" if value is None else verdict(value <= limit)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    columns = list(max(rows.values(), key=len))
    columns += dict.fromkeys(column for row in rows.values() for column in row if column not in columns)
    print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for model, row in rows.items():
        print(f"| {MODELS[model][0]} | {' | '.join(row.get(column, '') for column in columns)} |")


def speed_row(results: Sequence[Result], model: str, shape: str) -> dict[str, str]:
    figures = Figures(results, model, shape)
    row = {"snakefuse": figures.cell("ours", ".2f"), "Speed-up": "-", "Target": "-", "SNR": figures.cell("SNR", ".1f")}
    peers = {str(peer): figures.number(str(peer)) for peer in peers_of(model)}
    ours, timed = figures.number("ours"), [each for each in peers.values() if each is not None]
    if ours is not None and timed:
        speed_up, target = min(timed) / ours, MODELS[model][1] if shape == "long" else 1
        undecided = speed_up >= target and len(timed) < len(peers)
        row["Speed-up"] = f"{speed_up:.2f}×"
        row["Target"] = f"{target}×: {'a peer is missing' if undecided else verdict(speed_up >= target)}"
    return row | {peer: figures.cell(peer, ".2f") for peer in peers}


def accuracy_row(figures: Figures) -> dict[str, str]:
    ours, theirs = figures.number("SNR"), figures.number("fp16 SNR")
    return {
        "Precision": figures.cell("precision"),
        "Launches": figures.cell("launches"),
        "Left in torch": figures.cell("in torch"),
        "snakefuse": figures.cell("SNR", ".1f"),
        "The original in fp16": figures.cell("fp16 SNR", ".1f"),
        "No worse": "-" if None in (ours, theirs) else verdict(ours >= theirs),
    }


def memory_row(figures: Figures) -> dict[str, str]:
    eager = figures.number("eager memory")
    return {
        "snakefuse": figures.cell("memory", ".0f"),
        "Eager fp32": figures.cell("eager memory", ".0f"),
        "At most half": "-" if eager is None else figures.at_most("memory", MEMORY_SHARE * eager),
    }


def ready_row(figures: Figures, limit: float | None) -> dict[str, str]:
    target = "" if limit is None else f"{limit}: {figures.at_most('ready', limit)}"
    return {"Ready": figures.cell("ready", ".1f"), "Target": target}


def lengths_row(figures: Figures) -> dict[str, str]:
    return {
        "Lengths": figures.cell("unseen lengths"),
        "Median excess": figures.cell("median excess", ".2f"),
        "Worst excess": figures.cell("worst excess", ".2f"),
        f"At most {EXCESS_MILLISECONDS}": figures.at_most("worst excess", EXCESS_MILLISECONDS),
        "New kernel files": figures.cell("compiled"),
        "None": figures.at_most("compiled", 0),
    }


def print_tables(results: Sequence[Result], arguments: argparse.Namespace) -> None:
    def title(shape: str) -> str:
        seconds, batch = SHAPES[shape]
        return f"{seconds * (SMALL_SHARE if arguments.small else 1):g} s at batch {batch}"

    for result in results:
        if result.quantity == "kernels":
            print(f"\n### Kernels of {MODELS[result.model][0]}, {title(result.shape)}\n\n{result.value}")
    print(f"\n{device_name(arguments.device)}, torch {torch.__version__}{', small models' * arguments.small}")
    models = {model: Figures(results, model) for model in arguments.models}
    if "speed" in arguments.parts:
        for shape in arguments.shapes:
            print_table(f"{title(shape)} (ms)", {model: speed_row(results, model, shape) for model in models})
        print_table(f"SNR, {title('long')} (dB)", {model: accuracy_row(each) for model, each in models.items()})
        if arguments.device.type == "cuda":
            rows = {model: memory_row(each) for model, each in models.items()}
            print_table(f"Activation memory, {title('long')} (MB)", rows)
    if "ready" in arguments.parts:
        rows = {model: ready_row(each, READY_SECONDS.get(model)) for model, each in models.items()}
        print_table(f"With a cold cache, {len(models)} at once (s)", rows)
    if "lengths" in arguments.parts:
        print_table("Unseen lengths (ms)", {model: lengths_row(each) for model, each in models.items()})


def progress(result: Result | turns.Unfinished) -> str:
    if isinstance(result, turns.Unfinished):
        return f"{result.job} did not finish: {result.reason}"
    value = f"{result.value:.4g}" if isinstance(result.value, float) else str(result.value).splitlines()[-1]
    return f"{', '.join(filter(None, [result.model, result.shape, result.quantity]))}: {value}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="10 s; 1 s; 10 s at batch 16")
    parser.add_argument(
        "--peers", nargs="*", choices=FAMILIES, default=FAMILIES, help="all but eager are slow to start"
    )
    parser.add_argument("--limit", type=float, default=math.inf, metavar="SECONDS", help="then print what there is")
    parser.add_argument("--small", action="store_true", help="narrow models, and a twentieth of each duration")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    arguments.device = torch.device(arguments.device)
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device; --device cpu --small tries the script out")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` too should end the jobs and get the tables
    start, received = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:  # the tables do not wait for it to be emptied
        running = turns.run(list(jobs_for(arguments, Path(scratch))), arguments.limit)
        with contextlib.closing(running):
            try:
                for result in running:
                    received.append(result)
                    print(f"[{time.monotonic() - start:3.0f} s] {progress(result)}", file=sys.stderr)
            except KeyboardInterrupt:
                received.append(turns.Unfinished("The run", "interrupted"))

        print_tables([each for each in received if isinstance(each, Result)], arguments)
        for each in received:
            if isinstance(each, turns.Unfinished):
                print(f"\n{progress(each)}")
    sys.exit(any(isinstance(each, Failure | turns.Unfinished) for each in received))


if __name__ == "__main__":
    main()
