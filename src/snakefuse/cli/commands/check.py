"""snakefuse check"""

import math
from functools import partial
from typing import Annotated

import torch
import typer

import snakefuse as sf
from snakefuse.cli import common
from snakefuse.cli.codecs.load import load
from snakefuse.cli.placement import AdapterOption, BackendOption, DeviceOption, Placement, place
from snakefuse.cli.sessions import beside_onnxruntime, made_up_feed, session_on
from snakefuse.cli.speed import beside_eager, eager_dtype, eager_on, milliseconds

_MOST_SECONDS = 600
_STEPS_PER_SECOND = 40  # of an ONNX model's input, as Piper has about so many ids


def check(
    model: common.ModelArgument,
    seconds: Annotated[
        float | None, typer.Option(help="How much audio to decode. By default 10 on a GPU, and 1 on the CPU.")
    ] = None,
    device: DeviceOption = None,
    precision: common.PrecisionOption = None,
    backend: BackendOption = None,
    adapter: AdapterOption = None,
) -> None:
    """Accelerate a decoder or an .onnx file, and print the report, the SNR and the speed beside the original."""
    where = place(device, backend, adapter)
    common.check_precision(precision)
    if seconds is None:
        seconds = 10 if where.device.type == "cuda" else 1
    if not 0 < seconds <= _MOST_SECONDS:
        common.fail(f"--seconds must be above 0 and at most {_MOST_SECONDS}, got {seconds:g}")
    if model.lower().endswith(".onnx"):
        return _check_onnx(model, where, precision, math.ceil(seconds * _STEPS_PER_SECOND))

    with common.in_one_line(), torch.no_grad():
        codec = load(model)
        codec.model.to(where.device)
        latents = codec.example(seconds)
        frames = latents.shape[-1]
        typer.echo(f"Model:     {codec.name}, {codec.sample_rate} Hz, {codec.channels} channel(s)")
        typer.echo(f"Device:    {where.name}")
        typer.echo(f"Input:     {frames} frames, {frames * codec.hop / codec.sample_rate:.2f} s of audio")

        with where.forced():
            fast = sf.accelerate(codec.decoder, latents, precision=precision)
        report = fast.report()
        typer.echo(str(report))  # it holds the SNR

        ours = milliseconds(partial(fast, latents), where.device)
        theirs = milliseconds(partial(codec.decoder, latents), where.device)
        typer.echo(f"Speed:     {beside_eager(ours, theirs, eager_on(where, 'eager in fp32'))}")
        if (half := eager_dtype(report.precision, where.device)) != torch.float32:
            # Last, since it converts the model in place.
            theirs = milliseconds(partial(codec.decoder.to(half), latents.to(half)), where.device)
            typer.echo(f"           {beside_eager(ours, theirs, f'eager in {report.precision}')}")


def _check_onnx(path: str, where: Placement, precision: str | None, length: int) -> None:
    with common.in_one_line():
        session = session_on(where, path, precision)
        feed = made_up_feed(session, length)
        typer.echo(f"Device:    {where.name}")
        typer.echo(f"Input:     made up: {', '.join(f'{name} {each.shape}' for name, each in feed.items())}")
        session.run(None, feed)
        typer.echo(str(session.report()))
        typer.echo(f"Speed:     {beside_onnxruntime(session, path, [feed])}")
