"""What `stream()` and `streams()` return, and long inputs in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.ir.length import Size
from snakefuse.runtime.calling import checked_arguments, plain_torch
from snakefuse.runtime.streaming.pool import Lease, Pool
from snakefuse.runtime.streaming.step import Request
from snakefuse.runtime.streaming.streamer import POOLED_QUANTA, Streamer
from snakefuse.runtime.streaming.table import RejectedError

Flatten: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]  # see Nesting

_LONG_QUANTA = 1024  # in place of POOLED_QUANTA, for an input that is given whole


class _ModelChangedError(Exception):
    pass


@dataclass
class _Item:
    """One item of a stream's batch, which has a slot of its own."""

    streamer: Streamer
    pool: Pool
    lease: Lease
    # During a push or a flush:
    args: Sequence[Any] = ()  # its stream's
    number: int | None = None  # in those, unless it is the only one
    frames: int = 0
    pieces: list[Tensor] = field(default_factory=list)
    result: Tensor | None = None  # in place of the pieces, if one step has made it whole

    def cut(self, start: int, frames: int) -> dict[int, Tensor]:
        """These frames of its chunk, as a Request has them, with zeros past the end of that."""
        parts = self.streamer.signals(self.args)
        if self.number is not None:
            parts = {index: each[self.number, None] if len(each) > 1 else each for index, each in parts.items()}
        if (start, frames) == (0, self.frames):
            return parts
        for index, rate in ((each.index, each.length.slope) for each in self.streamer.plan.inputs if each.length.slope):
            part = parts[index][..., start * rate : (start + frames) * rate]
            parts[index] = F.pad(part, (0, frames * rate - part.shape[2])) if part.shape[2] < frames * rate else part
        return parts


