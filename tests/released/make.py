"""Stores the files of this folder, and in expected.pt their inputs and what the storing release made of them.

    PYTHONPATH=RELEASE/src python tests/released/make.py FOLDER

Its files are from snakefuse 0.1.0 (commit b697b18) on torch 2.13.0. They stand for what users have stored,
so a test that fails on them is never mended by making them again. A new format gets new files beside them:
format_1.* is a saved model, which runtime/test_saving.py describes.
"""

import lzma
import pickle
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy
import torch

import snakefuse as sf
from snakefuse import FusedActivation

CHANNELS = 4
STAGES = {
    "upsample_initial_channel": 4,
    "upsample_rates": [2],
    "upsample_kernel_sizes": [4],
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1, 3]],
}
PIPER = {
    "num_mels": 192,
    "upsample_initial_channel": 256,
    "upsample_rates": [8, 8, 4],
    "upsample_kernel_sizes": [16, 16, 8],
    "resblock": "2",
    "resblock_kernel_sizes": [3, 5, 7],
    "resblock_dilation_sizes": [[1, 2], [2, 6], [3, 12]],
    "use_bias_at_final": False,
}


def every_primitive(y):
    """Each step of a rounding function is far from the values, so the results do not depend on the machine."""
    unit, positive = y.sigmoid(), y.abs() + 1
    return (
        (-y).exp() + unit.expm1() + positive.log() + unit.log1p() + positive.sqrt(),
        y.sin() + y.cos() + y.atan() + y.tanh() + y.erf(),
        positive**unit - y.detach() / positive,
        torch.where(y < 0, y.clamp(min=-0.5), y.clamp(max=0.5)) + (y <= 0.25) + (y == 0.25),
        (y / 3 + 0.01).floor() + (y / 3 + 0.01).round() + y.half().float() + y.bfloat16().float(),
        (y * 64).to(torch.int16),
        (y * y).sum(-1),
    )


class EveryOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(CHANNELS, CHANNELS, 3) / 3)
        self.register_buffer("matrix", torch.randn(CHANNELS, CHANNELS) / 2)
        self.register_buffer("bias", torch.randn(CHANNELS))
        self.register_buffer("alpha", torch.rand(CHANNELS) + 0.5)
        self.register_buffer("window", torch.hann_window(8).clone())

    def forward(self, x):
        snake, rows = FusedActivation.snake(self.alpha), x.mT
        spectrum = sf.stft(x[0], 8, 2, window=self.window)
        return (
            sf.conv1d(x, self.weight, self.bias, 2, (3, 1), 2, padding_mode="reflect", prologue=snake, epilogue=snake),
            sf.conv_transpose1d(x, self.weight, self.bias, 2, 1, 1, prologue=FusedActivation.leaky_relu(0.1)),
            sf.linear(rows, self.matrix, self.bias, epilogue=lambda y: y + rows),
            *sf.matmul(rows, torch.eye(CHANNELS), every_primitive),
            sf.snake(x, self.alpha),
            sf.clamp(x, -0.5, 0.75),
            sf.antialias(x, snake),
            sf.pad1d(x, (2, 1), "constant", 0.5),
            torch.view_as_real(spectrum),
            sf.istft(spectrum, 8, 2, window=self.window),
        )


def signal(frames):
    """Multiples of 1/64, which every float dtype holds exactly."""
    return torch.randint(-128, 128, (1, CHANNELS, frames)) / 64


def store_program(folder):
    module, x = EveryOperator(), signal(20)
    x[0, 0, 0] = 0.25  # for the comparisons
    program = torch.export.export(module, (signal(24),), dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}])
    for node in program.graph.nodes:  # a stack trace holds this file's path
        for key in ("stack_trace", "nn_module_stack", "torch_fn", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, folder / "operators.pt2")
    return {"operators.pt2": {"inputs": [x], "outputs": list(module(x))}}


def store_schemas(folder):
    schemas = [str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("snakefuse::")]
    (folder / "schemas.txt").write_text("".join(f"{each}\n" for each in sorted(schemas)), encoding="utf-8")


