"""Other people's models, unmodified, against themselves."""

import pytest
import torch
from engines import (
    WITHOUT_INTERPRETER,
    assert_agrees,
    assert_close,
    moved,
    no_warnings,
    ops_of,
    poison,
    seeded,
)
from harness import CPU, CRAMPED, IS_EXHAUSTIVE, REFERENCE
from runtime.zoo_builds import build, check_streams
from zoo import ZOO, module_of

pytestmark = no_warnings

# The modules, or the model's own calls, that may stay in torch. Any other model is lowered whole.
IN_TORCH = {
    "bigvgan_qwen": ("squeeze", "cpu"),
    "snac": tuple(f"model.{stage}.block.2: randn" for stage in range(2, 6)),
    "kokoro": ("getitem", "f0_upsamp", "transpose", "m_source", "squeeze", "stft", "abs", "angle"),
}
STREAMABLE = ["dac", "dac_encoder", "dac_descript", "bigvgan", "bigvgan_qwen", "code2wav", "code2wav_stack", "oobleck"]
STREAMABLE += ["hifigan", "hifigan_speecht5", "vocos_center", "vocos_same"]


def cut(entry, args, item, frames):
    axes = entry.time_dim if isinstance(entry.time_dim, tuple) else [entry.time_dim] * len(args)
    items = (each[item : item + 1] for each in args)
    return [each if axis is None else each.narrow(axis, 0, frames) for each, axis in zip(items, axes, strict=True)]


@pytest.mark.parametrize("target", WITHOUT_INTERPRETER)
@pytest.mark.parametrize("name", ZOO)
def test_any_length_any_batch_ragged_and_streamed(target, name):
    on = target.or_skip(is_heavy=name != "dac_44k" or target == CRAMPED)
    if on == REFERENCE and name not in ("dac", "vocos_center") and not IS_EXHAUSTIVE:
        pytest.skip("the cpu back end runs this model; set SNAKEFUSE_TEST_ALL=1")
    if on == CPU and name == "code2wav" and not IS_EXHAUSTIVE:
        pytest.skip("test_codecs.py decodes with the same layers; set SNAKEFUSE_TEST_ALL=1")
    entry, model, fast = build(on, name)
    state = {key: value.clone() for key, value in module_of(model).state_dict().items()}
    report = fast.report()
    assert bool(report.in_torch) == (name in IN_TORCH)
    assert all(line.startswith(IN_TORCH.get(name, ())) for line in report.in_torch)

    sizes = [(1, 20), (2, 8), (1, 33), (1, 65), (1, 31), (3, 17)]
    for batch, frames in sizes[:3] if on.is_spared else sizes:
        assert_agrees(fast, model, *moved(on, entry.inputs(batch, frames * entry.hop + entry.hop // 3, seed=frames)))

    lengths = [frames * entry.hop + entry.hop // 7 for frames in (9, 23, 16)]
    args = moved(on, entry.inputs(3, 25 * entry.hop))
    alone = seeded(lambda: [model(*cut(entry, args, *each)) for each in enumerate(lengths)])
    for padded, axis in zip(args, entry.time_dim if len(args) > 1 else [entry.time_dim], strict=True):
        for item, frames in enumerate(lengths if axis is not None else ()):
            padded[item : item + 1].movedim(axis, -1)[..., frames:] = torch.nan if padded.is_floating_point() else -1
    poison(fast)
    audio, counts = seeded(fast, *args, lengths=lengths)
    assert counts.tolist() == [each.shape[-1] for each in alone]
    assert audio.shape[-1] == max(counts)
    for item, count, expected in zip(audio, counts, alone, strict=True):
        assert_close(item[..., :count].reshape(expected.shape), expected, report.precision)
        assert not item[..., count:].any()

    if name in STREAMABLE:  # in the same test, so that one process builds the model
        check_streams(on, name)
    assert all(torch.equal(value, state[key]) for key, value in module_of(model).state_dict().items())


@pytest.mark.parametrize("name", ["dac", "dac_descript", "oobleck", "hifigan", "snac", "bigvgan"])
def test_nothing_but_the_input_has_a_pass_of_its_own(name):
    _, model, fast = build(CPU, name)
    modules = [*module_of(model).modules()]
    convolutions = sum(isinstance(each, (torch.nn.Conv1d, torch.nn.ConvTranspose1d)) for each in modules)
    filters = sum(type(each).__name__ == "Activation1d" for each in modules)
    ops = ops_of(fast)
    assert (ops.count("antialias"), ops.count("pointwise"), len(ops)) == (filters, 1, convolutions + filters + 1)


@pytest.mark.parametrize("name", ["dac", "bigvgan", "vocos_center"])
def test_two_frames(name):
    entry, model, fast = build(CPU, name)
    assert_agrees(fast, model, *entry.inputs(2, 2))


def test_an_input_that_takes_another_path_runs_in_the_original():
    entry, model, fast = build(REFERENCE, "encodec")
    (short,) = entry.inputs(1, 3)
    with pytest.warns(UserWarning, match=r"original model ran this input of shape \(1, \d+, 3\).*modeling_encodec\.py"):
        assert torch.equal(fast(short), seeded(model, short))

    (x,) = entry.inputs(2, 12)
    audio, counts = fast(x, lengths=[3, 12])
    assert counts.tolist() == [960, 3840]
    assert_close(audio[:1, :, :960], seeded(model, x[:1, :, :3]), "fp32")
    assert_close(audio[1:], seeded(model, x[1:]), "fp32")
