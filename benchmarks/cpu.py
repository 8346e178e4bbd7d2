"""The cpu back end beside eager torch, torch.compile and onnxruntime, in fp32. It prints the tables of docs/cpu.md.

    python benchmarks/cpu.py layers matmuls models scaling compiling --threads 1 2

Contenders take turns, and each figure is the median of its turns, so a busy spell slows them all alike.
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import onnxruntime
import torch
from peers import eager_channels_last
from torch import Tensor, nn

import snakefuse as sf
from snakefuse.backends.cpu import compiler
from snakefuse.cli.bench.workloads import HEADLINE, MATMULS, Workload

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import ZOO

Call = Callable[[], Tensor]
Maker = Callable[[], Call]  # for the current number of threads
SECONDS = 2  # of audio, for the zoo's models


class Frozen(nn.Module):
    """A function as the exporter and the compiler want it."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def compiled(model: nn.Module, *arguments: Tensor) -> Call:
    """Freezing lets it pack the weights once, as we do."""
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        call = partial(torch.compile(model, dynamic=False), *arguments)
        call()
    return call


def exported(model: nn.Module, *arguments: Tensor) -> Call:
    file, names = io.BytesIO(), [f"input{index}" for index in range(len(arguments))]
    torch.onnx.export(model, arguments, file, input_names=names, dynamo=False)
    return in_onnxruntime(file.getvalue(), dict(zip(names, arguments, strict=True)))


def in_onnxruntime(model: bytes, inputs: dict[str, Tensor]) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin through the next turn
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def direct(call: Call) -> Tensor:
    with sf.use_backend("cpu", winograd=False):
        return call()


def layer(workload: Workload) -> dict[str, Maker]:
    inputs = workload.inputs(torch.device("cpu"), torch.float32)
    module = Frozen(lambda x: workload.eager(inputs._replace(x=x, **dict(module.named_parameters())))).eval()
    for name in inputs._fields[1:]:
        module.register_parameter(name, nn.Parameter(getattr(inputs, name), requires_grad=False))
    fused = workload.fused(inputs)
    makers = {
        "snakefuse": lambda: fused,
        "eager": lambda: partial(workload.eager, inputs),
        "compile": partial(compiled, module, inputs.x),
        "onnxruntime": partial(exported, module, inputs.x),
    }
    if workload.op == "conv1d":
        makers |= {
            "eager-last": partial(eager_channels_last, workload, inputs),
            "direct": lambda: partial(direct, fused),
        }
    return makers


def model(name: str) -> dict[str, Maker]:
    entry = ZOO[name]
    network, arguments = entry.build(full=True), entry.inputs(1, round(SECONDS * entry.frames_per_second), True)
    fast, peer = sf.accelerate(network, arguments, time_dim=entry.time_dim), partial(exported, network, *arguments)
    makers = {
        "snakefuse": lambda: partial(fast, *arguments),
        "eager": lambda: partial(network, *arguments),
        "compile": partial(compiled, network, *arguments),
    }
    return makers if name == "bigvgan" else makers | {"onnxruntime": peer}  # the exporter refuses BigVGAN's filters


def decibels(got: Tensor, expected: Tensor) -> float:
    got, expected = got.flatten().double(), expected.flatten().double()
    return 20 * (expected.norm() / (got - expected).norm()).log10().item()


def milliseconds(calls: dict[tuple[int, str], Call], turns: int) -> dict[tuple[int, str], float]:
    times: dict[tuple[int, str], list[float]] = {key: [] for key in calls}
    for _ in range(turns):
        for key, call in calls.items():
            torch.set_num_threads(key[0])
            time.sleep(0.01)  # until the last contender's threads have stopped spinning
            start = time.perf_counter()
            call()
            times[key].append(1e3 * (time.perf_counter() - start))
    return {key: statistics.median(each) for key, each in times.items()}