class Streams:
    """Independent streams, each under a key of the caller's, that advance in one batched step.

    An error or an interrupt leaves every stream as it was.
    """

    def __init__(self, current: Callable[[], Streamer], flatten: Flatten, quanta: int = POOLED_QUANTA) -> None:
        """`current` gives the model for a stream that begins now."""
        self._current, self._latest, self._flatten, self._quanta = current, current(), flatten, quanta
        self._open: dict[Hashable, list[_Item]] = {}

    @property
    def lookahead(self) -> int:
        """The frames by which the output lags, rounded up."""
        return self._latest.plan.lookahead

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
        if is_capturing(self._latest.arguments.device):
            raise RuntimeError("a stream keeps count on the host, so a CUDA graph cannot hold a push. Use slots()")
        if self._open.keys() >= chunks.keys():
            return self._push(chunks, _nothing)

        # A new stream takes the model as it is now. That is nearly always as it was, so a GPU starts before the check.
        known = self._latest
        if self._open and known.arguments.device.type == "cuda":
            try:
                return self._push(chunks, partial(self._require_model, known))
            except (_ModelChangedError, TypeError, ValueError):
                if self._current() is known:
                    raise
        self._latest = self._current()
        return self._push(chunks, _nothing)

    def _require_model(self, known: Streamer) -> None:
        if self._current() is not known:
            raise _ModelChangedError

    def _push(self, chunks: Mapping[Any, Any], meanwhile: Callable[[], None]) -> dict[Any, Tensor]:
        """`meanwhile` is called while the device is at its first step."""
        given = {key: self._checked(key, chunk) for key, chunk in chunks.items()}
        streams = self._working_copies({key: size.batch for key, (_, size) in given.items()})
        for key, (args, (batch, frames)) in given.items():
            for number, item in enumerate(streams[key]):
                item.args, item.number, item.frames = args, number if batch > 1 else None, frames

        groups = _by_pool(item for each in streams.values() for item in each)
        try:
            with _undone_on_error(groups):
                for (_, pool), group in groups.items():
                    longest = max(each.frames for each in group)
                    for start in range(0, max(longest, 1), pool.piece):
                        going = [each for each in group if each.frames > start or not start]
                        self._run(going, start, min(pool.piece, longest - start), meanwhile)
                        meanwhile = _nothing
                audio = {key: _joined(each) for key, each in streams.items()}
                self._open.update(
                    {key: [_Item(it.streamer, it.pool, it.lease) for it in streams[key]] for key in streams}
                )
                return audio
        except RejectedError:
            for key, (args, _) in given.items():
                for codes in streams[key][0].streamer.checks.codes:
                    codes.check(args)
            raise

    def flush(self, *keys: Any) -> dict[Any, Tensor]:
        """End these streams, and return the rest of each. Their keys are then free for new ones."""
        for key in keys:
            if key not in self._open:
                raise ValueError(f"there is no stream with the key {key!r}: it has ended, or nothing was pushed to it")
        streams = self._working_copies(dict.fromkeys(keys, 0))
        items = [item for each in streams.values() for item in each]
        for item in items:
            if (rest := item.streamer.empty_rest) is not None:  # it needs no step: a slot is cleared when it is taken
                item.pieces.append(rest)
        items = [each for each in items if not each.pieces]
        with _undone_on_error(_by_pool(items)):
            self._run(items, 0, None, _nothing)
            rests = {key: _joined(each) for key, each in streams.items()}
            self._open = {key: each for key, each in self._open.items() if key not in rests}
            return rests

    def discard(self, *keys: Any) -> None:
        """End these streams, if they exist, without their rest."""
        for key in keys:
            self._open.pop(key, None)

    def _checked(self, key: Hashable, chunk: Any) -> tuple[Sequence[Any], Size]:
        items = self._open.get(key)
        arguments = (items[0].streamer if items else self._latest).arguments
        try:
            args, size = checked_arguments(arguments, self._flatten(chunk if isinstance(chunk, tuple) else (chunk,)))
        except OtherPathError as error:
            raise ValueError(f"this model's chunks must have the example's batch size, because {error}") from None
        if size.batch != (batch := len(items) if items else max(1, size.batch)):
            raise ValueError(f"this stream's chunks have a batch of {batch}, got {size.batch}")
        return args, size

    def _working_copies(self, batches: Mapping[Hashable, int]) -> dict[Hashable, list[_Item]]:
        """A new key gets so many slots."""
        streamer, joining = self._latest, sum(batch for key, batch in batches.items() if key not in self._open)
        pool = streamer.pool(self._quanta)
        new = (_Item(streamer, pool, lease) for lease in (pool.open(joining) if joining else ()))
        return {
            key: [_Item(each.streamer, each.pool, each.lease) for each in self._open.get(key) or islice(new, batch)]
            for key, batch in batches.items()
        }

    def _run(self, items: list[_Item], start: int, frames: int | None, meanwhile: Callable[[], None]) -> None:
        """A step on so many frames, or a flush. An item that fp16 fails moves to fp32 for good, and tries again."""
        for (streamer, pool), group in _by_pool(items).items():
            with plain_torch(streamer.arguments.device), pool.lock, pool.table.workspace.lock:
                index = pool.index_of([each.lease for each in group])
                is_whole = _are_whole(group, start, frames)
                if frames is None:
                    audio, samples = streamer.flush(pool.table, index)
                else:
                    audio, samples = pool.table.run(_request(group, index, start, frames, is_whole), frames)
                # A step's rows are usually all full, so their results are made before the device has said so.
                audio, samples = audio.clone(), samples.clone()
                results = streamer.each_finished(audio) if is_whole and len(group) > 1 else None
            meanwhile()

            failed = []
            for row, (item, count) in enumerate(zip(group, samples.tolist(), strict=True)):
                if count < 0:
                    failed.append(item)
                elif results and count == audio.shape[2]:
                    item.result = results[row]
                else:
                    item.pieces.append(audio[row : row + 1, :, :count])
            for item in failed:
                self._widen(item)
            self._run(failed, start, frames, _nothing)

    def _widen(self, item: _Item) -> None:
        with plain_torch(item.streamer.arguments.device):
            with item.pool.lock:
                state = item.pool.table.state.save(item.lease.slot)
            item.streamer, item.pool = item.streamer.wide, item.streamer.wide.pool(self._quanta)
            (item.lease,) = item.pool.open(1)
            with item.pool.lock:
                item.pool.table.state.restore(item.lease.slot, state)


