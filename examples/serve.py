"""A WebSocket server that decodes Mimi's codes. All the streams that have frames waiting go into one step.

    pip install transformers fastapi uvicorn websockets
    python examples/serve.py kyutai/mimi
    python examples/play_streams.py kyutai/mimi    # in another terminal

A connection is one stream. Each of its messages is some frames of 8 codes, as little-endian int16, and is answered
with their audio, as float32. An empty message ends the stream, and is answered with the rest.
"""

import argparse
import asyncio
from contextlib import suppress
from typing import NamedTuple

import numpy
import torch
import uvicorn
from fastapi import FastAPI, WebSocket, WebSocketDisconnect, WebSocketException, status
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MimiModel

import snakefuse as sf

BOOKS, MAX_FRAMES = 8, 16


class Job(NamedTuple):
    codes: Tensor  # (frames, books); none end the stream
    is_first: bool
    audio: asyncio.Future[Tensor | None]  # None if it was too loud for fp16


class CodecServer:
    def __init__(self, model: str, streams: int = 64, patience: float = 10) -> None:
        """A client loses its slot if it keeps the server waiting for `patience` seconds."""
        self.device, self.patience = "cuda" if torch.cuda.is_available() else "cpu", patience
        mimi = MimiModel.from_pretrained(model).to(self.device)
        self.codebook_size = mimi.config.codebook_size
        example = torch.randint(self.codebook_size, (1, BOOKS, MAX_FRAMES), device=self.device)
        self.slots = sf.accelerate(mimi.decode, example).slots(streams, max_frames=MAX_FRAMES)
        self.free, self.waiting = list(range(streams)), dict[int, Job]()  # one job at most for each slot
        self.stepping: asyncio.Task[None] | None = None
        self.api = FastAPI(openapi_url=None)
        self.api.add_api_websocket_route("/", self.play)

    async def play(self, socket: WebSocket) -> None:
        await socket.accept()
        if not self.free:
            raise WebSocketException(status.WS_1013_TRY_AGAIN_LATER, f"all {self.slots.count} slots are in use")
        slot = self.free.pop()
        try:
            with suppress(WebSocketDisconnect):
                await self.relay(socket, slot)
        except TimeoutError:
            raise WebSocketException(status.WS_1008_POLICY_VIOLATION, f"stalled for {self.patience} s") from None
        finally:
            self.waiting.pop(slot, None)
            self.free.append(slot)

    async def relay(self, socket: WebSocket, slot: int) -> None:
        """Nothing more is read until the last audio is sent, so a slow client only slows itself."""
        is_first = True
        while len(codes := self.parse(await asyncio.wait_for(socket.receive(), self.patience))):
            await self.answer(socket, slot, codes, is_first)
            is_first = False
        if not is_first:
            await self.answer(socket, slot, codes, is_first)
        await socket.close()

    def parse(self, message: dict) -> Tensor:
        """A wrong code would fail the whole step, so it must not get that far."""
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        data = message.get("bytes")
        if data is None or len(data) % (2 * BOOKS):
            raise WebSocketException(status.WS_1003_UNSUPPORTED_DATA, f"a frame is {BOOKS} codes as binary int16")
        if len(data) > 2 * BOOKS * MAX_FRAMES:
            raise WebSocketException(status.WS_1009_MESSAGE_TOO_BIG, f"a message has at most {MAX_FRAMES} frames")
        codes = torch.from_numpy(numpy.frombuffer(data, "<i2").astype(numpy.int64)).view(-1, BOOKS)
        if ((codes < 0) | (codes >= self.codebook_size)).any():
            reason = f"a code is from 0 to {self.codebook_size - 1}"
            raise WebSocketException(status.WS_1007_INVALID_FRAME_PAYLOAD_DATA, reason)
        return codes

    async def answer(self, socket: WebSocket, slot: int, codes: Tensor, is_first: bool) -> None:
        job = self.waiting[slot] = Job(codes, is_first, asyncio.get_running_loop().create_future())
        if self.stepping is None or self.stepping.done():
            self.stepping = asyncio.create_task(self.step_while_any_wait())
        if (audio := await asyncio.shield(job.audio)) is None:
            raise WebSocketException(status.WS_1011_INTERNAL_ERROR, "these codes are out of fp16's range")
        await asyncio.wait_for(socket.send_bytes(audio.numpy().tobytes()), self.patience)

    async def step_while_any_wait(self) -> None:
        while self.waiting:
            jobs, self.waiting = self.waiting, {}
            try:
                for slot, audio in (await asyncio.to_thread(self.step, jobs)).items():
                    jobs[slot].audio.set_result(audio)
            except Exception as error:  # or its clients would wait for ever
                for job in jobs.values():
                    job.audio.set_exception(error)

    def step(self, jobs: dict[int, Job]) -> dict[int, Tensor | None]:
        going = {slot: job for slot, job in jobs.items() if len(job.codes)}
        ending, results = [slot for slot in jobs if slot not in going], []
        if going:
            chunk = pad_sequence([job.codes for job in going.values()], batch_first=True).mT.to(self.device)
            start, frames = zip(*((job.is_first, len(job.codes)) for job in going.values()), strict=True)
            results.append((list(going), *self.slots.step(chunk, list(going), start=start, frames=frames)))
        if ending:
            results.append((ending, *self.slots.flush(ending)))
        return {
            slot: row[0, :count] if count >= 0 else None
            for index, audio, samples in results
            for slot, row, count in zip(index, audio.cpu(), samples.tolist(), strict=True)
        }


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("model", help="a Mimi's folder or hub id")
    options.add_argument("--host", default="127.0.0.1")
    options.add_argument("--port", type=int, default=8000)
    options.add_argument("--streams", type=int, default=64, help="the most at once")
    return options


if __name__ == "__main__":
    given = parser().parse_args()
    uvicorn.run(CodecServer(given.model, given.streams).api, host=given.host, port=given.port, ws_max_size=2**16)
