"""Measured rows as a table, as JSON and as a chart."""

import io
import statistics
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from snakefuse.cli.bench.measure import Row

_PEER_COLORS = ("0.75", "0.45", "#e0a030", "#4a78b5")


def median_speedup(rows: Sequence[Row]) -> float:
    return statistics.median(row.speedup() for row in rows)


def as_table(rows: Sequence[Row]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("T×C dilation", no_wrap=True)
    table.add_column("back end")
    for heading in ("eager\nµs", "max\nerror", "snakefuse\nµs", "max\nerror", "speed-up"):
        table.add_column(heading, justify="right")
    for row in rows:
        figures = (row.figures[name] for name in ("eager", "snakefuse"))
        cells = [cell for figure in figures for cell in (f"{figure.microseconds:.1f}", f"{figure.max_error:.1e}")]
        table.add_row(row.workload.name, row.backend, *cells, f"{row.speedup():.2f}×")
    return table


def as_records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [
        {
            "op": row.workload.op,
            "length": row.workload.length,
            "channels": row.workload.channels,
            "dilation": row.workload.dilation,
            "backend": row.backend,
            **{name: figure._asdict() for name, figure in row.figures.items()},
            "speedup": row.speedup(),
            "teraflops": row.teraflops,
        }
        for row in rows
    ]


def as_chart(rows: Sequence[Row], title: str, file_format: str) -> bytes:
    from matplotlib.figure import Figure

    names = list(rows[0].figures)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(names)
    for index, name in enumerate(names):
        places = [place + (index - (len(names) - 1) / 2) * width for place in range(len(rows))]
        color = "#1a7f5a" if name == "snakefuse" else _PEER_COLORS[index % len(_PEER_COLORS)]
        drawn = axes.bar(places, [row.figures[name].microseconds for row in rows], width, label=name, color=color)
        if name == "snakefuse":
            labels = [f"{row.speedup():.1f}×" for row in rows]
            axes.bar_label(drawn, labels, fontsize=8, padding=2, rotation=90 if len(names) > 3 else 0)
    axes.set_xticks(range(len(rows)), [row.workload.name.replace(" ", "\n") for row in rows], fontsize=8)
    axes.set(title=title, ylabel="µs, lower is better")
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(names), loc="upper left")
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=120)
    return image.getvalue()
