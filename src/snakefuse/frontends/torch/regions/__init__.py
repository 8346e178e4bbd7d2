"""Operators that models spell as many calls, through tensors that are no signals.

No rule for single calls could follow every spelling. So the calls around a telltale one, such as a softmax, are taken
as a whole: they are run on probes, an operator's settings are read off the results, and the operator is checked
against the calls on random input. Only calls that move, scale or add values may lie between, so none can hide a
threshold that the probes miss.

region         those calls, and how to run them
attention      with masks, which finds what a mask means, and rotary, which finds how heads are turned
rearrangement  calls that only move values, which are tried wherever no rule takes one of them
spectral       an inverse STFT written with `irfft` and `fold`
"""

from collections.abc import Callable

from snakefuse.frontends.torch.regions import attention, spectral
from snakefuse.frontends.torch.regions.region import Region
from snakefuse.ir.graph import Value
from snakefuse.passes.fold import Builder

# By the name of the telltale call. Each returns None if the region may go on, and raises if it is something else.
RECOGNISERS: dict[str, Callable[[Builder, Region], Value | None]] = {
    "scaled_dot_product_attention": attention.recognise,
    "softmax": attention.recognise,
    "fft_irfft": spectral.recognise,
}
