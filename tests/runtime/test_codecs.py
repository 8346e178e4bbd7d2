"""Other people's whole codecs, through their public methods, with nothing but random draws left in torch."""

import pytest
import torch
from engines import assert_close, no_warnings, poison, seeded
from harness import CPU, GPU_BACKENDS, REFERENCE, slow
from torch.utils._pytree import tree_map_only
from whole_codecs import DECODERS, ENCODERS
from zoo import module_of, peer

import snakefuse as sf
from snakefuse.frontends.torch.results import flatten

pytestmark = no_warnings
# ir/ tests each operator on every back end, so what differs here is the spelling. The zoo has Code2Wav and Vocos.
ON_THE_CPU = ("qwen_tts", "encodec", "hift")
OPERATORS = {
    "qwen_tts": {"lookup", "attention"},
    "mimi": {"lookup", "attention"},
    "moshi": {"lookup", "attention"},
    "encodec": {"lookup", "lstm"},
    "dac": {"lookup"},
    "snac_24k": {"lookup"},
    "snac_44k": {"lookup", "attention"},
    "xcodec2": {"lookup", "attention"},
    "neucodec": {"lookup", "attention"},
    "vibevoice": set(),
    "voxcpm": set(),
    "hift": {"phase"},
    "rvc": {"phase"},
}
STREAMABLE = ("qwen_tts", "mimi", "moshi", "encodec", "dac", "vibevoice", "voxcpm")
CAUSAL_ENCODERS = ("mimi", "moshi", "encodec")
TARGETS = [pytest.param(None, id="host"), *GPU_BACKENDS]


def built(codec, on, frames):
    """The model, its accelerated form, and a function that draws arguments."""

    def draw(batch, frames):
        return tree_map_only(torch.Tensor, lambda each: each.to(on.device), codec.draw(batch, frames))

    model = codec.build()
    module_of(model).to(on.device)
    with on.forced():
        fast = sf.accelerate(model, draw(1, frames), time_dim=codec.time_dim, strict=True)
    assert {each.backend for each in fast.report().launches} <= on.team
    return model, fast, draw


def tensors_of(result):
    return [each for each in flatten(result)[0] if isinstance(each, torch.Tensor)]


def window(codec, args, frames, items, start, stop):
    """Of arguments that have so many frames."""

    def cut(each):
        rate = each.shape[codec.time_dim] // frames
        if rate:
            each = each.narrow(codec.time_dim, start * rate, (stop - start) * rate)
        return each[items] if each.numel() else each

    return tree_map_only(torch.Tensor, cut, args)


def assert_all_close(got, expected, precision):
    assert type(got) is type(expected)
    for ours, theirs in zip(tensors_of(got), tensors_of(expected), strict=True):
        assert_close(ours, theirs, precision)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPERATORS)
def test_decode(name, target):
    codec, on = DECODERS[name], (target or (CPU if name in ON_THE_CPU else REFERENCE)).or_skip()
    model, fast, draw = built(codec, on, 12)
    precision, args = fast.report().precision, draw(2, 28)
    assert {each.op for each in fast.report().launches} & set().union(*OPERATORS.values()) == OPERATORS[name]
    for each in (args, draw(1, 8)):
        poison(fast)
        assert_all_close(seeded(fast, *each), seeded(model, *each), precision)

    result, counts = seeded(fast, *args, lengths=[8, 28])
    alone = seeded(lambda: [model(*window(codec, args, 28, [item], 0, stop)) for item, stop in enumerate([8, 28])])
    for got, count, expected in zip(tensors_of(result)[0], counts, alone, strict=True):
        assert_close(got[None, ..., :count], tensors_of(expected)[0], precision)

    if name in STREAMABLE:
        stream, chunks = fast.stream(), [(0, 1), (1, 14), (14, 15), (15, 28)]
        pieces = [*(stream.push(*window(codec, args, 28, slice(None), *each)) for each in chunks), stream.flush()]
        assert_close(torch.cat(pieces, -1), tensors_of(seeded(model, *args))[0], precision)
        assert bool(pieces[0].numel()) == (name not in ("encodec", "dac"))  # which reflect, and look ahead


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ENCODERS)
def test_encode(name, target):
    codec, on = ENCODERS[name], (target or (CPU if name == "snac_24k" else REFERENCE)).or_skip()
    model, fast, draw = built(codec, on, 320)
    (audio,) = draw(2, 700 // codec.step * codec.step)
    got, expected = fast(audio), seeded(model, audio)
    assert type(got) is type(expected)
    for ours, theirs in zip(tensors_of(got), tensors_of(expected), strict=True):
        if theirs.is_floating_point():
            assert_close(ours, theirs, fast.report().precision)
        else:
            assert theirs.unique().numel() > 3
            assert torch.equal(ours, theirs)

    if name in CAUSAL_ENCODERS:
        stream = fast.stream()
        pieces = [*map(stream.push, audio.split(150, -1)), stream.flush()]
        assert torch.equal(torch.cat(pieces, -1), tensors_of(expected)[0])


def test_an_encoder_whose_example_is_shorter_than_its_window():
    small = module_of(ENCODERS["mimi"].build())
    small.config.sliding_window = 60  # rows of 8 samples
    model = type(small)(small.config).eval()
    model.load_state_dict(small.state_dict())
    fast = sf.accelerate(model.encode, *ENCODERS["mimi"].draw(1, 400), backend="reference", strict=True)
    for samples in (200, 1500):
        (audio,) = ENCODERS["mimi"].draw(1, samples)
        with sf.record() as launches:
            assert torch.equal(fast(audio).audio_codes, seeded(model.encode, audio).audio_codes)
        assert ("attention", "reference") in launches


@slow
@pytest.mark.network
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_trained_mimi_whole_and_in_uneven_chunks(precision):
    model = peer("transformers").MimiModel.from_pretrained("kyutai/mimi").eval()
    glide = (torch.linspace(0, 70, 48_000) ** 2).sin()[None, None] / 4
    codes = seeded(model.encode, glide, num_quantizers=8).audio_codes
    fast = sf.accelerate(model.decode, codes[..., :12], precision=precision, backend="cpu", strict=True)
    stream, expected = fast.stream(), seeded(model.decode, codes).audio_values
    assert_close(fast(codes).audio_values, expected, precision)
    assert_close(
        torch.cat([*map(stream.push, codes.split([1, 9, 2, 13], -1)), stream.flush()], -1), expected, precision
    )


def test_codes_at_three_rates_in_a_list():
    codec = DECODERS["snac_24k"]
    model = codec.build()
    for block in module_of(model).modules():
        if type(block).__name__ == "NoiseBlock":
            block.linear.parametrizations.weight.original0.zero_()
    fast, (codes,) = sf.accelerate(model, codec.draw(1, 12), backend="reference", strict=True), codec.draw(2, 19)
    assert torch.equal(fast(codes=codes), fast(codes))

    stream = fast.stream()
    chunks = (window(codec, [codes], 19, slice(None), start, min(start + 4, 19)) for start in range(0, 19, 4))
    pieces = [*(stream.push(*chunk) for chunk in chunks), stream.flush()]
    assert_close(torch.cat(pieces, -1), seeded(model, codes), "fp32")
    with pytest.raises(ValueError, match=r"argument 0 must be like the example's, \[_, _, _\], got \[_, _\]"):
        fast(codes[:2])
