"""Times snakefuse beside every peer in one run, rewrites the tables of docs/benchmarks.md and draws docs/headline.png.

    pip install ".[bench]" && pip install --no-deps bigvgan kokoro
    python benchmarks/report.py
    python benchmarks/report.py --parts layers --out folder
    python benchmarks/report.py --parts speed kernels --models dac --shapes long --peers eager
    python benchmarks/report.py --device cpu --small --peers eager    # a trial, in which the GPU's own cells fail

The parts. `layers` stands for the first four, and `models` for the next three.

  conv, upsample, matmul   A table of layers each.
  overheads   Workspace, the first call with empty caches, and Python's share of a warm call.
  speed       A whole model's time, its share of the matmul peak, its SNR and its activation memory. The models are
              those of tests/zoo.py, with random weights. NVIDIA's kernel for BigVGAN needs nvcc.
  ready       From calling `accelerate` to the first audio, in a new process with empty kernel caches. DAC and BigVGAN
              do this side by side. If neither is chosen, the chosen models do.
  lengths     Two calls at each of 200 unseen lengths from 1 to 30 s: how much longer one takes than the other, and how
              many files the kernel caches gain meanwhile.
  kernels     The time of each of our kernels in a model, in launch order. It is run only when asked for.

Compiling goes on in many processes at once, and all but one are suspended while anything is timed. Figures go to
stderr as they come, and the tables to stdout at the end, also after --limit or Ctrl-C. A table is written to the page
only if each of its cells holds a figure or a failure.
"""

import argparse
import contextlib
import importlib.metadata
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import evt
import layer_jobs
import layer_tables
import model_jobs
import model_tables
import page
import torch
import turns
from jobs import Job
from results import SETUP, Figures, Result

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE, CHART = "benchmarks.md", "headline.png"
BLOCKS = model_tables.BLOCKS | layer_tables.BLOCKS
GROUPS = {"layers": [*layer_jobs.LAYERS, "overheads"], "models": ["speed", "ready", "lengths"]}
PARTS = [*GROUPS, *GROUPS["layers"], *GROUPS["models"], "kernels"]
FAMILIES = ["eager", "compiled", "cudnn", "cutlass", "cublas", "nvidia"]


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(GROUPS), metavar="PART")
    add("--peers", nargs="*", choices=FAMILIES, default=FAMILIES)
    add("--widths", nargs="+", type=int, default=[], metavar="N", help="only the layers with so many output channels")
    add("--models", nargs="+", choices=model_tables.MODELS, default=list(model_tables.MODELS))
    shapes = list(model_jobs.SHAPES)
    add("--shapes", nargs="+", choices=shapes, default=shapes, help="of the models: 10 s; 1 s; 10 s at batch 16")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="then write what there is")
    add("--partial", action="store_true", help="also write the tables that have cells missing")
    add("--out", type=Path, metavar="FOLDER", help="write there in place of docs/, on top of the page that it holds")
    add("--evt", type=Path, default=evt.FOLDER, metavar="FOLDER", help="where the CUTLASS libraries are kept")
    add("--record", type=Path, metavar="FILE", help="write each figure there too, as a line of JSON")
    add("--replay", nargs="+", type=Path, metavar="FILE", help="measure nothing, and take the figures from these")
    add("--small", action="store_true", help="a trial on tiny shapes, which leaves docs/ alone")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args(argv)
    arguments.parts = {part for name in arguments.parts for part in GROUPS.get(name, [name])}
    arguments.device = torch.device(arguments.device)
    if arguments.device.type == "cuda" and not arguments.replay and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu --small tries the script out")
    if arguments.out is None and arguments.device.type == "cuda" and not arguments.small:
        arguments.out = DOCS
    return arguments


