import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from snakefuse.ir.length import FRAMES, Length

STEPS = {
    "add": lambda n, k: n + k,
    "scale": lambda n, k: n * k,
    "floor": lambda n, k: n // k,
    "ceil": lambda n, k: math.ceil(n / Fraction(k)),
    "round up": lambda n, k: n + -n % k,
}


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 6)), max_size=5))
def test_a_length_is_the_arithmetic_that_made_it(steps):
    def run(n):
        for name, k in steps:
            n = STEPS[name](n, k)
        return n

    length = run(FRAMES)
    assert [length.at(frames) for frames in range(1, 200)] == [run(frames) for frames in range(1, 200)]
    assert Length.parse(str(length)) == length
    assert Length.parse(str(-length)) == -length
    assert all(run(frames) <= length.at_most(frames) <= length.at_most(frames + 1) for frames in range(1, 200))


def test_padding_to_whole_frames_is_seen_to_be_constant_where_it_is():
    def extra(length, stride):
        return math.ceil(length / stride) * stride - length

    assert extra(FRAMES * 8, 4) == Length.of(0)
    assert extra(FRAMES * 2, 4).bounds == (0, 2)
