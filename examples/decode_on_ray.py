"""Decode a folder of mel spectrograms with BigVGAN on Ray Data, one actor for each GPU, or else on CPU actors.

    pip install 'ray[data]'
    python examples/decode_on_ray.py nvidia/bigvgan_v2_24khz_100band_256x mels audio

Each NAME.npy, of the shape (mels, frames), becomes NAME.wav. With RAY_ADDRESS set it runs on that cluster, whose
machines must all see both folders.
"""

import argparse
import pickle
import sys
import wave
from pathlib import Path

import numpy
import ray
import torch
from torch import Tensor

import snakefuse as sf


class Decoder:
    """An actor. A pickle holds the model and no kernels, so each actor builds its own, for its own device."""

    def __init__(self, pickled: bytes, device: str, rate: int, out: Path) -> None:
        self.fast, self.device, self.rate, self.out = pickle.loads(pickled).to(device), device, rate, out
        self.fast.refresh()  # or the first call would, and a failure would look like that file's

    def __call__(self, row: dict[str, str]) -> dict[str, str]:
        path = Path(row["path"])
        try:
            mel = torch.from_numpy(numpy.load(path)).to(self.device, torch.float32)
            audio = self.fast(mel[None])
        except (OSError, EOFError, TypeError, ValueError) as error:  # one bad file must not end the job
            return {"error": f"{path}: {error}"}
        write_wav(self.out / f"{path.stem}.wav", audio.flatten(), self.rate)
        return {"error": ""}


def write_wav(path: Path, audio: Tensor, rate: int) -> None:
    """By a rename, since an actor may die at any time."""
    draft = path.with_suffix(".partial")
    with wave.open(str(draft), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio.clamp(-1, 1) * 32767).round().short().cpu().numpy().tobytes())
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a BigVGAN's folder or hub id")
    parser.add_argument("mels", type=Path, help="the folder of .npy files")
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument("--cpu-actors", type=int, default=1, help="how many share the CPUs, if there is no GPU")
    options = parser.parse_args()
    rows = [{"path": str(path)} for path in sorted(options.mels.resolve().glob("*.npy"))]
    if not rows:
        parser.error(f"there is no .npy file in {options.mels}")
    options.out.mkdir(parents=True, exist_ok=True)

    # On the CPU, so that this process needs no GPU.
    model = sf.models.BigVGAN.from_pretrained(options.model).eval()
    fast = sf.accelerate(model, torch.randn(1, model.config["num_mels"], 32) - 5)

    if not ray.is_initialized():
        ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if gpus:
        device, actors, share = "cuda", gpus, {"num_gpus": 1}  # Ray shows each actor only its own GPU
    else:
        cpus = int(min(node["Resources"]["CPU"] for node in ray.nodes() if "CPU" in node["Resources"]))
        actors = max(1, min(options.cpu_actors, int(ray.cluster_resources()["CPU"])))
        device, share = "cpu", {"num_cpus": max(1, cpus // actors)}

    results = ray.data.from_items(rows, override_num_blocks=min(len(rows), 16 * actors)).map(
        Decoder,
        fn_constructor_args=(pickle.dumps(fast), device, model.config["sampling_rate"], options.out.resolve()),
        compute=ray.data.ActorPoolStrategy(size=actors),
        **share,
    )
    errors = [row["error"] for row in results.iter_rows() if row["error"]]
    print(f"Decoded {len(rows) - len(errors)} of {len(rows)} files on {actors} {'GPU' if gpus else 'CPU'} actor(s)")
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