def store_pickles(folder):
    x, snapshot = signal(8), sf.pack(torch.randn(3, CHANNELS, 3))
    alpha, beta = torch.rand(CHANNELS) + 0.5, torch.rand(CHANNELS) + 0.5
    plain = "none identity relu sigmoid tanh softsign gelu gelu_tanh silu mish hard_swish"
    of_one = "elu celu leaky_relu thresholded_relu softplus"
    of_two = "hard_sigmoid linear parametric_softplus scaled_elu scaled_tanh shrink clamp"
    activations = [
        getattr(FusedActivation, name)(*numbers)
        for names, numbers in [(plain, ()), (of_one, (0.7,)), (of_two, (0.3, 0.8))]
        for name in names.split()
    ]
    activations += [
        FusedActivation.clamp(max=alpha[:, None].clone()),
        FusedActivation.prelu(alpha),
        FusedActivation.snake(alpha),
        FusedActivation.snake(alpha, beta, eps=0.1, logscale=True, dim=1),
    ]
    (folder / "snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    (folder / "activations.pickle").write_bytes(pickle.dumps(activations))
    return {
        "snapshot.pickle": {"inputs": [x], "outputs": sf.conv1d(x, snapshot)},
        "activations.pickle": {"inputs": [x], "outputs": torch.stack([each(x) for each in activations])},
    }


def store_generators(folder):
    """HiFiGAN is saved frozen, and the others with weight norm."""
    snake = {"activation": "snakebeta", "snake_logscale": True}
    extras = {"normalize_before": True, "speaker_embedding_size": 2}
    bigvgan = sf.models.BigVGAN(STAGES | snake | {"num_mels": CHANNELS, "resblock": "1"})
    hifigan = sf.models.HiFiGAN(STAGES | extras | {"num_mels": CHANNELS, "resblock": "2"})
    istftnet = sf.models.ISTFTNet(STAGES | {"style_dim": 2, "gen_istft_n_fft": 4, "gen_istft_hop_size": 2})
    for model in (bigvgan, hifigan, istftnet):
        for name, tensor in model.state_dict().items():
            if not name.endswith("filter"):
                tensor.add_(torch.randn_like(tensor) / 20)  # no tensor keeps the value that a new model has
    istftnet.noise_convs[0].weight[:, 3:] = 0  # the source's phases are partly rounding noise
    istftnet.conv_post.weight_g.div_(4)  # it gives logarithms

    expected, x = {}, signal(8)
    for model, inputs in [
        (bigvgan, [x]),
        (hifigan.freeze(), [x, torch.randn(1, 2, 1)]),
        (istftnet, [x, torch.randn(1, 2), torch.linspace(0, 280, 8)[None]]),
    ]:
        model.save_pretrained(folder / type(model).__name__)
        torch.manual_seed(0)  # ISTFTNet draws noise
        expected[type(model).__name__] = {"inputs": inputs, "outputs": model(*inputs)}
    return expected


def store_voice(folder):
    """A voice has Piper's 7 MB of weights. These repeat, so xz shrinks the file that `--save` wrote to a few kB."""
    model, pattern = sf.models.HiFiGAN(PIPER).remove_weight_norm(), torch.randn(61)
    for index, tensor in enumerate(model.state_dict().values()):
        values = numpy.resize((pattern - pattern.mean()).roll(index).numpy(), tensor.shape)
        tensor.copy_(torch.from_numpy(values) / 128)
    latents = torch.randint(-8, 8, (1, 192, 2)) / 2
    model.conv_post.weight.mul_(0.5 / model(latents).abs().max())  # loud enough for 16 bits to show an error
    tensors = {f"weights/{name}": each for name, each in model.state_dict().items()}
    tensors |= {"latents": latents, "audio": model(latents).flatten()}
    with tempfile.TemporaryDirectory() as scratch:
        draft, saved, speech = (Path(scratch, name) for name in ("draft.npz", "saved.npz", "speech.wav"))
        numpy.savez(draft, version=1, voice="piper", text="Stored.", **{k: v.numpy() for k, v in tensors.items()})
        options = ["--device", "cpu", "--from", draft, "--save", saved, "--out", speech]
        subprocess.run([sys.executable, "-m", "snakefuse", "demo", *options], check=True)
        (folder / "piper.npz.xz").write_bytes(lzma.compress(saved.read_bytes(), preset=9 | lzma.PRESET_EXTREME))
        with wave.open(str(speech)) as file:
            samples = torch.tensor(numpy.frombuffer(file.readframes(file.getnframes()), "<i2"))
    return {"piper.npz.xz": {"outputs": samples}}


@torch.no_grad()
def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    store_schemas(folder)
    expected = {}
    for store in (store_program, store_pickles, store_generators, store_voice):
        torch.manual_seed(0)
        expected |= store(folder)
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
