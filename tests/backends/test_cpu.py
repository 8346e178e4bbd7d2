"""What is the cpu back end's own: raw memory, threads, forks, instruction sets, and when it is chosen."""

import ctypes
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from backends import test_primitives
from harness import BFLOAT, CPU, FLOAT, HALF, check, conv1d, run_python, snake
from hypothesis import settings

import snakefuse as sf
from snakefuse import backends
from snakefuse.backends.cpu import compiler, machine, threads
from snakefuse.backends.cpu.code.panels import transpose
from snakefuse.ops import dispatch

MACHINES = {each.name: each for each in (machine.AVX512, machine.AVX2, machine.NEON, machine.PLAIN)}


@pytest.fixture(params=MACHINES)
def each_machine(request, monkeypatch):
    chosen = MACHINES[request.param]
    if chosen not in machine.supported():
        pytest.skip(f"this processor cannot run {chosen.name}")
    monkeypatch.setattr(machine, "host", lambda: chosen)
    monkeypatch.setattr(dispatch, "bound_calls", {})
    return chosen


@pytest.fixture
def set_threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def layer_with_a_sum(length=3000):
    x, weight, bias = CPU.layer(48, 80, 7, length, dtype=FLOAT)
    packed = sf.pack(weight)

    def call():
        with sf.use_backend("cpu"), sf.record() as launches:
            result = sf.conv1d(x, packed, bias, padding=3, epilogue=lambda y: (y, y.sum(-1)))
        assert launches == [("conv1d", "cpu")]
        return result

    return call


def are_equal(got, expected):
    return all(map(torch.equal, got, expected))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_nothing_outside_a_buffer_is_touched(each_machine):
    cases = settings().max_examples * (4 if each_machine == machine.supported()[0] else 2)
    result = run_python(Path(__file__).with_name("guarded.py"), each_machine.name, cases)
    assert result.stdout.endswith("all done\n"), (result.returncode, result.stdout[-20:], result.stderr)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_panels_are_transposed_at_every_vector_width(lanes):
    """LLVM splits vectors that are too wide, so any host runs AVX-512's shuffles."""
    source, target = torch.randn(32, 48), torch.zeros(48, 32)
    address = compiler.address_of(transpose, machine.host()._replace(lanes=lanes))
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(address)(source.data_ptr(), 48, target.data_ptr(), 32, 32, 48)
    assert torch.equal(target, source.T)


def test_primitives_on_every_instruction_set(each_machine):
    for name in test_primitives.PRIMITIVES:
        test_primitives.test_accuracy(CPU, name)


