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
from snakefuse.demo.vocoder import EagerVocoder, FusedVocoder


def demo(
    voice: Annotated[str, typer.Option(help="The trained voice: piper.")] = "piper",
    out: Annotated[Path, typer.Option(help="The WAV file to write.")] = Path("speech.wav"),
    save: Annotated[Path | None, typer.Option(help="Also save the vocoder and its input (7 MB), for --from.")] = None,
    saved: Annotated[Path | None, typer.Option("--from", help="Run a file that --save wrote, with no network.")] = None,
    device: DeviceOption = None,
) -> None:
    """Speak a sentence through a trained vocoder on the fused operators. The first run downloads 64 MB."""
    if voice != "piper":
        fail(f"there is no voice {voice!r}; the voices are: piper")
    if any(path and path.resolve() == out.resolve() for path in (save, saved)):
        fail(f"--out would overwrite the saved voice {out}: give it another name")
    check_writable(out)
    check_writable(save)
    where = pick_device(device)
    try:
        piper = voices.load(saved) if saved else voices.fetch()
    except voices.VoiceError as error:
        fail(str(error))
    if save:
        write_file(save, voices.to_bytes(piper))

    dtype = default_dtype(where)
    weights = {name: weight.to(where, dtype) for name, weight in piper.weights.items()}
    latents = piper.latents.to(where, dtype)
    fused, eager = partial(FusedVocoder(weights), latents), partial(EagerVocoder(weights), latents)
    with torch.inference_mode():
        with sf.record() as launches:
            audio = fused().flatten().cpu()
        write_file(out, _wav(audio))
        counts = Counter(launch.backend for launch in launches).most_common()
        typer.echo(f'Wrote {out}: "{piper.text}", {len(audio) / voices.SAMPLE_RATE:.1f} s')
        typer.echo(f"Device:    {device_name(where)}, {str(dtype).removeprefix('torch.')}")
        typer.echo(f"Back end:  {', '.join(f'{name} ({count} of {len(launches)} launches)' for name, count in counts)}")
        typer.echo(f"SNR:       {_decibels(audio, piper.audio):.1f} dB against onnxruntime")

        eager()
        _compare("Speed:    ", fused, eager, lambda call: wall_microseconds(call, where, 5), "with Python")
        if where.type == "cuda":
            _compare(" " * 10, fused, eager, lambda call: microseconds([call], where), "both from a CUDA graph")


def _compare(
    label: str, fused: partial[Tensor], eager: partial[Tensor], timer: Callable[[partial[Tensor]], float], how: str
) -> None:
    ours, theirs = timer(fused) / 1e3, timer(eager) / 1e3
    typer.echo(f"{label} {ours:.2f} ms, eager torch {theirs:.2f} ms: {theirs / ours:.2f}× ({how})")


def _decibels(audio: Tensor, reference: Tensor) -> float:
    return 20 * torch.log10(reference.double().norm() / (audio.double() - reference).norm()).item()


def _wav(audio: Tensor) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, voices.SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((audio * 32767).round().to(torch.int16).numpy().tobytes())
    return content.getvalue()
