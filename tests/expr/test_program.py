import pytest
import torch

from snakefuse.expr.program import IDENTITY, parse


def test_version_1_text_keeps_its_meaning():
    """Exported models hold such text."""
    text = "v1;input;load 0;add 0 1;const 0.5;mul 2 3;store 4 float16;sum 2"
    x = torch.tensor([[1.0, 2.0]])
    half, total = torch.ops.snakefuse.matmul(x, torch.eye(2), None, [torch.tensor([10.0, 20.0])], IDENTITY, text)
    assert (half.tolist(), half.dtype, total.tolist()) == ([[5.5, 11]], torch.float16, [33])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "v2;input;store 0 same",
        "v1;input",
        "v1;input;input;store 0 same",
        "v1;input;system 0;store 1 same",
        "v1;input;sin 0 0;store 1 same",
        "v1;input;sin 1;store 1 same",
        "v1;input;sin -1;store 1 same",
        "v1;input;const 1.0f+x;store 1 same",
        "v1;input;load 16;store 1 same",
        "v1;input;store 0 float*",
        "v1;input;" + "sin 0;" * 256 + "store 0 same",
    ],
)
def test_text_outside_the_closed_table_is_refused(text):
    with pytest.raises(ValueError, match="program"):
        parse(text)


def test_a_squared_sine_becomes_one_primitive_and_dead_nodes_go():
    program = parse("v1;input;exp 0;sin 0;mul 2 2;store 3 same")
    assert [node.op for node in program.nodes] == ["input", "sin_squared"]


def test_a_part_keeps_only_what_it_reads():
    whole = parse(
        "v1;input;load 0;add 0 1;const 0.5;load 1;mul 2 4;const 2.0;mul 5 6;mul 0 3;store 7 same;store 8 same"
    )
    part, slots = whole.part(whole.outputs[:1], start=2)
    assert (part, slots) == (parse("v1;input;load 0;mul 0 1;const 2.0;mul 2 3;store 4 same"), [1])
    assert whole.part(whole.outputs[1:]) == (parse("v1;input;const 0.5;mul 0 1;store 2 same"), [])
    with pytest.raises(ValueError, match="do not follow from node 2 alone"):
        whole.part(whole.outputs, start=2)
