"""Convolutions, products, upsampling and norms."""

import operator

import torch

from snakefuse.frontends.filters import repeated
from snakefuse.frontends.onnx.site import Site, View, rule
from snakefuse.frontends.statistics import centred_along, mean_along, scaled, sum_along, variance_along
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.length import FRAMES, Condition
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.types import require

CONVOLUTIONS = ("Conv", "ConvTranspose")
_EXACT_ROWS = 2**22  # past which onnxruntime's division in fp32 may take a sample from the wrong frame


@rule(*CONVOLUTIONS)
def convolution(site: Site) -> View:
    """In 2-D, one of the two axes must be a single row that the kernel leaves as it is."""
    weight, given, is_transposed = site.tensor(1), site.attributes, site.node.op_type == "ConvTranspose"
    require(weight.dtype in (torch.float32, torch.float16) and weight.dim() in (3, 4), "it is not 1-D, in floats")
    require(given.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and "output_shape" not in given, "it pads by itself")
    rank, groups = weight.dim() - 2, given.get("group", 1)
    pads, extra = given.get("pads", [0] * 2 * rank), given.get("output_padding", [0] * rank)
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    specs = [
        ConvSpec(strides[at], pads[at], pads[rank + at] - extra[at], dilations[at], groups, transposed=is_transposed)
        for at in range(rank)
    ]
    x, shape = site.own(0), site.shape(0) or [None] * (2 + rank)
    is_idle = [weight.shape[2 + at] == 1 and specs[at][:3] == (1, 0, 0) for at in range(rank)]
    times = [at for at in range(rank) if rank == 1 or (is_idle[1 - at] and shape[3 - at] in (1, None))]
    times = [at for at in times if rank == 1 or not is_idle[at] or shape[3 - at] == 1]
    require(bool(times), "it works along two axes")
    axes = "bc" + "".join("t" if at == times[0] else "1" for at in range(rank))
    if x is None:
        require(not site.region.imports and shape[2 + times[0]] != 1, "its input has no time axis")
        channels = weight.shape[0] if is_transposed else weight.shape[1] * groups
        x = View(site.region, site.imported(0, channels, FRAMES, axes), axes, weight.dtype)
    require(x.laid_out_as(axes), "its axes are not batch, channels and time")

    taps, bias = weight.flatten(2).to(site.build.device, torch.float32), site.weight(2) if site.has(2) else None
    y = site.build.conv(x.value, taps, bias, specs[times[0]])
    site.region.work += taps.numel()
    site.region.layers += groups == 1 and taps.shape[2] > 1
    return x.on(y, axes)


@rule("MatMul")
def product(site: Site) -> View:
    x, weight = site.view(), site.weight(1)
    require(weight.dim() == 2 and x.axes[-1] == "c", "it is no linear layer")
    return x.on(site.build.conv(x.value, weight.T[:, :, None], None, ConvSpec()))


@rule("Resize")
def resize(site: Site) -> View:
    x, given, scales = site.view(), site.attributes, site.setting(2, "scales", [])
    way = given.get("coordinate_transformation_mode"), given.get("nearest_mode"), given.get("mode", "nearest")
    require(way == ("asymmetric", "floor", "nearest") and "axes" not in given, "it does not just repeat frames")
    factor = scales[x.axes.index("t")]
    require(scales == [int(factor) if axis == "t" else 1 for axis in x.axes], "it does not just repeat frames")
    y = repeated(site.build, x.value, int(factor))
    if int(factor).bit_count() > 1:
        site.build.conditions[Condition(y.length - _EXACT_ROWS, operator.le)] = "it is too long to upsample alike"
    return x.on(y)


@rule("ReduceMean", "ReduceSum")
def reduction(site: Site) -> View:
    x, build, (place,) = site.view(), site.build, site.setting(1, "axes")
    axis, is_mean = x.axes[place], site.node.op_type == "ReduceMean"
    if is_mean and axis == "t" and (measured := _squared_deviations_of(site, x.value)):
        y = variance_along(build, measured, axis)
    else:
        y = (mean_along if is_mean else sum_along)(build, x.value, axis)
    kept = [*x.axes]
    kept[place] = "1" * site.attributes.get("keepdims", 1)
    return x.on(y, "".join(kept))


@rule("InstanceNormalization", "LayerNormalization")
def normalisation(site: Site) -> View:
    x, build = site.view(), site.build
    if site.node.op_type == "InstanceNormalization":
        axis, is_in_place = "t", x.laid_out_as("bct")
    else:
        axis, is_in_place = "c", x.axes[site.attributes.get("axis", -1) :] == "c"
    require(is_in_place, "it works along other axes")
    moments = centred_along(build, x.value, axis), variance_along(build, x.value, axis)
    gain, bias = (build.constant(site.weight(each)) if site.has(each) else None for each in (1, 2))
    return x.on(scaled(build, *moments, site.attributes.get("epsilon", 1e-5), gain, bias))


@rule("BatchNormalization")
def batch_norm(site: Site) -> View:
    x, (gain, bias, mean, variance) = site.view(), (site.build.constant(site.weight(each)) for each in range(1, 5))
    require(x.axes[1] == "c" and not site.attributes.get("training_mode"), "it is in training mode, or not by channel")
    centred = site.build.apply("sub", x.value, mean)
    return x.on(scaled(site.build, centred, variance, site.attributes.get("epsilon", 1e-5), gain, bias))


def _squared_deviations_of(site: Site, value: Value) -> Value | None:
    """x, if this is (x - its mean over time)². Then one pass gives both moments."""
    if value.op != Primitive("mul") or len(set(value.inputs)) > 1 or value.inputs[0].op != Primitive("sub"):
        return None
    x, mean = value.inputs[0].inputs
    return x if x.type.is_timed and mean == mean_along(site.build, x, "t") else None
