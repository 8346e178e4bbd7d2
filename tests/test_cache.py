from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import GPU_BACKENDS, run_python

from snakefuse import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAKEFUSE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_an_entry_is_built_once():
    assert (
        cache.fetch("kind", ["a", "b"], lambda: b"first")
        == cache.fetch("kind", ["a", "b"], lambda: b"again")
        == b"first"
    )
    assert cache.fetch("kind", ["ab"], lambda: b"other") == b"other"


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch("kind", ["key"], lambda: b"first")
    (entry,) = (folder / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("kind", ["key"], lambda: b"rebuilt") == cache.read("kind", ["key"]) == b"rebuilt"


def test_a_folder_that_cannot_be_written_does_no_harm(folder, monkeypatch):
    (folder / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("SNAKEFUSE_CACHE_DIR", str(folder / "file" / "cache"))
    assert cache.fetch("kind", ["key"], lambda: b"built") == b"built"


def test_processes_never_see_half_an_entry(folder):
    script = """
import runpy, sys, types
cache = types.SimpleNamespace(**runpy.run_path(sys.argv[2]))  # the package would import torch
for _ in range(300):
    cache.write("kind", ["key"], sys.argv[1].encode() * 200_000)
    found = cache.read("kind", ["key"])  # Windows refuses to open a file while it is being replaced
    assert found in (b"a" * 200_000, b"b" * 200_000) or (found is None and sys.platform == "win32")
"""
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda letter: run_python("-c", script, letter, cache.__file__), "ab"))
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 2
    assert len(list((folder / "kind").iterdir())) == 1


ON_THE_GPU = """
import sys, torch, snakefuse as sf
from snakefuse import cache
writes, write = [], cache.write
cache.write = lambda *arguments: writes.append(1) or write(*arguments)
weight, counts = sf.pack(torch.ones(64, 64, 3, device="cuda").half()), []
for length in (16, 1, 17, 33, 1000, 20001, 300_000):
    x = sf.channels_last(torch.ones(2, 64, length + 1, device="cuda").half())[1:, :, 1:]
    with sf.use_backend(sys.argv[1]), sf.record() as launches:
        y = sf.conv1d(x, weight, padding=1, epilogue=lambda y: y + length / 2**20)
    assert launches[0].backend == sys.argv[1] and round(y.max().item()) == 64 * min(length, 3)
    counts.append(len(writes))
print(counts[0], counts[-1])
"""


@pytest.mark.parametrize("target", GPU_BACKENDS)
def test_real_kernels(target, folder):
    def writes(**environment):
        result = run_python("-c", ON_THE_GPU, target.or_skip().backend, **environment)
        assert result.returncode == 0, result.stderr
        return tuple(map(int, result.stdout.split()))

    (folder / "file").touch()
    nowhere = folder / "file" / "home"
    with ThreadPoolExecutor(3) as pool:
        read_only = pool.submit(writes, SNAKEFUSE_CACHE_DIR=None, XDG_CACHE_HOME=None, HOME=nowhere)
        first_call, in_all = max(pool.map(lambda _: writes(), range(2)))
    assert 0 < first_call == in_all, "only the first length may compile"
    assert read_only.result()[0] > 0
    assert writes() == (0, 0)
    for entry in [each for backend in target.team for each in (folder / backend).iterdir()]:
        entry.write_bytes(entry.read_bytes()[:-7])
    assert writes() == read_only.result()
