"""A convolution's taps as the runs that a tile takes one after another, each with an input tile of its own."""

from functools import lru_cache

from snakefuse.geometry import Polyphase, TapRun

MAX_RUNS = 32  # of all the phases together, which a kernel's argument holds


@lru_cache(maxsize=1024)
def short_runs(phases: Polyphase, max_halo: int) -> tuple[tuple[TapRun, ...], ...]:
    """Cut runs until their halos fit in a stage, and pad every phase to equally many with empty ones."""
    most = max_halo // phases.row_step + 1
    cut = [
        [
            TapRun(
                run.first_tap + start * phases.tap_step,
                min(most, run.length - start),
                run.offset + start * phases.row_step * phases.input_step,
            )
            for run in runs
            for start in range(0, run.length, most)
        ]
        for runs in phases.phases
    ]
    longest = max(map(len, cut))
    return tuple((*runs, *[TapRun(0, 0, 0)] * (longest - len(runs))) for runs in cut)
