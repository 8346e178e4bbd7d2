"""The zoo's models, accelerated once for all the tests that only call them."""

from functools import cache

from engines import accelerate
from zoo import ZOO


@cache
def build(on, name):
    """The entry, the original and the accelerated model. None of them may be changed."""
    entry = ZOO[name]
    model = entry.build()
    return entry, model, accelerate(on, model, entry.inputs(1, 20 * entry.hop), time_dim=entry.time_dim)
