"""What `models.py` measures on a whole decoder: ours, and its peers. Each `measure_*` is one process's job."""

import gc
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from turns import Host, describe

import snakefuse as sf
from snakefuse.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from zoo import ZOO, peer

SHAPES = {"long": (10, 1), "short": (1, 1), "batch": (10, 16)}  # seconds, batch
UNSEEN_CALLS, UNSEEN_SECONDS = 200, (1, 30)
SMALL_SHARE = 0.05  # of each duration, for the small models
SECONDS_A_CELL = 0.25
PROFILED_CALLS = 5


@dataclass(frozen=True)
class Peer:
    family: str  # those of one family share a process and a model
    dtype: torch.dtype
    graph: bool

    def __str__(self) -> str:
        family = {"eager": "Eager", "compiled": "Compiled", "nvidia": "NVIDIA's kernel"}[self.family]
        return f"{family} {'fp16' if self.dtype == torch.float16 else 'fp32'}{' + graph' * self.graph}"


def peers_of(model: str) -> list[Peer]:
    """Within a family fp32 comes first, since the model is then halved in place."""
    if model == "kokoro":  # its source runs only in fp32, and copies from the host, which a graph cannot hold
        return [Peer("eager", torch.float32, False), Peer("compiled", torch.float32, False)]
    peers = [Peer("eager", torch.float32, False), Peer("eager", torch.float16, True)]
    peers.append(Peer("compiled", torch.float16, True))
    if model == "bigvgan":
        peers += [Peer("nvidia", torch.float32, False), Peer("nvidia", torch.float16, True)]
    return peers


@dataclass(frozen=True)
class Result:
    model: str
    shape: str | None
    quantity: str
    value: float | str


@dataclass(frozen=True)
class Failure(Result):
    """Its value says why there is no figure."""


