"""snakefuse demo"""

import io
import wave
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

import snakefuse as sf
from snakefuse.cli import common
from snakefuse.cli.bench.timing import Call, microseconds
from snakefuse.cli.common import check_writable, fail, write_file
from snakefuse.cli.demo import voice as voices
from snakefuse.cli.demo.fetch import fetch
from snakefuse.cli.demo.vocoder import VOCODERS
from snakefuse.cli.placement import AdapterOption, BackendOption, DeviceOption, Placement, place
from snakefuse.cli.speed import beside_eager, eager_dtype, eager_on, milliseconds


def demo(
    voice: Annotated[str | None, typer.Option(help="The trained voice: piper (the default) or kokoro.")] = None,
    out: Annotated[Path, typer.Option(help="The WAV file to write.")] = Path("speech.wav"),
    save: Annotated[Path | None, typer.Option(help="Also save the vocoder and its input, for --from.")] = None,
    saved: Annotated[Path | None, typer.Option("--from", help="Run a file that --save wrote, with no network.")] = None,
    device: DeviceOption = None,
    precision: common.PrecisionOption = None,
    backend: BackendOption = None,
    adapter: AdapterOption = None,
) -> None:
    """Speak a sentence through a trained vocoder, accelerated.

    The first run downloads the voice: 64 MB for piper, 326 MB for kokoro.
    """
    if voice is not None and voice not in VOCODERS:
        fail(f"there is no voice {voice!r}; the voices are: {', '.join(VOCODERS)}")
    if any(path and path.resolve() == out.resolve() for path in (save, saved)):
        fail(f"--out would overwrite the saved voice {out}: give it another name")
    check_writable(out)
    check_writable(save)
    where = place(device, backend, adapter)
    common.check_precision(precision)
    try:
        speech = voices.load(saved) if saved else fetch(voice or "piper")
    except voices.VoiceError as error:
        fail(str(error))
    if voice not in (None, speech.name):
        fail(f"{saved} holds the voice {speech.name}, not {voice}: leave --voice out")
    if save:
        write_file(save, voices.to_bytes(speech))

    with common.in_one_line(), torch.no_grad():
        _speak(speech, out, where, precision)


def _speak(speech: voices.Voice, out: Path, where: Placement, precision: str | None) -> None:
    vocoder, device = VOCODERS[speech.name], where.device
    network, arguments = _on(device, torch.float32, speech)
    with where.forced():
        fast = sf.accelerate(network, arguments, precision=precision, time_dim=vocoder.time_dim)
    audio, report = fast(*arguments).flatten().cpu() * vocoder.onnx_gain, fast.report()
    write_file(out, _wav(audio, vocoder.sample_rate))

    counts, total = Counter(launch.backend for launch in report.launches).most_common(), len(report.launches)
    typer.echo(f'Wrote {out}: "{speech.text}", {len(audio) / vocoder.sample_rate:.1f} s')
    typer.echo(f"Device:    {where.name}, {report.precision}")
    typer.echo(f"Back end:  {', '.join(f'{name} ({count} of {total} launches)' for name, count in counts)}")
    typer.echo(f"SNR:       {_decibels(audio, speech.audio):.1f} dB against onnxruntime")

    eager, eager_arguments = _on(device, eager_dtype(report.precision, device), speech)
    _compare(partial(fast, *arguments), partial(eager, *eager_arguments), where)


def _on(device: torch.device, dtype: torch.dtype, speech: voices.Voice) -> tuple[partial[Tensor], tuple[Tensor, ...]]:
    """The voice's network in eager torch, and its arguments."""
    vocoder = VOCODERS[speech.name]
    weights = {name: weight.to(device, dtype) for name, weight in speech.weights.items()}
    return partial(vocoder.network, weights), tuple(each.to(device, dtype) for each in vocoder.arguments(speech.inputs))


def _compare(fast: Call, eager: Call, where: Placement) -> None:
    device, how = where.device, eager_on(where, "with Python")
    typer.echo(f"Speed:     {beside_eager(milliseconds(fast, device), milliseconds(eager, device), how)}")
    if device.type == "cuda":
        ours, theirs = (microseconds([call], device) / 1e3 for call in (fast, eager))
        typer.echo(f"           {beside_eager(ours, theirs, 'both from a CUDA graph')}")


def _decibels(audio: Tensor, reference: Tensor) -> float:
    return 20 * torch.log10(reference.double().norm() / (audio.double() - reference).norm()).item()


def _wav(audio: Tensor, sample_rate: int) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes((audio.clamp(-1, 1) * 32767).round().to(torch.int16).numpy().tobytes())
    return content.getvalue()
