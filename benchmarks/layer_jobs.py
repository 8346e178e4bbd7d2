"""What is measured on single layers, and on the machine. Each `measure_*` is one process's job."""

import math
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cudnn_graph
import evt
import peers
import torch
from jobs import Bench, Job
from results import PEAK, Key
from torch import Tensor
from turns import Host, describe

import snakefuse as sf
from snakefuse.cli.bench import workloads
from snakefuse.cli.bench.measure import CONTENDERS, Contender, Figure, input_sets, max_error
from snakefuse.cli.bench.timing import microseconds
from snakefuse.cli.bench.workloads import Inputs, Workload

EAGER, EAGER_LAST = "eager", "eager, channels-last"
CUDNN, CUBLAS, CUBLAS_ALONE = "cuDNN + compiled Snake", "cuBLAS + compiled Snake", "cuBLAS alone"
FUSED_GRAPH, EVT = "cuDNN fused graph", "CUTLASS EVT"
OURS, PLAIN = "snakefuse", "plain tensors"

# Each table's rows and columns.
LAYERS = {
    "conv": workloads.HEADLINE,
    "upsample": workloads.UPSAMPLERS,
    "matmul": [*workloads.MATMULS, Workload("matmul", 4096, 4096, 4096)],
}
COLUMNS = {
    "conv": [EAGER, EAGER_LAST, CUDNN, FUSED_GRAPH, EVT, CUBLAS_ALONE, OURS, PLAIN],
    "upsample": [EAGER, EAGER_LAST, CUDNN, OURS, PLAIN],
    "matmul": [EAGER, CUBLAS, CUBLAS_ALONE, OURS],
}
# The name that chooses each peer on the command line.
FAMILY = {
    **dict.fromkeys([EAGER, EAGER_LAST], "eager"),
    **dict.fromkeys([CUDNN, CUBLAS], "compiled"),
    FUSED_GRAPH: "cudnn",
    EVT: "cutlass",
    CUBLAS_ALONE: "cublas",
}

WORST_ERROR = 0.05  # of any sample: five times what eager's roundings to fp16 come to
LONGEST_TURN = 30  # seconds, for one layer's columns
PEAK_SIZES = [(4096, 4096, 4096), (8192, 8192, 8192), (8448, 4096, 4096), (8448, 4096, 16384)]  # 8448 = 132 * 64
WORKSPACE = {taps: Key("overheads", f"{taps} taps", "workspace") for taps in (3, 31)}
FIRST_CALL = {backend: Key("overheads", backend, "first call") for backend in ("hopper", "cuda")}
PYTHON = Key("overheads", None, "Python")


def columns_of(table: str, layer: Workload) -> list[str]:
    """Only at dilation 1 is the convolution a GEMM that CUTLASS can run."""
    return [column for column in COLUMNS[table] if column != EVT or layer.dilation == 1]


def time_of(layer: Workload, column: str) -> Key:
    return Key(layer.name, column, "µs")