class Stream:
    """Decodes chunk by chunk. The pieces joined equal the full decode."""

    def __init__(self, current: Callable[[], Streamer], flatten: Flatten) -> None:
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
        if self._streams:
            rest = self._streams.flush(None)[None]
        else:
            arguments, channels = self._streamer.arguments, self._streamer.plan.output.channels
            rest = self._streamer.finished(torch.empty(arguments.size.batch, channels, 0, device=arguments.device))
        self._is_flushed = True
        return rest

    def reset(self) -> None:
        """Forget all that was pushed, and start again on the model as it is now."""
        streamer = self._current()
        self._streamer, self._streams, self._is_flushed = streamer, Streams(lambda: streamer, self._flatten), False

    def _check_open(self) -> None:
        if self._is_flushed:
            raise RuntimeError("this stream has been flushed; call reset() to start it again")


def decode_in_pieces(streamer: Streamer, args: Sequence[Any], frames: int) -> Tensor:
    """Straight into the result, so that the audio is never held twice."""
    quanta = _LONG_QUANTA if streamer.pool().table.has_rings else POOLED_QUANTA
    streams, size = Streams(lambda: streamer, tuple, quanta), streamer.pool(quanta).piece
    axis, done, result = streamer.time_axis, 0, None
    for start in range(0, frames + size, size):
        chunk = tuple(streamer.arguments.cut(args, min(size, frames - start), start)) if start < frames else None
        piece = (streams.push({0: chunk}) if chunk else streams.flush(0))[0]
        if result is None:
            shape = [*piece.shape]
            shape[axis] = streamer.plan.timeline.length.at(frames)
            result = piece.new_empty(shape)
        result.narrow(axis, done, piece.shape[axis]).copy_(piece)
        done += piece.shape[axis]
    assert result is not None
    return result


@contextmanager
def _undone_on_error(groups: Mapping[tuple[Streamer, Pool], list[_Item]]) -> Iterator[None]:
    copies = []
    for (_, pool), group in groups.items():
        with pool.lock:
            takes_several_steps = any(each.frames > pool.piece for each in group)
            leases = [each.lease for each in group]
            copies.append((pool, leases, pool.table.state.copy_of(pool.index_of(leases), takes_several_steps)))
    try:
        yield
    except BaseException:
        for pool, _, put_back in copies:
            with pool.lock:
                put_back(pool.table.state)
        raise


def _by_pool(items: Iterable[_Item]) -> dict[tuple[Streamer, Pool], list[_Item]]:
    groups = defaultdict(list)
    for each in items:
        groups[each.streamer, each.pool].append(each)
    return groups


def _nothing() -> None:
    pass


def _request(items: list[_Item], index: Tensor, start: int, frames: int, is_whole: bool) -> Request:
    """Whole arguments are joined as they are, which spares a few calls for each."""
    ports = items[0].streamer.plan.inputs
    if is_whole and all("b" in port.axes for port in ports):
        joined = {port: torch.cat([each.args[port.index] for each in items], port.axes.index("b")) for port in ports}
        chunks = {port.index: port.as_signal(value) for port, value in joined.items()}
    else:
        parts = [each.cut(start, frames) for each in items]
        chunks = {port: torch.cat([each[port] for each in parts]) for port in parts[0]}
    counts = None if is_whole else torch.tensor([min(frames, each.frames - start) for each in items], device="cpu")
    return Request(chunks, index, None, counts)


def _are_whole(items: list[_Item], start: int, frames: int | None) -> bool:
    """Whether each is a stream of its own, with just these frames."""
    return start == 0 and all(each.number is None and each.frames == frames for each in items)


def _joined(items: list[_Item]) -> Tensor:
    if items[0].result is not None:
        return items[0].result
    rows = [each.pieces[0] if len(each.pieces) == 1 else torch.cat(each.pieces, 2) for each in items]
    return items[0].streamer.finished(rows[0] if len(rows) == 1 else torch.cat(rows))
