"""`InferenceSession` as onnxruntime's users call it, on files as they have them."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest
import torch
from engines import no_warnings
from harness import FLOAT
from onnx_models.exports import C, Model, assert_runs_alike, exported, feed_of
from torch import nn
from zoo import peer

import snakefuse as sf

pytestmark = no_warnings
X = torch.randn(2, C, 30, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return exported(Model(lambda x: x + x.softmax(1)), X)


def test_on_each_back_end(on, model):
    if on.backend == "triton" and on.device == "cpu":
        pytest.skip("a session gives Triton tensors on a GPU")
    precision = "fp32" if on.finest == FLOAT else "fp16"
    with on.forced():
        session = sf.onnx.InferenceSession(model, precision=precision)
    assert on.backend in {each.backend for each in session.report().launches}
    assert_runs_alike(session, model, feed_of(X), precision)


@pytest.mark.gpu
def test_a_cuda_provider_puts_the_regions_on_the_gpu(model):
    session = sf.onnx.InferenceSession(model, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert {each.backend for each in session.report().launches} <= {"hopper", "cuda"}
    assert_runs_alike(session, model, feed_of(X), "fp16")


def test_it_describes_itself_as_onnxruntime_does(model, tmp_path):
    onnx, path = peer("onnx"), tmp_path / "声 1.onnx"
    proto = onnx.load_from_string(model)
    onnx.helper.set_model_props(proto, {"rate": "24000"})
    onnx.save(proto, path)
    ours, theirs = sf.onnx.InferenceSession(path), peer("onnxruntime").InferenceSession(path)
    for method in ("get_inputs", "get_outputs"):
        ((one,), (other,)) = getattr(ours, method)(), getattr(theirs, method)()
        assert (one.name, one.type, one.shape) == (other.name, other.type, other.shape)
    assert all(value == getattr(theirs.get_modelmeta(), name) for name, value in ours.get_modelmeta()._asdict().items())
    assert ours.get_providers() == ["CPUExecutionProvider"]
    assert "not checked until the first call" in str(ours.report())
    (first,) = ours.run([other.name], {"in0": X.tolist()})
    assert ours.report().snr > 100
    ours.run(None, feed_of(-X))
    assert numpy.array_equal(first, ours.run(None, {"in0": numpy.asfortranarray(X)})[0])


def test_external_data(model, tmp_path):
    onnx, path = peer("onnx"), tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, size_threshold=0)
    session = sf.onnx.InferenceSession(str(path))
    assert session.report().launches
    assert_runs_alike(session, model, feed_of(X))


def test_a_file_in_fp16():
    model = exported(Model(lambda x: x.float().sin().half()).half(), X.half())
    session = sf.onnx.InferenceSession(model)
    assert session.report().in_onnxruntime == ()
    assert_runs_alike(session, model, feed_of(X.half()), "fp16")


@pytest.mark.parametrize("is_static", [False, True])
def test_a_quantised_file_stays_onnxruntime_s(is_static, tmp_path):
    tools, source, path = peer("onnxruntime.quantization"), tmp_path / "a.onnx", tmp_path / "b.onnx"
    source.write_bytes(exported(nn.Sequential(nn.Conv1d(C, C, 3), nn.Tanh(), nn.Conv1d(C, C, 3)), X))
    if is_static:
        tools.quantize_static(
            source, path, mock.Mock(spec=["get_next"], **{"get_next.side_effect": [feed_of(X), None]})
        )
    else:
        tools.quantize_dynamic(source, path, weight_type=tools.QuantType.QUInt8)
    session = sf.onnx.InferenceSession(path)
    assert session.report().in_onnxruntime == ("the whole model: it has no run of 1-D convolutions in floats",)
    assert_runs_alike(session, path, feed_of(X))


def test_the_options_set_the_threads(model, monkeypatch):
    options, counts = peer("onnxruntime").SessionOptions(), []
    options.intra_op_num_threads = 3
    session, replay = sf.onnx.InferenceSession(model, options), sf.runtime.replay.Replay.run
    monkeypatch.setattr(
        sf.runtime.replay.Replay, "run", lambda *a: counts.append(torch.get_num_threads()) or replay(*a)
    )
    session.run(None, feed_of(X))
    assert (set(counts), torch.get_num_threads()) == ({3}, 1)
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_threads_share_a_session(model):
    session, feeds = sf.onnx.InferenceSession(model), [feed_of(X[..., :frames]) for frames in range(10, 26)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    assert all(numpy.array_equal(got, session.run(None, feed)[0]) for got, feed in zip(results, feeds, strict=True))


def test_a_region_that_disagrees_goes_back_to_onnxruntime(monkeypatch):
    model, rules = exported(Model(torch.sin), X), peer("snakefuse.frontends.onnx.pointwise")
    monkeypatch.setitem(rules._ARITHMETIC, "Sin", torch.cos)
    session = sf.onnx.InferenceSession(model)
    with pytest.warns(UserWarning, match="in fp32 a region gives an SNR of .* moving it to onnxruntime"):
        (first,) = session.run(None, feed_of(X))
    assert numpy.array_equal(first, peer("onnxruntime").InferenceSession(model).run(None, feed_of(X))[0])
    assert (session.report().launches, session.report().in_onnxruntime) == ((), ("a region: it disagreed",))


@pytest.mark.parametrize("level", [1e6, 1e-7])
def test_an_input_out_of_fp16_s_range_runs_in_onnxruntime(level):
    model = exported(nn.Sequential(*(nn.Conv1d(C, C, 3, bias=False) for _ in range(3))), X)
    session, feed = sf.onnx.InferenceSession(model, precision="fp16"), feed_of(X * level)
    assert_runs_alike(session, model, feed_of(X), "fp16")
    with pytest.warns(UserWarning, match="too loud or too quiet for fp16"):
        assert numpy.array_equal(session.run(None, feed), peer("onnxruntime").InferenceSession(model).run(None, feed))


def test_a_tensor_that_is_larger_than_its_signal_runs_in_onnxruntime():
    model = exported(Model(torch.add), X[:1], torch.randn(1, 16, 30), free=[(0, 2), (0, 2)])
    session, feed = sf.onnx.InferenceSession(model), feed_of(X[:1], torch.randn(3, 16, 30))
    assert_runs_alike(session, model, feed_of(X, torch.randn(1, 16, 1)))
    with pytest.warns(UserWarning, match="`in1` is larger than the signal that it meets"):
        assert numpy.array_equal(session.run(None, feed), peer("onnxruntime").InferenceSession(model).run(None, feed))


def test_nan_in_the_first_call_puts_the_check_off():
    model = exported(Model(), X)
    session = sf.onnx.InferenceSession(model)
    with pytest.warns(UserWarning, match="its result is not finite"):
        assert numpy.isnan(session.run(None, feed_of(X * math.nan))[0]).all()
    assert math.isnan(session.report().snr)
    assert_runs_alike(session, model, feed_of(X))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "the model's inputs are in0, got none"),
        (None, {**feed_of(X), "speed": 1}, "got in0, speed"),
        (["audio"], feed_of(X), "the model has no output 'audio'"),
        (None, feed_of(X.double()), "'in0' must be float32, got float64"),
        (None, feed_of(X[:, 1:]), "invalid dimensions for input: in0"),
        (None, feed_of(X[0]), "Invalid rank for input: in0"),
    ],
)
def test_a_wrong_call_is_named(model, names, feed, message):
    with pytest.raises(Exception, match=message):
        sf.onnx.InferenceSession(model, backend="reference").run(names, feed)


def test_a_wrong_model_is_named(model, tmp_path, monkeypatch):
    for source, message in [(model[:500], "parsing failed"), (tmp_path / "no.onnx", "doesn't exist"), (7, "path or")]:
        with pytest.raises(Exception, match=message):
            sf.onnx.InferenceSession(source)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "snakefuse.runtime.onnx.engines")
    with pytest.raises(RuntimeError, match=r"needs onnxruntime: install snakefuse with its extra \[onnx\]"):
        sf.onnx.InferenceSession(model)
