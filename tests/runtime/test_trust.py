"""What `accelerate` promises about the user's model, its own checks, and its errors."""

import copy
import pickle
import random
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engines import accelerate, assert_agrees, assert_close, moved, no_warnings, seeded
from harness import GPU_BACKENDS, HOPPER, REFERENCE
from torch import nn
from zoo import old_weight_norm

import snakefuse as sf
from snakefuse import cache
from snakefuse.backends.cuda_graphs import GraphMaker
from snakefuse.runtime import workspace

pytestmark = no_warnings
C = 8


class Decoder(nn.Module):
    rate = 24000

    def __init__(self):
        super().__init__()
        self.first, self.up = nn.Conv1d(C, 16, 3, padding=1), nn.ConvTranspose1d(16, C, 4, 2, 1)

    def forward(self, x, gain=None, flip=False):
        y = self.up(self.first(x).tanh())
        return y if gain is None else y * gain[..., None]

    def both(self, x):
        y = self(x)
        return {"audio": y, "rest": (y.mean(-1), 7)}


class Noisy(Decoder):
    def forward(self, x):
        torch.rand(3, device=x.device)  # unused, but it moves the generator
        y = self.first(x)
        y = self.up(y + torch.randn_like(y.mT.contiguous().mT))
        return y + torch.randn(y.shape[0], 1, y.shape[2], device=x.device)


def example(batch=1, frames=20):
    return torch.randn(batch, C, frames)


def test_draws_keep_their_order_and_building_makes_none(on):
    model, (x,) = Noisy().to(on.device), moved(on, example())
    generator = torch.get_device_module(on.device) if on.device != "cpu" else torch
    before = generator.get_rng_state()
    fast = accelerate(on, model, x)
    assert torch.equal(generator.get_rng_state(), before)
    assert_agrees(fast, model, x[..., :11])
    ours = generator.get_rng_state()
    seeded(model, x[..., :11])
    assert torch.equal(ours, generator.get_rng_state())


def test_outputs_are_fresh_and_inputs_untouched(on):
    model = nn.Sequential(nn.ReLU(inplace=True), Decoder())
    fast = accelerate(on, model, example())
    a, b = moved(on, (example(), example()))
    before = a.clone()
    first = fast(a)
    kept = first.clone()
    for _ in range(3):
        assert not torch.equal(fast(b), kept)
    assert torch.equal(first, kept)
    assert torch.equal(a, before)
    assert torch.equal(fast(a), kept)
    assert not first.requires_grad


def test_inference_mode_poisons_nothing():
    model, x = Decoder(), example(2, 50)
    with torch.inference_mode():
        fast = accelerate(REFERENCE, model, example())
        inside = fast(x)
    assert torch.equal(fast(x), inside)
    assert torch.equal(fast(x[:1, :, :9]).add_(1), fast(x[:1, :, :9]) + 1)


def test_weight_norm_is_folded_from_its_parts():
    with old_weight_norm():
        model = nn.utils.weight_norm(nn.Conv1d(1, 1, 2, bias=False))
    model.load_state_dict({"weight_g": torch.tensor([[[10.0]]]), "weight_v": torch.tensor([[[3.0, 4.0]]])})
    fast, x = accelerate(REFERENCE, model, torch.randn(1, 1, 9)), torch.ones(1, 1, 2)
    assert fast(x).item() == pytest.approx(14)
    model.weight_g.data.mul_(2)
    assert fast(x).item() == pytest.approx(28)
    assert model.state_dict().keys() == {"weight_g", "weight_v"}


