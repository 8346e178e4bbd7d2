"""The kernels that check an accelerated model's output and weights."""

import pytest
import torch
from harness import CUDA, INTERPRETER, SM_75, TRITON

TARGETS = [pytest.param(INTERPRETER, id="interpreter"), pytest.param(TRITON, id="triton", marks=pytest.mark.gpu)]
NVIDIA = [pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu), pytest.param(SM_75, id="sm_75", marks=pytest.mark.gpu)]
TARGETS += NVIDIA


def bits_after(on, check, *tensors):
    flag = torch.tensor([1], dtype=torch.int32, pin_memory=on.device == "cuda")
    kernels = on.implementation if on == INTERPRETER else on.implementation.alarms  # whose models check in torch
    getattr(kernels, check)(*tensors, flag, 4)
    tensors[-1].cpu()  # which waits
    return flag.item()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("target", TARGETS)
def test_one_value_that_is_not_finite(target, dtype):
    on = target.or_skip()
    count = 2500 if on.device == "cpu" else 600_001
    values = torch.full((count + 1,), torch.finfo(dtype).max, dtype=dtype, device=on.device)
    values[count] = torch.nan
    assert bits_after(on, "alarm_unless_finite", values[:count]) == 1
    for place, wrong in [(0, torch.nan), (count // 2, torch.inf), (count - 1, -torch.inf)]:
        spoilt = values[:count].clone()
        spoilt[place] = wrong
        assert bits_after(on, "alarm_unless_finite", spoilt) == 5


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("target", TARGETS)
def test_one_sample_that_differs(target, dtype):
    on = target.or_skip()
    count = 1300 if on.device == "cpu" else 300_001
    memory = torch.randint(100, (2 * count,), dtype=dtype, device=on.device)
    places = torch.randperm(2 * count, device=on.device)[:count].clone()
    for sample in (0, count - 1):
        expected = memory[places]
        assert bits_after(on, "alarm_unless_equal", memory, places, expected) == 1
        memory[places[sample]] += 1
        assert bits_after(on, "alarm_unless_equal", memory, places, expected) == 5


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("target", NVIDIA)
def test_one_code_that_is_out_of_its_book(target, dtype):
    on, sizes = target.or_skip(), torch.tensor([[4], [90], [7]], dtype=dtype, device="cuda")
    codes, least, most = (
        (torch.arange(2 * 3 * 70_001, device="cuda").view(2, 3, -1) % sizes).to(dtype),
        0 * sizes,
        sizes - 1,
    )
    assert bits_after(on, "alarm_unless_within", codes, least[None], most[None]) == 1
    for place, wrong in [((0, 0, 0), 4), ((0, 1, 999), -1), ((1, 2, -1), 7)]:
        spoilt = codes.clone()
        spoilt[place] = wrong
        assert bits_after(on, "alarm_unless_within", spoilt, least[None], most[None]) == 5
