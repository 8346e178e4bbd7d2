"""snakefuse demo"""

import io
import wave
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy
import torch
import typer
from torch import Tensor

import snakefuse as sf
from snakefuse.cli import common
from snakefuse.cli.common import check_writable, fail, write_file
from snakefuse.cli.demo import files
from snakefuse.cli.demo.vocoder import Vocoder
from snakefuse.cli.demo.voice import VOICES, Voice, fetch
from snakefuse.cli.placement import AdapterOption, BackendOption, DeviceOption, Placement, place
from snakefuse.cli.sessions import beside_onnxruntime, session_on
from snakefuse.cli.speed import beside_eager, eager_on, milliseconds
from snakefuse.runtime.agreement import agreement_of
from snakefuse.runtime.report import Report


def demo(
    voice: Annotated[str | None, typer.Option(help="The trained voice: piper (the default) or kokoro.")] = None,
    text: Annotated[str | None, typer.Option(help="What to say. It needs the package piper-tts.")] = None,
    out: Annotated[Path, typer.Option(help="The WAV file to write.")] = Path("speech.wav"),
    save: Annotated[Path | None, typer.Option(help="Also save the voice and its words, for --from.")] = None,
    saved: Annotated[Path | None, typer.Option("--from", help="Run a file that --save wrote, with no network.")] = None,
    device: DeviceOption = None,
    precision: common.PrecisionOption = None,
    backend: BackendOption = None,
    adapter: AdapterOption = None,
) -> None:
    """Speak a sentence with a trained voice, through snakefuse.onnx.

    The first run downloads the voice: 64 MB for piper, 326 MB for kokoro.
    """
    if voice is not None and voice not in VOICES:
        fail(f"there is no voice {voice!r}; the voices are: {', '.join(VOICES)}")
    if any(path and path.resolve() == out.resolve() for path in (save, saved)):
        fail(f"--out would overwrite the saved voice {out}: give it another name")
    check_writable(out)
    check_writable(save)
    where = place(device, backend, adapter)
    common.check_precision(precision)
    with common.in_one_line(), torch.no_grad():
        speech = files.load(saved) if saved else fetch(voice or "piper")
        if voice not in (None, speech.name):
            fail(f"{saved} holds the voice {speech.name}, not {voice}: leave --voice out")
        if isinstance(speech, Voice):
            speech = speech if text is None else speech.saying(text)
            if save:
                write_file(save, files.to_bytes(speech))
            _speak(speech, out, where, precision)
        elif text is not None:
            fail(f"{saved} holds only a vocoder, which cannot take --text: save the voice again")
        else:
            if save and saved:
                write_file(save, saved.read_bytes())
            _replay(speech, out, where, precision)


def _speak(voice: Voice, out: Path, where: Placement, precision: str | None) -> None:
    session = session_on(where, voice.model, precision)
    audio = numpy.concatenate([session.run(None, feed)[0].ravel() for feed in voice.feeds()])
    _write(out, voice.name, voice.text, torch.from_numpy(audio))
    report = session.report()
    _describe(where, report, report.snr)
    typer.echo(f"Speed:     {beside_onnxruntime(session, voice.model, voice.feeds())}")


def _replay(vocoder: Vocoder, out: Path, where: Placement, precision: str | None) -> None:
    vocoder.generator.to(where.device)
    arguments = tuple(each.to(where.device) for each in vocoder.inputs)
    with where.forced():
        fast = sf.accelerate(vocoder.decode, arguments, precision=precision, time_dim=(-1, None, -1)[: len(arguments)])
    audio = fast(*arguments).flatten().cpu() * vocoder.gain
    _write(out, vocoder.name, vocoder.text, audio)
    _describe(where, fast.report(), agreement_of([audio], [vocoder.audio]).snr)
    ours = milliseconds(partial(fast, *arguments), where.device)
    with sf.use_backend("reference"):
        theirs = milliseconds(partial(vocoder.decode, *arguments), where.device)
    typer.echo(f"Speed:     {beside_eager(ours, theirs, eager_on(where, 'the vocoder alone, eager in fp32'))}")


def _write(out: Path, name: str, text: str, audio: Tensor) -> None:
    content, rate = io.BytesIO(), VOICES[name].sample_rate
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio.clamp(-1, 1) * 32767).round().to(torch.int16).numpy().tobytes())
    write_file(out, content.getvalue())
    typer.echo(f'Wrote {out}: "{text}", {len(audio) / rate:.1f} s')


def _describe(where: Placement, report: Report, snr: float) -> None:
    counts, total = Counter(launch.backend for launch in report.launches).most_common(), len(report.launches)
    typer.echo(f"Device:    {where.name}, {report.precision}")
    typer.echo(f"Back end:  {', '.join(f'{name} ({count} of {total} launches)' for name, count in counts)}")
    typer.echo(f"SNR:       {snr:.1f} dB against onnxruntime")
