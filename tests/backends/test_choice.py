"""A missing toolchain is named, once, and the next back end does the work."""

import sys
import warnings

import pytest
import torch
from layers import problems

from snakefuse import backends
from snakefuse.backends import triton


@pytest.fixture
def without_a_c_compiler(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(backends, "_warned", set())
    triton._toolchain_fault.cache_clear()
    yield problems()["snake"]._replace(device=torch.device("cuda", 0))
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
