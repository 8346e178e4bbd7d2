"""snakefuse verify"""

import typer

from snakefuse.cli import common
from snakefuse.cli.bench.conformance import verdicts
from snakefuse.cli.placement import AdapterOption, place


def verify(adapter: AdapterOption = None) -> None:
    """Check a WebGPU adapter against the reference: every kernel, NaN, large angles, and a small model."""
    where, failures, count = place(None, "webgpu", adapter), [], 0
    typer.echo(f"Adapter: {where.name}")
    with common.in_one_line():
        for verdict in verdicts(where.forced):
            outcome = "ok" if verdict.has_passed else "WRONG"
            typer.echo(f"  {outcome:<6}{verdict.name:<30}error {verdict.error:.1e}, allowed {verdict.allowed:.1e}")
            failures += [] if verdict.has_passed else [verdict.name]
            count += 1
    if failures:
        common.fail(f"{len(failures)} of {count} checks failed on {where.name}: {'; '.join(failures)}")
    typer.echo(f"All {count} checks passed.")
