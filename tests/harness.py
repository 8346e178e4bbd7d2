"""Runs a call on one back end, and judges it against float64 formulas that are written here, apart from the library."""

import gc
import importlib.util
import inspect
import math
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import emulator
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import snakefuse as sf
from snakefuse import backends
from snakefuse.backends.webgpu import Limits, WebGpuBackend
from snakefuse.ops import dispatch

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
IS_EXHAUSTIVE = bool(os.environ.get("SNAKEFUSE_TEST_ALL"))
slow = pytest.mark.skipif(not IS_EXHAUSTIVE, reason="it takes long; set SNAKEFUSE_TEST_ALL=1")
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux" and not torch.version.cuda, reason="needs NVRTC")


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    dtypes: tuple
    options: tuple = ()  # pairs, for use_backend

    @property
    def finest(self):
        return FLOAT if FLOAT in self.dtypes else HALF

    @property
    def implementation(self):
        return backends.FORCEABLE[backends.key_for(self.backend, dict(self.options))]

    @property
    def has_only_products(self):
        """Outside an accelerated model, and none that is too thin for tensor cores."""
        return self.backend in ("hopper", "cuda")

    @property
    def team(self):
        """The back ends that may run its models."""
        return {"hopper", "cuda"} if self.backend == "hopper" else {self.backend}

    @property
    def is_emulated(self):
        return (self.backend, self.device) == ("cuda", "cpu")

    @property
    def is_spared(self):
        """Triton's interpreter and a software adapter are slow, and get less than a GPU unless all is asked for."""
        is_software = self.backend == "webgpu" and self.implementation.gpu.adapter.is_software
        return (is_software or self == INTERPRETER or self.is_emulated) and not IS_EXHAUSTIVE

    def or_skip(self, is_heavy=False):
        if self.backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        if self.is_emulated and (torch.cuda.is_available() or not emulator.IS_AVAILABLE):
            pytest.skip("needs g++ on x86-64 Linux, and no GPU")
        if (
            self.device == "cuda"
            and self.backend == "cuda"
            and self.implementation.rejects_device(torch.device("cuda"))
        ):
            pytest.skip("needs a newer NVIDIA GPU")
        if self.backend == "triton" and importlib.util.find_spec("triton") is None:
            pytest.skip("needs Triton")
        if (self.backend, self.device) == ("triton", "cpu") and torch.cuda.is_available():
            pytest.skip("with a GPU, Triton compiles and does not interpret")
        if self.backend == "webgpu" and (fault := self.implementation.toolchain_fault()):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs WebGPU: {fault}")
        if is_heavy and self.is_spared:
            pytest.skip("takes an emulated GPU too long; set SNAKEFUSE_TEST_ALL=1")
        return self

    def randn(self, *shape, dtype=HALF, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)

    def tensor(self, values, dtype=HALF):
        return torch.tensor(values, dtype=torch.float64).to(self.device, dtype)

    def layer(self, channels=16, columns=24, taps=3, length=40, batch=2, dtype=HALF):
        """A channels-last input, a weight and a bias."""
        x = sf.channels_last(self.randn(batch, channels, length, dtype=dtype))
        weight = self.randn(columns, channels, taps, dtype=dtype, scale=(channels * taps) ** -0.5)
        return x, weight, self.randn(columns, dtype=dtype)

    def forced(self):
        return sf.use_backend(self.backend, **dict(self.options))

    @contextmanager
    def only(self, launches=1):
        """The block must make exactly this many launches, all on this back end."""
        with self.forced(), sf.record() as recorded:
            yield
        assert [launch.backend for launch in recorded] == [self.backend] * launches

    @contextmanager
    def room_for(self, size):
        """Lets one test process at a time take this many bytes of the GPU, and hands them back."""
        with FileLock(Path(tempfile.gettempdir(), "snakefuse-large-test.lock")):
            if torch.cuda.mem_get_info()[0] < size:
                pytest.skip(f"needs {size / 1e9:.0f} GB of GPU memory")
            try:
                yield
            finally:
                torch.cuda.empty_cache()

    @contextmanager
    def exactly(self, *ops):
        """The block must make these launches. In a backward pass, triton does the pointwise work of NVIDIA's."""
        with self.forced(), sf.record() as recorded:
            yield
        beside = ("triton" if self.device == "cuda" else "cpu") if self.has_only_products else self.backend
        products = ("conv1d", "conv_transpose1d", "matmul", "linear")
        assert recorded == [(op, self.backend if op in products else beside) for op in ops]


