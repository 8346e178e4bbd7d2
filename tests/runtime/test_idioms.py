"""Ways in which models hand over their arguments, and spell the steps between their convolutions."""

import copy
import dataclasses
import operator
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from engines import accelerate, assert_agrees, assert_close, no_warnings, seeded
from harness import REFERENCE
from runtime.networks import C, Layer
from torch import nn

import snakefuse as sf

pytestmark = no_warnings


def written_istft(x, limit=None):
    window = torch.hann_window(8) + 0.1
    frames = torch.fft.irfft(torch.complex(x[:, :5], x[:, 3:]).mT, 8).mT * window[:, None]
    fold = {"output_size": (1, (x.shape[2] - 1) * 2 + 8), "kernel_size": (1, 8), "stride": (1, 2)}
    envelope = F.fold(window.square().expand(1, x.shape[2], -1).mT, **fold)[:, 0, :, 3:-3]
    return F.fold(frames if limit is None else frames.clamp(-limit, limit), **fold)[:, 0, :, 3:-3] / envelope


def assigned(x):
    y = torch.zeros(x.shape[0], 6, x.shape[2])
    y[:, 0], y[:, 2:5] = x[:, 3], x[:, :3].tanh()
    y[:, -1] = 2
    return y


def in_stereo(x):
    mono = F.conv1d(x.reshape(x.shape[0] * 2, C // 2, -1), WEIGHT).tanh()
    return F.layer_norm(mono.mT, [3]).mT.reshape(x.shape[0], 6, -1)


WINDOW, WEIGHT = torch.hann_window(8), torch.linspace(-1, 1, 6 * C).sin().view(3, C // 2, 4).flip(0) ** 3
IDIOMS = {
    "zeros joined in time": lambda x: torch.cat([x.new_zeros(x.shape[0], C, 3), x, torch.zeros(x.shape[0], C, 1)], -1),
    "the mean of a stack": lambda x: torch.stack([x.tanh(), x.sin(), x]).mean(0),
    "channels unbound and stacked": lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "channels repeated": lambda x: x[:, :4].repeat_interleave(2, 1),
    "an inverse STFT written out": written_istft,
    "a number joined in time": lambda x: torch.cat([torch.full((len(x), C, 2), 0.5), x], -1),
    "the first row repeated": lambda x: torch.cat([x[..., :1].expand(-1, -1, 3), x], -1),
    "channels shuffled into time": lambda x: x.unflatten(1, (-1, 2)).transpose(2, 3).flatten(2),
    "channels shuffled into time, phase first": lambda x: x.mT.reshape(x.shape[0], -1, C // 4).mT,
    "two signals interleaved": lambda x: torch.stack([x.sin(), x], -1).flatten(2),
    "zeros put between rows": lambda x: torch.stack([x, torch.zeros_like(x)], -1).flatten(2),
    "rows repeated by a view": lambda x: x[..., None].expand(-1, -1, -1, 3).flatten(2),
    "channels reversed": lambda x: x.flip(1),
    "channels shuffled": lambda x: x.view(x.shape[0], 2, C // 2, -1).transpose(1, 2).flatten(1, 2),
    "some channels picked": lambda x: x[:, [5, 6, 0]],
    "every third row": lambda x: x[..., 1::3],
    "average pooling": lambda x: F.avg_pool1d(x, 4, 2, 1),
    "max pooling": lambda x: F.max_pool1d(x, 3, 2, 1),
    "linear upsampling": lambda x: F.interpolate(x, scale_factor=3, mode="linear"),
    "linear upsampling to a size": lambda x: F.interpolate(x, size=x.shape[2] * 4, mode="linear"),
    "linear downsampling": lambda x: F.interpolate(x, scale_factor=0.25, mode="linear"),
    "rows of all items in one": lambda x: F.normalize(x.mT.reshape(-1, C)).view(x.shape[0], -1, C).mT,
    "channels assigned": assigned,
    "a short STFT": lambda x: torch.view_as_real(torch.stft(x[:, 0], 8, 2, window=WINDOW, return_complex=True))[..., 1],
    "stereo folded into the batch": in_stereo,
    "stereo joined along the batch": lambda x: torch.cat(F.conv1d(torch.cat(x.chunk(2, 1)), WEIGHT).chunk(2), 1),
    "sizes through numpy": lambda x: F.pad(x, (0, int(numpy.ceil(x.shape[2] / 1)) - x.shape[2] + numpy.int64(2))),
}


def after_a_layer(function):
    return nn.Sequential(nn.Conv1d(C, C, 3, padding=1), Layer(function))


@pytest.mark.parametrize("name", IDIOMS)
def test_it_leaves_nothing_in_torch_and_streams(name):
    model, x = after_a_layer(IDIOMS[name]), torch.randn(2, C, 31)
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert_agrees(fast, model, x)
    stream = fast.stream()
    assert_close(torch.cat([*map(stream.push, x.split(9, -1)), stream.flush()], -1), seeded(model, x), "fp32")


LOOKALIKES = {
    "zeros as long as the signal": lambda x: torch.cat([x.new_zeros(x.shape), x], -1),
    "the largest of a stack": lambda x: torch.stack([x.tanh(), x]).amax(0),
    "a stack summed over time": lambda x: torch.stack([x.tanh(), x], 1).sum(-1)[..., None].flatten(1, 2),
    "the signal twice over": lambda x: x.repeat(1, 1, 2),
    "the batch twice over": lambda x: x.repeat(2, 1, 1),
    "items in another order": lambda x: x.flip(0),
    "time reversed": lambda x: x.flip(2),
    "time and channels swapped": lambda x: x.reshape(x.shape[0], -1, C).mT,
    "a shuffle with a longest length": lambda x: x.unflatten(1, (-1, 2)).mT[:, :, :25].flatten(2),
    "a shuffle of the first items": lambda x: x.unflatten(1, (-1, 2))[:3].mT.flatten(2),
    "rows of all items, time first": lambda x: x.permute(2, 0, 1).reshape(-1, C).tanh().view(x.shape[0], -1, C),
    "a mean over the rows of all items": lambda x: x - x.mT.reshape(-1, C).mean(0)[:, None],
    "a loss that is squared": lambda x: x * F.mse_loss(x, x.tanh()) ** 2,
    "a later row assigned": lambda x: x.clone().index_fill_(2, torch.tensor([3]), 0),
    "the size of an STFT's bins": lambda x: torch.stft(x[:, 0], 8, 2, window=WINDOW, return_complex=True).abs(),
    "upsampling with aligned corners": lambda x: F.interpolate(x, scale_factor=2, mode="linear", align_corners=True),
    "an inverse STFT whose frames are clamped": lambda x: written_istft(x, limit=100),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_one_stays_in_torch(name):
    model = after_a_layer(LOOKALIKES[name])
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20))
    assert fast.report().in_torch
    assert_agrees(fast, model, 1000 * torch.randn(4, C, 31))


def test_time_shuffled_into_channels():
    model = after_a_layer(lambda x: x.unflatten(2, (-1, 4)).transpose(2, 3).flatten(1, 2))
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert_agrees(fast, model, torch.randn(2, C, 44))
    with pytest.raises(RuntimeError, match="unflatten"):  # as the original does
        fast(torch.randn(2, C, 43))


class Remembering(nn.Conv1d):
    def __init__(self, special=()):
        super().__init__(C, C, 4, 4)
        self.paddings, self.special = {}, dict(special)

    def forward(self, x):
        length = int(x.shape[2])
        if length not in self.paddings:
            self.paddings[length] = self.special.get(length, -length % 4)
        return super().forward(F.pad(x, (0, self.paddings[length])))


def test_padding_that_is_remembered_by_length():
    model = Remembering()
    model(torch.randn(1, C, 31))
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert model.paddings == {length: -length % 4 for length in map(operator.index, model.paddings)}
    for frames in (31, 20, 57, 57):
        assert_agrees(fast, model, torch.randn(2, C, frames))
    assert Remembering.forward.__code__.co_names[0] == "int"


@pytest.mark.parametrize("table", ["paddings", "special"])
def test_a_table_of_special_lengths_is_no_memo(table):
    model, x = Remembering(), torch.randn(1, C, 57)
    getattr(model, table)[57] = 7
    with pytest.warns(UserWarning, match="the whole model stays in torch"):
        fast = sf.accelerate(model, torch.randn(1, C, 20))
    assert_close(fast(x), seeded(model, x), "fp32")


def test_a_longest_length_holds_for_calls_and_not_for_streams():
    def limited(x):
        if x.shape[2] > 300:
            raise ValueError("too long")
        return x.tanh()

    model, x = after_a_layer(limited), torch.randn(1, C, 400)
    fast = accelerate(REFERENCE, model, x[..., :20], strict=True)
    with pytest.raises(ValueError, match="too long"):
        fast(x)
    stream = fast.stream()
    assert_close(
        torch.cat([*map(stream.push, x.split(90, -1)), stream.flush()], -1), seeded(model[0], x).tanh(), "fp32"
    )


@dataclasses.dataclass
class Posterior:
    mean: torch.Tensor
    extras: dict

    def doubled(self):
        return 2 * self.mean


def test_a_result_that_is_a_plain_object():
    model, x = after_a_layer(lambda x: [Posterior(x.tanh(), {"scale": x.exp(), "name": "z"})]), torch.randn(2, C, 31)
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    (got,), (expected,) = fast(x), seeded(model, x)
    assert_close(got.doubled(), expected.doubled(), "fp32")
    assert_close(got.extras["scale"], expected.extras["scale"], "fp32")
    assert got.extras["name"] == "z"


class Cached(nn.Conv1d):
    def forward(self, features, cache):
        audio = super().forward(features)
        if cache.shape[-1]:
            audio[..., : cache.shape[-1]] = cache
        return audio


def test_keywords_and_an_empty_tensor():
    model, x, empty = Cached(C, 1, 3), torch.randn(2, C, 31), torch.zeros(1, 1, 0)
    fast = sf.accelerate(model, {"cache": empty, "features": torch.randn(1, C, 20)}, backend="reference", strict=True)
    assert_agrees(fast, model, x, empty)
    with pytest.warns(UserWarning, match="argument 1 was empty in the example"):
        assert torch.equal(fast(features=x, cache=torch.ones(1, 1, 7)), seeded(model, x, torch.ones(1, 1, 7)))


class WithSpeaker(nn.Conv1d):
    def forward(self, x, speaker):
        return super().forward(torch.cat([x, speaker[:, :, None].repeat(1, 1, x.shape[2])], 1))


def test_a_vector_that_is_repeated_over_time():
    model = WithSpeaker(C + 3, C, 3, padding=1)
    fast = accelerate(REFERENCE, model, (torch.randn(1, C, 20), torch.randn(1, 3)), time_dim=(-1, None), strict=True)
    assert_agrees(fast, model, torch.randn(2, C, 31), torch.randn(2, 3))


def test_it_says_which_module_keeps_most_of_the_work_in_torch():
    class Sorting(nn.Conv1d):
        def forward(self, x):
            return super().forward(torch.from_numpy(numpy.sort(x.numpy(), 1)))

    model = nn.Sequential(nn.Conv1d(C, C, 3), Sorting(C, C, 9, padding=4))
    with pytest.warns(UserWarning, match="75% of the work stays in torch, the most of it in `1`: `numpy` at"):
        sf.accelerate(model, torch.randn(1, C, 20), backend="reference")
    sf.accelerate(nn.Sequential(nn.Conv1d(C, C, 9), Sorting(C, C, 3)), torch.randn(1, C, 200), backend="reference")


def test_strict_lets_random_draws_stay_in_torch():
    model = after_a_layer(lambda x: x + torch.randn(x.shape))
    fast = accelerate(REFERENCE, model, torch.randn(1, C, 20), strict=True)
    assert fast.report().in_torch == ("1: randn: it may draw random numbers",)
    assert_agrees(fast, model, torch.randn(2, C, 9))


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(C, C, 3)

    def forward(self, inputs, gain):
        return self.conv(inputs["mel"] + inputs["more"][0][:, None]) * gain


def conditioning(batch, frames):
    return {"mel": torch.randn(batch, C, frames), "more": (torch.randn(batch, frames),)}


def test_tensors_inside_a_dict():
    model = Conditioned()
    fast = accelerate(REFERENCE, model, (conditioning(1, 20), 2.0), time_dim=(-1, None), strict=True)
    inputs = conditioning(2, 33)
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), sf.accelerate(fast, (inputs, 2.0))):
        assert_close(each(inputs, gain=2.0), seeded(model, inputs, 2.0), "fp32")
    model.conv = nn.Conv1d(C, 4, 5)
    assert_close(fast(inputs, 2.0), seeded(model, inputs, 2.0), "fp32")
    with pytest.raises(ValueError, match="argument 0 must be like the example's"):
        fast({"mel": inputs["mel"]}, 2.0)


def test_a_model_that_changes_its_list_is_refused():
    conv = nn.Conv1d(C, C, 3)
    with pytest.raises(ValueError, match="changes a list or a dict that it is given"):
        sf.accelerate(lambda inputs: conv(inputs.pop()), ([torch.randn(1, C, 20)],))
