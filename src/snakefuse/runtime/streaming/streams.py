"""What `stream()` and `streams()` return, and long inputs in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.ir.length import Size
from snakefuse.runtime.calling import checked_arguments, plain_torch
from snakefuse.runtime.streaming.streamer import Streamer, StreamState

Flatten: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]  # see Nesting


class Source(Protocol):
    """A capture of the model."""

    @property
    def streamer(self) -> Streamer: ...

    @property
    def wide(self) -> "Source": ...

    def decode_short_stream(self, args: Sequence[Any]) -> Tensor: ...


class _Open(NamedTuple):
    """A stream, with the capture that it began on."""

    source: Source
    state: StreamState


class Streams:
    """Independent streams, each under a key of the caller's, that advance in one batched step.

    A push works on copies of the streams' states, and puts them in place as its last act. So an error or an interrupt
    leaves every stream as it was.
    """

    def __init__(self, current: Callable[[], Source], flatten: Flatten) -> None:
        """`current` gives the capture for a stream that begins now."""
        self._current, self._latest, self._flatten = current, current(), flatten
        self._latest.streamer  # noqa: B018 - which raises if the model cannot stream
        self._open: dict[Hashable, _Open] = {}

    @property
    def lookahead(self) -> int:
        """The frames by which the output lags, rounded up."""
        return self._latest.streamer.lookahead

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._open

    def push(self, chunks: Mapping[Any, Any]) -> dict[Any, Tensor]:
        """For each key, the audio that its chunk determines. A new key starts a stream, and one left out waits.

        A chunk is the model's argument, or a tuple of them, with any number of frames. If one is wrong, none is taken.
        """
        if not isinstance(chunks, Mapping):
            raise TypeError(f"chunks must map each stream's key to its chunk, got {type(chunks).__name__}")
        if is_capturing(self._latest.streamer.arguments.device):
            raise RuntimeError("a stream keeps count on the host, so a CUDA graph cannot hold a push")
        if not self._open.keys() >= chunks.keys():
            self._latest = self._current()
        streams: dict[Hashable, _Open] = {}
        checked: dict[Hashable, tuple[Sequence[Any], Size]] = {}
        for key, chunk in chunks.items():
            source, state = self._open.get(key) or (self._latest, None)
            args = self._flatten(chunk if isinstance(chunk, tuple) else (chunk,))
            _, size = checked[key] = _checked(source.streamer, state, args)
            streams[key] = _Open(source, state.copy() if state else source.streamer.begin(size.batch))

        pieces: dict[Any, list[Tensor]] = {key: [] for key in streams}
        for source, keys in _by_source(streams).items():
            streamer, frames = source.streamer, {key: checked[key][1].frames for key in keys}
            with plain_torch(streamer.arguments.device):
                for start in range(0, max(frames.values()), streamer.piece):
                    going = {key: streams[key] for key in keys if frames[key] > start}
                    for key, (its_source, state) in going.items():
                        count = min(streamer.piece, frames[key] - start)
                        its_source.streamer.take(state, streamer.arguments.cut(checked[key][0], count, start), count)
                    for key, piece in _advance(going).items():
                        pieces[key].append(piece)
                    streams |= going
        audio = {key: _joined(streams[key], each) for key, each in pieces.items()}
        self._open.update(streams)
        return audio

    def flush(self, *keys: Any) -> dict[Any, Tensor]:
        """End these streams, and return the rest of each. Their keys are then free for new ones."""
        for key in keys:
            if key not in self._open:
                raise ValueError(f"there is no stream with the key {key!r}: it has ended, or nothing was pushed to it")
        ends = _ends({key: self._open[key] for key in keys if self._open[key].state.frames})
        rests = {key: ends[key] if key in ends else _joined(self._open[key], []) for key in keys}
        for key in rests:
            del self._open[key]
        return rests

    def discard(self, *keys: Any) -> None:
        """End these streams, if they exist, without their rest."""
        for key in keys:
            self._open.pop(key, None)


class Stream:
    """Decodes chunk by chunk. The pieces joined equal the full decode."""

    def __init__(self, current: Callable[[], Source], flatten: Flatten) -> None:
        self._current, self._flatten = current, flatten
        self.reset()

    @property
    def lookahead(self) -> int:
        """The frames by which the output lags, rounded up."""
        return self._streams.lookahead

    def push(self, *chunk: Any) -> Tensor:
        """Takes the model's arguments, with any number of frames. Returns the audio that is now determined."""
        self._check_open()
        return self._streams.push({None: chunk})[None]

    def flush(self) -> Tensor:
        """The rest of the audio."""
        self._check_open()
        streamer = self._source.streamer
        if self._streams:
            rest = self._streams.flush(None)[None]
        else:
            rest = streamer.finished(streamer.empty(streamer.arguments.size.batch))
        self._is_flushed = True
        return rest

    def reset(self) -> None:
        """Forget all that was pushed, and start again on the model as it is now."""
        source = self._current()
        self._source, self._streams, self._is_flushed = source, Streams(lambda: source, self._flatten), False

    def _check_open(self) -> None:
        if self._is_flushed:
            raise RuntimeError("this stream has been flushed; call reset() to start it again")


