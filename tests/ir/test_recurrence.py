"""LSTMs and GRUs, against torch's in float64."""

import copy

import pytest
import torch
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, poison, seeded
from harness import INTERPRETER, REFERENCE
from runtime.zoo_builds import streamed
from torch import nn

pytestmark = no_warnings


class Model(nn.Module):
    def __init__(self, layer, first_state=None, returns_state=False):
        super().__init__()
        self.first, self.layer = nn.Conv1d(8, layer.input_size, 3, padding=1), layer
        self.first_state, self.returns_state = first_state, returns_state
        for name, parameter in layer.named_parameters():
            nn.init.normal_(parameter, std=0.5 if "bias" in name else 1.5 / parameter.shape[1] ** 0.5)

    def forward(self, x):
        x = self.first(x).mT if self.layer.batch_first else self.first(x).permute(2, 0, 1)
        y, state = self.layer(x, self.first_state and self.first_state(x))
        y = y.mT if self.layer.batch_first else y.permute(1, 2, 0)
        return y + state[-1][:, :, None] if self.returns_state else y


LAYERS = {
    "two LSTM layers": (lambda: nn.LSTM(12, 16, 2), ["lstm", "lstm"]),
    "a GRU in both directions": (lambda: nn.GRU(8, 7, batch_first=True, bidirectional=True), ["gru", "gru"]),
    "a wide LSTM in both directions": (lambda: nn.LSTM(8, 70, bias=False, bidirectional=True), ["lstm", "lstm"]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_whole_and_ragged(on, name):
    if on == INTERPRETER and "wide" in name:
        pytest.skip("it takes the interpreter a minute")
    make, expected = LAYERS[name]
    model, rows = Model(make()), 6 if on == INTERPRETER else 40
    (x,) = moved(on, torch.randn(5, 8, rows))
    fast = accelerate(on, model, x[:1, :, :4], strict=True)
    exact, precision = copy.deepcopy(model).double().requires_grad_(False), fast.report().precision
    assert [op for op in ops_of(fast) if op in ("lstm", "gru")] == expected

    lengths, ragged = [rows, 1, 3, rows - 1, 2], x.clone()
    for item, length in zip(ragged, lengths, strict=True):
        item[:, length:] = torch.nan
    poison(fast)
    result, _ = fast(ragged, lengths=lengths)
    for got, item, length in zip(result, x, lengths, strict=True):
        assert_close(got[:, :length], exact(item[None, :, :length].double())[0].float(), precision)
        assert not got[:, length:].any()


@pytest.mark.parametrize("layer", [lambda: nn.LSTM(12, 16, 2), lambda: nn.GRU(8, 7)], ids=["lstm", "gru"])
def test_a_stream_carries_the_state(on, layer):
    model, (x,) = Model(layer()), moved(on, torch.randn(2, 8, 7))
    fast = accelerate(on, model, x[:1, :, :4], strict=True)
    assert_close(torch.cat(streamed(fast, x, (1, 2)), -1), seeded(model, x), fast.report().precision)


def test_a_layer_that_runs_backwards_cannot_stream():
    fast = accelerate(REFERENCE, Model(nn.GRU(8, 8, bidirectional=True)), torch.randn(1, 8, 9))
    with pytest.raises(RuntimeError, match="gru 8, reversed`: its state sums up the whole future"):
        fast.stream()


def test_nan_reaches_the_later_rows_of_its_own_item(on):
    model, (x,) = Model(nn.LSTM(8, 8)), moved(on, torch.randn(2, 8, 6))
    fast = accelerate(on, model, x[:1, :, :4], strict=True)
    x[0, 2, 4] = torch.nan
    assert fast(x).isnan().any(1).tolist() == [[False] * 3 + [True] * 3, [False] * 6]


LEFT_TO_TORCH = {
    "a first state": lambda: Model(nn.GRU(8, 8), first_state=lambda x: x.new_ones(1, x.shape[1], 8)),
    "a first state from the input": lambda: Model(nn.GRU(8, 8), first_state=lambda x: x.mean(0, keepdim=True)),
    "a projection": lambda: Model(nn.LSTM(8, 12, proj_size=4)),
    "the final state": lambda: Model(nn.GRU(8, 8), returns_state=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_what_has_no_kernel_stays_in_torch(name):
    model = LEFT_TO_TORCH[name]()
    with pytest.warns(UserWarning, match="% of the work stays in torch, the most of it in `layer`"):
        fast = accelerate(REFERENCE, model, torch.randn(1, 8, 20))
    assert any(line.startswith(("layer: gru", "layer: lstm")) for line in fast.report().in_torch)
    assert_agrees(fast, model, torch.randn(2, 8, 31))
