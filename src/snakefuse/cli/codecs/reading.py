"""Reads an audio file with FFmpeg, twice: once for its length and its peak, and once for its samples."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from torch import Tensor

from snakefuse.cli.codecs.audio import Audio
from snakefuse.cli.codecs.resampling import as_blocks

_LOUDEST = 2.0  # lossy formats overshoot 1 a little; a float file far above it is on another scale
_MOST_CHANNELS = 64  # that FFmpeg's resampler takes
# FFmpeg may open the one file that it is given: no URL, and none of the formats that list other files.
_PLAYLISTS = {"concat", "dash", "hls", "imf", "sdp"}
_ONLY_THIS_FILE = {"protocol_whitelist": "file", "format_whitelist": ",".join(av.formats_available - _PLAYLISTS)}
# From version 19 on, PyAV takes any tags, and has no such option.
_TAGS_IN_ANY_ENCODING: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


@contextmanager
def read(path: Path) -> Iterator[Audio]:
    """What FFmpeg plays of the file. If that is nothing, a ValueError says why, before any block is taken."""
    with ExitStack() as stack:
        file = path
        with _naming(path), path.open("rb") as content:
            if not content.peek(1):
                raise ValueError("it is empty")
            if not content.seekable():  # a pipe can be read only once
                file = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
                with file.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
        yield _measured(file, path)


def _measured(file: Path, name: Path) -> Audio:
    """The audio keeps the layout and the rate that it starts with."""
    length, not_finite, peak = 0, 0, 0.0
    faults: list[str] = []
    with _naming(name), _opened(file) as container, _logged_errors() as log:
        track = _default_track(container)
        frames = _decoded(container, track, faults)
        first = next(frames, None)
        if first is None:
            raise ValueError(f"FFmpeg can decode none of it ({faults[0]})" if faults else "it holds no samples")
        layout, channels, rate = first.layout.name, first.layout.nb_channels, first.sample_rate
        if channels > _MOST_CHANNELS:
            raise ValueError(f"it has {channels} channels, and FFmpeg converts at most {_MOST_CHANNELS}")
        for block in as_blocks(chain([first], frames), layout, rate):
            length += block.shape[-1]
            not_finite += int((~block.isfinite()).sum())
            peak = max(peak, float(_finite(block).abs().max()))
        if not_finite == length * channels:
            raise ValueError("every sample is NaN or infinite")
        # From a lossy decoder such a peak is a glitch, and says nothing of the file's scale.
        scale = peak if peak > _LOUDEST and track.codec_context.codec.lossless else 1
        about_the_audio = (container.format.name, track.codec_context.name)
        faults[:0] = [message.strip() for _, source, message in log if source in about_the_audio]

    if faults:
        warnings.warn(f"FFmpeg reads {length / rate:.2f} s of {name}, and reports: {faults[0]}", stacklevel=1)
    if not_finite:
        warnings.warn(f"{name} has {not_finite:,} NaN or infinite sample(s), which are read as silence", stacklevel=1)
    if scale > 1:
        warnings.warn(f"{name} peaks at {peak:.3g}, so it is scaled down to 1", stacklevel=1)

    def blocks(left: int) -> Iterator[Tensor]:
        with _naming(name), _opened(file) as again:
            for block in as_blocks(_decoded(again, _default_track(again), []), layout, rate):
                left -= block.shape[-1]
                if left < 0:
                    break
                yield (_finite(block) / scale).clamp(-_LOUDEST, _LOUDEST)
            if left:
                raise ValueError("it changed while it was being read")

    return Audio(blocks(length), channels, length, rate, layout)


def _default_track(container: InputContainer) -> av.AudioStream:
    """The audio track that is marked as the default, or else the first."""
    if not container.streams.audio:
        raise ValueError("it has no audio track")
    tracks = [track for track in container.streams.audio if track.codec_context is not None]
    if not tracks:
        raise ValueError("FFmpeg has no decoder for its audio")
    return max(tracks, key=lambda track: av.stream.Disposition.default in track.disposition)


def _decoded(container: InputContainer, track: av.AudioStream, faults: list[str]) -> Iterator[av.AudioFrame]:
    """As FFmpeg's own tools do, it goes on past a packet that cannot be decoded. Each error is added to `faults`."""
    try:
        for packet in container.demux(track):
            try:
                yield from packet.decode()
            except av.FFmpegError as error:
                faults.append(str(error.strerror))
    except av.FFmpegError as error:  # no more packets can be had
        faults.append(str(error.strerror))


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg's errors as (level, source, message). Of some damage, such as a bad checksum, it tells only its log."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture() as log:
            yield log
    finally:
        av.logging.set_level(level)


def _opened(file: Path) -> InputContainer:
    try:
        # Without "file:", FFmpeg takes whatever precedes a colon for a protocol.
        container: InputContainer = av.open(f"file:{file}", container_options=_ONLY_THIS_FILE, **_TAGS_IN_ANY_ENCODING)
        return container
    except av.ArgumentError as error:
        raise ValueError(f"it is damaged, or is a playlist, which is not followed ({error.strerror})") from None
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or is not audio that FFmpeg knows ({error.strerror})") from None


def _finite(block: Tensor) -> Tensor:
    """One NaN would spread through the resampler and the model."""
    return block.nan_to_num(0.0, 0.0, 0.0)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
