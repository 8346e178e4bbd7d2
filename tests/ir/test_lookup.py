"""Code lookup, in the ways that quantisers spell it."""

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, poison, seeded
from harness import CPU, GPU_BACKENDS, REFERENCE
from torch import nn

import snakefuse as sf

pytestmark = no_warnings
BOOKS, SIZE, WIDTH = 3, 20, 12


class Quantiser(nn.Module):
    def __init__(self, decode):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(SIZE, WIDTH) for _ in range(BOOKS))
        self.projections = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 1) for _ in range(BOOKS))
        self.shared, self.last = nn.Embedding(BOOKS * SIZE, WIDTH), nn.Conv1d(WIDTH, 8, 3, padding=1)
        self.register_buffer("offsets", torch.arange(BOOKS).view(1, -1, 1) * SIZE)
        self.decode = decode

    def forward(self, codes):
        return self.last(self.decode(self, codes))


def summed(m, codes):
    return sum(table(each) for table, each in zip(m.tables, codes.transpose(0, 1), strict=True)).mT


def projected(m, codes):
    return sum(m.projections[book](m.tables[book](codes[:, book]).mT) for book in range(codes.shape[1]))


def offset_and_averaged(m, codes):
    return m.shared(codes + m.offsets).mean(1).mT


def indexed_and_stacked(m, codes):
    return torch.stack([m.tables[book].weight[codes.select(1, book)] for book in range(BOOKS)]).sum(0).mT


def some_books(m, codes):
    return F.embedding(codes[:, 1:].long(), m.tables[0].weight).sum(dim=1).transpose(1, 2)


def codes_of(batch, frames, dtype=torch.int64):
    return torch.randint(SIZE, (batch, BOOKS, frames), dtype=dtype)


@pytest.mark.parametrize("decode", [summed, projected, offset_and_averaged, indexed_and_stacked, some_books])
def test_each_spelling_is_one_lookup(decode):
    model = Quantiser(decode)
    fast = accelerate(REFERENCE, model, codes_of(1, 20, torch.int32), strict=True)
    assert ops_of(fast).count("lookup") == 1
    assert ops_of(fast).count("conv1d") == 1 + (decode is projected)
    assert_agrees(fast, model, codes_of(3, 7, torch.int32))


def test_it_runs_whole_ragged_and_streamed(on):
    model, (codes,) = Quantiser(projected), moved(on, codes_of(2, 37))
    fast = accelerate(on, model, codes, strict=True)
    precision = fast.report().precision
    assert_agrees(fast, model, codes[:1, :, :21])

    padded = codes.clone()
    padded[1, :, 5:] = -100
    poison(fast)
    assert_close(fast(padded, lengths=[37, 5])[0][1:, :, :5], seeded(model, codes[1:, :, :5]), precision)

    stream = fast.stream()
    assert_close(
        torch.cat([*map(stream.push, codes.split(13, -1)), stream.flush()], -1), seeded(model, codes), precision
    )


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), GPU_BACKENDS[0]])
def test_a_code_out_of_range_is_named(target):
    on, model = target.or_skip(), Quantiser(summed)
    (codes,) = moved(on, codes_of(2, 30))
    fast = accelerate(on, model, codes)
    stream = fast.stream()
    first = stream.push(codes[..., :9])
    for stray in (SIZE, -1, 2**24 + 1, 2**62):
        wrong = codes.clone()
        wrong[1, 2, 11] = stray
        message = rf"argument 0 has the code {stray} at \(1, 2, 11\), but its codebook takes only 0 to 19"
        for call in (fast, stream.push, lambda each: fast(each, lengths=[30, 12])):
            with pytest.raises(ValueError, match=message):
                call(wrong)
    assert_agrees(fast, model, codes)
    audio = torch.cat([first, stream.push(codes[..., 9:]), stream.flush()], -1)
    assert_close(audio, seeded(model, codes), fast.report().precision)


def test_the_range_is_the_originals():
    """An index counts from the table's end, and an offset lets a code reach into the next book."""
    for decode, allowed, refused in [
        (indexed_and_stacked, -SIZE, -SIZE - 1),
        (offset_and_averaged, 2 * SIZE - 1, 2 * SIZE),
    ]:
        model, codes = Quantiser(decode), codes_of(1, 20)
        fast = accelerate(REFERENCE, model, codes, strict=True)
        codes[0, 1, 3] = allowed
        assert_agrees(fast, model, codes)
        codes[0, 1, 3] = refused
        for each in (model, fast):
            with pytest.raises(IndexError if each is model else ValueError, match=r"out of|has the code"):
                each(codes)


