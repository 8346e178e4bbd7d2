"""Other people's whole codecs, from codes, through their public `decode`, with nothing left in torch."""

import pytest
import torch
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, seeded
from harness import CPU, GPU_BACKENDS
from whole_codecs import CODECS
from zoo import peer, randomise

import snakefuse as sf

pytestmark = no_warnings
ATTENTION_LAYERS = {"dac": 0, "mimi": 1, "xcodec2": 1}


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), *GPU_BACKENDS])
@pytest.mark.parametrize("name", ATTENTION_LAYERS)
def test_from_codes(name, target):
    on, codec = target.or_skip(), CODECS[name]
    model, (codes,) = codec.build(), moved(on, codec.codes(2, 21))
    fast = accelerate(on, model, codec.codes(1, 12), strict=True)
    precision = fast.report().precision
    assert ops_of(fast).count("attention") == ATTENTION_LAYERS[name]
    assert_agrees(fast, model, codes)
    assert_agrees(fast, model, codes[:1, :, :2])

    audio, counts = fast(codes, lengths=[21, 4])
    assert_close(audio[1:, ..., : counts[1]], seeded(model, codes[1:, :, :4]), precision)
    if name == "mimi":
        stream = fast.stream()
        pieces = [*map(stream.push, codes.split([14, 1, 1, 5], -1)), stream.flush()]
        assert_close(torch.cat(pieces, -1), seeded(model, codes), precision)


def small_snac():
    codec = peer("snac").SNAC(
        encoder_dim=4, encoder_rates=[2, 4], decoder_dim=32, decoder_rates=[4, 2], attn_window_size=None,
        codebook_size=64, vq_strides=[4, 2, 1], noise=False,
    )  # fmt: skip
    return randomise(codec.eval())


def snac_codes(batch, frames):
    return [torch.randint(64, (batch, frames * rate)) for rate in (1, 2, 4)]


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), GPU_BACKENDS[0]])
def test_codes_at_three_rates_in_a_list(target):
    on, codec = target.or_skip(), small_snac()
    example, codes = ([*moved(on, snac_codes(*size))] for size in [(1, 12), (2, 19)])
    fast = sf.accelerate(codec.to(on.device).decode, (example,), backend=on.backend, strict=True)
    precision = fast.report().precision
    assert [each.backend for each in fast.report().launches if each.op == "lookup"] == [
        on.backend.replace("hopper", "triton")
    ] * 3
    assert_agrees(fast, codec.decode, codes)
    assert torch.equal(fast(codes=codes), fast(codes))

    audio, counts = fast(codes, lengths=[19, 5])
    alone = [each[1:, : 5 * rate] for each, rate in zip(codes, (1, 2, 4), strict=True)]
    assert_close(audio[1:, :, : counts[1]], seeded(codec.decode, alone), precision)

    stream, chunks = (
        fast.stream(),
        zip(*(each.split(4 * rate, 1) for each, rate in zip(codes, (1, 2, 4), strict=True)), strict=True),
    )
    pieces = [*(stream.push(list(chunk)) for chunk in chunks), stream.flush()]
    assert_close(torch.cat(pieces, -1), seeded(codec.decode, codes), precision)
    with pytest.raises(ValueError, match=r"argument 0 must be like the example's, \[_, _, _\], got \[_, _\]"):
        fast(codes[:2])
