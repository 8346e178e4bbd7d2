import os
from functools import partial
from itertools import accumulate

import pytest
import torch
from engines import no_warnings, snr

import snakefuse as sf
from snakefuse.cli.demo import eager
from snakefuse.cli.demo.fetch import fetch
from snakefuse.cli.demo.voice import VoiceError


@pytest.mark.network
@no_warnings
def test_piper_in_uneven_chunks_equals_its_full_decode():
    try:
        voice = fetch("piper")
    except VoiceError as error:
        (pytest.fail if "CI" in os.environ else pytest.skip)(str(error))
    vocoder, latents = partial(eager.piper, voice.weights), voice.inputs["latents"]
    fast = sf.accelerate(vocoder, latents[..., :32], precision="fp32", strict=True)
    stream, ends = fast.stream(), [*accumulate([1, 0, 7, 2, 19, 1, 4, 33] * 2)]
    assert ends[-1] < latents.shape[-1]
    pieces = [*map(stream.push, latents.tensor_split(ends, -1)), stream.flush()]
    assert pieces[-1].shape[-1] <= stream.lookahead * 256  # the rest came out on the way

    streamed = torch.cat(pieces, -1)
    for full in (vocoder(latents), fast(latents)):
        assert streamed.shape == full.shape
        assert snr(streamed, full) >= 100
        assert (streamed - full).abs().max() < 1e-4 * full.abs().max()
