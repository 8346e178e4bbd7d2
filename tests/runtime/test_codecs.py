"""Other people's whole codecs, from codes, through their public `decode`, with nothing left in torch."""

import pytest
import torch
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, ops_of, seeded
from harness import CPU, GPU_BACKENDS
from whole_codecs import CODECS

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
