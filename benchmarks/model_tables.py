"""The whole models' results as tables."""

import io
from collections.abc import Callable, Iterable
from functools import partial

import page
from model_jobs import READY_MODELS, SHAPES, peers_of
from results import PEAK, SETUP, Figures, Key, ratio, shown

MODELS = {
    "dac": "DAC 24k",
    "bigvgan": "BigVGAN v2 24k",
    "code2wav_stack": "Qwen3 Code2Wav after its transformer",
    "hifigan": "HiFi-GAN",
    "snac": "SNAC 24k",
    "kokoro": "Kokoro's generator",
}


def _share_of_peak(figures: Figures, model: str, shape: str) -> float | None:
    """GFLOP a millisecond are TFLOP a second."""
    rate = ratio(figures.number(Key(model, shape, "GFLOP")), figures.number(Key(model, shape, "ours")))
    return ratio(rate, figures.number(PEAK))


def _speed_row(figures: Figures, model: str, shape: str) -> dict[str, str]:
    key, peers = partial(Key, model, shape), [str(peer) for peer in peers_of(model)]
    timed = [time for peer in peers if (time := figures.number(key(peer))) is not None]
    speed_up = ratio(min(timed, default=None), figures.number(key("ours")))
    return {peer: figures.cell(key(peer), ".2f") for peer in peers} | {
        "snakefuse": figures.cell(key("ours"), ".2f"),
        "Speed-up": shown(speed_up if len(timed) == len(peers) else None, ".2f", "×"),  # or it would flatter us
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
        "Activation MB": figures.cell(key("memory"), ".0f"),
        "Eager fp32's": figures.cell(key("eager memory"), ".0f"),
    }


def _lengths_row(figures: Figures, model: str) -> dict[str, str]:
    key = partial(Key, model, None)
    return {
        "Median stall, ms": figures.cell(key("median excess"), ".2f"),
        "Worst stall, ms": figures.cell(key("worst excess"), ".1f"),
        "New kernel files": figures.cell(key("compiled")),
    }


def _ready_row(figures: Figures, model: str) -> dict[str, str]:
    return {"Ready, s": figures.cell(Key(model, None, "ready"), ".1f")}


def _each_model(figures: Figures, row: Callable[[Figures, str], dict[str, str]], models: Iterable[str] = MODELS) -> str:
    return page.table([{"Model": MODELS[model]} | row(figures, model) for model in models])


def _speeds(figures: Figures, shape: str) -> str:
    table = _each_model(figures, partial(_speed_row, shape=shape))
    if shape != "long":
        return table
    dac, bigvgan = (shown(_share_of_peak(figures, model, shape), ".1%") for model in ("dac", "bigvgan"))
    return f"{table}\n\nDAC reaches {dac} of the matmul peak, and BigVGAN {bigvgan}."


BLOCKS: dict[str, Callable[[Figures], str]] = {
    **{shape: partial(_speeds, shape=shape) for shape in SHAPES},
    "quality": partial(_each_model, row=_quality_row),
    "lengths": partial(_each_model, row=_lengths_row),
    "ready": partial(_each_model, row=_ready_row, models=READY_MODELS),
}


def chart(figures: Figures) -> bytes | None:
    """Ten seconds of each model beside its fastest peer, as a PNG. It needs every time."""
    from matplotlib.figure import Figure

    rows = []
    for model, name in MODELS.items():
        times = {str(peer): figures.number(Key(model, "long", str(peer))) for peer in peers_of(model)}
        if (ours := figures.number(Key(model, "long", "ours"))) is None or None in times.values():
            return None
        rows.append((name.replace(" after", "\nafter"), ours, *min((time, peer) for peer, time in times.items())))
    names, our_times, their_times, peers = zip(*rows, strict=True)

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    theirs = axes.barh([each - 0.2 for each in places], their_times, 0.38, color="#9aa5b1", label="The fastest peer")
    ours = axes.barh([each + 0.2 for each in places], our_times, 0.38, color="#1a7f5a", label="snakefuse")
    axes.bar_label(theirs, [f"{time:.1f}  {peer}" for time, peer in zip(their_times, peers, strict=True)], padding=3)
    axes.bar_label(
        ours,
        [f"{time:.1f}  {peer / time:.1f}× as fast" for time, peer in zip(our_times, their_times, strict=True)],
        padding=3,
    )
    axes.set_yticks(places, names)
    axes.set(title=f"Ten seconds of audio on an {figures.cell(SETUP).partition(';')[0]}", xlabel="ms, lower is better")
    axes.invert_yaxis()
    axes.margins(x=0.42)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()
