"""What the launcher decides before a kernel runs. Stand-ins take the GPU's place."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
from triton.backends.amd.compiler import HIPBackend

from snakefuse.backends.triton import launcher, storage
from snakefuse.backends.triton.blocks import Target


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that have been compiled. Each notes its launches."""
    kernels = []

    def compile_and_launch(self, *arguments):
        kernels.append(mock.Mock())
        kernels[-1].run(*arguments)
        return kernels[-1]

    monkeypatch.setattr(launcher, "_compiled", {})
    monkeypatch.setattr(launcher.Launcher, "_compile_and_launch", compile_and_launch)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    return kernels


def new_launcher():
    return launcher.Launcher("text", grid=1, warps=4, stages=1, device=torch.device("cpu"))


@pytest.mark.parametrize(("hip", "launches"), [("7.0", [3, 3]), (None, [6])], ids=["rocm", "others"])
def test_on_rocm_a_view_of_a_large_storage_gets_a_kernel_of_its_own(compiled, monkeypatch, hip, launches):
    monkeypatch.setattr(torch.version, "hip", hip)
    small, large = (torch.empty(size, dtype=torch.uint8, device="meta")[:16] for size in (2**31 - 1, 2**31))
    assert [HIPBackend.is_within_2gb(each) for each in (small, large)] == [True, False]
    first, second = new_launcher(), new_launcher()
    for launch, tensor in [(first, small), (first, large), (second, large), (second, small)]:
        launch(tensor, 5)
    first(small, 5)
    first(large, 5)
    assert [kernel.run.call_count for kernel in compiled] == launches
    if hip:
        for kernel, tensor in zip(compiled, (small, large), strict=True):
            assert all(call.args[-2] is tensor for call in kernel.run.call_args_list)


@pytest.mark.parametrize(
    ("hip", "properties", "expected"),
    [
        ("7.0", {"major": 9, "warp_size": 64}, Target(2**16, is_nvidia=False, warp_size=64)),
        ("7.0", {"major": 11, "warp_size": 32}, Target(2**16, is_nvidia=False, warp_size=32)),
        (None, {"major": 8, "shared_memory_per_block_optin": 101376}, Target(101376, is_nvidia=True)),
        (None, {"major": 12, "shared_memory_per_block_optin": 101376}, Target(101376, True, can_overlap_launches=True)),
    ],
    ids=["cdna", "rdna", "rtx_30", "rtx_50"],
)
def test_the_target_is_read_from_the_card(monkeypatch, hip, properties, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(**properties))
    assert launcher.target_of.__wrapped__(torch.device("cuda", 0)) == expected


def test_a_file_that_triton_may_have_loaded_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAKEFUSE_CACHE_DIR", str(tmp_path))
    files = storage.CheckedCache("key")
    loaded = Path(files.put(b"first", "launcher.pyd"))
    identity = loaded.stat().st_ino
    assert files.get_file("launcher.pyd") == str(loaded)
    assert loaded.stat().st_ino == identity
    rebuilt = Path(files.put(b"second", "launcher.pyd"))
    assert (loaded.read_bytes(), rebuilt.read_bytes()) == (b"first", b"second")
