"""What is measured on a whole decoder: ours, and its peers. Each `measure_*` is one process's job."""

import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from jobs import Bench, Job, free_memory
from results import Key
from torch import Tensor, nn
from torch.nn.utils import parametrize
from turns import Host, locked

import snakefuse as sf
from snakefuse.cli.bench.timing import Call, wall_microseconds

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from zoo import ZOO, peer

SHAPES = {"long": (10, 1), "short": (1, 1), "batch": (10, 16)}  # seconds, batch
UNSEEN_CALLS, UNSEEN_SECONDS = 200, (1, 30)
READY_MODELS = ["dac", "bigvgan"]
SMALL_SHARE = 0.05  # of each duration, for the small models
SECONDS_A_CELL = 0.25
PROFILED_CALLS = 5
SUMMARY = ["precision", "launches", "in torch"]
MEMORY, ACCURACY = ["memory", "eager memory"], ["SNR", "fp16 SNR"]
LENGTHS = ["median excess", "worst excess", "compiled"]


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
class Subject:
    """A model of the zoo, at one size and on one device."""

    name: str
    device: torch.device
    full: bool

    def build(self) -> nn.Module:
        if self.device.type == "cuda":
            torch.set_num_threads(2)  # many processes build at once
        return ZOO[self.name].build(self.full).to(self.device)

    def keys(self, quantities: Sequence[str], shape: str | None = None) -> list[Key]:
        return [Key(self.name, shape, quantity) for quantity in quantities]

    def frames(self, seconds: float) -> int:
        return max(2, round(seconds * ZOO[self.name].frames_per_second * (1 if self.full else SMALL_SHARE)))

    def inputs(self, seconds: float, batch: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [each.to(self.device, dtype) for each in ZOO[self.name].inputs(batch, self.frames(seconds), self.full)]

    def cropped(self, inputs: Sequence[Tensor], frames: int) -> list[Tensor]:
        time_dim = ZOO[self.name].time_dim
        dims = time_dim if isinstance(time_dim, tuple) else [time_dim] * len(inputs)
        return [x if dim is None else x.narrow(dim, 0, frames).clone() for x, dim in zip(inputs, dims, strict=True)]


def jobs(
    subjects: Sequence[Subject], parts: Collection[str], shapes: Sequence[str], families: Sequence[str], scratch: Path
) -> Iterator[Job]:
    """Ours come first, which gives them the first turns."""
    getting_ready = [subject for subject in subjects if subject.name in READY_MODELS] or subjects
    for subject in subjects:
        if own := {part for part in parts if part != "ready" or subject in getting_ready}:
            owes = subject.keys(["ready"] * ("ready" in own) + LENGTHS * ("lengths" in own))
            if "speed" in own:
                owes += subject.keys(SUMMARY + MEMORY + ACCURACY)
                owes += [key for shape in shapes for key in subject.keys(["ours", "SNR", "GFLOP"], shape)]
            work = partial(measure_ours, subject=subject, parts=own, shapes=shapes, scratch=scratch)
            yield Job(f"{subject.name}, ours", work, joins="ready" in own, owes=owes)
    if "speed" not in parts:
        return
    for subject in subjects:
        for family in families:
            if peers := [each for each in peers_of(subject.name) if each.family == family]:
                # torch.compile starts again for each shape, so each gets a process.
                for share in [[shape] for shape in shapes] if family == "compiled" else [shapes]:
                    work = partial(measure_peers, subject=subject, peers=peers, shapes=share, scratch=scratch)
                    owes = [key for shape in share for key in subject.keys(list(map(str, peers)), shape)]
                    yield Job(", ".join([subject.name, family, *share]), work, owes=owes)


def _once(call: Call, device: torch.device) -> float:
    return wall_microseconds(call, device, repeats=1) / 1e3


def _median(bench: Bench, call: Call, *, graph: bool = False) -> float:
    """Milliseconds a call. Compiling and warming up need no turn."""
    for _ in range(3):  # TorchScript fuses on the second call
        _once(call, bench.device)  # it waits, so that few kernels are queued when another job's turn begins
    free_memory()
    with bench.turn():
        if graph and bench.device.type == "cuda":
            call = _captured(call).replay
        repeats = min(max(3, int(SECONDS_A_CELL * 1e3 / _once(call, bench.device))), 50)
        microseconds = wall_microseconds(call, bench.device, repeats)
        del call  # the graph's memory is for whoever is next
        torch.cuda.empty_cache()
    return microseconds / 1e3


@contextmanager
def _room(scratch: Path, *, large: bool) -> Iterator[None]:
    """A batch takes up to 10 GB in fp32, so the processes cannot all run theirs at once."""
    with locked(scratch) if large else nullcontext():
        yield
        free_memory()


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


@torch.no_grad()
def measure_peers(host: Host, subject: Subject, peers: Sequence[Peer], shapes: Sequence[str], scratch: Path) -> None:
    """`peers` are of one family."""
    bench, family = Bench(host, subject.device), peers[0].family
    model = subject.build()
    if family == "nvidia":
        model = _with_nvidias_kernel(model).to(subject.device)
    _fold_weight_norm(model)

    for each in peers:
        model.to(each.dtype)
        # Inductor would start a compiler for every core, in each of these processes.
        forward = torch.compile(model, dynamic=False, options={"compile_threads": 4}) if family == "compiled" else model
        for shape in shapes:
            key = Key(subject.name, shape, str(each))
            large = SHAPES[shape][1] > 1 and family != "compiled"  # those are smaller, and compile as they first run
            with _room(scratch, large=large), bench.attempt(key):
                call = partial(forward, *subject.inputs(*SHAPES[shape], each.dtype))
                if not call().isfinite().all():
                    raise ArithmeticError("the output is not finite")
                bench.send(key, _median(bench, call, graph=each.graph))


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
def measure_ours(host: Host, subject: Subject, parts: Collection[str], shapes: Sequence[str], scratch: Path) -> None:
    cache = scratch / subject.name
    if "ready" in parts or "lengths" in parts:  # a warm cache would also hide a kernel that a new length asks for
        os.environ["SNAKEFUSE_CACHE_DIR"] = str(cache / "snakefuse")
        os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    bench, whole = Bench(host, subject.device), partial(Key, subject.name, None)
    model, example = subject.build(), subject.inputs(*SHAPES["long"])

    def get_ready() -> nn.Module:
        fast = sf.accelerate(model, tuple(example), time_dim=ZOO[subject.name].time_dim)
        fast(*example).cpu()
        return fast

    if "ready" in parts:
        with host.turn(joint=True):
            start = time.perf_counter()
            fast = get_ready()
            bench.send(whole("ready"), time.perf_counter() - start)
    else:
        fast = get_ready()
    report = fast.report()
    summary = report.precision, len(report.launches), len(report.in_torch)
    for key, value in zip(subject.keys(SUMMARY), summary, strict=True):
        bench.send(key, value)

    # Memory comes before any longer input can grow the plan, and lengths before any other shape can warm it up.
    if "speed" in parts and subject.device.type == "cuda":  # torch counts no other device's memory
        with bench.attempt(*subject.keys(MEMORY)):
            during_call = _peak_bytes(partial(fast, *example))
            bench.send(whole("memory"), (during_call + fast.report().activation_bytes + _graph_pool_bytes()) / 1e6)
            bench.send(whole("eager memory"), _peak_bytes(partial(model, *example)) / 1e6)
        free_memory()
    if "lengths" in parts:
        with bench.attempt(*subject.keys(LENGTHS)):
            _measure_unseen_lengths(bench, subject, fast, cache)
        free_memory()
    for shape in shapes:
        (seconds, batch), key = SHAPES[shape], partial(Key, subject.name, shape)
        inputs = subject.inputs(seconds, batch)
        if "speed" in parts:
            with _room(scratch, large=batch > 1), bench.attempt(key("SNR"), key("ours")):
                bench.send(key("SNR"), _snr(_seeded(fast, inputs), _exact(model, inputs)))
                bench.send(key("ours"), _median(bench, partial(fast, *inputs)))
            with bench.attempt(key("GFLOP")):
                bench.send(key("GFLOP"), batch * _flops(model, subject.inputs(seconds, 1)) / 1e9)
        if "kernels" in parts:
            with bench.attempt(key("kernels")):
                bench.send(key("kernels"), _profile(bench, partial(fast, *inputs)))
        free_memory()
    if "speed" in parts:
        with bench.attempt(*subject.keys(ACCURACY)):  # last, as it spoils the model
            exact = _exact(model, example)
            bench.send(whole("SNR"), _snr(_seeded(fast, example), exact))
            bench.send(whole("fp16 SNR"), _snr(_in_fp16(subject.name, model, example), exact))


def _flops(model: nn.Module, inputs: Sequence[Tensor]) -> int:
    """Of the original's convolutions and matmuls."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton, which a first call is to pay for

    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops()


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


def _measure_unseen_lengths(bench: Bench, subject: Subject, fast: nn.Module, cache: Path) -> None:
    shortest, longest = map(subject.frames, UNSEEN_SECONDS)
    unseen = [frames for frames in range(shortest, longest + 1) if frames != subject.frames(SHAPES["long"][0])]
    lengths = random.Random(0).sample(unseen, min(UNSEEN_CALLS, len(unseen)))
    whole = subject.inputs(UNSEEN_SECONDS[1], 1)
    kernels_before = _count_kernels(cache)
    excess = []
    with bench.turn():
        for frames in lengths:
            call = partial(fast, *subject.cropped(whole, frames))
            first, second = _once(call, bench.device), _once(call, bench.device)
            excess.append(abs(first - second))  # either may be the one that captures a graph
    values = statistics.median(excess), max(excess), _count_kernels(cache) - kernels_before
    for key, value in zip(subject.keys(LENGTHS), values, strict=True):
        bench.send(key, value)


def _count_kernels(cache: Path) -> int:
    """In files, of which a Triton kernel has several."""
    ours = sum(path.is_file() for path in (cache / "snakefuse").rglob("*"))
    return ours + len(list((cache / "triton").rglob("*.cubin")))


def _profile(bench: Bench, call: Call) -> str:
    """Each kernel's median start and duration. On a CPU, torch's outermost operators stand in for kernels."""
    on_gpu = bench.device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    for _ in range(3):
        call()
    with bench.turn(), torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(PROFILED_CALLS):
            _once(call, bench.device)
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
    return "\n".join([*rows, f"| | | {total:.1f} | in all |"])
