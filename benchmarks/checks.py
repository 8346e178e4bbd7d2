"""What the checks on every call cost: each benchmark model with them and without, in turns.

python benchmarks/checks.py [--models dac snac] [--seconds 1 10] [--device cpu]
"""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from model_jobs import ZOO, Subject

import snakefuse as sf
from snakefuse.backends.alarm import HostAlarm, _free_alarms
from snakefuse.cli.bench.timing import wall_microseconds

MODELS = ["dac", "bigvgan", "code2wav_stack", "hifigan", "snac", "kokoro"]


def without_checks(fast: torch.nn.Module) -> ExitStack:
    """With plain functions, since a Mock takes longer than the checks."""
    stack, captured = ExitStack(), fast._captured
    snapshot = captured.checks.snapshot
    for owner, name, value in [
        (snapshot, "holds", lambda: True),
        (snapshot, "holds_on_the_host", lambda: True),
        (snapshot.fingerprint, "samples", []),
        (captured.checks, "floors", {}),
        (captured.runner, "may_leave_range", False),
        (HostAlarm, "hand_back", _without_waiting),
    ]:
        stack.enter_context(mock.patch.object(owner, name, value))
    return stack


def _without_waiting(alarm: HostAlarm) -> int:
    _free_alarms[alarm._device, alarm._kernels].append(alarm)
    return 0


def measure(fast: torch.nn.Module, subject: Subject, seconds: float, turns: int) -> tuple[float, float]:
    """Microseconds without the checks, and the median of what they add in a turn."""
    call, repeats = partial(fast, *subject.inputs(seconds, 1)), 30 if subject.device.type == "cuda" else 1
    wall_microseconds(call, subject.device, repeats + 1)
    pairs = []
    for _ in range(turns):
        with without_checks(fast):
            bare = wall_microseconds(call, subject.device, repeats)
        pairs.append((bare, wall_microseconds(call, subject.device, repeats) - bare))
    return statistics.median(bare for bare, _ in pairs), statistics.median(added for _, added in pairs)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--seconds", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    print("| Model | Seconds | Without, ms | Added, µs | Added |\n|---|--:|--:|--:|--:|")
    for name in options.models:
        subject = Subject(name, torch.device(options.device), full=True)
        example = subject.inputs(max(options.seconds), 1)
        fast = sf.accelerate(subject.build(), tuple(example), time_dim=ZOO[name].time_dim)
        for seconds in options.seconds:
            bare, added = measure(fast, subject, seconds, options.turns)
            print(f"| {name} | {seconds:g} | {bare / 1e3:.3f} | {added:.0f} | {added / bare:.1%} |", flush=True)


if __name__ == "__main__":
    main()