def webgpu_within(**limits):
    """With lower limits than the adapter's, which wgpu enforces."""
    backends.FORCEABLE.setdefault(f"webgpu:{limits}", WebGpuBackend(ADAPTER, Limits(**limits)))
    return replace(WEBGPU, options=(("adapter", str(limits)),))


ADAPTER = os.environ.get("SNAKEFUSE_TEST_ADAPTER", "0")
HOPPER = Target("hopper", "cuda", (HALF, BFLOAT))
CUDA = Target("cuda", "cuda", (HALF, BFLOAT, FLOAT))
SM_75, SM_86 = (replace(CUDA, options=(("architecture", each),)) for each in (75, 86))
EMULATED_75, EMULATED = (replace(each, device="cpu") for each in (SM_75, SM_86))
if not torch.cuda.is_available():
    backends.FORCEABLE.update({f"cuda:{each}": emulator.EmulatedBackend(each) for each in (75, 86)})
TRITON = Target("triton", "cuda", (HALF, BFLOAT, FLOAT))
INTERPRETER = Target("triton", "cpu", (HALF, FLOAT))
# Winograd has an error bound of its own: see backends/test_cpu_winograd.py.
CPU = Target("cpu", "cpu", (HALF, BFLOAT, FLOAT), options=(("winograd", False),))
WEBGPU = Target("webgpu", "cpu", (HALF, BFLOAT, FLOAT), options=(("adapter", ADAPTER),))
CRAMPED = webgpu_within(binding_bytes=2**20, buffer_bytes=2**20, workgroups=2)
REFERENCE = Target("reference", "cpu", (HALF, BFLOAT, FLOAT))

TRITON_BACKENDS = [
    pytest.param(INTERPRETER, id="interpreter"),
    pytest.param(TRITON, id="triton", marks=pytest.mark.gpu),
]
GPU_BACKENDS = [pytest.param(each, id=each.backend, marks=pytest.mark.gpu) for each in (HOPPER, CUDA, TRITON)]
OLDEST_GPU = pytest.param(SM_75, id="sm_75", marks=pytest.mark.gpu)
WEBGPU_BACKENDS = [pytest.param(WEBGPU, id="webgpu"), pytest.param(CRAMPED, id="cramped_webgpu")]
CUDA_BACKENDS = [pytest.param(EMULATED, id="emulated"), pytest.param(EMULATED_75, id="emulated_75"), GPU_BACKENDS[1]]
CUDA_BACKENDS += [pytest.param(SM_86, id="sm_86", marks=pytest.mark.gpu), OLDEST_GPU]
KERNEL_BACKENDS = [pytest.param(CPU, id="cpu"), *WEBGPU_BACKENDS, TRITON_BACKENDS[0], *GPU_BACKENDS, OLDEST_GPU]
KERNEL_BACKENDS.append(pytest.param(EMULATED, id="emulated", marks=slow))
BACKENDS = [pytest.param(REFERENCE, id="reference"), *KERNEL_BACKENDS]
AUDIO_BACKENDS = [*BACKENDS[:4], *TRITON_BACKENDS]  # hopper and cuda have only convolutions and products


def for_random_cases(test, share=1):
    """`test(target, data)` with hypothesis's data: this share of the usual cases, and a third where they are slow."""

    def run(**fixture):
        (on,), count = fixture.values(), settings.default.max_examples * share
        settings(max_examples=math.ceil(count / (3 if on.is_spared else 1)))(given(data=st.data())(test))(on)

    run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][:1])
    return run


def snake(x, alpha, beta=None):
    return x + torch.sin(alpha * x) ** 2 / ((alpha if beta is None else beta) + 1e-9)


