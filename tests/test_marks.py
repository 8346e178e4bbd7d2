"""The marks move at every change, and on the versions that are tested, at nothing else."""

import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

from snakefuse.marks import dicts_mark, tensors_mark


def set_in_a_hot_loop(holder):
    """Python specialises a store that has run often."""
    holder.value = holder.value + 1


class Plain:
    def __init__(self):
        self.value = 0


WRITES = {
    "a module's attribute": lambda module, plain, hooks: setattr(module, "training", not module.training),
    "an object's attribute": lambda module, plain, hooks: set_in_a_hot_loop(plain),
    "a new key": lambda module, plain, hooks: hooks.setdefault(object(), 0),
    "a key less": lambda module, plain, hooks: hooks.popitem(),
}


@pytest.mark.parametrize("name", WRITES)
def test_every_write_moves_the_mark_and_nothing_else_does(name):
    holders = nn.Identity(), Plain(), OrderedDict.fromkeys(range(200))
    dicts = [vars(holders[0]), vars(holders[1]), holders[2]]
    mark = dicts_mark(dicts, ())
    for _ in range(200):
        before, again = mark(), mark()
        WRITES[name](*holders)
        assert again != mark()
        assert before == again or sys.version_info[:3] == (3, 13, 0)


def test_updating_an_empty_dict_moves_the_mark():
    settings = {"gain": 1}
    mark = dicts_mark([settings], [settings])
    settings.clear()
    before = mark()
    settings.update({"gain": 2})
    assert mark() != before


CHANGES = {
    "a write": lambda weight: weight[1].zero_(),
    "other memory": lambda weight: setattr(weight, "data", weight.data.clone()),
    "fewer rows": lambda weight: setattr(weight, "data", weight.data[:2]),
    "later rows": lambda weight: setattr(weight, "data", weight.data[1:]),
    "transposed": lambda weight: setattr(weight, "data", weight.data.t()),
    "shared": torch.Tensor.share_memory_,
    "swapped": lambda weight: torch.utils.swap_tensors(weight, torch.ones(4, 4)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_to_a_tensor_moves_the_mark(name):
    with torch.inference_mode():
        uncounted = torch.ones(3)
    tensors = [torch.ones(2), torch.ones(4, 4), uncounted]
    aliases = [each.detach() for each in tensors]
    mark = tensors_mark(tensors)
    before = mark()
    assert (tensors[1] + aliases[1]).sum() == 32
    assert mark() == before
    CHANGES[name](tensors[1])
    assert mark() != before