def test_it_can_be_assigned_back():
    parent, other, x = nn.Sequential(nn.Tanh(), Decoder()), nn.Sequential(nn.Tanh(), Decoder()), example()
    expected, keys = seeded(parent, x), list(parent.state_dict())
    parent[1] = accelerate(REFERENCE, parent[1], x)
    assert (list(parent.state_dict()), parent[1].rate, parent[1].up.stride) == (keys, 24000, (2,))
    with sf.record() as launches:
        assert_close(parent.eval().to("cpu")(x), expected, "fp32")
    assert len(launches) == 3

    parent.load_state_dict(other.state_dict())
    assert_close(parent(x), seeded(other, x), "fp32")
    assert_close(accelerate(REFERENCE, parent, x, strict=True)(x), seeded(other, x), "fp32")
    assert_close(parent.bfloat16()(x.bfloat16()).float(), seeded(other, x), "bf16")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_builds_itself_again(clone):
    model = Decoder()
    nn.utils.parametrizations.weight_norm(model.up)
    fast, x = accelerate(REFERENCE, model, example()), example(2, 7)
    assert torch.equal(clone(fast)(x), fast(x))
    assert clone(fast).state_dict().keys() == model.state_dict().keys()


@pytest.mark.usefixtures("_fresh_dynamo")
def test_inside_a_compiled_function():
    fast, x = accelerate(REFERENCE, Decoder(), example()), example(2, 7)
    assert torch.equal(torch.compile(lambda x: fast(2 * x) + 1, backend="eager")(x), fast(2 * x) + 1)
    for compiled in (fast, nn.Sequential(fast)):
        with sf.record() as launches:
            assert torch.equal(torch.compile(compiled, backend="eager")(x), fast(x))
        assert tuple(launches) == 2 * fast.report().launches


def test_bound_methods_several_arguments_and_several_results():
    model, x, gain = Decoder(), example(3, 9), torch.rand(3, C)
    got, expected = accelerate(REFERENCE, model.both, example())(x), seeded(model.both, x)
    assert_close(got["audio"], expected["audio"], "fp32")
    assert_close(got["rest"][0], expected["rest"][0], "fp32")
    assert got["rest"][1] == 7

    fast = accelerate(REFERENCE, model, (example(), gain[:1]), time_dim=(-1, None), strict=True)
    assert_agrees(fast, model, x, gain)
    assert_agrees(fast, model, x, gain[:1])
    assert torch.equal(fast(x, gain=gain, flip=False), fast(x, gain))
    with pytest.raises(TypeError, match="'flip' was not in the example"):
        fast(x, gain, True)
    with pytest.raises(ValueError, match="batch and length must go with the first"):
        fast(x, gain[:2])


def test_unbatched_input():
    model = Decoder()
    assert_agrees(accelerate(REFERENCE, model, example()[0], strict=True), model, example(1, 33)[0])


def test_fp16_overflow_moves_to_a_safer_precision(on):
    model, (x,) = nn.Sequential(nn.Conv1d(C, C, 3), nn.Conv1d(C, C, 3)).to(on.device), moved(on, example())
    model[0].weight.data *= 3e5
    safer = "tf32" if on.device == "cuda" else "fp32"
    with pytest.warns(UserWarning, match=f"in fp16 the model overflows.*moving to {safer}"), on.forced():
        fast = sf.accelerate(model, x, precision="fp16")
    assert fast.report().precision == safer
    assert {each.backend for each in fast.report().launches} == {"cuda" if on.backend == "hopper" else on.backend}
    assert_agrees(fast, model, x)


def test_an_example_of_zeros_still_shows_an_overflow():
    model = nn.Sequential(nn.Conv1d(C, C, 3), nn.Conv1d(C, C, 3))
    model[0].weight.data *= 2e5
    with pytest.warns(UserWarning, match="overflows"):
        sf.accelerate(model, torch.zeros(1, C, 20), precision="fp16")


def test_eval_after_accelerate_turns_dropout_off():
    model, x = nn.Sequential(Decoder(), nn.Dropout(0.5)), example()
    fast = accelerate(REFERENCE, model, x)
    assert_agrees(fast, model, x)
    assert fast.eval().report().in_torch == ()
    assert not model.training
    assert_agrees(fast, model, x)