def conv1d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    reach = dilation * (weight.shape[-1] - 1)
    named = {"valid": (0, 0), "same": (reach // 2, reach - reach // 2), "causal": (reach, 0)}
    sides = named.get(padding) or (padding if isinstance(padding, tuple) else (padding, padding))
    x = F.pad(x, sides, "constant" if padding_mode == "zeros" else padding_mode)
    return F.conv1d(x, weight, bias, stride, 0, dilation, groups)


class _ConvolvingInFloat(TorchDispatchMode):
    """A CPU's 16-bit convolutions sum in fp32 and round once, as oneDNN's do, but without its 16-bit kernels.

    On a CPU with AVX512-FP16 it never finishes generating some depthwise ones, such as 17 taps over 3 channels.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_convolution = op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
        if not (is_convolution and args[0].is_cpu and args[0].dtype in (HALF, BFLOAT)):
            return op(*args, **kwargs or {})
        results = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
        return tree_map_only(torch.Tensor, lambda result: result.to(args[0].dtype), results)


def check(got, formula, *tensors):
    """No sample of `got` may be further from float64 than twice eager torch's worst, plus a floor.

    `formula(*tensors)` is the plain torch expression. The floor is one rounding of the largest value for 16-bit
    outputs. For fp32 ones it is 32, because the order of a sum is free and eager's may be the lucky one.
    """
    dtype = tensors[0].dtype
    exact = _as_tuple(formula(*(_floats_to(t, torch.float64) for t in tensors)))
    with _ConvolvingInFloat():
        eager = _as_tuple(formula(*(_floats_to(t, dtype) for t in tensors)))
    for ours, wanted, theirs in zip(_as_tuple(got), exact, eager, strict=True):
        assert ours.shape == wanted.shape
        assert torch.equal(ours.isnan(), wanted.isnan())
        is_finite = wanted.isfinite()
        assert torch.equal(ours[wanted.isinf()].double(), wanted[wanted.isinf()])
        if not is_finite.any():
            continue
        rounding = torch.finfo(ours.dtype).eps / 2 * max(wanted[is_finite].abs().max().item(), 1e-2)
        eager_error = (theirs.double() - wanted)[is_finite].nan_to_num(0, 0, 0).abs().max().item()
        error = (ours.double() - wanted)[is_finite].abs().max().item()
        assert error <= 2 * eager_error + rounding * (32 if ours.dtype == FLOAT else 1)


def with_gradients(function):
    """`function`'s result and then each argument's gradient, under a loss whose own gradient is exact in any dtype."""

    def both(*tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        outputs = _as_tuple(function(*tensors))
        seeds = [(torch.arange(y.numel(), device=y.device) * 5 % 7 - 3).view(y.shape) / 4 for y in outputs]
        seeds = [torch.empty_like(y).copy_(seed) for y, seed in zip(outputs, seeds, strict=True)]
        return *outputs, *torch.autograd.grad(outputs, tensors, seeds, materialize_grads=True)

    return both


def lay_out(tensor, layout):
    """The same values with other strides. What lies between them is NaN."""
    if layout == "plain" or tensor.dim() < 2:
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    *outer, rows, columns = tensor.shape
    canvas = tensor.new_full((*outer, 2 * columns + 1, 2 * rows + 3), torch.nan).mT
    view = canvas[..., 1 : rows + 1, 1 : columns + 1] if layout == "offset" else canvas[..., 1:-2:2, :-1:2]
    return view.copy_(tensor)


def assert_rounds_to(got, expected, roundings=2):
    """Each value is `expected`'s, to that many roundings of its own size. Seven digits of it are trusted."""
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(got.shape)
    tolerance = max(roundings * torch.finfo(got.dtype).eps / 2, 4e-7)
    torch.testing.assert_close(got.double().cpu(), expected, rtol=tolerance, atol=0, equal_nan=True)


def through_identity(on, values, epilogue, dtype):
    """`epilogue` of exactly these values, from a convolution that is wide enough for every back end."""
    x = torch.zeros(1, 8, len(values), dtype=dtype, device=on.device)
    x[0, 0] = torch.as_tensor(values, dtype=torch.float64).to(dtype)
    weight = torch.zeros(8, 8, 1, dtype=dtype, device=on.device)
    weight[:, 0] = 1
    with on.only():
        return sf.conv1d(sf.channels_last(x), weight, epilogue=epilogue)[0, -1]


def problem_of(call, index=0):
    """What `call` would ask of a back end. Any calls before the one of this `index` run on the reference."""

    class Asked(Exception):
        pass

    earlier = iter(range(index))

    def intercept(problem, forced):
        if next(earlier, None) is None:
            raise Asked(problem)
        return backends.BACKENDS["reference"]

    with mock.patch.object(backends, "choose", intercept), mock.patch.object(dispatch, "bound_calls", {}):
        try:
            call()
        except Asked as asked:
            return asked.args[0]
    raise AssertionError("the call reached no back end")


def live_storages():
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]


def run_python(*arguments, **environment):
    """A fresh interpreter that can import these helpers. A variable set to None is removed."""
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **environment}
    env = {name: str(value) for name, value in merged.items() if value is not None}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True, check=False)


def _floats_to(tensor, dtype):
    return tensor.to(dtype) if tensor is not None and tensor.is_floating_point() else tensor


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


NAN, INF = math.nan, math.inf
