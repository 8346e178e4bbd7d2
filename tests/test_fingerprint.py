"""Writes that torch does not count."""

import pytest
import torch

from snakefuse.fingerprint import Fingerprint

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
def test_a_write_to_any_one_row_column_or_tap_is_seen(device, dtype):
    weight = torch.randn(3, 300, 40, dtype=dtype, device=device).permute(1, 2, 0)
    fingerprint = Fingerprint([torch.zeros(0), torch.tensor(1.0), weight, torch.tensor([torch.nan], device=device)])
    for axis, size in enumerate(weight.shape):
        for index in range(size):
            part = weight.data.select(axis, index)
            part.neg_()
            assert fingerprint.has_same_versions()
            assert not fingerprint.holds()
            part.neg_()
    assert fingerprint.holds()


def test_a_counted_write_is_seen_wherever_it_goes():
    weight = torch.randn(500, 500)
    fingerprint = Fingerprint([weight])
    weight[123, 321] = 0
    assert not fingerprint.has_same_versions()


@pytest.mark.parametrize("move", [torch.clone, torch.Tensor.half, torch.t, lambda each: each[:2]])
def test_other_memory_or_another_layout_is_seen(move):
    weight = torch.nn.Parameter(torch.randn(4, 4))
    fingerprint = Fingerprint([weight])
    weight.data = move(weight.data)
    assert not fingerprint.has_same_versions()


def test_memory_that_is_moved_beneath_a_tensor_is_not_read():
    weight = torch.randn(1000, 1000)
    fingerprint = Fingerprint([weight])
    weight.share_memory_()
    assert not fingerprint.has_same_versions()


def test_an_inference_tensor_has_no_count_but_is_sampled():
    with torch.inference_mode():
        weight = torch.randn(9)
        fingerprint = Fingerprint([weight, torch.eye(3).to_sparse()])
        assert fingerprint.holds()
        weight[4] = 0
    assert not fingerprint.holds()


def test_weights_that_lie_unaligned_in_a_file():
    content = bytearray(41)
    fingerprint = Fingerprint([torch.frombuffer(content, dtype=torch.float32, offset=1).view(2, 5)])
    assert fingerprint.holds()
    content[-1] = 1
    assert not fingerprint.holds()
