"""The layers' results as tables, verdicts and a chart."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import layer_jobs
import page
from layer_jobs import CUBLAS, CUBLAS_ALONE, CUDNN, EAGER, EVT, FUSED_GRAPH, LAYERS, OURS, TRITON, columns_of, time_of
from results import PEAK, SETUP, TARGET_WORDS, Figures, ratio, shown, target, verdict

from snakefuse.cli.bench import report
from snakefuse.cli.bench.measure import Figure, Row
from snakefuse.cli.bench.workloads import Workload

_CHOICES = {EVT: "CUTLASS's best tiling", FUSED_GRAPH: "cuDNN's best plan"}


def _detail(figures: Figures, layer: Workload, column: str, quantity: str, form: str = "") -> str:
    """What comes with a time."""
    key = time_of(layer, column)
    return "-" if figures.number(key) is None else figures.cell(key._replace(quantity=quantity), form)


def _layers(figures: Figures, table: str) -> str:
    times, errors, choices = [], [], []
    for layer in LAYERS[table]:
        shape, columns = {"Shape": layer.name}, columns_of(table, layer)
        rate = ratio(layer.flops / 1e6, figures.number(time_of(layer, OURS)))
        ours = {
            "TFLOP/s": shown(rate, ".0f"),
            "Of peak": shown(ratio(rate, figures.number(PEAK)), ".0%"),
            "Max error": _detail(figures, layer, OURS, "error", ".1e"),
        }
        times.append(shape | {column: figures.cell(time_of(layer, column), ".1f") for column in columns} | ours)
        others = [column for column in columns if column not in (OURS, CUBLAS_ALONE)]
        errors.append(shape | {column: _detail(figures, layer, column, "error", ".1e") for column in others})
        if chosen := {_CHOICES[each]: _detail(figures, layer, each, "choice") for each in _CHOICES if each in columns}:
            choices.append(shape | chosen)
    text = f"{page.table(times)}\n\nThe other columns' max errors:\n\n{page.table(errors)}"
    return f"{text}\n\n{page.table(choices, _CHOICES.values())}" if choices else text


def _speed_up(
    figures: Figures,
    what: str,
    pairs: Sequence[tuple[Workload, str]],
    summary: Callable[[Sequence[float]], float],
    least: float,
    ours: str = OURS,
) -> dict[str, str]:
    """A target on our speed-ups over these pairs of a layer and a peer. A target of 1 has to be beaten."""
    ratios = [ratio(*(figures.number(time_of(layer, each)) for each in (peer, ours))) for layer, peer in pairs]
    known = [each for each in ratios if each is not None]
    value = summary(known) if known else None
    met = None if value is None else value > 1 if least == 1 else value >= least
    if value is not None and len(known) < len(ratios) and (met or summary is not min):
        outcome = "a figure is missing"
    else:
        outcome = verdict(met)
    return target(what, "above 1×" if least == 1 else f"at least {least}×", shown(value, ".2f", "×"), outcome)


def _against(table: str, *peers: str) -> list[tuple[Workload, str]]:
    return [(layer, peer) for layer in LAYERS[table] for peer in peers if peer in columns_of(table, layer)]


def _conv_targets(figures: Figures) -> str:
    row, over = partial(_speed_up, figures), partial(_against, "conv")
    rows = [
        row("conv1d over every fused peer, worst", over(FUSED_GRAPH, EVT), min, 1),
        row(f"conv1d over {EVT} at dilation 1, geometric mean", over(EVT), statistics.geometric_mean, 1.25),
        row(f"conv1d over {CUDNN}, worst", over(CUDNN), min, 1),
        row("conv1d over eager, median", over(EAGER), statistics.median, 4.5),
        row("conv1d on `triton` over eager, median", over(EAGER), statistics.median, 3, ours=TRITON),
    ]
    return page.table(rows, TARGET_WORDS)


def _other_targets(figures: Figures) -> str:
    row = partial(_speed_up, figures)
    rows = [
        row(f"conv_transpose1d over {CUDNN}, worst", _against("upsample", CUDNN), min, 1),
        row(f"matmul over {CUBLAS}, worst", _against("matmul", CUBLAS)[:-1], min, 1),
        row("matmul + Snake at 4096³ over cuBLAS alone", _against("matmul", CUBLAS_ALONE)[-1:], min, 0.85),
    ]
    few, many = map(figures.number, layer_jobs.WORKSPACE.values())
    measured = " and ".join(map(figures.cell, layer_jobs.WORKSPACE.values()))
    met = None if few is None or many is None else many <= few
    rows.append(target("Workspace at 3 taps and at 31, bytes", "no growth", measured, verdict(met)))
    limits = [
        (f"First call on `{backend}`, in a new process with empty caches, s", key, 2, ".2f")
        for backend, key in layer_jobs.FIRST_CALL.items()
    ]
    for what, key, limit, form in [*limits, ("Python in a warm `hopper` call, µs", layer_jobs.PYTHON, 50, ".0f")]:
        met = None if (value := figures.number(key)) is None else value <= limit
        rows.append(target(what, f"at most {limit}", figures.cell(key, form), verdict(met)))
    return page.table(rows, TARGET_WORDS)


BLOCKS: dict[str, Callable[[Figures], str]] = {
    "conv-targets": _conv_targets,
    "other-targets": _other_targets,
    **{table: partial(_layers, table=table) for table in LAYERS},
}


def chart(figures: Figures) -> bytes | None:
    """The headline layers as a PNG. It needs eager's times and ours; another peer's bar may be missing."""
    rows = []
    for layer in LAYERS["conv"]:
        times = {column: figures.number(time_of(layer, column)) for column in (EAGER, CUDNN, FUSED_GRAPH, EVT, OURS)}
        bars = {column: Figure(time, max_error=0) for column, time in times.items() if time is not None}
        if not {EAGER, OURS} <= bars.keys():
            return None
        rows.append(Row(layer, "", bars))
    card = figures.cell(SETUP).partition(";")[0]
    return report.as_chart(rows, f"conv1d k=7 + bias + Snake, fp16, on {card}. Labels: speed-up over eager", "png")
