"""snakefuse verify"""

from itertools import chain

import typer

from snakefuse.cli import common, machine
from snakefuse.cli.placement import AdapterOption, BackendOption, DeviceOption, place
from snakefuse.cli.verify import codec, operators
from snakefuse.cli.verify.trial import Trial


def verify(device: DeviceOption = None, backend: BackendOption = None, adapter: AdapterOption = None) -> None:
    """Check a back end on this machine: its operators, NaN, large angles, a whole codec and a stream."""
    where = place(device, backend, adapter)
    name = where.backend or machine.fastest_backend(where.device)
    trial, verdicts = Trial(where._replace(backend=name).key, where.device), []
    typer.echo(f"{machine.versions()}\nChecking {name} on {where.name}{machine.driver_of(where.device)}")
    for check in chain(operators.checks(trial), codec.checks(trial)):
        verdicts.append(trial.judge(*check))
        typer.echo(verdicts[-1])
    if failures := [each.name for each in verdicts if not each.has_passed]:
        common.fail(f"{len(failures)} of {len(verdicts)} checks failed on {where.name}: {'; '.join(failures)}")
    typer.echo(f"All {len(verdicts)} checks passed.")
