"""The back ends in a forked child, in a new thread, and after the main thread has returned."""

import os
import sys
import threading

import pytest
from harness import GPU_BACKENDS, run_python

from snakefuse.backends import pool

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and torch's OpenMP threads")

FORKING = """
import os, signal, sys, threading, traceback, torch

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, f"{work.__name__} failed or hung"

def use_torchs_threads():
    assert torch.get_num_threads() == 2 and (torch.ones(2**20) + 1).sum() == 2**21

torch.set_num_threads(2)
use_torchs_threads()
"""

AT_ANY_MOMENT = """
def import_late_and_fork_again():  # this child has its parent's pool, with no threads in it
    torch.set_num_threads(1)
    import snakefuse
    in_a_child(os.getpid)

in_a_child(import_late_and_fork_again)

import snakefuse as sf
from snakefuse import forks
from snakefuse.backends import pool

def fork_again():
    use_torchs_threads()
    in_a_child(use_torchs_threads)

in_a_child(fork_again)  # no back end has run yet
use_torchs_threads()

lock, is_held, may_go = forks.new_lock(), threading.Event(), threading.Event()

class Slow:
    @forks.cached_property
    def value(self):
        if threading.current_thread() is not threading.main_thread():
            with lock:
                is_held.set()
                may_go.wait()
        return 7

def use_what_was_held():
    with lock:
        assert Slow().value == 7
    pool.submit(os.getpid).result()

pool.submit(lambda: Slow().value)
is_held.wait()
in_a_child(use_what_was_held)
may_go.set()

x, weight = torch.randn(1, 32, 2000), torch.randn(32, 32, 3)

def convolve():
    with sf.use_backend("cpu"), sf.record() as launches:
        # Not torch.testing, which imports as it runs: a fork meanwhile would leave the child that module's lock.
        assert torch.allclose(sf.conv1d(x, weight), torch.conv1d(x, weight), rtol=0, atol=1e-3)
    assert launches == [("conv1d", "cpu")]

first = threading.Thread(target=convolve)
first.start()
while "llvmlite" not in sys.modules:  # so the forks come as it is imported, and then as it compiles
    first.join(0.001)
for _ in range(3):
    in_a_child(convolve)
"""


@needs_fork
def test_a_child_that_is_forked_at_any_moment_can_work():
    result = run_python("-c", FORKING + AT_ANY_MOMENT)
    assert (result.returncode, result.stderr) == (0, "")


AFTER_THE_MAIN_THREAD = """
import sys, threading, torch

def serve(backend, device):
    threading.main_thread().join()
    import snakefuse as sf
    from snakefuse.backends.cpu import threads

    threads._openmp = lambda: None  # as on macOS and Windows
    torch.set_num_threads(2)
    x, weight = torch.randn(1, 64, 4000, device=device).half(), torch.randn(64, 64, 7, device=device).half() / 21
    with sf.use_backend(backend), sf.record() as launches:
        y = sf.conv1d(x, weight)
    torch.testing.assert_close(y.double(), torch.conv1d(x.double(), weight.double()), rtol=1e-3, atol=1e-3)
    print(*(launch.backend for launch in launches))

threading.Thread(target=serve, args=sys.argv[1:]).start()
"""


def test_the_cpu_works_after_the_main_thread_has_returned():
    result = run_python("-c", AFTER_THE_MAIN_THREAD, "cpu", "cpu")
    assert result.stdout == "cpu\n", result.stderr


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_a_gpu_works_after_the_main_thread_has_returned(target):
    result = run_python("-c", AFTER_THE_MAIN_THREAD, target.or_skip().backend, "cuda")
    assert result.stdout == f"{target.backend}\n", result.stderr


IN_A_NEW_THREAD = """
import sys, torch, snakefuse as sf
from concurrent.futures import ThreadPoolExecutor

x = sf.channels_last(torch.randn(1, 128, 3000, device="cuda").half())
weight = sf.pack(torch.randn(128, 128, 5, device="cuda").half() / 25)

def convolve(x):
    with sf.use_backend(sys.argv[1]), sf.record() as launches:
        y = sf.conv1d(x, weight, padding=2)
    assert launches == [("conv1d", sys.argv[1])]
    return y

# With its memory at hand, a thread reaches the kernel before any call of CUDA's runtime. The copy has a new address.
expected, inputs = [convolve(x) for _ in range(3)][0], (x, x.clone())
for each in inputs:
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(convolve, each).result(), expected)
"""


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_a_compiled_kernel_runs_in_a_thread_that_has_not_used_cuda(target):
    result = run_python("-c", IN_A_NEW_THREAD, target.or_skip().backend)
    assert result.returncode == 0, result.stderr


def test_the_pool_starts_threads_again_once_its_idle_ones_have_ended():
    own, used = pool._Pool(), []
    for _ in range(2):
        own.submit(lambda: used.append(threading.current_thread())).result(timeout=60)
        used[-1].join(60)
        assert not used[-1].is_alive()


def test_a_job_that_gets_no_thread_is_left_to_the_caller(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert pool._Pool().submit(os.getpid).cancel()


WITH_ONLY_TORCH = """
import sys, warnings
sys.modules["triton"] = sys.modules["cuda"] = None
warnings.filterwarnings("error", "snakefuse")
import torch, snakefuse as sf
from snakefuse.cli.verify.codec import SmallCodec

codes = torch.randint(100, (1, 3, 30), device="cuda")
with sf.record() as launches:
    fast = sf.accelerate(SmallCodec().cuda(), codes, strict=True, backend="cuda")
    fast.stream().push(codes)
print(*{each.backend for each in launches if each.op == "conv1d"})
"""


@pytest.mark.gpu
def test_a_model_and_its_stream_need_no_triton_and_no_c_compiler():
    result = run_python("-c", WITH_ONLY_TORCH, PATH="", CC=None)
    assert result.stdout == "cuda\n", result.stderr
