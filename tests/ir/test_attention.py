"""Attention: each spelling is found for what it computes, and anything a little different is left to torch."""

import math
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, poison, seeded
from harness import CPU, INTERPRETER, REFERENCE
from torch import nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

pytestmark = no_warnings
C = 16


def angles_of(x, width):
    frequencies = 100.0 ** -(torch.arange(0, width, 2, device=x.device) / width)
    return torch.arange(x.shape[2], device=x.device)[:, None] * frequencies


def rotate_halves(x):
    angles = angles_of(x, x.shape[3]).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def rotate_neighbours(x):
    angles = angles_of(x, x.shape[3])
    pairs = torch.view_as_complex(x.unflatten(3, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3)


def rotate_some(x):
    return torch.cat([rotate_halves(x[..., :4]), x[..., 4:]], -1)


TABLE = angles_of(torch.empty(1, 1, 4096), 8).repeat(1, 2)


def rotate_from_table(x, table=TABLE):
    cos, sin = (each.to(x.device)[: x.shape[2]] for each in (table.cos(), table.sin()))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def in_chunks(q, k, v):
    chunks = torch.arange(q.shape[2], device=q.device) // 5
    return F.scaled_dot_product_attention(q, k, v, (chunks <= chunks[:, None]) & (chunks >= chunks[:, None] - 2))


def distances(q):
    rows = torch.arange(q.shape[2], device=q.device)
    return rows - rows[:, None]


def windowed(q, k, v, past=5, future=0):
    mask = (distances(q) >= -past) & (distances(q) <= future)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=k.shape[1] != q.shape[1])


def by_hand_with_alibi(q, k, v):
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    slopes = 0.5 ** torch.arange(1, q.shape[1] + 1, device=q.device)[:, None, None]
    scores = q @ k.mT * 0.2 + slopes * distances(q)
    return scores.masked_fill((distances(q) > 0) | (distances(q) < -6), -math.inf).softmax(-1) @ v


def skips_its_mask(q, k, v, short_scale=None):
    """As transformers does while the input is no longer than the window."""
    if q.shape[2] <= 40:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=short_scale)
    return windowed(q, k, v, past=39)


def mapped_mask(q, k, v, is_seen):
    """As transformers 4 makes it: by `vmap`, over a function that closes over a tensor for each item."""
    rows = torch.arange(q.shape[2], device=q.device)
    sequences = rows[None] * 0
    if q.shape[0] != sequences.shape[0]:
        sequences = sequences.expand(q.shape[0], -1)

    def function(item, query, key):
        return is_seen(query, key) & (sequences[item, query] == sequences[item, key])

    for axes in [(None, None, 0), (None, 0, None), (0, None, None)]:
        function = torch.vmap(function, axes)
    with TransformGetItemToIndex():
        mask = function(torch.arange(q.shape[0], device=q.device), rows, rows)
    return F.scaled_dot_product_attention(q, k, v, mask[:, None])


