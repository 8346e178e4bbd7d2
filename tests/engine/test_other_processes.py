"""A pickled accelerated model is rebuilt by the process that loads it."""

import pickle

import pytest
import torch
from cli.published import BIGVGAN
from engines import WITHOUT_INTERPRETER, accelerate, moved
from harness import run_python

import snakefuse as sf

WORKER = """
import pathlib, pickle, sys, torch
torch.set_num_threads(1)
path = pathlib.Path(sys.argv[1])
fast, x = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps((fast(x), fast.report().launches)))
"""


@pytest.mark.parametrize("target", WITHOUT_INTERPRETER)
def test_a_spawned_worker_gives_the_same_bits(target, tmp_path):
    on = target.or_skip()
    fast = accelerate(on, sf.models.BigVGAN(BIGVGAN), torch.randn(1, 10, 20))
    (x,) = moved(on, torch.randn(2, 10, 37))
    expected, report = fast(x), fast.report()  # so that it has kernels and graphs to leave behind

    (path := tmp_path / "pickle").write_bytes(pickle.dumps((fast, x)))
    worker = run_python("-c", WORKER, path)
    assert worker.returncode == 0, worker.stderr
    got, launches = pickle.loads(path.read_bytes())
    assert expected.std() > 1e-3
    assert torch.equal(got, expected)
    assert launches == report.launches
