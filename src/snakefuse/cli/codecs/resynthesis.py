"""Takes audio through a codec: block by block where that is exact, and otherwise in one piece."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from snakefuse.cli.codecs.audio import Audio, cropped, regrouped
from snakefuse.cli.codecs.codec import Codec, Stream
from snakefuse.geometry import ceil_div
from snakefuse.ir.operator import UnstreamableError
from snakefuse.runtime.accelerated import Accelerated

BLOCK_SAMPLES = 1 << 18  # of all groups of channels together: six seconds of mono at 44.1 kHz


def resynthesised(audio: Audio, codec: Codec, decoder: Accelerated) -> Audio:
    """The work is done as the result's blocks are taken."""
    samples = BLOCK_SAMPLES // ceil_div(audio.channels, codec.channels)
    if codec.may_stream and audio.length > samples:  # one block is not worth building the encoder for
        frames = ceil_div(samples, codec.hop * codec.frame_multiple) * codec.frame_multiple
        with suppress(UnstreamableError):
            decoding, encoding = decoder.stream(), codec.encoder_stream()
            return replace(audio, blocks=_in_blocks(audio, codec, encoding, decoding, frames))
    return replace(audio, blocks=_in_one_piece(audio, codec, decoder))


def _in_one_piece(audio: Audio, codec: Codec, decoder: Accelerated) -> Iterator[Tensor]:
    yield codec.resynthesise(audio.whole(), decoder)


def _in_blocks(audio: Audio, codec: Codec, encoding: Stream, decoding: Stream, frames: int) -> Iterator[Tensor]:
    silence = torch.zeros(audio.channels, codec.padded_length(audio.length + codec.hop) - audio.length)
    samples = regrouped(chain(audio.blocks, [silence]), frames * codec.hop)
    features = _through(encoding, (codec.grouped(block).to(codec.device) for block in samples))
    results = _through(decoding, map(codec.quantise, regrouped(features, frames)))
    return (codec.ungrouped(block, audio.channels).cpu() for block in cropped(results, audio.length))


def _through(stream: Stream, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    yield from map(stream.push, chunks)
    yield stream.flush()
