"""Runs a command in this process."""

import re
from contextlib import contextmanager

import pytest
import torch
from typer.testing import CliRunner

from snakefuse.cli.main import app

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_fails_in_one_line(result, message):
    assert result.exit_code == 1
    assert re.fullmatch(f"snakefuse: .*{message}.*\n", result.output)


@contextmanager
def room_for(size):
    """No file can grow past this many bytes, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fastest_backend(device):
    return "cpu" if device == "cpu" else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "cuda"
