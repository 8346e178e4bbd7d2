"""A model that reads a spectrum's phase, as Kokoro does, with nothing but its draws left in torch."""

import pytest
import torch
from engines import WITHOUT_INTERPRETER, accelerate, assert_agrees, no_warnings, seeded, snr
from harness import CPU, GPU_BACKENDS, slow
from runtime.networks import Layer
from torch import nn
from torch.overrides import TorchFunctionMode
from zoo import ZOO, old_weight_norm, peer

import snakefuse as sf
from snakefuse.frontends.torch.rules.table import RULES
from snakefuse.frontends.torch.views import Complex

pytestmark = no_warnings


class ExactSource(TorchFunctionMode):
    """The oscillators' phases and the STFT in float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.stft:
            return func(args[0].double(), *args[1:], **kwargs | {"window": kwargs["window"].double()}).cfloat()
        result = func(args[0].double(), *args[1:], **kwargs) if func is torch.cumsum else func(*args, **kwargs or {})
        return result.float() if func is torch.sin else result


def assert_as_exact_as_the_original(fast, model, *args):
    with ExactSource():
        exact = seeded(model, *args)
    assert snr(seeded(fast, *args), exact) > snr(seeded(model, *args), exact) - 6
    assert snr(seeded(fast, *args), exact) > 22


@pytest.mark.parametrize("target", WITHOUT_INTERPRETER)
def test_magnitude_and_phase_in_every_quadrant(target):
    def polar(x, conv):
        z = torch.complex(x[:, :4], x[:, 4:])
        return conv(torch.cat([z.abs(), torch.angle(z)], 1))

    on, model = target.or_skip(), Layer(polar, nn.Conv1d(8, 8, 3, padding=1))
    x = torch.randn(2, 8, 50, device=on.device)
    x[:, 4, :20], x[:, 1, :20], x[:, 2::4, :20] = 0, 0, 0  # on each axis, and at the origin
    assert_agrees(accelerate(on, model, x, strict=True), model, x)


@pytest.mark.parametrize("target", [pytest.param(CPU, id="cpu"), *GPU_BACKENDS[:2]])
def test_kokoros_generator(target, tmp_path):
    on, entry = target.or_skip(), ZOO["kokoro"]
    model = entry.build()
    fast = accelerate(on, model, entry.inputs(1, 20), time_dim=entry.time_dim, strict=True)
    assert all("random numbers" in line for line in fast.report().in_torch)
    args = [each.to(on.device) for each in entry.inputs(2, 160)]
    assert_as_exact_as_the_original(fast, model, *args)

    audio, counts = seeded(fast, *args, lengths=[160, 45])
    assert counts.tolist() == [48000, 13500]
    assert snr(audio[:1], seeded(fast, *(each[:1] for each in args))) > 40
    assert audio[1, :, :13500].isfinite().all()
    assert not audio[1, :, 13500:].any()

    fast.save(tmp_path / "kokoro.safetensors")
    with on.forced():
        assert_as_exact_as_the_original(sf.load(tmp_path / "kokoro.safetensors", device=on.device), model, *args)


@slow
def test_kokoros_whole_decoder():
    def draw(frames):
        return (
            torch.randn(1, 512, frames),
            80 + 200 * torch.rand(1, 2 * frames),
            torch.randn(1, 2 * frames),
            torch.randn(1, 128),
        )

    with old_weight_norm():
        model = peer("kokoro.istftnet").Decoder(
            512, 128, 80, [3, 7, 11], [10, 6], 512, [[1, 3, 5]] * 3, [20, 12], 20, 5
        )
    fast = sf.accelerate(model.eval(), draw(10), time_dim=(-1, -1, -1, None), strict=True)
    assert_as_exact_as_the_original(fast, model, *draw(37))


def test_the_check_still_finds_a_wrong_graph(monkeypatch):
    monkeypatch.setitem(RULES, "complex", lambda build, real, imag: Complex(imag.signal, real.signal))
    model = Layer(lambda x, conv: conv(torch.complex(x[:, :4], x[:, 4:]).angle()), nn.Conv1d(4, 4, 3))
    with pytest.raises(RuntimeError, match="does not agree with the original"):
        sf.accelerate(model, torch.randn(1, 8, 50), strict=True)
