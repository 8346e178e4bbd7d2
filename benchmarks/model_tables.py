"""The whole models' results as tables and verdicts."""

from collections.abc import Callable
from functools import partial

import page
from model_jobs import READY_SECONDS, SHAPES, peers_of
from results import PEAK, TARGET_WORDS, Figures, Key, ratio, shown, target, verdict

# Each model's title, and how many times faster than its fastest peer it should be on ten seconds at batch 1.
MODELS = {
    "dac": ("DAC 24k", 2.5),
    "bigvgan": ("BigVGAN v2 24k", 5),
    "code2wav_stack": ("Qwen3 Code2Wav after its transformer", 3.5),
    "hifigan": ("HiFi-GAN", 2.5),
    "snac": ("SNAC 24k", 3),
    "kokoro": ("Kokoro's generator", 2.5),
}
PEAK_SHARES = {"dac": 0.65, "bigvgan": 0.5}
MEMORY_SHARE = 0.5
EXCESS_MILLISECONDS = 10


def _at_most(value: float | None, limit: float | None) -> str:
    return verdict(None if value is None or limit is None else value <= limit)


def _share_of_peak(figures: Figures, model: str, shape: str) -> float | None:
    """GFLOP a millisecond are TFLOP a second."""
    rate = ratio(figures.number(Key(model, shape, "GFLOP")), figures.number(Key(model, shape, "ours")))
    return ratio(rate, figures.number(PEAK))


def _peak_targets(figures: Figures) -> str:
    rows = []
    for model, least in PEAK_SHARES.items():
        share = _share_of_peak(figures, model, "long")
        what, met = f"Ten seconds of {MODELS[model][0]}, of the matmul peak", None if share is None else share >= least
        rows.append(target(what, f"at least {least:.0%}", shown(share, ".1%"), verdict(met)))
    return page.table(rows, TARGET_WORDS)


def _speed_row(figures: Figures, model: str, shape: str) -> dict[str, str]:
    key, peers = partial(Key, model, shape), [str(peer) for peer in peers_of(model)]
    timed = [time for peer in peers if (time := figures.number(key(peer))) is not None]
    speed_up = ratio(min(timed, default=None), figures.number(key("ours")))
    least = MODELS[model][1] if shape == "long" else 1
    outcome = verdict(None if speed_up is None else speed_up >= least, every_peer=len(timed) == len(peers))
    return {peer: figures.cell(key(peer), ".2f") for peer in peers} | {
        "snakefuse": figures.cell(key("ours"), ".2f"),
        "Speed-up": shown(speed_up if len(timed) == len(peers) else None, ".2f", "×"),  # or it would flatter us
        "Target": f"{least}×: {outcome}",
        "GFLOP": figures.cell(key("GFLOP"), ",.0f"),
        "Of peak": shown(_share_of_peak(figures, model, shape), ".0%"),
        "SNR, dB": figures.cell(key("SNR"), ".1f"),
    }


def _quality_row(figures: Figures, model: str) -> dict[str, str]:
    key = partial(Key, model, None)
    return {
        "Precision": figures.cell(key("precision")),
        "Launches": figures.cell(key("launches")),
        "Left in torch": figures.cell(key("in torch")),
        "SNR, dB": figures.cell(key("SNR"), ".1f"),
        "The original's in fp16": figures.cell(key("fp16 SNR"), ".1f"),
        "No worse": _at_most(figures.number(key("fp16 SNR")), figures.number(key("SNR"))),
        "Activation MB": figures.cell(key("memory"), ".0f"),
        "Eager fp32's": figures.cell(key("eager memory"), ".0f"),
        "At most half": _at_most(ratio(*map(figures.number, (key("memory"), key("eager memory")))), MEMORY_SHARE),
    }


def _lengths_row(figures: Figures, model: str) -> dict[str, str]:
    key = partial(Key, model, None)
    return {
        "Median stall, ms": figures.cell(key("median excess"), ".2f"),
        "Worst stall, ms": figures.cell(key("worst excess"), ".1f"),
        f"At most {EXCESS_MILLISECONDS}": _at_most(figures.number(key("worst excess")), EXCESS_MILLISECONDS),
        "New kernel files": figures.cell(key("compiled")),
        "None": _at_most(figures.number(key("compiled")), 0),
    }


def _ready(figures: Figures) -> str:
    rows = []
    for model, limit in READY_SECONDS.items():
        key = Key(model, None, "ready")
        outcome = _at_most(figures.number(key), limit)
        rows.append({"Model": MODELS[model][0], "Ready, s": figures.cell(key, ".1f"), "Target": f"{limit}: {outcome}"})
    return page.table(rows)


def _each_model(figures: Figures, row: Callable[[Figures, str], dict[str, str]]) -> str:
    return page.table([{"Model": title} | row(figures, model) for model, (title, _) in MODELS.items()])


BLOCKS: dict[str, Callable[[Figures], str]] = {
    "peak-targets": _peak_targets,
    **{shape: partial(_each_model, row=partial(_speed_row, shape=shape)) for shape in SHAPES},
    "quality": partial(_each_model, row=_quality_row),
    "lengths": partial(_each_model, row=_lengths_row),
    "ready": _ready,
}
