"""The layers' results as tables and a chart."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import layer_jobs
import page
from layer_jobs import CUBLAS, CUBLAS_ALONE, CUDNN, EAGER, EVT, FUSED_GRAPH, LAYERS, OURS, columns_of, time_of
from results import PEAK, Figures, ratio, shown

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
    speed_ups = "; ".join(_speed_ups(figures, table))
    text = f"{page.table(times)}\n\nSpeed-up: {speed_ups}.\n\nThe other columns' max errors:\n\n{page.table(errors)}"
    return f"{text}\n\n{page.table(choices, _CHOICES.values())}" if choices else text


def _speed_ups(figures: Figures, table: str) -> list[str]:
    """Phrases that sum a table up."""

    def over(
        *peers: str,
        summary: Callable[[Sequence[float]], float] = min,
        layers: Sequence[Workload] = LAYERS[table],
        ours: str = OURS,
    ) -> str:
        pairs = [(layer, peer) for layer in layers for peer in peers if peer in columns_of(table, layer)]
        ratios = [ratio(*(figures.number(time_of(layer, each)) for each in (peer, ours))) for layer, peer in pairs]
        return shown(None if None in ratios else summary(ratios), ".2f", "×")  # a part of them could mislead

    if table == "matmul":
        *unfolded, square = LAYERS[table]
        return [
            f"{over(CUBLAS, layers=unfolded)} over {CUBLAS} at worst on the first four",
            f"{over(CUBLAS_ALONE, layers=[square])} over {CUBLAS_ALONE} at 4096³",
        ]
    over_cudnn = f"{over(CUDNN)} over {CUDNN} at worst"
    if table == "upsample":
        return [over_cudnn]
    return [
        f"{over(FUSED_GRAPH, EVT)} over the two fused peers at worst",
        f"{over(EVT, summary=statistics.geometric_mean)} over {EVT} (geometric mean)",
        over_cudnn,
        f"{over(EAGER, summary=statistics.median)} over eager (median)",
    ]


def _overheads(figures: Figures) -> str:
    cells = {"Workspace at 3 taps and at 31, bytes": " and ".join(map(figures.cell, layer_jobs.WORKSPACE.values()))}
    for backend, key in layer_jobs.FIRST_CALL.items():
        cells[f"First call on `{backend}`, s"] = figures.cell(key, ".2f")
    cells["Python in a warm `hopper` call, µs"] = figures.cell(layer_jobs.PYTHON, ".0f")
    return page.table([{"": what, "Measured": cell} for what, cell in cells.items()])


BLOCKS: dict[str, Callable[[Figures], str]] = {
    **{table: partial(_layers, table=table) for table in LAYERS},
    "overheads": _overheads,
}
