"""What a release stored still opens, and gives what it gave then. released/make.py made the files."""

import lzma
import pickle
import re
import wave
from pathlib import Path

import numpy
import pytest
import torch
from harness import run_python

import snakefuse as sf

FOLDER = Path(__file__).parent / "released"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)
SCHEMAS = list(map(torch._C.parse_schema, (FOLDER / "schemas.txt").read_text(encoding="utf-8").splitlines()))


def assert_gives_what_it_gave(name, function):
    with torch.no_grad():
        outputs = function(*EXPECTED[name]["inputs"])
    torch.testing.assert_close(outputs, EXPECTED[name]["outputs"], rtol=1e-4, atol=2e-5)


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch cannot read what a later version of it exported")
def test_an_exported_program():
    """It holds each forward operator and each primitive of program text v1, and was exported at another length."""
    assert_gives_what_it_gave("operators.pt2", torch.export.load(FOLDER / "operators.pt2").module())


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name.partition("::")[2])
def test_a_schema_has_gained_only_optional_arguments(released):
    def described(arguments):
        return [
            (
                each.name,
                str(each.real_type),
                each.kwarg_only,
                each.is_write,
                each.has_default_value(),
                each.default_value,
            )
            for each in arguments
        ]

    today = getattr(torch.ops.snakefuse, released.name.partition("::")[2]).default._schema
    count = len(released.arguments)
    assert described(today.arguments[:count]) == described(released.arguments)
    assert [each.name for each in today.arguments[count:] if not each.has_default_value()] == []
    assert described(today.returns) == described(released.returns)


def test_a_pickled_snapshot():
    snapshot = unpickled("snapshot.pickle")
    assert type(snapshot) is type(sf.pack(torch.ones(1, 1, 1)))
    assert_gives_what_it_gave("snapshot.pickle", lambda x: sf.conv1d(x, snapshot))


def test_pickled_activations():
    """One or more from each factory."""
    activations = unpickled("activations.pickle")
    assert {type(each) for each in activations} == {sf.FusedActivation}
    assert_gives_what_it_gave("activations.pickle", lambda x: torch.stack([each(x) for each in activations]))


@pytest.mark.parametrize("name", ["BigVGAN", "HiFiGAN", "ISTFTNet"])
def test_a_saved_generator(name):
    model = getattr(sf.models, name).from_pretrained(FOLDER / name)
    torch.manual_seed(0)  # ISTFTNet draws noise
    assert_gives_what_it_gave(name, model)


def test_a_saved_voice(tmp_path):
    voice, speech = tmp_path / "piper.npz", tmp_path / "speech.wav"
    voice.write_bytes(lzma.decompress((FOLDER / "piper.npz.xz").read_bytes()))
    result = run_python("-m", "snakefuse", "demo", "--device", "cpu", "--from", voice, "--out", speech)
    assert result.returncode == 0, result.stderr
    assert '"Stored."' in result.stdout
    assert float(re.search(r"SNR: +(\S+) dB", result.stdout)[1]) > 80  # against the audio in the file
    with wave.open(str(speech)) as file:
        assert file.getframerate() == 22050
        samples = torch.tensor(numpy.frombuffer(file.readframes(file.getnframes()), "<i2"))
    torch.testing.assert_close(samples, EXPECTED["piper.npz.xz"]["outputs"], rtol=0, atol=2)
