"""The CUDA driver calls: loading a kernel, describing a tensor to TMA, and launching."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from cuda.bindings import driver as cuda


class Function:
    """A kernel in a device's primary context, which is torch's. It stays loaded, since CUDA graphs may point to it."""

    def __init__(self, cubin: bytes, name: str, device: int, shared_bytes: int = 0) -> None:
        self.device = device
        with _on_device(device):
            self.handle = _checked(cuda.cuModuleGetFunction(_checked(cuda.cuModuleLoadData(cubin)), name.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(self.handle, limit, shared_bytes))


class Launcher:
    """Launches a function, whose one parameter is a struct, on torch's current stream."""

    def __init__(self, function: Function, blocks: int, threads: int, shared_bytes: int = 0, cluster: int = 1) -> None:
        self._function = function
        self._shape = (blocks, threads, shared_bytes, cluster)

    def __call__(self, argument: bytes) -> None:
        device = self._function.device
        if not _is_current(device):
            with _on_device(device):
                return self(argument)
        config = _launch_config(*self._shape, torch._C._cuda_getCurrentRawStream(device))
        parameters = ctypes.c_char_p(argument)  # its address is that of an array of one pointer
        _checked(cuda.cuLaunchKernelEx(config, self._function.handle, ctypes.addressof(parameters), 0))


@lru_cache(maxsize=1024)
def _launch_config(blocks: int, threads: int, shared_bytes: int, cluster: int, stream: int) -> Any:
    # Programmatic dependent launch: a kernel starts while the one before it drains, and waits for it by itself.
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    clusters = cuda.CUlaunchAttribute()
    clusters.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clusters.value.clusterDim.x, clusters.value.clusterDim.y, clusters.value.clusterDim.z = cluster, 1, 1
    attributes = [overlap, clusters] if cluster > 1 else [overlap]
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cuda.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class TensorMapper:
    """Makes TMA descriptors for 16-bit tensors that differ only in their address. Axes go from the innermost."""

    def __init__(self, device: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        swizzles = cuda.CUtensorMapSwizzle
        self._device = device
        self._arguments = (
            [cuda.cuuint64_t(size) for size in sizes],
            # An axis with one entry still needs a legal stride.
            [cuda.cuuint64_t(2 * stride if size > 1 else 16) for size, stride in zip(sizes[1:], strides, strict=True)],
            [cuda.cuuint32_t(extent) for extent in box],
            [cuda.cuuint32_t(1)] * len(sizes),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if box[0] == 64 else swizzles.CU_TENSOR_MAP_SWIZZLE_64B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        # Torch's allocator hands out the same few addresses again and again.
        self.at = lru_cache(maxsize=32)(self._encode)

    def _encode(self, address: int) -> bytes:
        if not _is_current(self._device):
            with _on_device(self._device):
                return self._encode(address)
        element = cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
        descriptor = _checked(cuda.cuTensorMapEncodeTiled(element, len(self._arguments[0]), address, *self._arguments))
        return ctypes.string_at(descriptor.getPtr(), 128)


@cache
def _primary_context(device: int) -> Any:
    torch.cuda.init()
    return _checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(device))))


def _is_current(device: int) -> bool:
    """False on another device, and in a thread that has made no CUDA call yet."""
    return int(_checked(cuda.cuCtxGetCurrent())) == int(_primary_context(device))


@contextmanager
def _on_device(device: int) -> Iterator[None]:
    _checked(cuda.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"a CUDA driver call failed: {result[0].name}")
    return result[-1]
