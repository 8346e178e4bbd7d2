"""Which adapter is picked, and what is said when there is none, or when it fails."""

import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from harness import WEBGPU, run_python, webgpu_within

import snakefuse as sf
from snakefuse import backends
from snakefuse.backends.webgpu import WebGpuBackend, adapters
from snakefuse.ops import dispatch


@pytest.fixture
def offering(monkeypatch):
    """wgpu finds these adapters, each a name, an API and a kind. With None it is not installed."""

    def offer(found):
        infos = [dict(zip(("device", "backend_type", "adapter_type"), each, strict=True)) for each in found or ()]
        gpu = SimpleNamespace(enumerate_adapters_sync=lambda: [SimpleNamespace(info=info) for info in infos])
        monkeypatch.setitem(sys.modules, "wgpu", None if found is None else SimpleNamespace(gpu=gpu))
        monkeypatch.setitem(sys.modules, "wgpu.backends.wgpu_native.extras", Mock())
        monkeypatch.setitem(backends.FORCEABLE, "webgpu", WebGpuBackend())
        monkeypatch.setattr(dispatch, "bound_calls", {})
        adapters.adapters.cache_clear()

    yield offer
    adapters.adapters.cache_clear()


SOFTWARE = ("llvmpipe", "Vulkan", "CPU")


@pytest.mark.filterwarnings("error")
def test_the_best_hardware_is_picked_unless_another_is_named(offering):
    radeon = [("Radeon", api, "DiscreteGPU") for api in ("OpenGL", "D3D12", "Vulkan")]
    offering([SOFTWARE, ("Iris", "Vulkan", "IntegratedGPU"), *radeon])
    assert {choice: str(adapters.pick(choice)) for choice in (None, "2", "directx", "LLVM")} == {
        None: "Radeon (Vulkan, discrete GPU)",
        "2": "Iris (Vulkan, integrated GPU)",
        "directx": "Radeon (DirectX 12, discrete GPU)",
        "LLVM": "llvmpipe (Vulkan, software)",
    }
    with pytest.raises(RuntimeError, match=r"no adapter '4'; the adapters are 0: Radeon .*; 3: llvmpipe"):
        adapters.pick("4")


def test_software_is_picked_with_a_warning_if_there_is_nothing_else(offering):
    offering([SOFTWARE])
    with pytest.warns(UserWarning, match="no GPU here, so it runs slowly on llvmpipe"):
        assert adapters.pick(None).is_software


def test_it_is_never_used_unasked():
    with sf.record() as launches, warnings.catch_warnings():
        warnings.simplefilter("error")
        sf.conv1d(torch.randn(1, 8, 9), torch.randn(8, 8, 3))
    assert launches == [("conv1d", "reference")]


@pytest.mark.parametrize(
    ("found", "message"),
    [(None, r"extra \[webgpu\]"), ([], "finds no adapter"), ([("Radeon", "OpenGL", "Unknown")], "finds no adapter")],
)
def test_what_is_missing_is_named(offering, found, message):
    offering(found)
    x = torch.randn(1, 8, 9)
    with sf.use_backend("webgpu"):
        for call in (lambda: sf.snake(x, 1.0), lambda: sf.conv1d(x, x)):
            with pytest.raises(RuntimeError, match=f"the webgpu back end cannot run this .*{message}"):
                call()
    with pytest.raises(RuntimeError, match=f"the webgpu back end cannot run this model: .*{message}"):
        sf.accelerate(torch.nn.Conv1d(8, 8, 3), x, backend="webgpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"adapter": 0.5}, "adapter must be"), ({"winograd": False}, "takes adapter, got winograd")],
)
def test_bad_options(options, message):
    with pytest.raises(TypeError, match=message), sf.use_backend("webgpu", **options):
        pass


def test_a_lost_device_is_an_error():
    on = webgpu_within(workgroups=1234).or_skip()  # a device of its own
    with on.forced():
        fast = sf.accelerate(torch.nn.Conv1d(8, 8, 1), x := torch.randn(1, 8, 20))
        on.implementation.gpu._device.destroy()
        for call in (lambda: sf.snake(x, 1.0), lambda: fast(x)):
            with pytest.raises(RuntimeError, match=r"device on .* was lost"):
                call()


def test_triton_can_be_imported_afterwards():
    WEBGPU.or_skip()
    pytest.importorskip("triton")
    result = run_python("-c", "from snakefuse.backends.webgpu import adapters; adapters.adapters(); import triton")
    assert result.returncode == 0, result.stderr


SHORT_OF_MEMORY = """
import os, resource, sys, torch, snakefuse as sf
model = torch.nn.Sequential(torch.nn.Conv1d(1, 4096, 1), torch.nn.ELU(), torch.nn.Conv1d(4096, 1, 1))
x = torch.ones(1, 1, 4)
with sf.use_backend("webgpu", adapter=sys.argv[1]):
    fast = sf.accelerate(model, x)
before = fast(x)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
try:
    fast(torch.ones(100, 1, 2000))
except torch.OutOfMemoryError as error:
    print(error)
assert torch.equal(fast(x), before)
sys.stdout.flush()
if os.fork() == 0:
    try:
        fast(x)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_too_little_memory_and_a_fork_are_errors():
    on = WEBGPU.or_skip()
    if sys.platform != "linux" or not on.implementation.gpu.adapter.is_software:
        pytest.skip("only a software adapter's memory is the process's")
    result = run_python("-c", SHORT_OF_MEMORY, dict(on.options)["adapter"])
    assert result.returncode == 0, result.stderr
    assert "there is not enough memory on llvmpipe" in result.stdout
    assert "cannot be used in a forked process" in result.stdout
