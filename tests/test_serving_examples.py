"""The servers in examples/, on the loopback interface, with a small Mimi."""

import asyncio
import importlib
import socket
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import torch
from engines import assert_close, seeded
from harness import run_python
from test_examples import LOCAL_RAY, ON_LOCAL_RAY
from whole_codecs import DECODERS, omni_streaming
from zoo import module_of, peer

EXAMPLES = Path(__file__).parents[1] / "examples"
FRAME = bytes(16)


def example(name, needs=("transformers", "fastapi", "uvicorn", "websockets")):
    for package in needs:
        peer(package)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def mimi(tmp_path_factory):
    model, folder = module_of(DECODERS["mimi"].build()), tmp_path_factory.mktemp("mimi")
    model.save_pretrained(folder)
    return model, str(folder)


@pytest.fixture(scope="module")
def server(mimi):
    return example("serve").CodecServer(mimi[1], streams=50)


@asynccontextmanager
async def serving(server):
    uvicorn = peer("uvicorn")
    running = uvicorn.Server(uvicorn.Config(server.api, log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(running.serve([listener]))
        try:
            yield f"ws://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            running.should_exit = True
            await task


async def opened(url, *messages):
    client = await peer("websockets.asyncio.client").connect(url, proxy=None)
    for message in messages:
        await client.send(message)
    return client


async def refusal(client):
    await asyncio.wait_for(client.wait_closed(), 60)
    return client.close_code, client.close_reason


def test_fifty_streams_share_steps_and_equal_their_full_decodes(mimi, server, monkeypatch):
    batches, step = [], server.step
    monkeypatch.setattr(server, "step", lambda jobs: batches.append(len(jobs)) or step(jobs))

    async def scene():
        async with serving(server) as url:
            return await example("play_streams").snrs(url, mimi[0], 50)

    figures = asyncio.run(scene())
    assert len(figures) == 50
    assert all(each > (48 if torch.cuda.is_available() else 90) for each in figures)
    assert max(batches) > 10
    assert len(server.free) == 50


def test_bad_clients_are_told_why_and_free_their_slots(mimi, server, monkeypatch):
    async def scene():
        async with serving(server) as url:
            for message, expected in [
                (FRAME * 17, (1009, "a message has at most 16 frames")),
                (FRAME[1:], (1003, "a frame is 8 codes as binary int16")),
                ("hello", (1003, "a frame is 8 codes as binary int16")),
                (b"\xff" * 16, (1007, "a code is from 0 to 2047")),
                (b"", (1000, "")),
            ]:
                assert await refusal(await opened(url, message)) == expected

            clients = [await opened(url, FRAME) for _ in range(50)]
            assert all([await each.recv() for each in clients])
            assert await refusal(await opened(url)) == (1013, "all 50 slots are in use")
            for vanishing in clients[1:]:
                await vanishing.send(FRAME)
                vanishing.transport.abort()
            deadline = time.monotonic() + 60
            while len(server.free) < 49:
                assert time.monotonic() < deadline
                await asyncio.sleep(0.01)
            assert min(await example("play_streams").snrs(url, mimi[0], 3)) > 48  # while the first says nothing

            monkeypatch.setattr(server, "patience", 0.05)
            await clients[0].send(FRAME)
            assert await refusal(clients[0]) == (1008, "stalled for 0.05 s")

    monkeypatch.setattr(server, "patience", 120)
    asyncio.run(scene())
    assert sorted(server.free) == list(range(50))


TWO_REPLICAS = """
import asyncio, sys
sys.path.append(sys.argv[1])
import play_streams, serve_on_ray
from ray import serve
from transformers import MimiModel
folder, port = sys.argv[2], int(sys.argv[3])
serve_on_ray.start(folder, "127.0.0.1", port, streams=4, replicas=2)
print(serve.status().applications["default"].deployments["Replica"].replica_states["RUNNING"], "replicas")
figures = asyncio.run(play_streams.snrs(f"ws://127.0.0.1:{port}", MimiModel.from_pretrained(folder), 4))
print(sum(each > 90 for each in figures), "exact")
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="for a Linux machine with no GPU")
def test_the_same_class_is_a_ray_serve_deployment(mimi, tmp_path):
    peer("ray.serve")
    (tmp_path / "script.py").write_text(TWO_REPLICAS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = tmp_path / "script.py", EXAMPLES, mimi[1], free.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        result = run_python("-c", ON_LOCAL_RAY, folder, *arguments, **LOCAL_RAY)
    assert {"2 replicas", "4 exact"} <= set(result.stdout.splitlines()), result.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_adapter_is_called_as_vllm_omni_s_decoder_is(device):
    codec = DECODERS["qwen_tts"]
    decoder = module_of(codec.build(full=device == "cuda")).to(device)
    steps = [example("omni_adapter", needs=()).StreamingCodecDecoder(decoder, 2)]
    if device == "cuda":
        steps.append(omni_streaming().StreamingCodecDecoder(decoder, 2, torch.float16))
    codes, slots = codec.draw(3, 6)[0].to(device), torch.tensor([1, 2, 0], dtype=torch.int32, device=device)
    ours, *others = (
        torch.cat([step(codes.mT[:, at : at + 2].int(), slots, torch.full_like(slots, at)) for at in (0, 2, 4)], 1)[::2]
        for step in steps
    )
    assert_close(ours, seeded(decoder._forward_exact, codes[::2]).flatten(1), "fp16" if others else "fp32")
    for each in others:
        assert_close(ours, each, "bf16")