@pytest.mark.parametrize(
    "code", [lambda codes: codes[:, 0] * codes[:, 1] % SIZE, lambda codes: (codes[:, 0] + codes[:, 1]) % SIZE]
)
def test_a_code_that_is_computed_from_several_stays_in_torch(code):
    model = Quantiser(lambda m, codes: m.tables[0](code(codes)).mT)
    fast = accelerate(REFERENCE, model, codes_of(1, 20))
    assert "lookup" not in ops_of(fast)
    assert_agrees(fast, model, codes_of(2, 9) + 2**30 + 1)


def test_codes_that_are_returned_keep_every_bit():
    model = Quantiser(summed)
    fast = sf.accelerate(
        lambda codes: (model(codes[:, :BOOKS]), codes[:, BOOKS:] + 1), torch.ones(1, BOOKS + 2, 20).long()
    )
    codes = torch.cat([codes_of(1, 9), torch.full((1, 2, 9), 2**40)], 1)
    assert fast(codes)[1].unique().tolist() == [2**40 + 1]


def test_a_speakers_number_is_looked_up_once(on):
    class Voiced(nn.Module):
        def __init__(self):
            super().__init__()
            self.speakers, self.conv = nn.Embedding(5, 16), nn.Conv1d(16, 8, 3)

        def forward(self, x, speaker):
            return self.conv(x + self.speakers(speaker)[..., None])

    model, args = Voiced(), moved(on, (torch.randn(3, 16, 20), torch.tensor([4, 0, 2])))
    assert_agrees(accelerate(on, model, args, time_dim=(-1, None), strict=True), model, *args)


LEVELS = torch.tensor([8, 5, 5, 6])
BASIS = torch.tensor([1, 8, 40, 200])


class Computed(nn.Module):
    """`features` takes the codes, (batch, time), and a table with 100 rows."""

    def __init__(self, features):
        super().__init__()
        self.features, self.table, self.conv = features, nn.Embedding(100, 4), nn.Conv1d(4, 8, 3)

    def forward(self, codes):
        return self.conv(self.features(codes, self.table).mT)


def digits(codes, table):
    levels, basis = LEVELS.to(codes.device), BASIS.to(codes.device)
    return (codes[..., None] // basis % levels - levels // 2) / (levels // 2)


def test_a_scalar_quantisers_digits_are_exact(on):
    model, (codes,) = Computed(digits), moved(on, torch.arange(-100, 1300).view(2, -1))
    codes[1] += 2**20 - 1300
    assert_agrees(accelerate(on, model, codes[:1, :20], strict=True), model, codes)


def test_an_integer_too_large_for_fp32_goes_to_the_original():
    model, codes = Computed(digits), torch.arange(2**24, 2**24 + 30)[None]
    with pytest.warns(UserWarning, match="kernels compute only with -1048576 to 1048576"):
        assert torch.equal(accelerate(REFERENCE, model, codes % 999, strict=True)(codes), seeded(model, codes))
    assert_agrees(accelerate(REFERENCE, model, codes), model, codes)


# Each with the least and the greatest code that it takes.
ARITHMETIC = {
    "an offset taken off": (lambda codes, table: table(codes - 128266), 128266, 128365),
    "two books in one code": (lambda codes, table: table(codes // 100) + table(codes % 100), 0, 9999),
    "padding clamped": (lambda codes, table: table(codes.clamp(min=0)), -500, 99),
    "bits": (lambda codes, table: table(codes >> 2) * ((codes[..., None] & 2 ** torch.arange(4)) != 0), 0, 399),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_before_a_table(name):
    features, least, most = ARITHMETIC[name]
    model, codes = Computed(features), torch.linspace(least, most, 90).round().long().view(2, -1)
    fast = accelerate(REFERENCE, model, codes[:1, :20], strict=True)
    assert_agrees(fast, model, codes)
    codes[1, 7] = most + 1
    with pytest.raises(ValueError, match=rf"the code {most + 1} at \(1, 7\), but its codebook takes only .* to {most}"):
        fast(codes)
