"""Builds and calls leave the process's other threads alone, and survive an interrupt."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_close, no_warnings, seeded
from harness import GPU_BACKENDS, REFERENCE, TRITON
from runtime.vocoders import Vocoder, assert_answers, latents

import snakefuse as sf
from snakefuse.backends.cuda_graphs import GraphMaker

pytestmark = no_warnings
TARGETS = [pytest.param(REFERENCE, id="reference"), *GPU_BACKENDS[:1]]


def noisy(model, hidden):
    return F.dropout(hidden + torch.randn_like(hidden), 0.2) + torch.rand(hidden.shape[0], 1, 1, device=hidden.device)


def attending(model, hidden):
    return F.scaled_dot_product_attention(*[hidden.mT[:, None]] * 3)[:, 0].mT


@pytest.mark.parametrize("middle", [noisy, attending])
@pytest.mark.parametrize("target", TARGETS)
def test_another_thread_finds_its_generator_and_its_switches_untouched(target, middle, monkeypatch):
    on, found, is_building = target.or_skip(), [], True
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    def look():
        found.append((torch.rand((), device=on.device).item(), torch.backends.cudnn.allow_tf32))

    class Interleaved(Vocoder):
        def forward(self, x):
            if is_building:
                pool.submit(look).result()
            return super().forward(x)

    model, x = Interleaved(middle), latents(device=on.device)
    with ThreadPoolExecutor(1) as pool:
        torch.manual_seed(7)
        fast = accelerate(on, model, x)
        is_building = False
        look()
        during, found = found, []
        torch.manual_seed(7)
        for _ in during:
            look()
        assert len(during) > 3
        assert during == found
        assert_answers(fast, model, x, precision=fast.report().precision)


class InInferenceMode(torch.nn.Conv1d):
    forward = torch.inference_mode()(torch.nn.Conv1d.forward)


@pytest.mark.gpu
@pytest.mark.parametrize("conv", [torch.nn.Conv1d, sf.nn.Conv1d, InInferenceMode])
def test_the_judge_is_exact_though_tf32_is_on(conv, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    model = torch.nn.Sequential(conv(64, 64, 7), torch.nn.Tanh(), conv(64, 64, 3), Mixing(64, 64))
    assert accelerate(TRITON, model, torch.randn(1, 64, 500)).report().snr > 100


class Mixing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.mT)


def test_threads_that_meet_a_change_at_once_all_follow_it():
    model, x = Vocoder(), latents()
    fast = accelerate(REFERENCE, model, x)
    with ThreadPoolExecutor(4) as pool:
        for gain in (2.0, 3.0):
            model.gain = gain
            for got in pool.map(fast, [x] * 8):
                assert_close(got, seeded(model, x), "fp32")


def test_a_build_keeps_what_another_thread_sets_meanwhile():
    class Labelled(Vocoder):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(setattr, self, "label", "theirs").result()
            return super().forward(x)

    model = Labelled()
    accelerate(REFERENCE, model, latents())
    assert model.label == "theirs"


def test_two_threads_build_at_once():
    def build(_):
        model, x = Vocoder(), latents()
        return accelerate(REFERENCE, model, x, strict=True), model, x

    with ThreadPoolExecutor(2) as pool:
        for each in list(pool.map(build, range(6))):
            assert_answers(*each)
    assert "__getattribute__" not in vars(torch.nn.Module)


@pytest.mark.gpu
def test_another_thread_draws_while_a_graph_is_captured():
    ours = torch.zeros(1, device="cuda")

    def draw():
        return torch.randn(5, device="cuda")

    def launch():
        ours.add_(1)
        drawn.append(pool.submit(draw).result())

    with ThreadPoolExecutor(1) as pool:
        drawn = []
        seeded(launch)
        seeded(GraphMaker(ours.device).capture, launch).replay()
    assert torch.equal(*drawn)
    assert ours.item() == 2


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_next_one_possible():
    ours, maker = torch.zeros(1, device="cuda"), GraphMaker(torch.device("cuda"))
    with pytest.raises(RuntimeError, match="captur"):
        maker.capture(lambda: (ours + 1).item())
    maker.capture(lambda: ours.copy_(ours + 1)).replay()
    assert ours.item() == 1


def interrupted(number, function, *args):
    """Ctrl-C comes as the Python call with this number begins. None if it came."""
    calls = itertools.count()

    def trace(frame, event, argument):
        if next(calls) == number:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        return function(*args)
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a generator that it lands in
@pytest.mark.parametrize("target", TARGETS)
def test_an_interrupted_push_or_flush_can_be_repeated(target):
    on, model = target.or_skip(), Vocoder()
    x = latents(200, device=on.device)
    fast = accelerate(on, model, x)
    stream, pieces, interrupts = fast.stream(), [], 0
    with torch.no_grad():
        for call in (*(lambda chunk=chunk: stream.push(chunk) for chunk in x.split(50, -1)), stream.flush):
            for number in itertools.count(len(pieces), 5):
                if (piece := interrupted(number, call)) is not None:
                    break
                interrupts += 1
            pieces.append(piece)
    assert interrupts > 50
    assert_close(torch.cat(pieces, -1), seeded(model, x), fast.report().precision)