@dataclass(frozen=True)
class Subject:
    """A model of the zoo, at one size and on one device."""

    name: str
    device: torch.device
    full: bool

    def build(self) -> nn.Module:
        if self.device.type == "cuda":
            torch.set_num_threads(2)  # many processes build at once
        return ZOO[self.name].build(self.full).to(self.device)

    def frames(self, seconds: float) -> int:
        return max(2, round(seconds * ZOO[self.name].frames_per_second * (1 if self.full else SMALL_SHARE)))

    def inputs(self, seconds: float, batch: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [each.to(self.device, dtype) for each in ZOO[self.name].inputs(batch, self.frames(seconds), self.full)]

    def cropped(self, inputs: Sequence[Tensor], frames: int) -> list[Tensor]:
        time_dim = ZOO[self.name].time_dim
        dims = time_dim if isinstance(time_dim, tuple) else [time_dim] * len(inputs)
        return [x if dim is None else x.narrow(dim, 0, frames).clone() for x, dim in zip(inputs, dims, strict=True)]


@dataclass(frozen=True)
class Bench:
    """Times one subject, and sends the results."""

    subject: Subject
    host: Host

    def send(self, quantity: str, value: float | str, shape: str | None = None) -> None:
        self.host.send(Result(self.subject.name, shape, quantity, value))

    @contextmanager
    def attempt(self, quantity: str, shape: str | None = None) -> Iterator[None]:
        """An error takes the place of this figure, and the job goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.host.send(Failure(self.subject.name, shape, quantity, describe(error)))
        _free_memory()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.host.turn():
            _wait_for_idle_gpu(self.subject.device)
            yield

    def once(self, call: Call) -> float:
        return wall_microseconds(call, self.subject.device, repeats=1) / 1e3

    def median(self, call: Call, *, graph: bool = False) -> float:
        """Milliseconds a call. Compiling and warming up need no turn."""
        for _ in range(3):  # TorchScript fuses on the second call
            call()
        _free_memory()
        with self.turn():
            if graph and self.subject.device.type == "cuda":
                call = _captured(call).replay
            repeats = min(max(3, int(SECONDS_A_CELL * 1e3 / self.once(call))), 50)
            microseconds = wall_microseconds(call, self.subject.device, repeats)
            del call  # the graph's memory is for whoever is next
            torch.cuda.empty_cache()
        return microseconds / 1e3


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def _free_memory() -> None:
    """Dozens of processes share the device."""
    gc.collect()
    torch.cuda.empty_cache()


def _wait_for_idle_gpu(device: torch.device) -> None:
    """A suspended process's queued kernels run on. While they do, a tiny kernel of ours waits out their time slice."""
    if device.type != "cuda":
        return
    probe = torch.zeros(1, device=device)
    start = idle_since = time.perf_counter()
    while (now := time.perf_counter()) < min(idle_since + 0.02, start + 2):
        wall_microseconds(probe.zero_, device, repeats=1)
        if time.perf_counter() - now > 1e-3:
            idle_since = time.perf_counter()


@torch.no_grad()
def measure_peers(host: Host, subject: Subject, peers: Sequence[Peer], shapes: Sequence[str]) -> None:
    """`peers` are of one family."""
    bench, family = Bench(subject, host), peers[0].family
    try:
        model = subject.build()
        if family == "nvidia":
            model = _with_nvidias_kernel(model).to(subject.device)
        _fold_weight_norm(model)
    except Exception as error:
        traceback.print_exc()
        for each in peers:
            for shape in shapes:
                host.send(Failure(subject.name, shape, str(each), describe(error)))
        return

    for each in peers:
        model.to(each.dtype)
        # Inductor would start a compiler for every core, in each of these processes.
        forward = torch.compile(model, dynamic=False, options={"compile_threads": 4}) if family == "compiled" else model
        for shape in shapes:
            with bench.attempt(str(each), shape):
                call = partial(forward, *subject.inputs(*SHAPES[shape], each.dtype))
                if not call().isfinite().all():
                    raise ArithmeticError("the output is not finite")
                bench.send(str(each), bench.median(call, graph=each.graph), shape)


def _fold_weight_norm(model: nn.Module) -> None:
    """As the makers do before inference. A peer should not pay for it on every call."""
    for layer in list(model.modules()):
        if parametrize.is_parametrized(layer, "weight"):
            parametrize.remove_parametrizations(layer, "weight")
            weight = layer.weight
            del layer.weight  # without gradients it comes back as a buffer
            layer.weight = nn.Parameter(weight)
        elif hasattr(layer, "weight_g"):
            nn.utils.remove_weight_norm(layer)


def _with_nvidias_kernel(model: nn.Module) -> nn.Module:
    """The same BigVGAN with `use_cuda_kernel=True`, built for this GPU: it names sm_70, which CUDA 13 refuses."""
    from torch.utils import cpp_extension

    if cpp_extension.CUDA_HOME is None:
        raise RuntimeError("needs nvcc")
    load = cpp_extension.load

    def load_for_this_gpu(*, extra_cuda_cflags: list[str], **options: object) -> object:
        flags = [flag for flag in extra_cuda_cflags if not flag.startswith(("-gencode", "arch="))]
        with tempfile.TemporaryDirectory() as folder:
            return load(**options | {"extra_cuda_cflags": flags, "build_directory": folder, "verbose": False})

    with mock.patch.object(cpp_extension, "load", load_for_this_gpu):
        fused = peer("bigvgan").BigVGAN(model.h, use_cuda_kernel=True)
    fused.load_state_dict(model.state_dict())
    return fused.eval()


@torch.no_grad()
def measure_ours(host: Host, subject: Subject, parts: Sequence[str], shapes: Sequence[str], cache: Path) -> None:
    """`cache` is a folder that does not exist yet."""
    if "ready" in parts or "lengths" in parts:  # a warm cache would also hide a kernel that a new length asks for
        os.environ["SNAKEFUSE_CACHE_DIR"] = str(cache / "snakefuse")
        os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
        os.environ["CUDA_CACHE_PATH"] = str(cache / "driver")
    bench = Bench(subject, host)
    model, example = subject.build(), subject.inputs(*SHAPES["long"])

    def get_ready() -> nn.Module:
        fast = sf.accelerate(model, tuple(example), time_dim=ZOO[subject.name].time_dim)
        fast(*example).cpu()
        return fast

    if "ready" in parts:
        with host.turn(joint=True):
            start = time.perf_counter()
            fast = get_ready()
            bench.send("ready", time.perf_counter() - start)
    else:
        fast = get_ready()
    report = fast.report()
    bench.send("precision", report.precision)
    bench.send("launches", len(report.launches))
    bench.send("in torch", len(report.in_torch))

    # Memory comes before any longer input can grow the plan, and lengths before any other shape can warm it up.
    if "speed" in parts and subject.device.type == "cuda":  # torch counts no other device's memory
        with bench.attempt("memory"):
            during_call = _peak_bytes(partial(fast, *example))
            bench.send("memory", (during_call + fast.report().activation_bytes + _graph_pool_bytes()) / 1e6)
            bench.send("eager memory", _peak_bytes(partial(model, *example)) / 1e6)
    if "lengths" in parts:
        with bench.attempt("worst excess"):
            _measure_unseen_lengths(bench, fast, cache)
    for shape in shapes:
        inputs = subject.inputs(*SHAPES[shape])
        if "speed" in parts:
            with bench.attempt("ours", shape):
                bench.send("SNR", _snr(_seeded(fast, inputs), _exact(model, inputs)), shape)
                bench.send("ours", bench.median(partial(fast, *inputs)), shape)
        if "kernels" in parts:
            with bench.attempt("kernels", shape):
                _profile(bench, partial(fast, *inputs), shape)
    if "speed" in parts:
        with bench.attempt("fp16 SNR"):  # last, as it spoils the model
            exact = _exact(model, example)
            bench.send("SNR", _snr(_seeded(fast, example), exact))
            bench.send("fp16 SNR", _snr(_in_fp16(subject.name, model, example), exact))


def _seeded(model: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    torch.manual_seed(0)
    return model(*inputs)


def _exact(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    torch.backends.cudnn.allow_tf32 = False
    try:
        return _seeded(model, inputs)
    finally:
        torch.backends.cudnn.allow_tf32 = True


def _in_fp16(name: str, model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    if name != "kokoro":
        randn = torch.randn  # a seed need not give the same noise in fp16 as in fp32
        with mock.patch.object(torch, "randn", lambda *size, dtype, **options: randn(*size, **options).to(dtype)):
            return _seeded(model.half(), [each.half() for each in inputs])
    # The pitch, the source and both transforms stay in fp32.
    for child in model.children():
        if child is not model.m_source:
            child.half()
    for conv in model.noise_convs:
        conv.register_forward_pre_hook(lambda _, arguments: arguments[0].half())
    model.conv_post.register_forward_hook(lambda _, __, output: output.float())
    features, style, pitch = inputs
    return _seeded(model, [features.half(), style.half(), pitch])


def _snr(got: Tensor, exact: Tensor) -> float:
    if got.shape != exact.shape:
        raise ValueError(f"the output has shape {tuple(got.shape)}, and the original's {tuple(exact.shape)}")
    return 20 * (exact.double().norm() / (got.double() - exact).norm()).log10().item()


def _peak_bytes(call: Call) -> int:
    """Over what stays allocated between calls."""
    call()
    resting = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - resting


def _graph_pool_bytes() -> int:
    """What CUDA graphs hold for their temporaries, which torch counts as free."""
    private = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in private)


def _measure_unseen_lengths(bench: Bench, fast: nn.Module, cache: Path) -> None:
    subject = bench.subject
    shortest, longest = map(subject.frames, UNSEEN_SECONDS)
    unseen = [frames for frames in range(shortest, longest + 1) if frames != subject.frames(SHAPES["long"][0])]
    lengths = random.Random(0).sample(unseen, min(UNSEEN_CALLS, len(unseen)))
    whole = subject.inputs(UNSEEN_SECONDS[1], 1)
    kernels_before = _count_kernels(cache)
    excess = []
    with bench.turn():
        for frames in lengths:
            call = partial(fast, *subject.cropped(whole, frames))
            excess.append(abs(bench.once(call) - bench.once(call)))  # either may be the one that captures a graph
    bench.send("unseen lengths", len(lengths))
    bench.send("median excess", statistics.median(excess))
    bench.send("worst excess", max(excess))
    bench.send("compiled", _count_kernels(cache) - kernels_before)


def _count_kernels(cache: Path) -> int:
    """In files, of which a Triton kernel has several."""
    ours = sum(path.is_file() for path in (cache / "snakefuse").rglob("*"))
    return ours + len(list((cache / "triton").rglob("*.cubin")))


def _profile(bench: Bench, call: Call, shape: str) -> None:
    """Each kernel's median start and duration. On a CPU, torch's outermost operators stand in for kernels."""
    on_gpu = bench.subject.device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    for _ in range(3):
        call()
    with bench.turn(), torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(PROFILED_CALLS):
            bench.once(call)
    if on_gpu:
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    else:
        events = [event for event in profile.events() if event.cpu_parent is None]
    events.sort(key=lambda event: event.time_range.start)
    count, left_over = divmod(len(events), PROFILED_CALLS)
    if left_over or not count:
        raise RuntimeError(f"the profiler saw {len(events)} kernels in {PROFILED_CALLS} equal calls")

    rows, total = ["| | Start (µs) | Time (µs) | Kernel |", "|--:|--:|--:|---|"], 0.0
    for index in range(count):
        pairs = list(zip(events[::count], events[index::count], strict=True))
        start = statistics.median(event.time_range.start - first.time_range.start for first, event in pairs)
        duration = statistics.median(event.time_range.elapsed_us() for _, event in pairs)
        rows.append(f"| {index} | {start:.0f} | {duration:.1f} | `{events[index].name[:80]}` |")
        total += duration
    bench.send("kernels", "\n".join([*rows, f"| | | {total:.1f} | in all |"]), shape)
