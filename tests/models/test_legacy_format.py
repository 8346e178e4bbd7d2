"""The reader of torch's old files, which only a new torch leaves to us."""

import io
import os
import pickle

import pytest
import torch

from snakefuse.models import legacy_format


def saved(content):
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def test_it_reads_what_torch_wrote():
    whole = torch.randn(4, 6)
    tensors = {"whole": whole, "view": whole[1:, ::2].T, "empty": torch.empty(0, 3), "scalar": torch.tensor(True)}
    tensors |= {str(dtype): (9 * whole).to(dtype) for dtype in (torch.half, torch.bfloat16, torch.int64, torch.int8)}
    layer = torch.nn.Conv1d(2, 3, 4)
    got = legacy_format.read(saved({"some": tensors, "layer": layer.state_dict(keep_vars=True), "steps": 5}))
    assert got.pop("steps") == 5
    torch.testing.assert_close(got, {"some": tensors, "layer": dict(layer.state_dict())}, rtol=0, atol=0)


def test_every_cut_is_an_error():
    data = saved({"weight": torch.randn(3)})
    for size in range(len(data)):
        with pytest.raises((EOFError, pickle.UnpicklingError)):
            legacy_format.read(data[:size])


def test_a_view_past_its_storage_is_an_error():
    data = saved({"weight": torch.ones(3)})
    with pytest.raises(RuntimeError, match="out of bounds"):
        legacy_format.read(data[:-20] + (2).to_bytes(8, "little") + data[-8:])


def test_no_code_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match=r"GLOBAL \w+.mkdir"):
        legacy_format.read(saved({"weight": MakesAFolder()}))
    assert not (tmp_path / "made").exists()
