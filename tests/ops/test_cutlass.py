"""What `to_cutlass` takes and refuses. tests/backends/cutlass builds and runs what it prints."""

import re
from pathlib import Path

import pytest
import torch

import snakefuse as sf

ALPHA, SQUARE = torch.rand(8), torch.rand(8, 8)


def fields(header):
    return re.findall(r"snakefuse::evt::(\w+)<([\w:]+)> (\w+);", header)


def test_the_header_is_where_get_include_says():
    assert "struct SnakeOp" in Path(sf.get_include(), "snakefuse", "snake.hpp").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("shape", "for_matmul", "for_convolution"),
    [
        ((), "ScalarBroadcast", "ScalarBroadcast"),
        ((8, 1, 1), "ScalarBroadcast", "ScalarBroadcast"),
        ((8,), "RowBroadcast", "ColBroadcast"),
        ((8, 1, 8), "RowBroadcast", "ColBroadcast"),
        ((8, 1), "ColBroadcast", "RowBroadcast"),
        ((8, 8), "AuxLoad", "AuxLoad"),
        ((8, 8, 8), "AuxLoad", "AuxLoad"),
    ],
)
def test_the_channel_axis_is_n(shape, for_matmul, for_convolution):
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    for channel_dim, node in [(-1, for_matmul), (2, for_matmul), (-2, for_convolution), (1, for_convolution)]:
        header = sf.to_cutlass(lambda y: y + tensor, (8, 8, 8), {"t": tensor}, channel_dim=channel_dim)
        assert fields(header) == [(node, "cutlass::bfloat16_t", "t")]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_is_known_through_axes_of_size_one(device, mode):
    with mode():
        alpha, beta = torch.nn.Parameter(torch.rand(8, device=device)), torch.rand(1, 8, 1, device=device).half()
        inner = sf.FusedActivation.snake(alpha, beta)
        tensors = {"beta": beta, "alpha": alpha}
        twice = sf.to_cutlass(lambda y: inner(sf.snake(y, alpha)) * alpha[:, None], (2, 8, 5), tensors, channel_dim=1)
        once = sf.to_cutlass(inner, (2, 8, 5), tensors, channel_dim=1)
    expected = [("RowBroadcast", "cutlass::half_t", "beta"), ("RowBroadcast", "float", "alpha")]
    assert fields(twice) == fields(once) == expected


def test_outputs_have_dtype_unless_they_are_cast():
    header = sf.to_cutlass(lambda y: (y, y.float(), y + 1, y.short()), (4, 8), dtype=torch.bfloat16)
    assert "using ElementD = cutlass::bfloat16_t;" in header
    assert [each[1:] for each in fields(header)] == [
        ("float", "output1"),
        ("cutlass::bfloat16_t", "output2"),
        ("int16_t", "output3"),
    ]


def test_an_fp32_output_keeps_the_hardware_sine_out():
    assert "fast_sine_squared" in sf.to_cutlass(lambda y: sf.snake(y, 2.0), (4, 8))
    assert "fast_sine_squared" not in sf.to_cutlass(lambda y: (sf.snake(y, 2.0), y.float()), (4, 8))


def test_the_text_depends_on_no_size_and_no_value():
    first, second = torch.rand(8), torch.rand(96)
    assert sf.to_cutlass(sf.FusedActivation.prelu(first), (4, 8), {"slope": first}) == sf.to_cutlass(
        sf.FusedActivation.prelu(second), (3, 500, 96), {"slope": second}
    )


@pytest.mark.parametrize(
    "name", ["", "2x", "a b", "a;", "a\n", "a::b", "α", "_a", "a__b", "float", "not", "Tree", "output1", "cutlass"]
)
def test_only_a_free_identifier_is_a_name(name):
    with pytest.raises(ValueError, match=f"^name .*{re.escape(repr(name))}"):
        sf.to_cutlass(torch.relu, (4, 8), name=name)
    with pytest.raises(ValueError, match=f"^a key of tensors .*{re.escape(repr(name))}"):
        sf.to_cutlass(lambda y: y + ALPHA, (4, 8), {name: ALPHA})


def refused(error, message, epilogue=torch.relu, shape=(8, 8), tensors=None, **options):
    return pytest.param(error, message, epilogue, shape, tensors, options, id=message)


@pytest.mark.parametrize(
    ("error", "message", "epilogue", "shape", "tensors", "options"),
    [
        refused(ValueError, "output 1 of the epilogue is a sum", lambda y: (y, y.sum(-1))),
        refused(ValueError, "D, which CUTLASS cannot store as torch.int16", lambda y: y.short()),
        refused(TypeError, "`softmax` cannot be fused", lambda y: y.softmax(-1)),
        refused(TypeError, "epilogue must be a function", "relu"),
        refused(TypeError, "epilogue must be a function or a FusedActivation, got None", None),
        refused(ValueError, "shape (8,) that is not in tensors, which has []", lambda y: y + ALPHA),
        refused(ValueError, "as alpha.exp()", lambda y: y + ALPHA.exp(), tensors={"alpha": ALPHA}),
        refused(ValueError, "which has ['a']", lambda y: y + SQUARE.T, tensors={"a": SQUARE}),
        refused(ValueError, "which has ['row']", lambda y: y + SQUARE[1], tensors={"row": SQUARE[0]}),
        refused(ValueError, "no output depends on tensors['a']", lambda y: (y + ALPHA, y)[1], tensors={"a": ALPHA}),
        refused(ValueError, "has another name too", lambda y: y + ALPHA, tensors={"a": ALPHA, "b": ALPHA}),
        refused(ValueError, "along different axes", lambda y: y + ALPHA + ALPHA[:, None], tensors={"a": ALPHA}),
        refused(ValueError, "does not broadcast to (8, 4)", lambda y: y + ALPHA, (8, 4), {"a": ALPHA}),
        refused(TypeError, "tensors must map names to tensors", tensors=[ALPHA]),
        refused(TypeError, "tensors['a'] must be a tensor, got float", tensors={"a": 0.5}),
        refused(TypeError, "got torch.complex64", tensors={"a": ALPHA.cfloat()}),
        refused(TypeError, "torch.sparse_coo", tensors={"a": ALPHA.to_sparse()}),
        refused(TypeError, "a key of tensors must be a str, got int", tensors={0: ALPHA}),
        refused(TypeError, "y.shape, got Tensor", shape=SQUARE),
        refused(TypeError, "got (8, 8.0)", shape=(8, 8.0)),
        refused(ValueError, "shape must have two axes", shape=(2, 2, 8, 8)),
        refused(ValueError, "to tell the broadcasts apart; got (1, 8)", shape=(1, 8)),
        refused(TypeError, "or torch.float32, got torch.float64", dtype=torch.float64),
        refused(ValueError, "channel_dim must be one of the last two axes", shape=(8, 8, 8), channel_dim=0),
    ],
)
def test_errors_name_their_cause(error, message, epilogue, shape, tensors, options):
    with pytest.raises(error, match=re.escape(message)):
        sf.to_cutlass(epilogue, shape, tensors, **options)
