"""Random calls on the cpu back end, in which every buffer touches a page that cannot be read or written.

    python guarded.py MACHINE CASES

A stray access kills the process, so this is a script. It names each case before it runs it.
"""

import ctypes
import math
import mmap
import random
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from harness import problem_of

import snakefuse as sf
from snakefuse.backends import BACKENDS
from snakefuse.backends.cpu import launch, machine
from snakefuse.backends.protocol import Ragged

libc = ctypes.CDLL(None)
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
pick, between = random.choice, random.randint


def guarded(shape, strides=None, *, dtype, device=None):
    """Full of NaN, and flush with the guard before it or the one after it."""
    strides = torch.empty_like(torch.ones((), device="meta").expand(shape)).stride() if strides is None else strides
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    size = count * dtype.itemsize
    inner = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, inner + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    assert [libc.mprotect(start + each, mmap.PAGESIZE, 0) for each in (0, inner + mmap.PAGESIZE)] == [0, 0]
    flat = torch.frombuffer(pages, dtype=dtype, count=count, offset=mmap.PAGESIZE + pick([0, inner - size]))
    flat.view(torch.uint8).fill_(255)
    return flat.as_strided(shape, strides).detach()


def guarded_scratch(floats):
    memory = guarded([max(floats, 1)], dtype=torch.float32)
    return SimpleNamespace(address=memory.data_ptr(), memory=memory)


def guarded_torch():
    """In place of torch, in the modules that allocate."""
    zeros = lambda *shape, **options: guarded(shape, **options).zero_()  # noqa: E731
    return SimpleNamespace(**vars(torch) | {"empty": guarded, "empty_strided": guarded, "zeros": zeros})


def randn(*shape, dtype=torch.float32, scale=1.0):
    """With its axes in any order in memory, and at times with gaps."""
    strides, step = [0] * len(shape), pick([1, 1, 1, 2])
    for axis in random.sample(range(len(shape)), len(shape)):
        strides[axis], step = step, step * shape[axis] + pick([0, 0, 3])
    return guarded(shape, strides, dtype=dtype).copy_(torch.randn(shape) * scale)


