"""The search for the nearest code."""

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_close, moved, no_warnings, ops_of, poison, seeded
from harness import CPU, REFERENCE
from runtime.networks import Layer
from torch import nn

pytestmark = no_warnings


@pytest.mark.parametrize("channels", [3, 301])
def test_the_first_of_equals_wins_and_nan_wins_over_numbers(audio, channels):
    x = torch.randint(-9, 3, (2, channels, 70)).float()
    x[0, :, 3], x[0, :, 4], x[0, -1, 5], x[0, -2:, 6], x[0, :, 7] = -torch.inf, -1, torch.inf, torch.nan, 0
    x[0, 0, 7] = -0.0
    (x,) = moved(audio, x)
    fast = accelerate(audio, Layer(lambda x: x.argmax(1)), x[1:], strict=True)
    assert ops_of(fast) == ["argmax"]
    poison(fast)
    codes, _ = fast(x, lengths=[70, 9])
    assert codes.dtype == torch.int64
    assert torch.equal(codes[0], x[0].argmax(0))
    assert torch.equal(codes[1], F.pad(x[1, :, :9].argmax(0), (0, 61)))


def by_distance(rows, table):
    return torch.cdist(rows[None], table[None])[0].argmin(-1)


def by_expansion(rows, table):
    return (-(rows.pow(2).sum(1, keepdim=True) - 2 * rows @ table.T + table.pow(2).sum(1))).max(dim=-1).indices


def by_angle(rows, table):
    return (1 - F.normalize(rows) @ F.normalize(table).T).min(1)[1]


class Quantiser(nn.Module):
    def __init__(self, search):
        super().__init__()
        self.search, self.encoder = search, nn.Conv1d(2, 6, 5, 2)
        self.tables = nn.Parameter(torch.randn(3, 50, 6) * 0.5, requires_grad=False)

    def forward(self, x):
        residual, codes, loss = self.encoder(x).mT, [], 0
        for table in self.tables:
            codes.append(self.search(residual.reshape(-1, 6), table).view(residual.shape[:2]))
            loss = loss + 0.25 * F.mse_loss(F.embedding(codes[-1], table), residual)
            residual = residual - F.embedding(codes[-1], table)
        return torch.stack(codes, 1), loss * torch.ones(x.shape[0])


@pytest.mark.parametrize("search", [by_distance, by_expansion, by_angle])
def test_a_residual_quantiser_with_its_loss(search):
    model, x = Quantiser(search), torch.randn(3, 2, 90)
    fast = accelerate(REFERENCE, model, x[:1, :, :60], strict=True)
    (codes, loss), (expected, expected_loss) = fast(x), seeded(model, x)
    assert expected.unique().numel() > 20
    assert torch.equal(codes, expected)
    assert_close(loss, expected_loss, "fp32")

    (codes, loss), counts = fast(x, lengths=[90, 31, 90])
    expected, expected_loss = seeded(model, x[1:2, :, :31])
    assert torch.equal(codes[1:2, :, : counts[1]], expected)
    assert_close(loss[1:2], expected_loss, "fp32")


def test_the_codes_are_the_same_at_any_precision():
    model, x = Quantiser(by_distance), torch.randn(2, 2, 4000)
    fast = accelerate(CPU, model, x[:1, :, :60], precision="bf16", strict=True)
    assert (fast(x)[0] != seeded(model, x)[0]).sum() <= 3  # one tie


def test_a_tie_in_the_example_fails_no_check():
    """The two products round otherwise, and the example's later rows lie just between two codes."""
    table = torch.randn(40, 6)

    def nearest(x):
        return by_expansion(x.mT.flatten(0, 1), table).view(x.shape[0], -1)

    example, (first, second) = torch.randn(1, 6, 400), torch.triu_indices(40, 40, 1)[:, torch.pdist(table).argmin()]
    example[0, :, 200:] = ((table[first] + table[second]) / 2)[:, None] + 1e-7 * torch.randn(6, 200)
    fast = accelerate(CPU, Layer(nearest), example, strict=True)
    found, expected = fast(example)[0], nearest(example)[0]
    assert torch.equal(found[:200], expected[:200])
    assert set(found[200:].tolist()) <= {int(first), int(second)}
    assert not torch.equal(found, expected)