def test_losing_too_much_moves_to_a_safer_precision():
    model = nn.Sequential(nn.Conv1d(C, C, 3), nn.Conv1d(C, C, 2, bias=False))
    model[0].bias.data += 200  # which the second layer's difference cancels
    model[1].weight.data[..., 1] = -model[1].weight.data[..., 0]
    with pytest.warns(UserWarning, match=r"in fp16 the model gives an SNR of \d+\.\d dB.*moving to fp32"):
        assert sf.accelerate(model, example(), precision="fp16").report().precision == "fp32"


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
@pytest.mark.parametrize("target", [pytest.param(REFERENCE, id="reference"), GPU_BACKENDS[1]])
def test_each_precision(target, precision):
    model = Decoder()
    fast = accelerate(target.or_skip(), model, example(), precision=precision)
    assert_agrees(fast, model, *moved(target, example(2, 300)))
    is_rounded = precision != "tf32" or target.device == "cuda"
    assert (fast.report().snr < 90) == is_rounded


class Forgetful(Decoder):
    def forward(self, x):
        return super().forward(x) * random.random()


class Looping(Decoder):
    def forward(self, x):
        return torch.cat([self.first(x[..., t : t + 1]) for t in range(x.shape[-1])], -1)


def test_models_that_cannot_be_accelerated_are_refused():
    with pytest.raises(RuntimeError, match="does not agree with the original"):
        sf.accelerate(Forgetful(), example())
    with pytest.raises(RuntimeError, match=r"cannot be captured.*test_trust\.py:\d+"):
        sf.accelerate(Looping(), example())
    with pytest.raises(RuntimeError, match="it returns a Random"):
        sf.accelerate(lambda x: (x, random.Random()), example())
    for norm in (nn.BatchNorm1d(C), nn.InstanceNorm1d(C, track_running_stats=True)):
        training = nn.Sequential(Decoder(), norm)
        before = copy.deepcopy(training.state_dict())
        with pytest.raises(ValueError, match=r"changes one of its own tensors.*model\.eval"):
            sf.accelerate(training, example())
        assert all(torch.equal(value, before[key]) for key, value in training.state_dict().items())
    with pytest.warns(UserWarning, match="the whole model stays in torch"):
        assert "float64" in str(sf.accelerate(Decoder().double(), example().double()).report())


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        (torch.zeros(1, C + 1, 9), {}, RuntimeError, "to have 8 channels"),
        (torch.zeros(1, C, 0), {}, ValueError, "is empty"),
        (torch.full((1, C, 9), torch.nan), {}, ValueError, "itself gives NaN"),
        ("text", {}, TypeError, "example must be a tensor"),
        (torch.zeros(1, C, 9), {"precision": "int8"}, ValueError, "precision must be one of"),
        (torch.zeros(1, C, 9), {"backend": "tpu"}, ValueError, "no back end named"),
        (torch.zeros(1, C, 9), {"backend": "hopper"}, RuntimeError, "needs an NVIDIA Hopper GPU"),
        (torch.zeros(1, C, 9), {"time_dim": 3}, ValueError, "has 3 axes"),
        (torch.zeros(1, C, 9), {"time_dim": 1}, RuntimeError, "Check time_dim"),
        (torch.zeros(1, C, 9), {"time_dim": (2, None)}, ValueError, "one for each"),
    ],
)
def test_bad_arguments(given, options, error, message):
    with pytest.raises(error, match=message):
        sf.accelerate(Decoder(), given, **options)


@pytest.mark.parametrize(
    ("x", "lengths", "error", "message"),
    [
        (torch.zeros(1, C + 1, 9), None, ValueError, "takes 8 channels on axis 1, not 9"),
        (torch.zeros(C, 9), None, ValueError, "must have 3 axes"),
        (torch.zeros(1, C, 9).half(), None, TypeError, "example's dtype"),
        (torch.zeros(1, C, 9, device="meta"), None, ValueError, "example's device"),
        (torch.zeros(1, C, 9, requires_grad=True), None, RuntimeError, "has no gradients"),
        (torch.zeros(1, C, 0), None, RuntimeError, "Kernel size can't be greater"),
        ([1, 2], None, TypeError, "must be a tensor"),
        (torch.zeros(2, C, 9), [9], ValueError, "has 1 values, but the batch has 2"),
        (torch.zeros(2, C, 9), [9, 10], ValueError, "between 1 and the input's 9"),
        (torch.zeros(2, C, 9), [9, 0], ValueError, "between 1 and the input's 9"),
        (torch.zeros(2, C, 9), torch.tensor([9.0, 2.5]), TypeError, "integers"),
    ],
)
def test_bad_calls(x, lengths, error, message):
    model = Decoder()
    fast = accelerate(REFERENCE, model, example())
    with pytest.raises(error, match=message):
        fast(x, lengths=lengths)
    assert_agrees(fast, model, example())