@pytest.mark.parametrize("function", [torch.sin, torch.cos, lambda v: torch.sin(v) ** 2], ids=["sin", "cos", "sin²"])
def test_large_angles_are_reduced(each_machine, function):
    angles = torch.linspace(-1, 1, 200_000)[:, None] * (1e7 if each_machine.is_modern else 2e4)
    with CPU.only():
        got = sf.matmul(angles, torch.ones(1, 1), function)
    assert (got - function(angles.double())).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_every_half_number_and_every_tie_is_converted_as_torch_does(each_machine, dtype):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    floats = halves.float()
    ties = floats[:-1] / 2 + floats[1:] / 2
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([65519, 65520, 1e30])])
    one = torch.ones(1, 1)
    with CPU.only(2):
        widened = sf.matmul(one.expand(len(halves), 1), one, lambda y: y * halves[:, None])
        narrowed = sf.matmul(one.expand(len(near), 1), one, lambda y: (y * near[:, None]).to(dtype))
    torch.testing.assert_close(widened[:, 0], floats, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(narrowed[:, 0], near.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_the_number_of_threads_changes_no_bit(has_openmp, set_threads, monkeypatch):
    if has_openmp and sys.platform == "linux":
        assert threads._openmp()
    elif not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    call, used, run = layer_with_a_sum(), [], threads.run
    expected = call()
    monkeypatch.setattr(threads, "run", lambda *arguments: used.append(arguments[-1]) or run(*arguments))
    for count in (2, 3, 5):
        set_threads(count)
        assert are_equal(call(), expected)
    assert used == [2, 3, 5]


@pytest.mark.skipif(sys.platform != "linux", reason="needs torch's OpenMP threads, and /proc")
def test_kernels_that_need_fewer_threads_end_none(set_threads, monkeypatch):
    calls, used, run = [layer_with_a_sum(length) for length in (3000, 30, 60, 3000)], [], threads.run
    expected = [call() for call in calls]
    set_threads(8)
    torch.ones(2**20).sum()  # which starts torch's team
    team = set(os.listdir("/proc/self/task"))
    monkeypatch.setattr(threads, "run", lambda *arguments: used.append(arguments[-1]) or run(*arguments))
    for call, wanted in zip(calls, expected, strict=True):
        assert are_equal(call(), wanted)
        assert set(os.listdir("/proc/self/task")) <= team
    assert 1 < min(used) < max(used) == 8


def test_one_thread_does_the_shares_of_those_that_never_start(set_threads, monkeypatch):
    call, run = layer_with_a_sum(), threads.run
    expected = call()
    set_threads(5)
    monkeypatch.setattr(threads, "run", lambda address, argument, count: run(address, argument, 1))
    assert are_equal(call(), expected)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_calls_from_several_threads_at_once(has_openmp, set_threads, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    calls = [layer_with_a_sum(length) for length in (500, 1500, 2500)]
    set_threads(2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls * 10))
    assert all(map(are_equal, results, [call() for call in calls] * 10))


IN_A_FORK = """
import os, signal, torch, snakefuse as sf
from backends.test_cpu import are_equal, layer_with_a_sum
from torch.utils.data import DataLoader

torch.set_num_threads(2)
call = layer_with_a_sum()
expected = call()

x = torch.randn(1, 64, 4000)
before = sf.FusedActivation.relu()(x).numpy().tobytes()
if (child := os.fork()) == 0:
    signal.alarm(60)
    with sf.record() as launches:
        after = sf.FusedActivation.relu()(x).numpy().tobytes()
    os._exit(int(after != before or launches[0].backend != "cpu"))
assert os.waitpid(child, 0)[1] == 0

def work(items):
    with sf.use_backend("cpu"):
        return are_equal(call(), expected) and torch.allclose(sf.FusedActivation.tanh()(x), x.tanh())  # it compiles

loader = DataLoader(range(4), num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=60)
assert list(loader) == [True] * 4 and are_equal(call(), expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_in_a_forked_child_and_a_data_loader():
    result = run_python("-c", IN_A_FORK)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("layout", [sf.channels_last, torch.Tensor.contiguous])
def test_no_length_batch_or_constant_compiles_anything(layout):
    weight, alpha = torch.randn(96, 96, 7) / 26, torch.rand(96) + 0.5

    def run(batch, length, slope):
        x = layout(torch.randn(batch, 96, length))
        with sf.use_backend("cpu"), sf.record() as launches:
            sf.conv1d(x, weight, padding=3, epilogue=sf.FusedActivation.leaky_relu(slope))  # direct, then Winograd
            sf.antialias(sf.pad1d(sf.snake(x, alpha), (1, 2), "replicate"), sf.FusedActivation.snake(alpha))
        assert [launch.backend for launch in launches] == ["cpu"] * 4

    run(1, 9, 0.1)
    run(2, 9, 0.1)  # a batch gives a pointwise kernel's tensors one more axis
    compiled = len(compiler._addresses)
    for batch, length in [(1, 2), (1, 16), (3, 17), (2, 333), (1, 5000)]:
        run(batch, length, 1 / length)
    assert len(compiler._addresses) == compiled


def test_it_is_the_default_only_where_it_is_faster():
    def chosen(op, *arguments, **options):
        with sf.record() as launches:
            op(*arguments, **options)
        return launches[0].backend

    x, weight, window = torch.randn(1, 64, 2000), torch.randn(64, 64, 3), torch.hann_window(16)
    large, thin = torch.randn(256, 256, 7), torch.randn(64, 1, 41)
    assert chosen(sf.conv1d, x, weight) == chosen(sf.snake, x, 1.0) == chosen(sf.antialias, x, torch.sin) == "cpu"
    assert chosen(sf.conv1d, x[..., :20], weight) == chosen(sf.snake, x[..., :20], 1.0) == "reference"
    assert chosen(sf.conv1d, x.double(), weight.double()) == "reference"
    short = torch.randn(1, 256, 30)
    assert [chosen(sf.conv1d, short, each) for each in (large, sf.pack(large))] == ["reference", "cpu"]
    assert [chosen(sf.conv1d, x, thin, groups=64, epilogue=each) for each in (None, torch.sin)] == ["reference", "cpu"]
    assert [chosen(sf.stft, x[0], 16, window=window), chosen(sf.stft, x[0], 512)] == ["cpu", "reference"]
    assert sf.conv1d(x.to("meta"), weight.to("meta")).is_meta


@pytest.mark.parametrize(
    ("options", "message"), [({"winograd": 0}, "True or False"), ({"threads": 2}, "takes winograd, got threads")]
)
def test_bad_options(options, message):
    with pytest.raises(TypeError, match=message), sf.use_backend("cpu", **options):
        pass


@pytest.mark.parametrize("error", [ImportError("No module named 'llvmlite'"), OSError("Could not load the library")])
def test_without_llvmlite_the_reference_stands_in_with_one_warning(error, monkeypatch, request):
    def broken():
        raise error

    monkeypatch.setattr(compiler, "_llvm", broken)
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(dispatch, "bound_calls", {})
    compiler.fault.cache_clear()
    request.addfinalizer(compiler.fault.cache_clear)
    x, weight, bias = CPU.layer(64, 64, 3, 1000, dtype=FLOAT)
    with warnings.catch_warnings(record=True) as caught, sf.record() as launches:
        warnings.simplefilter("always")
        y = sf.snake(sf.conv1d(x, weight, bias), 1.0)
        fast = sf.accelerate(torch.nn.Conv1d(64, 8, 3), x)
    assert {launch.backend for launch in (*launches, *fast.report().launches)} == {"reference"}
    assert [str(error) in str(each.message) for each in caught] == [True]
    check(y, lambda *tensors: snake(conv1d(*tensors), 1.0), x, weight, bias)
    with pytest.raises(RuntimeError, match="llvmlite is missing"), sf.use_backend("cpu"):
        sf.snake(x, 1.0)


COUNTS_COMPILES = """
import torch, snakefuse as sf
from snakefuse.backends.cpu import compiler

compile_object, compiles = compiler.compile_object, []
compiler.compile_object = lambda *arguments: compiles.append(1) or compile_object(*arguments)
with sf.use_backend("cpu"):
    assert sf.clamp(torch.arange(3.0), max=1).tolist() == [0, 1, 1]
print(len(compiles))
"""


def test_code_is_cached_and_a_bad_cache_does_no_harm(tmp_path):
    def compiles(folder):
        result = run_python("-c", COUNTS_COMPILES, SNAKEFUSE_CACHE_DIR=folder)
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    assert compiles(tmp_path) == 2
    damaged, _ = (tmp_path / "cpu").iterdir()
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert compiles(tmp_path) == 1
