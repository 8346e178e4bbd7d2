"""snakefuse decode"""

import os
import sys
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

import snakefuse as sf
from snakefuse.cli import common
from snakefuse.cli.codecs.audio import Audio
from snakefuse.cli.codecs.codec import EXAMPLE_SECONDS
from snakefuse.cli.codecs.load import load
from snakefuse.cli.codecs.resynthesis import resynthesised
from snakefuse.cli.placement import AdapterOption, BackendOption, DeviceOption, place


def decode(
    model: common.ModelArgument,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="An audio or video file that FFmpeg plays.", readable=False, show_default=False
        ),
    ],
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", help="The .wav, .flac, .ogg or .mp3 to write.", readable=False, show_default=False
        ),
    ],
    device: DeviceOption = None,
    precision: common.PrecisionOption = None,
    backend: BackendOption = None,
    adapter: AdapterOption = None,
) -> None:
    """Resynthesise an audio file: encode it with a model, and decode it with the accelerated decoder.

    OUT has the duration and the channels of IN, at the model's sample rate.
    """
    where = place(device, backend, adapter)
    common.check_precision(precision)
    try:  # here, so that the other commands run without PyAV
        from snakefuse.cli.codecs import reading, resampling, writing
    except ImportError as error:
        common.fail(f"audio files need PyAV ({error}): pip install av")
    _check_output(source, out, writing.FORMATS)

    with common.in_one_line(), torch.no_grad(), reading.read(source) as original:
        codec = load(model)
        audio = resampling.resample(original, codec.sample_rate)
        writing.check_format(audio, out.suffix)

        codec.model.to(where.device)
        # Not the file's own audio: accelerate judges a precision on the example, and a file may start with silence.
        example = codec.example(EXAMPLE_SECONDS)
        with where.forced():
            fast = sf.accelerate(codec.decoder, example, precision=precision)
        used = fast.report().precision
        torch.manual_seed(0)  # SNAC draws noise
        result = resynthesised(audio, codec, fast)
        with common.drafting(out) as draft, closing(_watched(result, codec.name, used)) as blocks:
            rate = writing.write(draft, replace(result, blocks=blocks), out.suffix)
    typer.echo(
        f"Wrote {out}: {result.seconds:.2f} s, {result.channels} channel(s) at {rate} Hz, "
        f"through {codec.name} in {used} on {where.name}"
    )


def _watched(result: Audio, name: str, precision: str) -> Generator[Tensor, None, None]:
    """Its blocks, each checked, with a progress bar on a terminal."""
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    with Progress(console=console, auto_refresh=False, transient=True, disable=console.quiet) as progress:
        task = progress.add_task("Decoding", total=result.length)
        for block in result.blocks:
            if not block.isfinite().all():
                advice = "try --precision tf32" if precision == "fp16" else "its weights may be damaged"
                raise ValueError(
                    f"{name} gave NaN or infinite samples in {precision}, so nothing was written: {advice}"
                )
            progress.update(task, advance=block.shape[-1], refresh=True)
            yield block


def _check_output(source: Path, out: Path, suffixes: Collection[str]) -> None:
    common.check_writable(out)
    if os.path.exists(source) and out.exists() and out.samefile(source):
        common.fail(f"writing {out} would overwrite the input: give OUT another name")
    if out.suffix.lower() not in suffixes:
        common.fail(f"cannot write {out}: its name must end in one of {', '.join(suffixes)}")