def compare(cases: Iterator[tuple[str, dict[str, Maker]]], options: argparse.Namespace) -> None:
    """Our time, and each other's as a multiple of it."""
    ratios: dict[tuple[int, str], list[float]] = {}
    for name, makers in cases:
        figures = []
        for threads in options.threads:
            torch.set_num_threads(threads)
            calls = {(threads, key): make() for key, make in makers.items() if key not in options.skip}
            results = {key: call() for (_, key), call in calls.items()}
            with sf.record() as launches:
                calls[threads, "snakefuse"]()
            assert {each.backend for each in launches} == {"cpu"}
            assert all(decibels(each, results["eager"]) > 50 for each in results.values())
            # Ours at the fewest threads joins every round, so that the gain from threads is one round's too.
            fewest = options.threads[0], "snakefuse"
            times = milliseconds({fewest: calls[threads, "snakefuse"]} | calls, options.turns)
            ours, shown = times[threads, "snakefuse"], []
            for (count, key), each in times.items():
                if (count, key) != (threads, "snakefuse"):
                    label = key if count == threads else f"{count} thread"
                    ratios.setdefault((threads, label), []).append(each / ours)
                    shown.append(f"{label} {each / ours:.2f}×")
            figures.append(f"{threads} thread(s): {ours:.1f} ms, {', '.join(shown)}")
        print(f"{name:16} {decibels(results['snakefuse'], results['eager']):.0f} dB", *figures, sep=" | ", flush=True)
    for (threads, key), each in ratios.items():
        print(
            f"{threads} thread(s), {key}: geometric mean {statistics.geometric_mean(each):.2f}×, least {min(each):.2f}×"
        )


def scaling(options: argparse.Namespace) -> None:
    entry = ZOO["dac"]
    frames = round(SECONDS * entry.frames_per_second)
    fast = sf.accelerate(entry.build(full=True), entry.inputs(1, frames, True))
    for factor in (1, 2, 5, 10):
        call, key = partial(fast, *entry.inputs(1, factor * frames, True)), (options.threads[-1], "snakefuse")
        call()
        taken = milliseconds({key: call}, turns=3)[key]
        print(f"dac, {factor * SECONDS} s: {taken:.0f} ms, arena {fast._captured.runner.workspace.bytes / 1e6:.0f} MB")


def compiling(options: argparse.Namespace) -> None:
    """With an empty cache. Run it first, or by itself."""
    times, compile_object = [], compiler.compile_object

    def timed(*arguments: object) -> bytes:
        start = time.perf_counter()
        code = compile_object(*arguments)
        times.append(time.perf_counter() - start)
        return code

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SNAKEFUSE_CACHE_DIR=folder),
        mock.patch.object(compiler, "compile_object", timed),
    ):
        for workload in (*HEADLINE[::3], MATMULS[0]):
            call, start = workload.fused(workload.inputs(torch.device("cpu"), torch.float32)), len(times)
            first, second = timeit.repeat(call, number=1, repeat=2)
            print(
                f"{workload.name}: {len(times) - start} new function(s), {sum(times[start:]):.3f} s;"
                f" the first call takes {first - second:.3f} s more than the next"
            )
        for name in options.models:
            start = len(times)
            model(name)
            print(f"{name}: {len(times) - start} new function(s), {sum(times[start:]):.2f} s")
    print(f"one function: median {statistics.median(times):.3f} s, longest {max(times):.3f} s")


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    "layers": lambda options: compare(((each.name, layer(each)) for each in HEADLINE), options),
    "matmuls": lambda options: compare(((each.name, layer(each)) for each in MATMULS), options),
    "models": lambda options: compare(((each, model(each)) for each in options.models), options),
    "scaling": scaling,
    "compiling": compiling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--models", nargs="+", default=["dac", "bigvgan"])
    parser.add_argument("--skip", nargs="+", default=[], choices=["compile", "onnxruntime", "eager-last", "direct"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the exporter's and the peers' own
    with torch.no_grad():
        for section in options.sections:
            print(f"\n{section}")
            SECTIONS[section](options)


if __name__ == "__main__":
    main()