def test_the_report():
    assert str(accelerate(REFERENCE, nn.Sequential(OrderedDict(α=Noisy())), example()).report()).isascii()
    report = accelerate(REFERENCE, Noisy(), example()).report()
    assert report.activation_bytes > 0
    for words in (
        "first: conv1d 8->16 k3",
        "randn_like: it may draw",
        "3 on reference",
        "fp32",
        f"{report.snr:.1f} dB",
    ):
        assert words in str(report)


def test_threads_on_streams_of_their_own(on):
    model = Decoder()
    fast = accelerate(on, model, example())
    inputs = moved(on, [example(1 + each % 2, 5 + 7 * each) for each in range(8)])

    def call(x):
        if not x.is_cuda:
            return fast(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            y = fast(x)
            torch.cuda.current_stream().synchronize()
        return y

    expected = [seeded(model, x).cpu() for x in inputs]
    rounds = 4 if on.device == "cuda" else 1
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(pool.map(call, inputs * rounds), expected * rounds, strict=True):
            assert_close(got.cpu(), wanted, fast.report().precision)


@pytest.mark.gpu
def test_a_capture_takes_no_work_from_another_thread():
    ours, theirs = torch.zeros(1, device="cuda"), torch.zeros(64, device="cuda")
    streams = [torch.cuda.Stream(priority=-(each % 2)) for each in range(64)]  # all that torch has of both

    def count_on_each():
        for place, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                theirs[place].add_(1)

    def launch():
        ours.add_(1)
        pool.submit(count_on_each).result()

    with ThreadPoolExecutor(1) as pool:
        torch.cuda.synchronize()
        launch()  # loads the kernels
        graph = GraphMaker(ours.device).capture(launch)
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    assert (ours.item(), theirs.tolist()) == (4, [2] * 64)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_BINDINGS", 3)
    model = Decoder()
    fast = accelerate(REFERENCE, model, example())
    for batch in (1, 2, 3, 4, 5, 1):
        assert_agrees(fast, model, example(batch))
    kept = fast._captured.runner.workspace
    assert len(kept._replays) <= len(kept._bindings) == 3


def test_buffers_share_the_arena():
    model = nn.Sequential(*(nn.Conv1d(C, C, 3, padding=1) for _ in range(12)))
    assert accelerate(REFERENCE, model, example(1, 1024)).report().activation_bytes == 2 * C * 1024 * 4


@pytest.mark.gpu
def test_no_length_or_batch_compiles_a_kernel_and_graphs_give_the_same_bits(monkeypatch):
    model = Decoder()
    fast = accelerate(HOPPER.or_skip(), model, example(1, 100))
    fetched = []
    monkeypatch.setattr(cache, "read", lambda *key: fetched.append(key))
    for batch, frames in [(1, 1), (1, 16), (1, 17), (2, 33), (1, 5000), (16, 300), (1, 100), (1, 70000)]:
        x = example(batch, frames).cuda()
        launched, captured, replayed = (fast(x) for _ in range(3))
        assert_close(launched, seeded(model, x), "fp16")
        assert torch.equal(launched, captured)
        assert torch.equal(launched, replayed)
    assert fetched == []
    assert all(replay.recording.is_warm for replay in fast._captured.runner.workspace._replays.values())


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_inside_the_callers_graph(target):
    model = Decoder()
    fast = accelerate(target.or_skip(), model, example())
    x, graph = example(2, 45).cuda(), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y, (ragged, counts) = fast(x), fast(x, lengths=[45, 30])
    for _ in range(2):
        fast(example(3, 900).cuda())  # which moves the arena
        x.copy_(example(2, 45))
        graph.replay()
        assert_close(y, seeded(model, x), fast.report().precision)
        assert_close(ragged[1:, :, :60], seeded(model, x[1:, :, :30]), fast.report().precision)
        assert counts.tolist() == [90, 60]
