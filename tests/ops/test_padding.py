import pytest
import torch
import torch.nn.functional as F
from harness import FLOAT, NAN, check, lay_out, with_gradients
from hypothesis import assume, given
from hypothesis import strategies as st

import snakefuse as sf


def by_index(x, left, right, mode, value):
    if mode == "circular":
        return F.pad(x.reshape(1, -1, x.shape[-1]), (left, right), mode).reshape(*x.shape[:-1], -1)
    length = x.shape[-1]
    times = torch.arange(-left, length + right, device=x.device)
    if mode == "constant":
        return torch.where((times >= 0) & (times < length), x[..., times.clamp(0, length - 1)], value)
    mirrored = torch.where(times < length, times.abs(), 2 * length - 2 - times)
    return x[..., mirrored if mode == "reflect" else times.clamp(0, length - 1)]


@given(st.data())
def test_any_mode_amount_rank_and_strides(audio, data):
    draw = data.draw
    torch.manual_seed(0)
    length = draw(st.sampled_from([1, 2, 7, 40, 600]))
    outer = draw(st.sampled_from([(), (3,), (2, 8), (2, 24), (1, 1), (2, 3, 5)]))
    x = audio.randn(*outer, length, dtype=draw(st.sampled_from(audio.dtypes)))
    x = lay_out(x, draw(st.sampled_from(["plain", "transposed", "offset", "spaced"])))
    mode = draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    amounts = st.integers(-min(length, 3), {"reflect": length - 1, "circular": length}.get(mode, 50))
    left, right, value = draw(amounts), draw(amounts), 1.5 * (mode == "constant")
    kept = length + min(left, 0) + min(right, 0)
    assume(length + left + right > 0 and (mode != "circular" or max(left, right) <= kept))
    with audio.only():
        got = with_gradients(lambda x: sf.pad1d(x, (left, right), mode, value))(x)
    assert torch.equal(got[0], by_index(x, left, right, mode, value))
    check(got, with_gradients(lambda x: by_index(x, left, right, mode, value)), x)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate"])
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_it_is_torchs_and_keeps_the_layout(audio, mode, layout):
    x = lay_out(audio.randn(2, 96, 700), layout)
    x[0, 0, 1] = NAN
    with audio.only():
        got = sf.pad1d(x, (5, 6), mode)
    expected = F.pad(x, (5, 6), "constant" if mode == "zeros" else mode)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert (got.mT if layout == "transposed" else got).is_contiguous()


def test_circular_padding_wraps_what_a_crop_leaves(audio):
    with audio.only():
        assert sf.pad1d(audio.tensor([0, 1, 2, 3, 4]), (-2, 1), "circular").tolist() == [2, 3, 4, 2]


def test_the_widest_reflection(audio):
    x = audio.tensor([[[1, 2, 3]]], FLOAT)
    with audio.only():
        assert sf.pad1d(x, (2, 2), "reflect").tolist() == [[[3, 2, 1, 2, 3, 2, 1]]]
        with pytest.raises(ValueError, match=r"reflect padding of \(3, 0\) is too wide"):
            sf.pad1d(x, (3, 0), "reflect")


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64], ids=str)
def test_other_dtypes_run_on_the_reference(audio, dtype):
    x = audio.tensor([1, 0, 1], dtype)
    with sf.record() as launches:
        assert torch.equal(sf.pad1d(x, (1, 2)), F.pad(x, (1, 2)))
    assert launches == [("pad1d", "reference")]
