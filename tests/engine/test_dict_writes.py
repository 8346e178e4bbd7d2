from collections import OrderedDict

import pytest
from torch import nn

from snakefuse.graph.dict_writes import write_marker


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
    mark = write_marker(dicts)
    for _ in range(200):
        before, again = mark(), mark()
        WRITES[name](*holders)
        assert before == again != mark()


def test_updating_an_empty_dict_moves_the_mark():
    settings = {"gain": 1}
    mark = write_marker([settings])
    settings.clear()
    before = mark()
    settings.update({"gain": 2})
    assert mark() != before
