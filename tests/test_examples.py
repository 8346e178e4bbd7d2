import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import run_python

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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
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
