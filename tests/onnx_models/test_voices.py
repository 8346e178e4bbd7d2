"""Published voices through their own packages. Each session is compared with onnxruntime's, from text to audio."""

import os

import numpy
import pytest
import torch
from engines import no_warnings, snr
from harness import IS_EXHAUSTIVE
from zoo import peer

import snakefuse as sf
from snakefuse.cli.demo.voice import SCRIPT, VOICES, VoiceError, _download

pytestmark = [no_warnings, pytest.mark.network]


def downloaded(voice, file):
    try:
        return _download(voice, VOICES[voice].repository, file)
    except VoiceError as error:
        (pytest.fail if "CI" in os.environ else pytest.skip)(str(error))


@pytest.mark.parametrize("file", [VOICES["piper"].file, *["en/en_GB/cori/high/en_GB-cori-high.onnx"] * IS_EXHAUSTIVE])
def test_piper(file):
    piper, path = peer("piper"), downloaded("piper", file)
    voice, quiet = piper.PiperVoice.load(path, downloaded("piper", f"{file}.json")), piper.SynthesisConfig()
    quiet.noise_scale = quiet.noise_w_scale = 0

    def speak():
        return [torch.from_numpy(each.audio_float_array) for each in voice.synthesize("Mind the gap. Go!", quiet)]

    expected, voice.session = speak(), sf.onnx.InferenceSession(path)
    with sf.record() as launches:
        assert min(map(snr, speak(), expected)) > 90
    assert {each.backend for each in launches} == {"cpu"}
    assert all(any(part in each for each in voice.session.report().fused) for part in ("flow/flows.6", "dec/conv_post"))


def test_kokoro(tmp_path):
    kokoro, path = peer("kokoro_onnx").Kokoro, downloaded("kokoro", VOICES["kokoro"].file)
    numpy.savez(tmp_path / "voices.npz", demo=numpy.tile(numpy.float32(SCRIPT["kokoro_style"]), (510, 1, 1)))
    sessions = sf.onnx.InferenceSession(path), peer("onnxruntime").InferenceSession(str(path))
    got, expected = (
        kokoro.from_session(each, str(tmp_path / "voices.npz")).create("Go!", "demo")[0] for each in sessions
    )
    assert snr(torch.from_numpy(got), torch.from_numpy(expected)) > 95
    assert all(any(part in each for each in sessions[0].report().fused) for part in ("decode.0", "generator/conv_post"))