def size(most):
    return pick([between(1, 5), between(1, most), between(1, most), 16 * between(1, most // 16)])


def fused(y, alpha, skip):
    y = y + skip
    return y, sf.snake(y, alpha), (y * y).sum(-1)


def broadcast(shape, dtype):
    return randn(*(pick([1, each, each]) for each in shape), dtype=dtype)


def convolution(dtype):
    groups, channels, columns = pick([(1, size(70), size(100))] * 3 + [(size(40), 1, 1), (3, size(20), size(20))])
    taps, stride, dilation = between(1, 13), pick([1, 1, 1, 2, 3, 5]), pick([1, 1, 1, 2, 3, 9, 25])
    reach, scale = dilation * (taps - 1), (channels * taps) ** -0.5
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    if pick([False, False, True]):
        length, weight = size(250), randn(groups * channels, columns, taps, dtype=dtype, scale=scale)
        crop = between(0, min(9, ((length - 1) * stride + reach) // 2))
        op = partial(sf.conv_transpose1d, padding=crop, output_padding=between(0, stride - 1), **options)
    else:
        length, weight = reach + size(900), randn(groups * columns, channels, taps, dtype=dtype, scale=scale)
        padding = tuple(between(0, min(length - 1, 40)) for _ in range(2))
        mode = pick(["zeros", "zeros", "reflect", "replicate", "circular"])
        op = partial(sf.conv1d, padding=padding, padding_mode=mode, **options)
    x, bias = randn(between(1, 2), groups * channels, length, dtype=dtype), randn(groups * columns, dtype=dtype)
    x[..., between(0, length) :] *= pick([1, 1, 0])  # beside silence, Winograd's rows are computed again
    shape, prepare = op(x.double(), weight.double()).shape, pick([sf.pack, lambda weight: weight])

    def call(x, weight, bias, gain, alpha, skip):
        return op(x, prepare(weight), bias, prologue=lambda x: x * gain, epilogue=lambda y: fused(y, alpha, skip))

    return call, [x, weight, bias, broadcast(x.shape, dtype), randn(shape[1], 1), broadcast(shape, dtype)]


def product(dtype):
    batch, rows, inner, columns = between(1, 3), size(250), size(300), size(300)
    b = randn(*pick([(), (batch,)]), inner, columns, dtype=dtype, scale=inner**-0.5)
    tensors = [randn(batch, rows, inner, dtype=dtype), b, randn(1, columns), broadcast((batch, rows, columns), dtype)]
    return lambda a, b, alpha, skip: sf.matmul(a, b, lambda y: fused(y, alpha, skip)), tensors


def with_gradients(function):
    def call(*tensors):
        tensors = [each.detach().requires_grad_() for each in tensors]
        y = function(*tensors)
        seed = guarded(y.shape, dtype=y.dtype).copy_(torch.arange(y.numel()).view(y.shape) % 5 - 2)
        return y, *torch.autograd.grad(y, tensors, seed)

    return call


def pointwise(dtype):
    shape = pick([[size(5000)], [2, size(70), size(700)], [between(1, 4) for _ in range(4)] + [size(40)]])
    call = with_gradients(lambda x, alpha: sf.snake(x, alpha, 1.0, dim=0 if alpha.dim() == 1 else None))
    return call, [randn(*shape, dtype=dtype), broadcast(shape, torch.float32)]


def padding(dtype):
    x = randn(*pick([(), (size(40),), (2, size(40))]), size(3000), dtype=dtype)
    sides = [between(-(x.shape[-1] // 3), min(x.shape[-1] - 1, 700)) for _ in range(2)]
    mode = pick(["constant", "reflect", "replicate", "circular"] if min(sides) >= 0 else ["constant", "replicate"])
    return partial(sf.pad1d, padding=sides, mode=mode, value=1.5 * (mode == "constant")), [x]


def antialias(dtype):
    x, ratio = randn(between(1, 2), size(100), size(300), dtype=dtype), pick([1, 2, 2, 3])
    up, down = (randn(between(fewest, 14), scale=0.2) for fewest in (ratio, 1))

    def call(x, alpha):
        filters = {"up_filter": up, "down_filter": down, "ratio": ratio}
        return sf.antialias(x, sf.FusedActivation.snake(alpha, 1.0), **filters)

    return with_gradients(call), [x, randn(x.shape[1])]


def spectral(dtype):
    n_fft, length = 2 * between(2, 16), between(40, 3000)
    options = {"n_fft": n_fft, "hop_length": between(1, n_fft // 2)}

    def call(x):
        window = torch.hamming_window(n_fft, dtype=torch.promote_types(x.dtype, torch.float32))
        spectrum = sf.stft(x, window=window, **options)
        return sf.istft(spectrum * (0.6 + 0.8j), window=window, length=length - 3, **options)

    return with_gradients(call), [randn(between(1, 2), length)]


def assert_close(got, expected, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 16 * torch.finfo(dtype).eps
    assert got.shape == expected.shape
    assert (got.double() - expected).abs().max() <= tolerance * max(expected.abs().max(), 1)


def check_plain(make, dtype):
    call, tensors = make(dtype)
    with sf.use_backend("cpu", winograd=pick([True, True, False])), sf.record() as launches:
        got = call(*tensors)
    assert {launch.backend for launch in launches} == {"cpu"}
    expected = call(*(each.double() for each in tensors))
    for pair in zip(*((each,) if isinstance(each, torch.Tensor) else each for each in (got, expected)), strict=True):
        assert_close(*pair, dtype)


def check_ragged(dtype):
    """Against the reference's ragged kernel. NaN lies past each item's end, and must stay past the extent."""
    channels, capacity, taps = size(70), 10 + size(700), between(1, 8)
    x, weight = randn(3, channels, capacity, dtype=dtype), torch.randn(channels, channels, taps, dtype=dtype) / 9
    call, grown = pick(
        [
            (lambda: sf.conv1d(x, sf.pack(weight), padding="same"), lambda count: count),
            (lambda: sf.conv_transpose1d(x, weight, stride=2), lambda count: 2 * count - 2 + taps),
            (lambda: sf.antialias(x, torch.sin), lambda count: count),
            (lambda: sf.pad1d(x, (3, 4), "reflect"), lambda count: count + 7),
            (lambda: sf.FusedActivation.sigmoid()(x), lambda count: count),
        ]
    )
    problem, counts = problem_of(call)._replace(is_ragged=True), [between(5, capacity) for _ in range(3)]
    for item, count in enumerate(counts):
        x[item, :, count:] = torch.nan
    extent = between(grown(max(counts)), grown(capacity))
    lengths = [[extent, *map(grown, counts)], [max(counts), *counts]]
    lengths = [guarded([4], dtype=torch.int32).copy_(torch.tensor(each)) for each in lengths]
    results = []
    for backend in (BACKENDS["cpu"], BACKENDS["reference"]):
        kernel, weights = backend.bind(problem), [weight] * len(problem.weights)
        weights = [kernel.pack(weights)] if kernel.weight_format else weights
        results += kernel.run(x, weights, Ragged([problem.outputs[0].allocate(x.device)], *lengths))
    got, expected = results
    assert_close(got[..., :extent], expected[..., :extent].double(), dtype)
    assert got[..., extent:].isnan().all()


def main(name, cases):
    (chosen,) = (each for each in machine.supported() if each.name == name)
    machine.host, launch._scratch_memory, launch._OPERATIONS_PER_THREAD = lambda: chosen, guarded_scratch, 1
    for module in ("ir.problem", "backends.cpu.launch", "backends.cpu.packing", "backends.cpu.spectral"):
        mock.patch(f"snakefuse.{module}.torch", guarded_torch()).start()
    makers = [convolution, product, convolution, pointwise, convolution, padding, antialias, spectral]
    checks = [*(partial(check_plain, make) for make in makers), check_ragged, check_ragged]
    for case in range(cases):
        print(f"case {case}", flush=True)
        random.seed(f"{name} {case}")
        torch.manual_seed(case)
        torch.set_num_threads(between(1, 3))
        checks[case % len(checks)](pick([torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    print("all done")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
