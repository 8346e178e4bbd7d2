"""The `snakefuse` command."""

import io
import sys

import typer

from snakefuse.cli.commands import bench, check, decode, demo, info, verify

app = typer.Typer(
    help="Fused conv1d and matmul kernels for neural vocoders and audio codecs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(info.info)
app.command()(bench.bench)
app.command()(demo.demo)
app.command()(check.check)
app.command()(decode.decode)
app.command()(verify.verify)


def main() -> None:
    # A console may lack a character of a file name or a message, as Windows' cp1252 does. Escape it rather than crash.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="snakefuse")