@dataclass(frozen=True)
class Setting:
    device: torch.device
    small: bool
    evt_folder: Path

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cuda" else torch.float32

    def sized(self, layer: Workload) -> Workload:
        if not self.small:
            return layer
        return replace(layer, length=layer.length // 50, channels=layer.channels // 12, columns=layer.columns // 12)


def jobs(tables: Sequence[str], families: Sequence[str], widths: Sequence[int], setting: Setting) -> Iterator[Job]:
    """Columns that prepare slowly get processes of their own. With `widths`, only layers of those output widths."""
    for table in tables:
        layers = [layer for layer in LAYERS[table] if not widths or layer.columns in widths]
        wanted = [column for column in COLUMNS[table] if column not in FAMILY or FAMILY[column] in families]
        in_torch = [column for column in wanted if column in FAMILY and column not in (FUSED_GRAPH, EVT)]
        shares = [(layers, [column for column in wanted if column in (OURS, PLAIN)]), (layers, in_torch)]
        for column in (EVT, FUSED_GRAPH):
            shares += [([each], [column]) for each in layers if column in wanted and column in columns_of(table, each)]
        for rows, columns in shares:
            if rows and columns:
                work = partial(measure_layers, layers=rows, columns=columns, setting=setting)
                owes = [time_of(layer, column) for layer in rows for column in columns]
                name = f"{table if len(rows) > 1 else rows[0].name}, {columns[0]}"
                yield Job(name, work, owes=owes, longest_turn=LONGEST_TURN)


def peak_job(setting: Setting) -> Job:
    return Job("matmul peak", partial(measure_peak, setting=setting), owes=[PEAK])


def overhead_jobs(setting: Setting, scratch: Path) -> Iterator[Job]:
    yield Job("warm calls", partial(measure_warm_calls, setting=setting), owes=[PYTHON, *WORKSPACE.values()])
    for backend, key in FIRST_CALL.items():
        work = partial(measure_first_call, backend=backend, setting=setting, cache=scratch / backend)
        yield Job(f"first call on {backend}", work, last=True, owes=[key])  # so that no library is read from disk


def _on_plain_tensors(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    """As eager gets them: channels first, and a weight that is packed again on every call."""
    snake = sf.FusedActivation.snake(inputs.alpha)
    return partial(getattr(sf, workload.op), *inputs[:3], **workload.geometry, epilogue=snake)


_SINGLE: dict[str, Contender] = {
    EAGER: CONTENDERS["eager"],
    EAGER_LAST: peers.eager_channels_last,
    CUDNN: peers.cudnn_and_compiled_snake,
    CUBLAS: peers.cublas_and_compiled_snake,
    OURS: CONTENDERS["snakefuse"],
    PLAIN: _on_plain_tensors,
}


def _candidates(column: str, workload: Workload, inputs: Inputs, setting: Setting) -> dict[str, Contender]:
    """The ways to fill one cell, with all their compiling done."""
    if column == FUSED_GRAPH:
        return cudnn_graph.candidates(workload)
    if column == EVT:
        return evt.candidates(setting.evt_folder)
    candidates = peers.CUBLAS_ALONE if column == CUBLAS_ALONE else {column: _SINGLE[column]}
    # torch keeps the algorithm that it picks, but apart for each value of `deterministic`. So this call does not keep
    # cuDNN from being tuned later, when the GPU is quiet.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    try:
        for prepare in candidates.values():
            prepare(workload, inputs)()
    finally:
        torch.backends.cudnn.deterministic = False
    return candidates


@torch.inference_mode()
def measure_layers(host: Host, layers: Sequence[Workload], columns: Sequence[str], setting: Setting) -> None:
    bench, prepared = Bench(host, setting.device), []
    for layer in layers:
        workload = setting.sized(layer)
        sets = input_sets(workload, setting.device, setting.dtype)
        exact, cells = workload.exact(sets[0]), {}
        for column in columns:
            with bench.attempt(time_of(layer, column)):
                cells[column] = _candidates(column, workload, sets[0], setting)
        prepared.append((layer, workload, sets, exact, cells))

    torch.backends.cudnn.benchmark = True  # the peers' best setting
    for layer, workload, sets, exact, cells in prepared:
        with bench.turn():
            for column, candidates in cells.items():
                key = time_of(layer, column)
                with bench.attempt(key):
                    figures = _figures(key, candidates, workload, sets, None if column == CUBLAS_ALONE else exact)
                    best = min(figures, key=lambda name: figures[name].microseconds)
                    if column != CUBLAS_ALONE:
                        bench.send(key._replace(quantity="error"), figures[best].max_error)
                    if column in (FUSED_GRAPH, EVT):
                        failed = len(candidates) - len(figures)
                        choice = f"{best} (of {len(candidates)}{f'; {failed} failed' if failed else ''})"
                        bench.send(key._replace(quantity="choice"), choice)
                    bench.send(key, figures[best].microseconds)


def _figures(
    key: Key, candidates: dict[str, Contender], workload: Workload, sets: Sequence[Inputs], exact: Tensor | None
) -> dict[str, Figure]:
    """Of the candidates that run and are right. If none is, this raises what the first did."""
    figures, errors = {}, []
    for name, prepare in candidates.items():
        try:
            calls = [prepare(workload, inputs) for inputs in sets]
            calls[0]().fill_(math.nan)  # or the next output's memory could still hold the last candidate's result
            error = math.nan if exact is None else max_error(calls[0](), exact)
            if exact is not None and not error <= WORST_ERROR:
                raise ArithmeticError(f"a sample is off by {error:.1e}")
            figures[name] = Figure(microseconds(calls, sets[0].x.device), error)
            outcome = f"{figures[name].microseconds:.1f} µs"
        except Exception as failure:
            traceback.clear_frames(failure.__traceback__)  # they hold tensors, and perhaps a graph
            errors.append(failure)
            outcome = describe(failure)
        if len(candidates) > 1:
            print(f"    {key.subject}, {key.case}, {name}: {outcome}", file=sys.stderr)
    if not figures:
        raise errors[0] if errors else RuntimeError("it offers nothing that runs")
    return figures


@torch.inference_mode()
def measure_peak(host: Host, setting: Setting) -> None:
    """cuBLAS's best rate on random data. Zeros draw less power, and would run faster than any layer can."""
    bench, products = Bench(host, setting.device), []
    for rows, columns, depth in PEAK_SIZES:
        workload = setting.sized(Workload("matmul", rows, depth, columns))
        inputs = workload.inputs(setting.device, setting.dtype)
        for prepare in peers.CUBLAS_ALONE.values():
            call = prepare(workload, inputs)
            call()
            products.append((workload.flops, call))
    with bench.turn():
        bench.send(PEAK, max(flops / microseconds([call], setting.device) / 1e6 for flops, call in products))


def measure_first_call(host: Host, backend: str, setting: Setting, cache: Path) -> None:
    """`cache` is a folder that does not exist yet. The CUDA driver's own cache starts empty in every job."""
    os.environ |= {"SNAKEFUSE_CACHE_DIR": str(cache / "snakefuse"), "TRITON_CACHE_DIR": str(cache / "triton")}
    bench, workload = Bench(host, setting.device), setting.sized(workloads.HEADLINE[6])
    call = workload.fused(workload.inputs(setting.device, setting.dtype))
    with bench.turn():
        start = time.perf_counter()
        sf.use_backend(backend)(call)()
        torch.cuda.synchronize()
        bench.send(FIRST_CALL[backend], time.perf_counter() - start)


def measure_warm_calls(host: Host, setting: Setting) -> None:
    bench = Bench(host, setting.device)

    def warm(layer: Workload) -> Callable[[], Tensor]:
        call = layer.fused(layer.inputs(setting.device, setting.dtype))
        call()
        return call

    with bench.attempt(PYTHON):
        call, times = warm(Workload("conv1d", 64, 96, 96, taps=7)), []  # so short that the GPU keeps up
        with bench.turn():
            for _ in range(3000):
                start = time.perf_counter()
                call()
                times.append((time.perf_counter() - start) * 1e6)
        bench.send(PYTHON, statistics.median(times))
    for taps, key in WORKSPACE.items():
        with bench.attempt(key):  # the peak memory of a call, beyond its output
            call = warm(setting.sized(Workload("conv1d", 24000, 192, 192, taps)))
            torch.cuda.reset_peak_memory_stats()
            output = call()
            bench.send(key, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
            del output
