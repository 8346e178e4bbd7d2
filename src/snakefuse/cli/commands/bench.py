"""snakefuse bench"""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

import snakefuse
from snakefuse.cli.bench import report, workloads
from snakefuse.cli.bench.measure import measure
from snakefuse.cli.common import check_writable, default_dtype, fail, in_one_line, write_file
from snakefuse.cli.placement import AdapterOption, BackendOption, DeviceOption, place

_CHART_FORMATS = ("png", "svg", "pdf")


def bench(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Where --json writes.", show_default=False)
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Write JSON to FILE, or print it in place of the table.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart: a .png, .svg or .pdf file.")] = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    adapter: AdapterOption = None,
) -> None:
    """Time conv1d (k=7) + bias + Snake on DAC's twelve layer shapes, beside eager torch. Downloads nothing."""
    if file and not as_json:
        fail(f"{file} is where --json writes, but --json was not given")
    if plot and plot.suffix[1:].lower() not in _CHART_FORMATS:
        fail(f"--plot takes a .png, .svg or .pdf file, got {plot}")
    if plot and importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs matplotlib: install snakefuse with its extra [plot]")
    check_writable(file)
    check_writable(plot)
    where = place(device, backend, adapter)
    dtype = default_dtype(where.device)
    dtype_name = str(dtype).removeprefix("torch.")

    # Drawn only between measurements: a refresh thread would compete with them.
    progress = track(workloads.HEADLINE, "Timing", console=Console(stderr=True), transient=True, auto_refresh=False)
    with in_one_line(), where.forced():
        rows = [measure(workload, where.device, dtype) for workload in progress]

    title = f"conv1d k=7 + bias + Snake, {dtype_name}, on {where.name}"
    if as_json:
        machine = {"snakefuse": snakefuse.__version__, "torch": torch.__version__, "device": where.name}
        figures = {"dtype": dtype_name, "median_speedup": report.median_speedup(rows), "rows": report.as_records(rows)}
        document = json.dumps(machine | figures, indent=2) + "\n"
        if file:
            write_file(file, document.encode())
        else:
            typer.echo(document, nl=False)
    if file or not as_json:
        console = Console(highlight=False, markup=False)
        console.print(title, report.as_table(rows), sep="\n")
        console.print(f"Median speed-up: {report.median_speedup(rows):.2f}×. Errors are against float64.")
        if where.backend == "webgpu":
            console.print("Eager torch ran on the CPU. Our times include each call's upload and read-back.")
        elif not where.backend and all(row.backend == "reference" for row in rows):
            console.print("There are no fused kernels for this device, so both columns run torch's.")
    if plot:
        write_file(plot, report.as_chart(rows, title, plot.suffix[1:].lower()))
