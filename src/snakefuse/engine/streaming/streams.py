"""What `stream()` and `streams()` return, and long inputs in bounded memory."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.engine.calling import checked_arguments, plain_torch
from snakefuse.engine.cuda_graphs import is_capturing
from snakefuse.engine.streaming.streamer import State, Streamer
from snakefuse.graph.arguments import Size
from snakefuse.graph.trace import OtherPathError


class Streams:
    """Independent streams, each under a key of the caller's, that advance in one batched step."""

    def __init__(self, streamer: Streamer, whole: Callable[..., Tensor]) -> None:
        self._streamer, self._whole = streamer, whole
        self._states: dict[Hashable, State] = {}

    @property
    def lookahead(self) -> int:
        """The frames by which the output lags, rounded up."""
        return self._streamer.lookahead

    def __len__(self) -> int:
        return len(self._states)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._states

    def push(self, chunks: Mapping[Any, Tensor | tuple[Any, ...]]) -> dict[Any, Tensor]:
        """For each key, the audio that its chunk determines. A new key starts a stream, and one left out waits.

        A chunk is the model's argument, or a tuple of them, with any number of frames. If one is wrong, none is taken.
        """
        if not isinstance(chunks, Mapping):
            raise TypeError(f"chunks must map each stream's key to its chunk, got {type(chunks).__name__}")
        streamer, arguments = self._streamer, self._streamer.arguments
        if is_capturing(arguments.device):
            raise RuntimeError("a stream keeps count on the host, so a CUDA graph cannot hold a push")
        checked = {key: self._checked(key, chunk) for key, chunk in chunks.items()}
        pieces: dict[Any, list[Tensor]] = {key: [] for key in checked}
        with plain_torch(arguments.device):
            for key, (_, size) in checked.items():
                if key not in self._states:
                    self._states[key] = streamer.begin(size.batch)
            for start in range(0, max((size.frames for _, size in checked.values()), default=0), streamer.piece):
                going = {key: each for key, each in checked.items() if each[1].frames > start}
                frames = [min(streamer.piece, size.frames - start) for _, size in going.values()]
                parts = [
                    arguments.cut(args, count, start) for (args, _), count in zip(going.values(), frames, strict=True)
                ]
                for key, piece in zip(
                    going, streamer.push([self._states[key] for key in going], parts, frames), strict=True
                ):
                    pieces[key].append(streamer.finished(piece))
            return {key: self._joined(key, each) for key, each in pieces.items()}

    def flush(self, *keys: Any) -> dict[Any, Tensor]:
        """End these streams, and return the rest of each. Their keys are then free for new ones."""
        for key in keys:
            if key not in self._states:
                raise ValueError(f"there is no stream with the key {key!r}: it has ended, or nothing was pushed to it")
        started = {key: self._states[key] for key in keys if self._states[key].frames}
        with plain_torch(self._streamer.arguments.device):
            rests = dict(zip(started, self._streamer.flush(list(started.values()), self._whole), strict=True))
            rests = {key: rests[key] if key in rests else self._joined(key, []) for key in keys}
        self.discard(*keys)
        return rests

    def discard(self, *keys: Any) -> None:
        """End these streams, if they exist, without their rest."""
        for key in keys:
            self._states.pop(key, None)

    def _checked(self, key: Hashable, chunk: Tensor | tuple[Any, ...]) -> tuple[Sequence[Any], Size]:
        arguments = self._streamer.arguments
        try:
            args, size = checked_arguments(arguments, chunk if isinstance(chunk, tuple) else (chunk,))
        except OtherPathError as error:
            raise ValueError(f"this model's chunks must have the example's batch size, because {error}") from None
        batch = self._states[key].batch if key in self._states else max(1, size.batch)
        if size.batch != batch:
            raise ValueError(f"this stream's chunks have a batch of {batch}, got {size.batch}")
        if batch > 1:
            pairs = zip(args, arguments.each, strict=True)
            args = [value.expand(batch, *value.shape[1:]) if each.is_batched else value for value, each in pairs]
        return args, size

    def _joined(self, key: Hashable, pieces: list[Tensor]) -> Tensor:
        if not pieces:
            return self._streamer.finished(self._streamer.empty(self._states[key].batch))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self._streamer.time_axis)


class Stream:
    """Decodes chunk by chunk. The pieces joined equal the full decode."""

    def __init__(self, streamer: Streamer, whole: Callable[..., Tensor]) -> None:
        self._streamer, self._streams, self._is_flushed = streamer, Streams(streamer, whole), False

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
        if self._streams:
            rest = self._streams.flush(None)[None]
        else:
            rest = self._streamer.finished(self._streamer.empty(self._streamer.arguments.size.batch))
        self._is_flushed = True
        return rest

    def reset(self) -> None:
        """Forget all that was pushed, and start again."""
        self._streams.discard(None)
        self._is_flushed = False

    def _check_open(self) -> None:
        if self._is_flushed:
            raise RuntimeError("this stream has been flushed; call reset() to start it again")


def decode_in_pieces(stream: Stream, streamer: Streamer, args: Sequence[Any], frames: int) -> Tensor:
    """Straight into the result, so that the audio is never held twice."""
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
