"""Runs a command in this process."""

import re

import pytest
import torch
from typer.testing import CliRunner

from snakefuse.cli import app

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_fails_in_one_line(result, message):
    assert result.exit_code == 1
    assert re.fullmatch(f"snakefuse: .*{message}.*\n", result.output)


def fastest_backend(device):
    return "cpu" if device == "cpu" else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "triton"
