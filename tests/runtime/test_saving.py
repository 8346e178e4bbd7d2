"""`save` and `load`, and what `load` makes of files that `save` did not write."""

import os
import pickle
import random
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from engines import accelerate, assert_close, moved, no_warnings, seeded
from harness import CPU, FLOAT, REFERENCE, run_python
from runtime.networks import C, Layer
from runtime.serving import CODES, Codec, codes
from runtime.zoo_builds import streamed
from torch import nn
from whole_codecs import DECODERS

import snakefuse as sf
from snakefuse.runtime.saving import file, vetting

pytestmark = no_warnings
STORED = Path(__file__).parents[1] / "released" / "format_1.snakefuse"


class EveryOperator(nn.Module):
    """STORED is this model, as format 1 has it, and its neighbour holds an input and the result."""

    def __init__(self):
        super().__init__()
        self.codec, self.wide, self.gru = Codec(), nn.Conv1d(1, 16, 3, padding=1), nn.GRU(8, 4, batch_first=True)
        self.activation, self.norm = sf.nn.AntiAliasedActivation(sf.nn.Snake(8)), nn.InstanceNorm1d(8)

    def forward(self, parts, gain=2.0):
        x = self.activation(F.glu(self.wide(self.codec(parts["codes"])), 1))
        x = F.pad(self.norm(x), (2, 0), "reflect")
        tone, state = torch.sin(0.1 * x[:, :2].cumsum(-1)), self.gru(x.mT)[0].mT
        audio = torch.cat([tone, state + 1e-9 * torch.randn_like(state)], 1) * gain
        return {"audio": audio, "loudest": [state.argmax(1), None]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Codec(), tmp_path_factory.mktemp("saved") / "codec.snakefuse"
    accelerate(REFERENCE, model, codes(1, 20)).save(path)
    return model, path


def test_a_file_from_the_cpu_runs_and_streams_on_each_back_end(on, saved):
    (model, path), (x,), precision = saved, moved(on, codes(2, 9)), "fp32" if on.finest == FLOAT else "fp16"
    with on.forced():
        fast = sf.load(path, device=on.device, precision=precision)
    assert on.backend in {each.backend for each in fast.report().launches}
    expected = seeded(model, x.cpu()).to(on.device)
    assert_close(fast(codes=x), expected, precision)
    assert_close(torch.cat(streamed(fast, x, [4]), -1), expected, precision)
    assert_close(fast(x, lengths=[9, 4])[0][1:, :, :12].cpu(), seeded(model, x[1:, :, :4].cpu()), precision)


def test_format_1_opens():
    graphs = "".join(file.read(each).graph for each in STORED.parent.glob("format_1*.snakefuse"))
    assert set(re.findall(r"= (\w+)\(", graphs)) == set(vetting._KEYWORDS.split())
    expected = safetensors.torch.load_file(STORED.with_suffix(".expected"))
    result = sf.load(STORED)({"codes": expected["codes"]}, 2.0)
    assert_close(result["audio"], expected["audio"], "fp32")
    assert torch.equal(result["loudest"][0], expected["loudest"])
    assert result["loudest"][1] is None


def test_format_1_opens_with_a_phase():
    """Its last layer passes on the phase of a signal whose parts are the input's two channels."""
    x = torch.randn(2, 2, 30)
    fast = sf.load(STORED.with_stem("format_1_phase"))
    assert_close(fast(x), torch.atan2(x[:, 1:], x[:, :1]), "fp32")


def test_a_noisy_codec_draws_as_the_original_and_needs_no_package(tmp_path):
    codec, path = DECODERS["snac_24k"], tmp_path / "snac.snakefuse"
    model, (x,) = codec.build(), codec.draw(2, 7)
    sf.accelerate(model, codec.draw(1, 12), backend="reference").save(path)
    torch.save((x, seeded(model, x)), tmp_path / "case.pt")
    script = f"""
import sys, torch
sys.modules.update(snac=None, transformers=None)
import snakefuse as sf
fast, (x, expected) = sf.load({str(path)!r}), torch.load({str(tmp_path / "case.pt")!r})
torch.manual_seed(1)
torch.testing.assert_close(fast(x), expected)
assert fast.slots(2).step(x, [0, 1], start=[True, True])[1].min() > 0
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_a_result_of_the_model_s_own_class_keeps_its_fields(tmp_path):
    codec = DECODERS["dac"]
    model, (x,) = codec.build(), codec.draw(1, 12)
    sf.accelerate(model, x, backend="reference").save(tmp_path / "a")
    sf.load(tmp_path / "a").save(tmp_path / "b")
    result = pickle.loads(pickle.dumps(sf.load(tmp_path / "b")))(x)
    assert result.audio_values is result[0] is result["audio_values"]
    assert_close(result[0], seeded(model, x).audio_values, "fp32")


def test_the_file_has_the_model_as_it_is_now_and_not_its_example(tmp_path):
    model, x = nn.Conv1d(C, C, 3), torch.randn(1, C, 5000)
    fast = accelerate(REFERENCE, model, x)
    model.weight.data.neg_()
    fast.save(tmp_path / "a")
    assert (tmp_path / "a").stat().st_size < 3000
    assert_close(sf.load(tmp_path / "a")(x), seeded(model, x), "fp32")


def test_what_the_kernels_cannot_take(tmp_path):
    model, x = nn.Conv1d(C, C, 5, padding=2, padding_mode="reflect", bias=False), torch.randn(1, C, 20)
    accelerate(CPU, model, x).save(tmp_path / "a")
    fast = sf.load(tmp_path / "a", precision="fp16")
    with pytest.warns(UserWarning, match="too loud or too quiet for fp16"):
        assert_close(fast(1e6 * x), seeded(model, 1e6 * x), "fp32")
    assert_close(1e7 * fast(1e-7 * x), seeded(model, x), "fp32")
    with pytest.raises(ValueError, match=r"only the original model can take 2 frame\(s\), because it is too short"):
        fast(x[..., :2])


def test_a_stray_code_is_named(saved):
    with pytest.raises(ValueError, match=f"has the code {CODES} at"):
        sf.load(saved[1])(torch.full((1, 2, 5), CODES))


@pytest.mark.filterwarnings("ignore:snakefuse")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort().values, "these calls stay in torch:\n  1: sort: there is no kernel"),
        (lambda x: x * 2 if x.sum() > 0 else x, r"these calls stay in torch:\n  1: Layer\(\)"),
        (lambda x: (x, torch.ones(3)), "it returns something that the kernels do not make"),
    ],
)
def test_a_model_that_needs_torch_is_refused_and_the_old_file_stays(function, message, tmp_path):
    (tmp_path / "a").write_text("precious")
    with pytest.raises(RuntimeError, match=message):
        sf.accelerate(nn.Sequential(nn.Conv1d(C, C, 3), Layer(function)), torch.randn(1, C, 20)).save(tmp_path / "a")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["precious"]


def rewritten(source, path, edit, mends_checksum=True):
    with safetensors.safe_open(source, "pt") as opened:
        metadata = opened.metadata()
    weights = {key: each.clone() for key, each in safetensors.torch.load_file(source).items()}
    edit(metadata, weights)
    if mends_checksum:
        metadata["checksum"] = file.checksum({name: metadata[name] for name in ("description", "graph")}, weights)
    safetensors.torch.save_file(weights, path, metadata)
    return path


def replacing(part, old, new):
    def edit(metadata, weights):
        assert old in metadata[part]
        metadata[part] = metadata[part].replace(old, new)

    return edit


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    fast, pipe = sf.accelerate(torch.nn.Conv1d(2, 2, 1), torch.randn(1, 2, 9)), tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fast.save(pipe)
        assert pipe.is_fifo()
        (tmp_path / "copy").write_bytes(reader.read())
    x = torch.randn(1, 2, 5)
    assert torch.equal(sf.load(tmp_path / "copy")(x), fast(x))


def test_a_file_that_is_not_ours_is_named(saved, tmp_path):
    path, whole = tmp_path / "a", saved[1].read_bytes()
    for content, message in [
        (b"", "cut short, or no safetensors file"),
        (whole[:-1], "cut short"),
        (whole[:900], "cut short"),
        (b"\xff" * 99, "no safetensors file"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not one that `save` wrote"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged or edited"),
        (whole.replace(b'"version":"1"', b'"version":"2"'), "format '2', which needs a newer snakefuse"),
        (whole.replace(b"tanh", b"sqrt"), "damaged or edited"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"cannot load .*a: .*{message}"):
            sf.load(path)
    with pytest.raises(FileNotFoundError):
        sf.load(tmp_path / "missing")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, weights: next(it for key, it in weights.items() if "books" in key)[3].add_(7), "would read past"),
        (replacing("graph", '"name": "conv1d"', '"name": "x); exit("'), "no plain convolution"),
        (replacing("graph", '"past": 5', '"past": 99999999'), "out of bounds"),
        (replacing("graph", "3n", "300000000n"), "types are not those"),
        (replacing("graph", "= lookup(", "= history("), "wrong"),
        (replacing("description", '"shape": [1, 2, 20]', '"shape": [1, 2, 9000000000]'), "example is too large"),
        (replacing("description", '"shape": [1, 2, 20]', '"shape": [1, 3, 20]'), "arguments do not fit its graph"),
        (replacing("description", '"draw": ""', '"draw": "load"'), "it lacks 'load'"),
        (replacing("description", '"is_batched": true', '"is_batched": 1'), "has 1 in the place of bool"),
        (replacing("description", '"result": {"port"', '"result": ' + "[" * 10**5), "recursion"),
    ],
)
def test_an_edit_is_refused_even_with_a_new_checksum(edit, message, saved, tmp_path):
    with pytest.raises(ValueError, match=message):
        sf.load(rewritten(saved[1], tmp_path / "a", edit))


WORDS = ["0", "1", "2", "-1", "7", "65536", "99999999999", "1e999", "n", "true", "null", '"', "float16", "conv", "pad"]


def test_fuzzed_files_load_or_raise_value_error(tmp_path):
    """With their checksums mended, so that the reader behind those is reached."""
    chance, outcomes = random.Random(0), []
    x = safetensors.torch.load_file(STORED.with_suffix(".expected"))["codes"]

    def edit(metadata, weights):
        part = chance.choice(["graph", "graph", "description"])
        words = re.split(r"(-?\d+|\w+)", metadata[part])
        numbers = [at for at, each in enumerate(words) if each.lstrip("-").isdigit() and "%" not in words[at - 1]]
        at = chance.choice(numbers if chance.random() < 0.7 else range(len(words)))
        words[at] = chance.choice([*WORDS, chance.choice(words), ""])
        metadata[part] = "".join(words)

    for _ in range(150):
        try:
            fast = sf.load(rewritten(STORED, tmp_path / "a", edit))
            outcomes.append("loaded")
            assert {each.backend for each in fast.report().launches} == {"cpu"}
            fast({"codes": x}, 2.0)
        except ValueError as error:
            outcomes.append(str(error).partition(": ")[2][:20])
    assert 3 < outcomes.count("loaded") < 75
    assert len(set(outcomes)) > 20
