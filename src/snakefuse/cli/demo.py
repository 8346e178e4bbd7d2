"""snakefuse demo"""

import io
import wave
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

import snakefuse as sf
from snakefuse.bench.timing import microseconds, wall_microseconds
from snakefuse.cli.common import DeviceOption, check_writable, default_dtype, device_name, fail, pick_device, write_file
from snakefuse.demo import voice as voices
from snakefuse.demo.fetch import fetch
from snakefuse.demo.vocoder import VOCODERS


def demo(
    voice: Annotated[str | None, typer.Option(help="The trained voice: piper (the default) or kokoro.")] = None,
    out: Annotated[Path, typer.Option(help="The WAV file to write.")] = Path("speech.wav"),
    save: Annotated[Path | None, typer.Option(help="Also save the vocoder and its input, for --from.")] = None,
    saved: Annotated[Path | None, typer.Option("--from", help="Run a file that --save wrote, with no network.")] = None,
    device: DeviceOption = None,
) -> None:
    """Speak a sentence through a trained vocoder on the fused operators.

    The first run downloads the voice: 64 MB for piper, 326 MB for kokoro.
    """
    if voice is not None and voice not in VOCODERS:
        fail(f"there is no voice {voice!r}; the voices are: {', '.join(VOCODERS)}")
    if any(path and path.resolve() == out.resolve() for path in (save, saved)):
        fail(f"--out would overwrite the saved voice {out}: give it another name")
    check_writable(out)
    check_writable(save)
    where = pick_device(device)
    try:
        speech = voices.load(saved) if saved else fetch(voice or "piper")
    except voices.VoiceError as error:
        fail(str(error))
    if voice not in (None, speech.name):
        fail(f"{saved} holds the voice {speech.name}, not {voice}: leave --voice out")
    if save:
        write_file(save, voices.to_bytes(speech))

    dtype, vocoder = default_dtype(where), VOCODERS[speech.name]
    weights = {name: weight.to(where, dtype) for name, weight in speech.weights.items()}
    inputs = {name: each.to(where) for name, each in speech.inputs.items()}
    fused = vocoder.fused(vocoder.model(weights), inputs)
    eager = partial(vocoder.eager, weights, **{name: each.to(dtype) for name, each in inputs.items()})
    with torch.inference_mode():
        with sf.record() as launches:
            audio = fused().flatten().cpu() * vocoder.onnx_gain
        write_file(out, _wav(audio, vocoder.sample_rate))
        counts = Counter(launch.backend for launch in launches).most_common()
        typer.echo(f'Wrote {out}: "{speech.text}", {len(audio) / vocoder.sample_rate:.1f} s')
        typer.echo(f"Device:    {device_name(where)}, {str(dtype).removeprefix('torch.')}")
        typer.echo(f"Back end:  {', '.join(f'{name} ({count} of {len(launches)} launches)' for name, count in counts)}")
        typer.echo(f"SNR:       {_decibels(audio, speech.audio):.1f} dB against onnxruntime")

        _compare("Speed:    ", fused, eager, lambda call: wall_microseconds(call, where, 5), "with Python")
        if where.type == "cuda":
            _compare(" " * 10, fused, eager, lambda call: microseconds([call], where), "both from a CUDA graph")


def _compare(
    label: str, fused: partial[Tensor], eager: partial[Tensor], timer: Callable[[partial[Tensor]], float], how: str
) -> None:
    eager()  # the first call picks its algorithms
    ours, theirs = timer(fused) / 1e3, timer(eager) / 1e3
    typer.echo(f"{label} {ours:.2f} ms, eager torch {theirs:.2f} ms: {theirs / ours:.2f}× ({how})")


def _decibels(audio: Tensor, reference: Tensor) -> float:
    return 20 * torch.log10(reference.double().norm() / (audio.double() - reference).norm()).item()


def _wav(audio: Tensor, sample_rate: int) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes((audio.clamp(-1, 1) * 32767).round().to(torch.int16).numpy().tobytes())
    return content.getvalue()
