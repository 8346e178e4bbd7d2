"""Merges the linear layers that read one vector, such as a style, into one. Alone, each is too small for a launch."""

from collections import defaultdict
from dataclasses import replace

import torch

from snakefuse.frontends.torch import ir
from snakefuse.frontends.torch.ir import Signal
from snakefuse.frontends.torch.length import ONE
from snakefuse.geometry import ConvSpec


def merge_siblings(signals: list[Signal]) -> dict[Signal, Signal]:
    """What stands for each signal afterwards."""
    siblings: dict[Signal, list[ir.Conv]] = defaultdict(list)
    for signal in signals:
        if isinstance(signal, ir.Conv) and signal.inputs[0].length == ONE and _is_linear(signal):
            siblings[signal.inputs[0]].append(signal)

    after: dict[Signal, Signal] = {}
    for signal in signals:
        if signal in after:
            continue
        inputs = tuple(after[each] for each in signal.inputs)
        if isinstance(signal, ir.Slice) and isinstance(whole := inputs[0], ir.Slice):
            after[signal] = replace(signal, inputs=whole.inputs, start=whole.start + signal.start)
        else:
            after[signal] = replace(signal, inputs=inputs)
        if len(layers := siblings.get(signal, [])) > 1:
            merged, start = _merged(layers, after[signal]), 0
            for layer in layers:
                after[layer] = ir.Slice(layer.channels, ONE, (merged,), layer.scope, start=start)
                start += layer.channels
    return after


def _is_linear(conv: ir.Conv) -> bool:
    return conv.spec == ConvSpec() and conv.weight.shape[2] == 1


def _merged(layers: list[ir.Conv], x: Signal) -> ir.Conv:
    weight = torch.cat([each.weight for each in layers])
    biases = [weight.new_zeros(each.channels) if each.bias is None else each.bias for each in layers]
    scope = f"{layers[0].scope} and {len(layers) - 1} more"
    return replace(layers[0], channels=len(weight), inputs=(x,), scope=scope, weight=weight, bias=torch.cat(biases))
