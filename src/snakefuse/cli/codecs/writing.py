"""Writes an audio file with FFmpeg, block by block."""

import io
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
import torch

from snakefuse.cli.codecs.audio import Audio
from snakefuse.cli.codecs.resampling import as_frames, resample


class Format(NamedTuple):
    """FFmpeg's names for the parts of a file format."""

    container: str
    encoder: str
    sample_format: str
    bit_rate: int = 0  # for each channel, if it is lossy


FORMATS = {
    ".wav": Format("wav", "pcm_s16le", "s16"),
    ".flac": Format("flac", "flac", "s16"),
    ".ogg": Format("ogg", "libopus", "flt", 80_000),  # PyAV comes without libvorbis
    ".mp3": Format("mp3", "libmp3lame", "fltp", 80_000),
}
_MOST_WAV_BYTES = 2**32 - 1024  # its header counts them in 32 bits
# The surround layouts that Opus can name. Up to 5.1, it does not tell a side pair from a back pair.
_OPUS_LAYOUTS = {name: name for name in ("3.0", "quad", "5.0", "5.1", "6.1", "7.1")}
_OPUS_LAYOUTS |= {f"{name}(side)": name for name in ("quad", "5.0", "5.1")}


def check_format(audio: Audio, suffix: str) -> None:
    """Refuse a format that cannot hold this audio. It takes none of the blocks."""
    form = FORMATS[suffix.lower()]
    try:
        _encode(io.BytesIO(), replace(audio, blocks=[torch.zeros(audio.channels, 1)], length=1), form)
    except av.FFmpegError:
        raise ValueError(
            f"{form.container.upper()} cannot hold {audio.channels} channel(s) at {audio.rate} Hz: write a .wav"
        ) from None


def write(path: Path, audio: Audio, suffix: str) -> int:
    """In one of `FORMATS`, clipped to ±1. Returns the file's sample rate. A failure to write is an OSError."""
    try:
        return _encode(f"file:{path}", audio, FORMATS[suffix.lower()])
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from None


def _encode(target: str | IO[bytes], audio: Audio, form: Format) -> int:
    audio = resample(audio, _rate_for(form, audio.rate))
    layout, encoder_options = _layout_for(form, audio)
    options = {"fflags": "+bitexact"}  # the same audio gives the same bytes
    if form.container == "wav" and 2 * audio.channels * audio.length > _MOST_WAV_BYTES:
        options["rf64"] = "always"

    with av.open(target, "w", form.container, container_options=options) as container:
        track = container.add_stream(form.encoder, audio.rate, encoder_options)
        assert isinstance(track, av.AudioStream)
        codec = track.codec_context
        codec.layout, codec.format, codec.bit_rate = layout, form.sample_format, form.bit_rate * audio.channels
        frames = as_frames((block.clamp(-1, 1) for block in audio.blocks), layout, audio.rate)
        for number, packet in enumerate(chain.from_iterable(map(track.encode, chain(frames, [None])))):
            if number == 0 and form.container == "mp3":
                _mark_whole_delay(packet)
            container.mux(packet)
    return audio.rate


def _mark_whole_delay(first: "av.Packet[Any]") -> None:
    """FFmpeg 9 spreads the encoder's delay over several packets, but writes only the first's into an MP3's header."""
    skip = first.get_sidedata("skip_samples")
    skip.update((-(first.pts or 0)).to_bytes(4, "little") + bytes(skip)[4:])
    first.set_sidedata(skip)


def _rate_for(form: Format, rate: int) -> int:
    """Opus and MP3 have only a few rates. The lowest that loses nothing is taken, or else the highest."""
    rates = av.Codec(form.encoder, "w").audio_rates or [rate]
    return min((each for each in rates if each >= rate), default=max(rates))


def _layout_for(form: Format, audio: Audio) -> tuple[str, dict[str, str]]:
    """The speakers to name in the file, and the encoder's options for them. The channels keep their order."""
    if audio.channels <= 2:
        return ("mono" if audio.channels == 1 else "stereo"), {}
    unnamed = f"{audio.channels} channels"
    if form.encoder != "libopus":
        return audio.layout or unnamed, {}
    # Family 1 is surround, and 255 is unnamed channels. Left to choose, FFmpeg scrambles 5.0 and 6.1.
    if audio.layout in _OPUS_LAYOUTS:
        return _OPUS_LAYOUTS[audio.layout], {"mapping_family": "1"}
    return unnamed, {"mapping_family": "255"}