class Attending(nn.Module):
    def __init__(self, attend, rotate, heads, key_heads, width):
        super().__init__()
        self.attend, self.rotate, self.width, self.counts = attend, rotate, width, [heads, key_heads, key_heads]
        self.inputs, self.output = nn.Linear(C, sum(self.counts) * width), nn.Linear(heads * width, C)
        nn.init.normal_(self.inputs.weight, std=0.6)

    def forward(self, x):
        parts = self.inputs(x).split([count * self.width for count in self.counts], -1)
        q, k, v = (each.unflatten(2, (-1, self.width)).transpose(1, 2) for each in parts)
        return self.output(self.attend(self.rotate(q), self.rotate(k), v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, attend, rotate=lambda x: x, heads=4, key_heads=4, width=8):
        super().__init__()
        self.first, self.attention = nn.Conv1d(8, C, 3, padding=1), Attending(attend, rotate, heads, key_heads, width)

    def forward(self, x):
        return self.attention(self.first(x).tanh().mT).mT


def line_of(fast):
    (line,) = (each for each in fast.report().fused if ": attention " in each)
    return line.partition(": attention ")[2]


FOUND = {
    "4x8, 5 back and 0 ahead, rotary": partial(Model, windowed, rotate_halves, key_heads=2),
    "2x6, 3 back and 2 ahead, rotary": partial(Model, partial(windowed, past=3, future=2), rotate_neighbours, 2, 2, 6),
    "4x8, 6 back and 0 ahead, ALiBi": partial(Model, by_hand_with_alibi, key_heads=1),
    "3x5, all back and all ahead": partial(Model, F.scaled_dot_product_attention, heads=3, key_heads=3, width=5),
    "2x8, blocks of 5, 10 back and 0 ahead, rotary": partial(Model, in_chunks, rotate_from_table, 2, 2),
    "2x64, all back and 0 ahead, rotary": partial(
        Model, partial(F.scaled_dot_product_attention, is_causal=True), rotate_some, 2, 2, 64
    ),
}


@pytest.mark.parametrize("line", FOUND)
def test_it_runs_whole_ragged_and_streamed(on, line):
    model, (x,) = FOUND[line](), moved(on, torch.randn(2, 8, 45 if on == INTERPRETER else 150))
    fast, rows = accelerate(on, model, x[:1, :, :20], strict=True), x.shape[2]
    precision = fast.report().precision
    assert line_of(fast) == line
    assert ops_of(fast) == ["pointwise", "conv1d", "conv1d", "attention", "conv1d"]
    assert_agrees(fast, model, x)

    ragged = x.clone()
    ragged[1, :, 7:] = torch.nan
    poison(fast)
    audio, _ = fast(ragged, lengths=[rows, 7])
    assert_close(audio[:1], seeded(model, x[:1]), precision)
    assert_close(audio[1:, :, :7], seeded(model, x[1:, :, :7]), precision)

    if "all" in line:
        with pytest.raises(RuntimeError, match=r"attention .*: it attends to the whole (past|future)"):
            fast.stream()
    else:
        stream = fast.stream()
        pieces = [*map(stream.push, x.split([11, 1, 1, rows - 13], -1)), stream.flush()]
        assert_close(torch.cat(pieces, -1), seeded(model, x), precision)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("rotate", [rotate_halves, rotate_neighbours])
def test_a_single_head_of_keys_is_turned_too(heads, rotate):
    model = Model(windowed, rotate, heads, key_heads=1)
    fast = accelerate(REFERENCE, model, torch.randn(1, 8, 20), strict=True)
    assert line_of(fast) == f"{heads}x8, 5 back and 0 ahead, rotary"
    assert_agrees(fast, model, torch.randn(2, 8, 33))


@pytest.mark.parametrize("example", [20, 900])
def test_paths_that_compute_the_same_are_one(example):
    model = Model(skips_its_mask)
    fast = accelerate(REFERENCE, model, torch.randn(1, 8, example), strict=True)
    assert line_of(fast) == "4x8, 39 back and 0 ahead"
    for frames in (1, 40, 41, 100):
        assert_agrees(fast, model, torch.randn(2, 8, frames))


def test_a_mask_from_vmap_shows_its_window(on):
    """Which is wider than the masks that are read unless a constant hints at it."""
    on.or_skip(is_heavy=on.device == "cpu" and on != CPU)
    model = Model(partial(mapped_mask, is_seen=lambda query, key: (key <= query) & (key > query - 130)))
    fast = accelerate(on, model, torch.randn(1, 8, 20), strict=True)
    assert line_of(fast) == "4x8, 129 back and 0 ahead"
    for batch, frames in [(1, 1), (3, 300)]:
        assert_agrees(fast, model, torch.randn(batch, 8, frames, device=on.device))


def test_a_change_that_only_another_path_reads_is_followed():
    class Window(nn.Module):
        past = 39

        def forward(self, q, k, v):
            return windowed(q, k, v, self.past) if q.shape[2] > 40 else skips_its_mask(q, k, v)

    model, x = Model(Window()), torch.randn(1, 8, 100)
    fast = accelerate(REFERENCE, model, x[..., :20], strict=True)
    model.attention.attend.past = 50
    assert_close(fast(x), seeded(model, x), "fp32")


def for_one_item(q, k, v):
    return windowed(q, k, v, past=4 if q.shape[0] == 1 and q.shape[2] > 200 else 5)


def half_of_the_length(q, k, v, is_hidden=False):
    half = q.shape[2] // 2
    box = SimpleNamespace(half=half)
    return mapped_mask(q, k, v, (lambda i, j: j >= i - box.half) if is_hidden else (lambda i, j: j >= i - half))


def with_mask(mask_of):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask_of(distances(q)))


LEFT_TO_TORCH = {
    "another scale when short": partial(Model, partial(skips_its_mask, short_scale=0.36)),
    "another window for one long item": partial(Model, for_one_item),
    "a hole in the mask, far out": partial(Model, with_mask(lambda ahead: (ahead <= 0) & (ahead != -290))),
    "a mapped mask that closes over the length": partial(Model, half_of_the_length),
    "a mapped mask that has the length in an object": partial(Model, partial(half_of_the_length, is_hidden=True)),
    "the first key is always seen": partial(Model, with_mask(lambda ahead: (ahead.abs() < 4) | (ahead[:1] == 0))),
    "a bias that is not linear": partial(Model, with_mask(lambda ahead: -ahead.abs().float().sqrt())),
    "queries that are clamped": partial(Model, windowed, lambda x: x.clamp(-60, 60)),
    "queries that are squared": partial(Model, windowed, lambda x: x * x / 8),
    "positions that are not relative": partial(Model, lambda q, k, v: windowed(rotate_halves(q), k, v)),
    "queries that grow from a late row on": partial(
        Model, windowed, lambda x: x * (torch.arange(x.shape[2])[:, None] / 250).clamp(min=1)
    ),
    "scores that grow from a late row on": partial(
        Model, lambda q, k, v: (q @ k.mT / 3 * (torch.arange(q.shape[2])[:, None] / 250).clamp(min=1)).softmax(-1) @ v
    ),
    "a table that changes its rate, far out": partial(
        Model, windowed, partial(rotate_from_table, table=torch.cat([TABLE[:280], TABLE[280::2]]))
    ),
    "capped scores": partial(Model, lambda q, k, v: (50 * torch.tanh(q @ k.mT / 150)).softmax(-1) @ v),
    "only the latest keys": partial(
        Model, lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :, -280:], v[:, :, -280:])
    ),
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_what_is_a_little_different_stays_in_torch(name):
    model = LEFT_TO_TORCH[name]()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*% of the work stays in torch")
        fast = accelerate(REFERENCE, model, torch.randn(1, 8, 20))
    assert "attention" not in ops_of(fast)
    for batch, frames in [(1, 300), (2, 9)]:
        assert_agrees(fast, model, torch.randn(batch, 8, frames))


def test_a_fact_about_positions_that_fails_when_long_is_not_taken_for_granted():
    def rescaled(x):
        return rotate_halves(x) * (0.5 if torch.arange(x.shape[2]).max() > 250 else 1)

    model = Model(windowed, rescaled)
    with pytest.warns(UserWarning, match="% of the work stays in torch, the most of it in `attention`"):
        fast = accelerate(REFERENCE, model, torch.randn(1, 8, 20))
    assert_agrees(fast, model, torch.randn(1, 8, 300))
