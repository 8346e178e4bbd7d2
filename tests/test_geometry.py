from hypothesis import given, settings
from hypothesis import strategies as st

from snakefuse.geometry import ConvSpec, polyphase


@settings(max_examples=300)
@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 6), st.integers(0, 9), st.booleans(), st.integers(0, 40))
def test_runs_pair_each_tap_with_its_sample(taps, stride, dilation, left, transposed, output):
    split = polyphase(ConvSpec(stride, left, left, dilation, transposed=transposed), taps)
    row, phase = divmod(output, len(split.phases))
    pairs = [
        (run.first_tap + j * split.tap_step, run.offset + (row + j * split.row_step) * split.input_step)
        for run in split.phases[phase]
        for j in range(run.length)
    ]
    if transposed:
        expected = [(k, t) for k in range(taps) for t in range(-99, 99) if t * stride + k * dilation - left == output]
    else:
        expected = [(k, output * stride + k * dilation - left) for k in range(taps)]
    assert sorted(pairs) == expected
