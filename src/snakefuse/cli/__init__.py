"""The `snakefuse` command: one module for each subcommand."""

import typer

from snakefuse.cli import bench, check, decode, demo, info, verify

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
    app(prog_name="snakefuse")
