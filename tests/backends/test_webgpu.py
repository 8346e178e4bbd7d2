"""What only the webgpu back end has: WebGPU's limits, its tiles, and transfers."""

import copy
import re
import threading
from collections import Counter
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import second_compiler
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, poison, seeded
from harness import BFLOAT, FLOAT, HALF, WEBGPU, check, conv1d, snake, webgpu_within
from torch import nn

import snakefuse as sf
from snakefuse.backends.webgpu import device, tiles
from snakefuse.runtime import workspace


@pytest.fixture
def native(on):
    """wgpu's classes."""
    return import_module("wgpu.backends.wgpu_native._api")


@pytest.fixture
def on():
    return WEBGPU.or_skip()


@pytest.fixture
def tight():
    """Small tensors already span several bindings and several pages."""
    return webgpu_within(binding_bytes=2**16, buffer_bytes=2**16, workgroups=50).or_skip()


@pytest.fixture
def traffic(native, monkeypatch):
    """Counts what reaches wgpu."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: counts.update([name]) or original(*args, **kwargs))

    count(native.GPUQueue, "write_buffer")
    count(native.GPUQueue, "submit")
    count(native.GPUBuffer, "map_async")
    count(native.GPUDevice, "create_shader_module")
    count(native.GPUDevice, "create_compute_pipeline")
    return counts


def spying_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.snake = nn.ConvTranspose1d(8, 12, 4, 2, 1), sf.nn.AntiAliasedActivation(sf.nn.Snake(12))
        self.middle, self.last = nn.Conv1d(12, 12, 3, padding=2, dilation=2), nn.Conv1d(12, 1, 3, padding=1)

    def forward(self, x):
        x = self.up(x)
        return self.last(x + self.middle(self.snake(x)))


# Limits


@pytest.mark.parametrize("dtype", [FLOAT, HALF], ids=str)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_over_many_bindings(tight, mode, dtype):
    x = tight.randn(2, 3, 9001, dtype=dtype)
    with tight.only():
        got = sf.pad1d(x, (701, 300), mode)
    assert torch.equal(got, F.pad(x, (701, 300), "constant" if mode == "zeros" else mode))


@pytest.mark.parametrize(
    ("channels", "groups", "stride", "dtype"), [(8, 1, 1, FLOAT), (5, 1, 2, HALF), (20, 20, 1, FLOAT)], ids=str
)
def test_convolutions_over_many_bindings(tight, channels, groups, stride, dtype):
    x, weight = tight.randn(2, channels, 5001, dtype=dtype), tight.randn(channels, channels // groups, 7, dtype=dtype)
    geometry = {"stride": stride, "padding": 27, "dilation": 9, "groups": groups}
    skip = torch.randn_like(conv1d(x, weight, **geometry))

    def outputs(y, skip):
        return y + skip, (y * y).sum(-1) if dtype == FLOAT else y

    with tight.only(2):
        got = sf.conv1d(x, weight, **geometry, epilogue=lambda y: outputs(y, skip))
        spread = sf.conv_transpose1d(x, weight, **geometry)
    check(got, lambda x, weight, skip: outputs(conv1d(x, weight, **geometry), skip), x, weight, skip)
    check(spread, lambda x, weight: F.conv_transpose1d(x, weight, **geometry), x, weight)


def test_a_weight_and_a_row_over_many_bindings(tight):
    a, b = tight.randn(1, 16, dtype=FLOAT), tight.randn(16, 20_000, dtype=FLOAT)
    with tight.only():
        check(sf.matmul(a, b), torch.matmul, a, b)


@pytest.mark.parametrize(("stride", "dilation", "taps"), [(32, 1, 128), (9, 2, 125), (64, 6, 100)])
def test_a_transposed_weight_of_which_a_binding_holds_only_a_few_phases(tight, stride, dilation, taps):
    x, weight = tight.randn(1, 70, 131, dtype=FLOAT), tight.randn(70, 1, taps, dtype=FLOAT)
    geometry = {"stride": stride, "dilation": dilation, "padding": 13}
    with tight.only():
        got = sf.conv_transpose1d(x, weight, **geometry)
    check(got, lambda x, weight: F.conv_transpose1d(x, weight, **geometry), x, weight)


def test_antialias_and_spectra_over_many_bindings(tight):
    def both(x):
        x = x.detach().requires_grad_()
        y = sf.antialias(x, torch.sin)
        return y, *torch.autograd.grad(y, x, x), sf.istft(sf.stft(x[0], 16, 4) * 2, 16, 4)

    x = tight.randn(1, 4, 9000, dtype=FLOAT)
    with tight.only(4):
        got = both(x)
    with sf.use_backend("reference"):
        check(got, both, x)


def test_a_model_over_many_bindings(tight):
    model, x = Vocoder(), torch.randn(2, 8, 1500)
    fast = accelerate(tight, model, x[..., :20], strict=True)
    assert_agrees(fast, model, x)
    assert fast.report().activation_bytes > 10 * 2**16
    assert_close(fast(x, lengths=[1500, 701])[0][1:, :, :1402], seeded(model, x[1:, :, :701]), "fp32")
    stream = fast.stream()
    assert_close(torch.cat([*map(stream.push, x.split(700, -1)), stream.flush()], -1), seeded(model, x), "fp32")


def test_a_second_last_axis_longer_than_any_tile_could_span(on):
    x = torch.randn(2, 3, 2**16 + 1).mT
    with on.only():
        check(sf.snake(x[:1], x[0, :, 0]), snake, x[:1], x[0, :, :1])


def test_a_tensor_over_the_default_binding_of_128_mib(on):
    x = torch.arange(2**25 + 2**18).view(1, -1, 128).mT % 1009.0
    with on.only():
        assert torch.equal(sf.clamp(x, 5, 1000), x.clamp(5, 1000))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_every_16_bit_value_and_every_tie_is_rounded_as_torch_does(on, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:-1]  # an odd count
    halfway = values[1:].float() / 2 + values[:-1].float() / 2
    wide = torch.cat(
        [halfway, halfway.nextafter(halfway * 2), halfway.nextafter(halfway * 0), on.tensor([65520], FLOAT)]
    )
    wide = wide[~(wide.abs() < 2**-126)].view(1, 1, -1)  # a GPU may flush the others
    with on.only(2):
        copied = sf.pad1d(values, (0, 0))
        rounded = sf.conv1d(wide, torch.ones(1, 1, 1), epilogue=lambda y: y.to(dtype))
    torch.testing.assert_close(copied, values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(rounded, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_more_tensors_than_bindings(on):
    x, weight, bias = on.layer(8, 8, length=33, dtype=FLOAT)
    operands = [on.randn(2, 8, 31, dtype=(FLOAT, HALF)[index % 2]) for index in range(15)]

    def epilogue(y, *operands):
        totals = [y]
        for operand in operands:
            totals.append(totals[-1] + operand)
        return *totals[2:-1:2], totals[-1].half()

    with on.only():
        got = sf.conv1d(x, weight, bias, epilogue=lambda y: epilogue(y, *operands))
    assert len(got) == 8
    check(got[:-1], lambda x, w, b, *rest: epilogue(F.conv1d(x, w, b), *rest)[:-1], x, weight, bias, *operands)
    assert torch.equal(got[-1], (got[-2] + operands[-1]).half())


def test_a_tile_that_no_binding_holds_is_refused(tight):
    with tight.forced(), pytest.raises(RuntimeError, match=r"is \d+ bytes too large .*, which holds 65536 bytes"):
        sf.matmul(torch.ones(200, 1000), torch.ones(1000, 4))


def test_a_long_sum_is_right_or_refused(on):
    short, long = torch.ones(1, 150_000), torch.ones(1, 300_000)
    with on.forced():
        assert sf.linear(short, short).item() == 150_000
        if on.implementation.gpu.adapter.is_software:
            with pytest.raises(RuntimeError, match="may cut a loop short"):
                sf.linear(long, long)


# Shaders


@pytest.mark.parametrize("tile", tiles.TILES, ids=str)
def test_each_tile(on, tile):
    assert tiles.tile_for(tile.columns) == tile
    x, weight, bias = on.layer(20, tile.columns, taps=tiles.TILES.index(tile) * 3 + 1, length=150, dtype=FLOAT)
    with on.only():
        got = sf.conv1d(x, weight, bias, dilation=5, epilogue=lambda y: sf.snake(y, 0.7))
    check(got, lambda *tensors: snake(F.conv1d(*tensors, dilation=5), 0.7), x, weight, bias)


def test_no_shader_gives_an_array_a_second_name():
    """For DirectX, wgpu would define its constructor twice, and FXC would refuse the shader."""
    shaders = list(Path(tiles.__file__).with_name("wgsl").glob("*.wgsl"))
    assert shaders
    assert [each.name for each in shaders if re.search(r"alias \w+ = array", each.read_text(encoding="utf-8"))] == []


def test_dawn_finds_a_barrier_that_some_threads_skip():
    if not second_compiler.is_expected():
        pytest.skip("needs Dawn")
    shader = (
        "@compute @workgroup_size(8) fn main(@builtin(local_invocation_index) i: u32) { if %s { workgroupBarrier(); } }"
    )
    assert second_compiler.objection_to(shader % "true") is None
    assert "uniform control flow" in second_compiler.objection_to(shader % "i > 3")


# Transfers


def test_a_call_is_one_upload_one_submit_and_one_read_back(on, traffic):
    model = Vocoder()
    fast = accelerate(on, model, torch.randn(1, 8, 20), strict=True)
    stream = fast.stream()
    stream.push(torch.randn(1, 8, 50))
    for call in (fast, stream.push):
        call(torch.randn(1, 8, 40))
        traffic.clear()
        call(torch.randn(1, 8, 39))
        assert traffic == {"write_buffer": 1, "submit": 1, "map_async": 1}


def test_a_new_length_or_constant_compiles_nothing(on, traffic):
    fast = accelerate(on, Vocoder(), torch.randn(1, 8, 20))
    stream = fast.stream()

    def run(batch, length):
        with on.forced():
            sf.conv1d(*on.layer(length=length, batch=batch), epilogue=sf.FusedActivation.leaky_relu(1 / length))
            sf.istft(sf.stft(torch.randn(batch, length * 9), 16), 16)
        fast(torch.randn(batch, 8, length))

    run(1, 20)
    traffic.clear()
    for batch, length in [(1, 5), (3, 33), (2, 200)]:
        run(batch, length)
        stream.push(torch.randn(1, 8, length))
    assert traffic["submit"] > 0
    assert traffic["create_shader_module"] == traffic["create_compute_pipeline"] == 0


def test_only_a_call_longer_than_any_before_is_recorded(on, traffic):
    model = Vocoder()
    fast = accelerate(on, model, torch.randn(1, 8, 20))
    lengths = [*range(1, 21), *(round(20 * 1.2**power) for power in range(1, 24))]
    traffic.clear()
    with mock.patch.object(workspace, "Replay", wraps=workspace.Replay) as recordings:
        for length in [*lengths, *reversed(lengths)]:
            assert_agrees(fast, model, torch.randn(1, 8, length))
    assert [call.args[0].size.frames for call in recordings.call_args_list] == [40, 80, 160, 320, 640, 1280, 2560]
    assert traffic["create_shader_module"] == traffic["create_compute_pipeline"] == 0


class InTwoStages(Vocoder):
    def forward(self, x):
        y = self.up(x).flip(-1)
        return self.last(F.pad(y, (0, 1))), y[:, :3] * 2  # in fp16, the first one's items are no whole words


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_short_call_after_a_long_one_does_only_its_own_work(on, native, precision, monkeypatch):
    def work_of(x):
        with (
            spying_on(native.GPUComputePassEncoder, "dispatch_workgroups") as dispatches,
            spying_on(native.GPUCommandEncoder, "copy_buffer_to_buffer") as copies,
        ):
            results = fast(x, lengths=[70, 33, 51])[0]
        return results, [call.args[1:] for call in dispatches.mock_calls], sum(c.args[-1] for c in copies.mock_calls)

    monkeypatch.setattr(device, "_GAP_BYTES", 512)
    x = torch.randn(3, 8, 70)
    fast = accelerate(on, InTwoStages(), x, precision=precision)
    expected, grids, moved = work_of(x)
    fast(torch.randn(3, 8, 700))
    poison(fast)
    got, later_grids, later_moved = work_of(x)
    assert all(map(torch.equal, got, expected))
    assert later_grids == grids
    assert later_moved < 1.1 * moved


def test_a_packed_weight_goes_up_once(on, traffic):
    x, weight, bias = on.layer()
    packed, writes = sf.pack(weight), []
    with on.only(3):
        for each in (weight, packed, packed):
            traffic.clear()
            sf.conv1d(x, each, bias)
            writes.append(traffic["write_buffer"])
    assert writes == [3, 3, 2]


def test_threads_share_an_adapter(on):
    fast = accelerate(on, Vocoder(), torch.randn(1, 8, 20))
    models, inputs, results = [fast, fast, copy.deepcopy(fast)], [torch.randn(1, 8, n) for n in (30, 50, 70)], {}
    expected = [model(x) for model, x in zip(models, inputs, strict=True)]

    def work(index):
        results[index] = [models[index](inputs[index]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(each, expected[index]) for index in range(3) for each in results[index])


def test_an_interrupted_call_leaves_the_model_usable(on, native, monkeypatch):
    model, x = Vocoder(), torch.randn(1, 8, 20)
    fast = accelerate(on, model, x)

    def interrupted(buffer, *args):
        buffer.map_async(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(native.GPUBuffer, "map_sync", interrupted)
        fast(x)
    assert_agrees(fast, model, x)
