"""snakefuse decode"""

import os
from pathlib import Path
from typing import Annotated

import torch
import typer

import snakefuse as sf
from snakefuse.cli import common
from snakefuse.codecs import audio
from snakefuse.codecs.load import load

_EXAMPLE_SECONDS = 0.5


def decode(
    model: common.ModelArgument,
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="A WAV, FLAC, OGG or MP3 file.", readable=False, show_default=False)
    ],
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", help="The .wav, .flac, .ogg or .mp3 to write.", readable=False, show_default=False
        ),
    ],
    device: common.DeviceOption = None,
    precision: common.PrecisionOption = None,
) -> None:
    """Resynthesise an audio file: encode it with a model, and decode it with the accelerated decoder.

    OUT has the duration and the channels of IN, at the model's sample rate.
    """
    where = common.pick_device(device)
    common.check_precision(precision)
    _check_output(source, out)

    with common.in_one_line(), torch.no_grad():
        original = audio.read(source)
        codec = load(model)
        original = audio.resample(original, codec.sample_rate)
        audio.to_bytes(audio.Audio(original.samples[:, :1], codec.sample_rate), out.suffix)  # can the format hold it?

        codec.model.to(where)
        # Not the file's own audio: accelerate judges a precision on the example, and a file may start with silence.
        fast = sf.accelerate(codec.decoder, codec.example(_EXAMPLE_SECONDS), precision=precision)
        torch.manual_seed(0)  # SNAC draws noise
        result = audio.Audio(codec.resynthesise(original.samples, fast), codec.sample_rate)
        used = fast.report().precision
        if not result.samples.isfinite().all():
            advice = "try --precision tf32" if used == "fp16" else "its weights may be damaged"
            common.fail(f"{codec.name} gave NaN or infinite samples in {used}, so nothing was written: {advice}")
        common.write_file(out, audio.to_bytes(result, out.suffix))
    typer.echo(
        f"Wrote {out}: {result.seconds:.2f} s, {len(result.samples)} channel(s) at {result.rate} Hz, "
        f"through {codec.name} in {used} on {common.device_name(where)}"
    )


def _check_output(source: Path, out: Path) -> None:
    common.check_writable(out)
    if os.path.exists(source) and out.exists() and out.samefile(source):
        common.fail(f"writing {out} would overwrite the input: give OUT another name")
    if out.suffix.lower() not in audio.FORMATS:
        common.fail(f"cannot write {out}: its name must end in one of {', '.join(audio.FORMATS)}")
