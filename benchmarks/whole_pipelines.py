"""Times other people's pipelines at their published sizes: as they are, with `inside=True`, and with one swap by hand.

python benchmarks/whole_pipelines.py --pipelines vits kokoro
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import page
import torch

import snakefuse as sf
from snakefuse.runtime.inside.swaps import _swaps_in

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from pipelines import PIPELINES

LENGTHS = {"vits": 60, "speecht5": 30, "kokoro": 40, "orpheus": 12, "hift": 30, "qwen_tts": 25, "stable_audio": 24}
TURNS = 5


def seconds(call: Callable[[], Any]) -> float:
    torch.manual_seed(0)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name: str) -> dict[str, str]:
    model, draw, part = PIPELINES[name](True)
    args = draw(LENGTHS[name])
    built = seconds(lambda: sf.accelerate(model, args, inside=True))
    paths = ", ".join(each.path for each in sf.report(model))
    swaps = {(each.original.__self__, each.original.name): each for each in _swaps_in(model)}
    (module, method), inner = next((key, each) for key, each in swaps.items() if each.path == part)
    for owner, attribute in swaps:
        delattr(owner, attribute)
    with mock.patch.object(module, method, wraps=inner.original.method) as spy:
        model(*args)
    given, keywords = spy.call_args
    fast = sf.accelerate(lambda given, keywords: inner.original(given, keywords), ([*given], keywords))
    by_hand = {(module, method): lambda *given, **keywords: fast([*given], keywords)}

    def with_swaps(chosen: dict[Any, Any]) -> float:
        for (owner, attribute), swap in chosen.items():
            vars(owner)[attribute] = swap
        taken = seconds(lambda: model(*args))
        for owner, attribute in chosen:
            delattr(owner, attribute)
        return taken

    turns = [[with_swaps(each) for each in ({}, swaps, by_hand)] for _ in range(1 + TURNS)]
    eager, inside, hand = map(statistics.median, zip(*turns[1:], strict=True))
    return {
        "Pipeline": name,
        "Swapped": paths,
        "Eager, ms": f"{1e3 * eager:,.0f}",
        "inside=True": f"{eager / inside:.2f}×",
        "By hand": f"{eager / hand:.2f}×",
        "Built in, s": f"{built:.0f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipelines", nargs="+", default=list(PIPELINES), choices=list(PIPELINES))
    rows = []
    with torch.no_grad():
        for name in parser.parse_args().pipelines:
            rows.append(measure(name))
            print(rows[-1], file=sys.stderr, flush=True)
    print(page.table(rows, words=["Swapped"]))
