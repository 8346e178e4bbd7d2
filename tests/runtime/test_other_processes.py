"""A pickled accelerated model is rebuilt by the process that loads it, and a forked child can use its parent's."""

import os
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


@pytest.mark.parametrize("target", [each for each in WITHOUT_INTERPRETER if each.id != "cramped_webgpu"])
def test_a_spawned_worker_gives_the_same_bits(target, tmp_path):
    on = target.or_skip(is_heavy=True)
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


FORK_DURING_A_CALL = """
import os, signal, threading, torch, snakefuse as sf
fast = sf.accelerate(torch.nn.Conv1d(8, 8, 3), x := torch.randn(1, 8, 20))
expected = fast(x)
holder = threading.Thread(target=fast._captured.runner.workspace.lock.acquire)
holder.start()
holder.join()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(not torch.equal(fast(x), expected)))
assert os.wait()[1] == 0
"""

FORK_DURING_A_BUILD = """
import gc
is_recording, has_forked = threading.Event(), threading.Event()

class Slow(torch.nn.Conv1d):
    def forward(self, x):
        is_recording.set()
        has_forked.wait()
        return super().forward(x)

threading.Thread(target=sf.accelerate, args=(Slow(8, 8, 3), x)).start()
is_recording.wait()
if os.fork() == 0:
    signal.alarm(20)
    model = torch.nn.Conv1d(8, 8, 3)
    os._exit(int(not (gc.isenabled() and torch.allclose(sf.accelerate(model, x)(x), model(x), atol=1e-5))))
has_forked.set()
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_was_forked_during_another_threads_call_or_build():
    result = run_python("-c", FORK_DURING_A_CALL + FORK_DURING_A_BUILD)
    assert result.returncode == 0, result.stderr
