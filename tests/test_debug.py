"""SNAKEFUSE_DEBUG."""

import re
from pathlib import Path

import pytest
import torch
from engines import accelerate, assert_agrees, assert_close, moved, seeded
from harness import CRAMPED, REFERENCE, run_python
from torch import nn

import snakefuse as sf
from snakefuse import debug
from snakefuse.ir.text import HEADER

LAUNCH = re.compile(r"snakefuse: (.+) \[(\w+)\] [\dx]+, [\d.]+ MFLOP, (.+), [\d.]+ ms")


def small_model():
    return nn.Sequential(nn.Conv1d(8, 32, 3, padding=1), nn.Tanh(), nn.Conv1d(32, 8, 3, padding=1))


def launches_in(capsys):
    return [LAUNCH.fullmatch(line).groups() for line in capsys.readouterr().err.splitlines()]


def test_level_1_prints_each_launch(on, monkeypatch, capsys):
    monkeypatch.setattr(debug, "level", 1)
    model, (x,) = small_model(), moved(on, torch.randn(1, 8, 20))
    fast = accelerate(on, model, x)
    report = fast.report()
    for _ in range(3):  # on a GPU, the last would otherwise be a graph's replay
        capsys.readouterr()
        assert_agrees(fast, model, x)
        printed = launches_in(capsys)
        assert [each[:2] for each in printed] == [*zip(report.fused, (b for _, b in report.launches), strict=True)]
    assert bool(re.search(r"rows=|columns=|\d+x\d+ from", printed[1][2])) == (on.backend != "reference")

    stream = fast.stream()
    assert_close(torch.cat([*map(stream.push, x.split(8, -1)), stream.flush()], -1), seeded(model, x), report.precision)
    capsys.readouterr()
    with on.only():
        sf.conv1d(*on.layer())
    assert [each[:2] for each in launches_in(capsys)] == [("conv1d", on.backend)]


def test_by_default_nothing_is_printed(capsys):
    accelerate(REFERENCE, small_model(), torch.randn(1, 8, 20)).stream().push(torch.randn(1, 8, 20))
    assert capsys.readouterr() == ("", "")


def test_level_2_adds_the_graph_after_each_pass(monkeypatch, capsys):
    monkeypatch.setattr(debug, "level", 2)
    accelerate(REFERENCE, small_model(), torch.randn(1, 8, 20), precision="fp16").stream()
    printed = capsys.readouterr().err
    assert re.findall(f"the graph after (.+):\n{HEADER}", printed) == [
        *("the front end", "decompose", "merge_lookups", "find_norms", "fold_linear_maps", "copy_inputs", "share_sums"),
        *("merge_siblings", "fold_norm_gains", "fuse", "schedule", "show_overflow", "step_graph"),
    ]
    assert " = history(" in printed
    assert "source of" not in printed


SOURCES = {"cpu": "define ", "webgpu": "@compute", "triton": "@triton.jit", "hopper": "config.h", "cuda": "config.h"}


def test_level_3_adds_where_the_source_is(on_kernels, tmp_path):
    on = on_kernels
    if on == CRAMPED or on.is_emulated:
        pytest.skip("the same source as another's")
    script = f"""
import torch, snakefuse as sf
with sf.use_backend({on.backend!r}, **{dict(on.options)}):
    sf.conv1d(*(torch.ones(shape, device={on.device!r}).half() for shape in [(1, 16, 9), (16, 16, 3)]))
"""
    result = run_python("-c", script, SNAKEFUSE_DEBUG=3, TMPDIR=tmp_path)
    assert result.returncode == 0, result.stderr
    paths = re.findall(f"source of a {on.backend} kernel: (.+)", result.stderr)
    assert paths
    assert all(SOURCES[on.backend] in Path(each).read_text() for each in paths)
    assert f"conv1d [{on.backend}]" in result.stderr


def test_a_bad_level_is_named():
    result = run_python("-c", "import snakefuse", SNAKEFUSE_DEBUG="yes")
    assert "SNAKEFUSE_DEBUG must be 0, 1, 2 or 3, got 'yes'" in result.stderr
