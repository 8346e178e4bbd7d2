"""A comparison with one of these models means something only if its output is a signal that follows its input."""

import pytest
import torch
from zoo import ZOO


@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_each_model_gives_a_signal(name):
    entry = ZOO[name]
    model = entry.build()
    inputs, others = (entry.inputs(2, 11 * entry.hop, seed=seed) for seed in (0, 1))
    before = torch.get_rng_state()
    output = model(*inputs)
    assert entry.draws_noise == (not torch.equal(torch.get_rng_state(), before))
    assert 0.05 < output.std(-1).mean() < 0.5
    assert (output.abs() > 0.98).float().mean() < 0.01  # where tanh or a clamp would hide an error

    torch.set_rng_state(before)
    assert (model(*others) - output).std() > 0.05