def decode_in_pieces(source: Source, args: Sequence[Any], frames: int) -> Tensor:
    """Straight into the result, so that the audio is never held twice."""
    stream, streamer = Stream(lambda: source, tuple), source.streamer
    axis, done, result = streamer.time_axis, 0, None
    for start in range(0, frames + streamer.piece, streamer.piece):
        count = min(streamer.piece, frames - start)
        piece = stream.push(*streamer.arguments.cut(args, count, start)) if count > 0 else stream.flush()
        if result is None:
            shape = [*piece.shape]
            shape[axis] = streamer.rows(frames)
            result = piece.new_empty(shape)
        result.narrow(axis, done, piece.shape[axis]).copy_(piece)
        done += piece.shape[axis]
    assert result is not None
    return result


def _advance(streams: dict[Hashable, _Open]) -> dict[Hashable, Tensor]:
    """The new audio of each. A stream that fp16 has failed moves to fp32 for good, and is replaced in `streams`."""
    audio = {}
    for source, keys in _by_source(streams).items():
        streamer, states = source.streamer, [streams[key].state for key in keys]
        emitted = [state.samples_emitted for state in states]
        pieces = streamer.advance(states)
        for number in streamer.out_of_range(states, pieces):
            wide = source.wide
            streams[keys[number]] = _Open(wide, state := wide.streamer.adopt(states[number], emitted[number]))
            (pieces[number],) = wide.streamer.advance([state])
        for key, piece in zip(keys, pieces, strict=True):
            streamer.forget(streams[key].state)
            audio[key] = streamer.finished(piece)
    return audio


def _ends(streams: Mapping[Hashable, _Open]) -> dict[Hashable, Tensor]:
    rests: dict[Hashable, Tensor] = {}
    for source, keys in _by_source(streams).items():
        streamer, states = source.streamer, [streams[key].state for key in keys]
        with plain_torch(streamer.arguments.device):
            pieces = streamer.flush(states, source.decode_short_stream)
            rests |= zip(keys, pieces, strict=True)
            for number in streamer.out_of_range(states, pieces):
                state = source.wide.streamer.adopt(states[number], states[number].samples_emitted)
                rests |= _ends({keys[number]: _Open(source.wide, state)})
    return rests


def _by_source(streams: Mapping[Hashable, _Open]) -> dict[Source, list[Hashable]]:
    keys = defaultdict(list)
    for key, (source, _) in streams.items():
        keys[source].append(key)
    return keys


def _checked(streamer: Streamer, state: StreamState | None, chunk: Sequence[Any]) -> tuple[Sequence[Any], Size]:
    arguments = streamer.arguments
    try:
        args, size = checked_arguments(arguments, chunk)
    except OtherPathError as error:
        raise ValueError(f"this model's chunks must have the example's batch size, because {error}") from None
    batch = state.batch if state else max(1, size.batch)
    if size.batch != batch:
        raise ValueError(f"this stream's chunks have a batch of {batch}, got {size.batch}")
    if batch > 1:
        pairs = zip(args, arguments.each, strict=True)
        args = [value.expand(batch, *value.shape[1:]) if each.is_batched else value for value, each in pairs]
    return args, size


def _joined(stream: _Open, pieces: list[Tensor]) -> Tensor:
    streamer = stream.source.streamer
    if not pieces:
        return streamer.finished(streamer.empty(stream.state.batch))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, streamer.time_axis)
