import re
import runpy
import sys
import tempfile
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from harness import run_python, slow
from zoo import peer

import snakefuse as sf

SCRIPT = Path(__file__).parents[1] / "examples" / "train_vocoder.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

ONE_RANK = """
import datetime, runpy, sys, torch, torch.distributed as dist, snakefuse as sf
script, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
example = runpy.run_path(script)
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), world_size=2, rank=rank)
vocoder = sf.models.BigVGAN.from_pretrained(folder)
model = torch.nn.parallel.DistributedDataParallel(vocoder)
for seed in (1, 2):  # a parameter that got no gradient is noticed only in the next step
    model.zero_grad()
    example["loss_of"](model, example["tones"](4, seed).chunk(2)[rank]).backward()
torch.save({name: each.grad for name, each in vocoder.named_parameters()}, f"{folder}/gradients{rank}")
dist.destroy_process_group()
"""

# With clusters on, Ray swaps 127.0.0.1 for the machine's outward address, and listens there.
LOCAL_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0, "OMP_NUM_THREADS": 1}
ON_LOCAL_RAY = """
import runpy, sys, ray
from unittest import mock
_, folder, *sys.argv = sys.argv
# Even with no dashboard and no statistics, Ray starts the dashboard's process, which asks each cloud's metadata server.
with mock.patch("ray._private.node.Node.start_api_server"):
    ray.init(
        "local", num_cpus=2, num_gpus=0, object_store_memory=10**8,
        include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder,
    )
try:
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    ray.shutdown()
"""


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_vocoder_learns(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--out", str(tmp_path)])
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with sf.record() as launches:
        example.main()
    backends = {launch.backend for launch in launches if launch.op in ("conv1d", "antialias")}
    assert ("cpu" if device == "cpu" else "triton") in backends
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 3

    # It follows its input, and has not merely found the average spectrum.
    model, audio = sf.models.BigVGAN.from_pretrained(tmp_path), example.tones(16, seed=1000)
    assert example.loss_of(model, audio) < example.loss_of(lambda features: model(features.roll(1, 0)), audio) / 2
    assert all(each.abs().max() > 0.01 for name, each in model.named_parameters() if name.endswith(("alpha", "beta")))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_get_the_gradients_of_one_process(tmp_path):
    model = sf.models.BigVGAN(example.CONFIG)
    model.save_pretrained(tmp_path)

    def run(rank):
        return run_python("-c", ONE_RANK, SCRIPT, tmp_path, rank, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, (0, 1)):
            assert result.returncode == 0, result.stderr

    example.loss_of(model, example.tones(4, seed=2)).backward()
    for rank in (0, 1):
        gradients = torch.load(tmp_path / f"gradients{rank}")
        for name, parameter in model.named_parameters():
            assert (gradients[name] - parameter.grad).abs().max() < 1e-4 * parameter.grad.abs().max(), name


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's sockets need a short path, such as /tmp")
@slow
@torch.no_grad()
def test_a_folder_is_decoded_on_ray(tmp_path):
    peer("ray")
    model = sf.models.BigVGAN(example.CONFIG | {"sampling_rate": 8000})
    model.save_pretrained(tmp_path / "model")
    mels = {f"take.{frames}": torch.randn(example.CONFIG["num_mels"], frames) for frames in (3, 40, 41, 300)}
    for name, mel in mels.items():
        numpy.save(tmp_path / f"{name}.npy", mel)
    (tmp_path / "damaged.npy").write_bytes(b"")

    arguments = SCRIPT.with_name("decode_on_ray.py"), tmp_path / "model", tmp_path, tmp_path / "out", "--cpu-actors", 2
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        result = run_python("-c", ON_LOCAL_RAY, folder, *arguments, **LOCAL_RAY)
    assert "Decoded 4 of 5 files on 2 CPU actor(s)" in result.stdout, result.stderr
    assert "damaged.npy: " in result.stderr
    assert result.returncode == 1

    assert {path.stem for path in (tmp_path / "out").iterdir()} == mels.keys()
    for name, mel in mels.items():
        with wave.open(str(tmp_path / "out" / f"{name}.wav")) as file:
            assert file.getframerate() == 8000
            samples = numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16) / 32767
        expected = model(mel[None]).flatten()
        assert expected.std() > 0.01
        numpy.testing.assert_allclose(samples, expected, atol=3e-5)
