"""Streams against the full decode."""

import gc
from unittest import mock

import pytest
import torch
from engines import WITHOUT_INTERPRETER, accelerate, assert_close, moved, no_warnings, poison, seeded, snr
from harness import CPU, IS_EXHAUSTIVE, REFERENCE, WEBGPU, live_storages, slow
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime.networks import C, networks
from runtime.zoo_builds import build, check_streams, streamed
from torch import nn
from zoo import ZOO

import snakefuse as sf
from snakefuse.runtime import model as captured_model
from snakefuse.runtime.streaming import pool
from snakefuse.runtime.streaming.noise import Noises, new_seeds

pytestmark = no_warnings


def upsampler():
    return nn.Sequential(nn.Conv1d(C, 16, 5, padding=2), nn.Tanh(), nn.ConvTranspose1d(16, C, 4, 2, 1))


def check_random_network(on, model, sizes, frames):
    fast = accelerate(on, model, torch.randn(1, C, 90), strict=True)
    precision, (x,) = fast.report().precision, moved(on, torch.randn(2, C, frames))
    expected = seeded(model, x)
    assert_close(torch.cat(streamed(fast, x, [*sizes, 1]), -1), expected, precision)
    poison(fast)
    ragged, counts = fast(x, lengths=[frames, frames - 5])
    assert_close(ragged[1:, :, : counts[1]], seeded(model, x[1:, :, :-5]), precision)


CASES = networks(), st.lists(st.integers(0, 9), max_size=5), st.integers(70, 110)


@settings(max_examples=(2 if IS_EXHAUSTIVE else 1) * settings.default.max_examples)
@given(*CASES)
def test_random_networks_in_random_chunks(model, sizes, frames):
    check_random_network(REFERENCE, model, sizes, frames)


@settings(max_examples=2)
@given(*CASES)
def test_random_networks_on_the_kernels(on_kernels, model, sizes, frames):
    wide = nn.Sequential(model, nn.Conv1d(C, C, 1), nn.Tanh(), nn.Conv1d(C, 1, 1))
    check_random_network(on_kernels, wide, [*sizes, 40], frames)


@slow
def test_the_anti_aliased_vocoder_on_an_adapter():
    """test_zoo_models.py streams the other models."""
    check_streams(WEBGPU.or_skip(), "bigvgan_qwen")


@pytest.mark.parametrize(("name", "lookahead"), [("dac", 10), pytest.param("code2wav_stack", 1, marks=slow)])
def test_each_sample_is_handed_out_as_soon_as_it_is_determined(name, lookahead):
    entry, model, fast = build(CPU, name)
    stream = fast.stream()
    assert stream.lookahead == lookahead
    (x,), handed = entry.inputs(1, 40), 0
    for frames in range(1, 26):
        handed += stream.push(x[..., frames - 1 : frames]).shape[-1]
        unknown = seeded(model, x.index_fill(-1, torch.arange(frames, 40), torch.nan)).isnan().flatten()
        assert handed == min(unknown.int().argmax(), seeded(model, x[..., :frames]).shape[-1])


def test_a_running_push_computes_each_layer_once_and_only_its_new_rows():
    fast = accelerate(REFERENCE, upsampler(), torch.randn(1, C, 20))
    stream = fast.stream()
    stream.push(torch.randn(1, C, 500))
    with sf.record() as launches, mock.patch.object(torch.nn.functional, "conv1d", wraps=torch.conv1d) as conv:
        assert stream.push(torch.randn(1, C, 4)).shape == (1, C, 8)
    assert tuple(each for each in launches if each.op != "window") == fast.report().launches
    assert conv.call_args.args[0].shape[-1] == 4 + 4


@pytest.mark.parametrize(
    ("layer", "weight", "bias", "chunks", "expected"),
    [
        (lambda: nn.ConvTranspose1d(C, C, 4, 2), [1, 2, 3, 4], 10, [[1], [2]], [[11, 12], [15, 18], [16, 18]]),
        (lambda: nn.Conv1d(C, C, 3, padding=1), [1, 1, 1], 0, [[1, 2], [3, 4]], [[3], [6, 9], [7]]),
    ],
)
def test_hard_cases(on, layer, weight, bias, chunks, expected):
    model = layer()
    model.weight.data, model.bias.data = torch.eye(C)[:, :, None] * torch.tensor(weight), torch.full((C,), float(bias))
    stream = accelerate(on, model, torch.randn(1, C, 9)).stream()
    pieces = [stream.push(*moved(on, torch.tensor(each).float().expand(1, C, -1))) for each in chunks]
    assert [each[0, 0].tolist() for each in (*pieces, stream.flush())] == expected


def test_snac_equals_the_full_decode_of_the_noise_that_it_drew():
    entry = ZOO["snac"]
    model, (x,) = entry.build(), entry.inputs(1, 37)
    fast = accelerate(REFERENCE, model, x)
    audio, again = (torch.cat(seeded(streamed, fast, x, sizes), -1) for sizes in [(3, 1, 8), (20,)])
    assert_close(again, audio, "fp32")
    drawn = Noises(fast._captured.streamer.plan, 37).draw(seeded(new_seeds, 1), torch.tensor([0]))
    with mock.patch.object(torch, "randn", side_effect=drawn.values()):
        assert_close(audio, seeded(model, x), "fp32")


