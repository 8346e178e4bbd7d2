"""An open adapter. All that reaches wgpu's device goes through here, and its errors come out as torch's kinds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from snakefuse import debug
from snakefuse.backends.webgpu.adapters import Adapter, refuse_forked_child
from snakefuse.backends.webgpu.source import MAX_BINDINGS, WORKGROUP_BYTES, Shader, source_of

ALIGNMENT = 256  # of a binding's offset


class Limits(NamedTuple):
    """Nothing but a buffer's size is raised above WebGPU's defaults, so every adapter runs the same shaders."""

    binding_bytes: int = 2**27
    buffer_bytes: int = 2**30  # a power of two
    workgroups: int = 65535  # along each axis of a dispatch


class Pipeline(NamedTuple):
    handle: Any
    layout: Any  # of its tensors


class Gpu:
    def __init__(self, adapter: Adapter, limits: Limits) -> None:
        refuse_forked_child()
        self.adapter = adapter
        largest = 1 << adapter.handle.limits["max-buffer-size"].bit_length() - 1
        self.limits = limits._replace(buffer_bytes=min(limits.buffer_bytes, largest))
        self._pipelines: dict[Shader, Pipeline] = {}
        required = {
            "max-storage-buffer-binding-size": self.limits.binding_bytes,
            "max-buffer-size": self.limits.buffer_bytes,
            "max-compute-workgroups-per-dimension": self.limits.workgroups,
            "max-storage-buffers-per-shader-stage": MAX_BINDINGS,
            "max-compute-workgroup-storage-size": WORKGROUP_BYTES,
        }
        try:
            self._device = adapter.handle.request_device_sync(required_limits=required)
        except RuntimeError as error:
            raise RuntimeError(f"{adapter} cannot be opened: {error}") from None
        self._layout = cache(self._new_layout)
        self.parameter_layout = self._layout("uniform")

    @property
    def most_iterations(self) -> float:
        """Of all of a thread's loops together. Past this, some builds of lavapipe leave the loop and say nothing."""
        return 65535 if "llvmpipe" in self.adapter.name else torch.inf

    def buffer(self, size: int, is_readable: bool) -> Any:
        usage = "MAP_READ|COPY_DST" if is_readable else "STORAGE|UNIFORM|COPY_SRC|COPY_DST"
        with self._checked():
            return self._device.create_buffer(size=size, usage=usage)

    def write(self, buffer: Any, data: Any) -> None:
        """At its start, before the next submit's work."""
        with self._checked():
            self._device.queue.write_buffer(buffer, 0, data)

    def read(self, buffer: Any, target: Any) -> None:
        """Waits for the work that was submitted, and fills `target` from the buffer's start."""
        with self._checked():
            try:
                buffer.map_sync("READ_NOSYNC", 0, len(target))  # a plain "READ" would submit once more
            except RuntimeError as error:
                raise self._loss(error) from None
            try:
                target[:] = buffer.read_mapped(0, len(target), copy=False)
            finally:
                buffer.unmap()

    def pipeline(self, shader: Shader) -> Pipeline:
        if shader not in self._pipelines:
            source = source_of(shader)
            debug.show_source("webgpu", ".wgsl", source)
            with self._checked():
                layout = self._layout(
                    *("storage" if each.is_written else "read-only-storage" for each in shader.bindings)
                )
                handle = self._device.create_compute_pipeline(
                    layout=self._device.create_pipeline_layout(bind_group_layouts=[self.parameter_layout, layout]),
                    compute={"module": self._device.create_shader_module(code=source)},
                )
            self._pipelines[shader] = Pipeline(handle, layout)
        return self._pipelines[shader]

    def bind_group(self, layout: Any, ranges: Sequence[tuple[Any, int, int]]) -> Any:
        """Each range is a buffer, an offset and a size."""
        entries = [
            {"binding": index, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for index, (buffer, offset, size) in enumerate(ranges)
        ]
        with self._checked():
            return self._device.create_bind_group(layout=layout, entries=entries)

    def submit(self, encode: Callable[[Any], None]) -> None:
        with self._checked():
            encoder = self._device.create_command_encoder()
            encode(encoder)
            self._device.queue.submit([encoder.finish()])

    def _new_layout(self, *kinds: str) -> Any:
        entries = [
            {
                "binding": index,
                "visibility": "COMPUTE",
                "buffer": {"type": kind, "has_dynamic_offset": kind == "uniform"},
            }
            for index, kind in enumerate(kinds)
        ]
        return self._device.create_bind_group_layout(entries=entries)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        import wgpu

        refuse_forked_child()
        try:
            yield
        except wgpu.GPUError as error:
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in str(error):
                raise torch.OutOfMemoryError(f"there is not enough memory on {self.adapter}") from error
            if "lost" in str(error):
                raise self._loss(error) from None
            raise RuntimeError(f"WebGPU failed on {self.adapter}: {error}") from error

    def _loss(self, error: Exception) -> RuntimeError:
        cause = str(error).strip().splitlines()[-1].strip()
        return RuntimeError(f"the WebGPU device on {self.adapter} was lost, so restart the process ({cause})")


open_gpu = cache(Gpu)