def setup(device: torch.device, small: bool) -> str:
    card, versions = "CPU", [f"torch {torch.__version__.partition('+')[0]}"]
    if device.type == "cuda":
        card, cudnn = torch.cuda.get_device_name(), torch.backends.cudnn.version()
        versions += [f"CUDA {torch.version.cuda}", f"cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions.append(f"Triton {importlib.metadata.version('triton')}")
    return f"{card}; {', '.join(versions)}{'; a trial whose figures mean nothing' * small}"


def rounds(arguments: argparse.Namespace, scratch: Path) -> list[list[Job]]:
    """The layers finish before the models start, so that they do not wait behind those compilers."""
    parts, peers = arguments.parts, arguments.peers
    setting = layer_jobs.Setting(arguments.device, arguments.small, arguments.evt)
    tables = [table for table in layer_jobs.LAYERS if table in parts]
    layers = list(layer_jobs.jobs(tables, peers, arguments.widths, setting))
    if "overheads" in parts:
        layers += layer_jobs.overhead_jobs(setting, scratch)
    subjects = [model_jobs.Subject(name, arguments.device, not arguments.small) for name in arguments.models]
    models = list(model_jobs.jobs(subjects, parts - set(GROUPS["layers"]), arguments.shapes, peers, scratch))
    (layers or models).insert(0, layer_jobs.peak_job(setting))
    return [layers, models]


def run(jobs: Sequence[Job], seconds: float) -> Iterator[Result | turns.Unfinished]:
    """What a job owed when it died comes as failures. What it had no time for does not come."""
    owed = {job.name: job.owes for job in jobs}
    received = set()
    with contextlib.closing(turns.run(jobs, seconds)) as running:
        for event in running:
            yield event
            if isinstance(event, Result):
                received.add(event.key)
            elif event.reason != turns.OUT_OF_TIME:
                yield from (Result(key, event.reason, failed=True) for key in owed[event.job] if key not in received)


def measure(arguments: argparse.Namespace, scratch: Path) -> Iterator[Result | turns.Unfinished]:
    deadline = time.monotonic() + arguments.limit
    yield Result(SETUP, setup(arguments.device, arguments.small))
    for jobs in rounds(arguments, scratch):
        yield from run(jobs, deadline - time.monotonic())


def publish(results: Sequence[Result], folder: Path | None, partial: bool) -> None:
    """Prints every table that has a result, and writes the complete ones into the folder's page."""
    for result in results:
        if result.key.quantity == "kernels":
            print(f"\n### Kernels of {result.key.subject}, {result.key.case}\n\n{result.value}")
    blocks = {}
    for name, render in BLOCKS.items():
        figures = Figures.of(results)
        text = f"{render(figures)}\n\n{figures.caption()}"
        if not figures.empty:
            print(f"\n### {name}{'' if figures.complete else ' (incomplete)'}\n\n{text}", flush=True)
            if figures.complete or partial:
                blocks[name] = text
    if folder is None or not blocks:
        return
    source = folder / PAGE if (folder / PAGE).exists() else DOCS / PAGE
    text = page.rewritten(source.read_text(encoding="utf-8"), blocks)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PAGE).write_text(text, encoding="utf-8")
    print(f"\nRewrote in {folder / PAGE}: {', '.join(blocks)}", flush=True)
    if "long" in blocks and (image := model_tables.chart(Figures.of(results))):
        (folder / CHART).write_bytes(image)
        print(f"Drew {folder / CHART}", flush=True)


def main() -> None:
    arguments = parse()
    if arguments.replay:
        lines = [line for path in arguments.replay for line in path.read_text(encoding="utf-8").splitlines()]
        publish([Result.from_json(line) for line in lines], arguments.out, arguments.partial)
        return

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` too should end the jobs and get the tables
    start, results, unfinished = time.monotonic(), [], []
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        if record := arguments.record:
            record.parent.mkdir(parents=True, exist_ok=True)
            record = stack.enter_context(record.open("w", encoding="utf-8"))
        try:
            with contextlib.closing(measure(arguments, scratch)) as events:
                for event in events:
                    print(f"[{time.monotonic() - start:3.0f} s] {event}", file=sys.stderr)
                    (results if isinstance(event, Result) else unfinished).append(event)
                    if record and isinstance(event, Result):
                        print(event.to_json(), file=record, flush=True)
        except KeyboardInterrupt:
            unfinished.append(turns.Unfinished("The run", "interrupted"))
        publish(results, arguments.out, arguments.partial)  # before the scratch folder is emptied, which takes a while
        for problem in (*(result for result in results if result.failed), *unfinished):
            print(problem, flush=True)
    sys.exit(bool(unfinished) or any(result.failed for result in results))


if __name__ == "__main__":
    main()
