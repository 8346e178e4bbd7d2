"""Converts between tensors and FFmpeg's frames, and between sample rates with FFmpeg's resampler."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby

import av
import torch
from av.filter import Graph
from torch import Tensor

from snakefuse.cli.codecs.audio import Audio, cropped, regrouped
from snakefuse.geometry import ceil_div

_BLOCK = 1 << 14  # samples in a frame
_TAPS = 256  # counted at the lower of the two rates
# Flat to 93% of the lower Nyquist frequency, with aliases 130 dB down. FFmpeg's default lets them through at -12 dB.
_FILTER = {"filter_size": str(_TAPS), "kaiser_beta": "14", "cutoff": "0.965"}


def resample(audio: Audio, rate: int) -> Audio:
    """The duration is kept to the nearest sample, and at least one is."""
    if rate == audio.rate:
        return audio
    length = max(1, round(audio.seconds * rate))
    # FFmpeg gives nothing for audio that is shorter than its filter.
    silence = torch.zeros(audio.channels, 2 * _TAPS * ceil_div(audio.rate, rate))
    layout = f"{audio.channels} channels"
    frames = as_frames(chain(audio.blocks, [silence]), layout, audio.rate)
    return replace(audio, blocks=cropped(as_blocks(frames, layout, rate), length), length=length, rate=rate)


def as_frames(blocks: Iterable[Tensor], layout: str, rate: int) -> Iterator[av.AudioFrame]:
    """Blocks of (channels, samples) as consecutive frames of interleaved float32."""
    position = 0
    for block in regrouped(blocks, _BLOCK):
        frame = av.AudioFrame.from_ndarray(block.T.contiguous().view(1, -1).numpy(), "flt", layout)
        frame.sample_rate, frame.pts = rate, position
        position += frame.samples
        yield frame


def as_blocks(frames: Iterable[av.AudioFrame], layout: str, rate: int) -> Iterator[Tensor]:
    """Frames of any format as float32 blocks of (channels, samples), in this layout and at this rate."""
    # A broadcast, or files joined end to end, can change format midway. A resampler takes only one.
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        first = next(run)
        graph = _converter(first, layout, rate)
        for frame in chain([first], run, [None]):  # None flushes it
            graph.push(frame)
            with suppress(av.BlockingIOError, av.EOFError):  # it has no more for now, or no more at all
                while isinstance(converted := graph.pull(), av.AudioFrame):
                    yield torch.from_numpy(converted.to_ndarray()).view(converted.samples, -1).T


def _converter(like: av.AudioFrame, layout: str, rate: int) -> Graph:
    """A graph of FFmpeg's filters. PyAV's own resampler takes options only from version 18, which needs Python 3.11."""
    graph = Graph()
    source = {"sample_fmt": like.format.name, "channel_layout": like.layout.name, "sample_rate": str(like.sample_rate)}
    graph.link_nodes(
        graph.add("abuffer", None, **source),
        graph.add("aresample", None, **_FILTER),
        graph.add("aformat", sample_fmts="flt", channel_layouts=layout, sample_rates=str(rate)),
        graph.add("abuffersink"),
    ).configure()
    graph.set_audio_frame_size(_BLOCK)
    return graph
