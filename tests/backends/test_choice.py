"""A missing toolchain is named, once, and the next back end does the work."""

import sys
import warnings

import pytest
import torch
from layers import audio_problems, problems

from snakefuse import backends
from snakefuse.backends import triton
from snakefuse.backends.cuda import gpu, nvrtc


@pytest.fixture
def without_a_c_compiler(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(gpu, "toolchain_fault", lambda oldest: None)
    monkeypatch.setattr(backends, "_warned", set())
    triton._toolchain_fault.cache_clear()
    yield audio_problems()["antialias"]._replace(device=torch.device("cuda", 0))
    triton._toolchain_fault.cache_clear()


def test_the_reference_stands_in_with_one_warning(without_a_c_compiler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.choose(without_a_c_compiler, None).name for _ in range(2)] == ["reference"] * 2
    assert ["needs a C compiler" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(("name", "reason"), [("triton", "needs a C compiler"), ("hopper", "compute capability 9.0")])
def test_a_forced_back_end_says_why_not(without_a_c_compiler, name, reason):
    with pytest.raises(RuntimeError, match=reason):
        backends.choose(without_a_c_compiler, name)


def test_triton_on_windows_has_a_compiler_of_its_own(without_a_c_compiler, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "found no gcc or clang" in triton._toolchain_fault.__wrapped__(interpreting=False)
    monkeypatch.setattr(sys, "platform", "win32")
    assert triton._toolchain_fault.__wrapped__(interpreting=False) is None


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (8, 9), (12, 0)])
def test_a_model_needs_no_triton(without_a_c_compiler, capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    of_models = [each for each in (problems() | audio_problems()).values() if each.is_ragged]
    chosen = {backends.choose(each._replace(device=without_a_c_compiler.device), None).name for each in of_models}
    assert chosen == {"cuda"}
    assert not backends._warned


def test_a_gpu_that_is_too_old_is_named(without_a_c_compiler, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    with pytest.warns(UserWarning, match="it needs compute capability 7.5 or newer, and cuda:0 has 6.1"):
        assert (
            backends.choose(problems()["snake"]._replace(device=without_a_c_compiler.device), None).name == "reference"
        )


@pytest.mark.parametrize(
    ("platform", "major", "folder", "builtins", "compiler"),
    [
        ("linux", 12, "nvidia/cuda_nvrtc/lib", "libnvrtc-builtins.so.12.8", "libnvrtc.so.12"),
        ("linux", 13, "nvidia/cu13/lib", "libnvrtc-builtins.so.13.0", "libnvrtc.so.13"),
        ("win32", 12, "torch/lib", "nvrtc-builtins64_128.dll", "nvrtc64_120_0.dll"),
        ("win32", 13, "torch/lib", "nvrtc-builtins64_130.dll", "nvrtc64_130_0.dll"),
    ],
)
def test_nvrtc_is_found_where_the_wheels_put_it(platform, major, folder, builtins, compiler, tmp_path):
    assert nvrtc.library_files(platform, major, tmp_path / "torch", []) == [compiler]  # left to the system
    (tmp_path / folder).mkdir(parents=True)
    files = [tmp_path / folder / name for name in (builtins, compiler)]
    for each in files:
        each.touch()
    assert nvrtc.library_files(platform, major, tmp_path / "torch", []) == [*map(str, files)]


def test_the_target_suits_the_compiler_and_the_driver():
    known = [75, 80, 86, 89, 90]
    assert gpu.target_for(86, False, known, (12, 8), (12, 2)) == "sm_86"
    assert gpu.target_for(120, False, known, (12, 6), (12, 8)) == "compute_90"
    assert gpu.target_for(75, True, known, (13, 0), (13, 0)) == "compute_75"
    with pytest.raises(RuntimeError, match=r"driver is too old .* runs CUDA 12.4, and this needs 13.0"):
        gpu.target_for(86, False, known, (13, 0), (12, 4))
    with pytest.raises(RuntimeError, match=r"runs CUDA 12.2, and this needs 12.6"):
        gpu.target_for(120, False, known, (12, 6), (12, 2))