def test_reflection_waits_for_its_samples_and_then_adds_no_delay():
    model = ZOO["encodec"].build()
    del model.layers[1]  # the LSTM
    (x,) = ZOO["encodec"].inputs(1, 12)
    fast = accelerate(REFERENCE, model, x)
    pieces = streamed(fast, x, (1,))
    assert [each.shape[-1] // 320 for each in pieces] == [0] * 6 + [7] + [1] * 5 + [0]
    assert_close(torch.cat(pieces, -1), seeded(model, x), "fp32")
    stream = fast.stream()
    assert stream.push(x[..., :3]).shape[-1] == 0
    with pytest.warns(UserWarning, match="the original model ran"):
        assert torch.equal(stream.flush(), seeded(model, x[..., :3]))


def test_what_cannot_stream_is_refused_with_its_node():
    *_, fast = build(CPU, "kokoro")
    with pytest.raises(RuntimeError, match=r"adain1\.0\.norm: moments`: it needs statistics of the whole signal"):
        fast.stream()


def test_errors_leave_the_stream_usable():
    model, x = upsampler(), torch.randn(1, C, 12)
    stream = accelerate(REFERENCE, model, x).stream()
    assert stream.flush().shape == (1, C, 0)
    for again in (stream.flush, lambda: stream.push(x)):
        with pytest.raises(RuntimeError, match=r"flushed; call reset\(\)"):
            again()
    stream.reset()
    stream.push(torch.randn(3, C, 9))
    stream.reset()
    chunk = x[..., :5].clone()
    pieces = [stream.push(chunk)]
    chunk.zero_()  # a caller may reuse its buffer
    for wrong, message in [(x[:, 1:], "takes 8 channels"), (x[0], "3 axes"), (x.expand(2, C, 12), "a batch of 1")]:
        with pytest.raises(ValueError, match=message):
            stream.push(wrong)
    pieces += [stream.push(x[..., 5:]), stream.flush()]
    assert_close(torch.cat(pieces, -1), seeded(model, x), "fp32")


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.style, self.last = upsampler(), nn.Linear(3, C), nn.Conv1d(C, C, 3, padding=1)

    def forward(self, x, pitch, speaker):
        return self.last(self.body(x) * self.style(speaker)[..., None] + pitch[:, None])


def test_streams_join_wait_and_leave(on):
    model = Conditioned()
    fast = accelerate(
        on, model, (torch.randn(1, C, 20), torch.randn(1, 40), torch.randn(1, 3)), time_dim=(-1, -1, None)
    )
    count = 3 if on.backend == "triton" and on.device == "cpu" else 9
    inputs = [
        moved(on, (torch.randn(1, C, 9 + 3 * n), torch.randn(1, 18 + 6 * n), torch.randn(1, 3))) for n in range(count)
    ]
    queues = {
        key: [None] * key
        + [(*each, speaker) for each in zip(x.split(key + 2, -1), pitch.split(2 * key + 4, -1), strict=True)]
        for key, (x, pitch, speaker) in enumerate(inputs)
    }
    queues[1].insert(3, None)
    streams, heard = fast.streams(), {key: [] for key in queues}
    while queues:
        chunks = {key: chunk for key, queue in queues.items() if (chunk := queue.pop(0))}
        with pytest.raises(ValueError, match="channels"):
            streams.push(chunks | {"wrong": (inputs[0][0][:, 1:], *inputs[0][1:])})
        pieces = streams.push(chunks)
        ended = [key for key in queues if not queues[key]]
        for key, piece in [*pieces.items(), *streams.flush(*ended).items()]:
            heard[key].append(piece)
        queues = {key: queue for key, queue in queues.items() if queue}
    assert len(streams) == 0
    for key, pieces in heard.items():
        assert_close(torch.cat(pieces, -1), seeded(model, *inputs[key]), fast.report().precision)
    with pytest.raises(ValueError, match="no stream with the key 0"):
        streams.flush(0)


@pytest.mark.parametrize("target", WITHOUT_INTERPRETER)
def test_a_long_input_is_decoded_in_bounded_memory(target, monkeypatch):
    monkeypatch.setattr(captured_model, "MAX_ITEM_BYTES", 40_000)
    monkeypatch.setattr(pool, "PIECE_BYTES", 30_000)
    model = upsampler()
    fast = accelerate(target.or_skip(), model, torch.randn(1, C, 20))
    (x,) = moved(target, torch.randn(1, C, 20_001))
    assert_close(fast(x), seeded(model, x), fast.report().precision)
    ragged, _ = fast(x.expand(2, -1, -1), lengths=[30, 20_001])
    assert_close(ragged[1:], seeded(model, x), fast.report().precision)
    assert fast.report().activation_bytes + fast._captured.streamer.pool().table.workspace.bytes < 60_000
    assert snr(torch.cat(streamed(fast, x, [20_001]), -1), fast(x)) > 100


def test_a_stream_keeps_no_more_as_it_goes():
    stream, chunk = accelerate(REFERENCE, upsampler(), torch.randn(1, C, 20)).stream(), torch.randn(1, C, 3)

    def held_after(pushes):
        for _ in range(pushes):
            stream.push(chunk)
        gc.collect()
        return sum(storage.nbytes() for storage in live_storages())

    assert held_after(20) == held_after(500)
