import pytest
import torch
from cutlass_kit import Toolchain


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory, request):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / "cutlass"
    folder.mkdir(exist_ok=True)
    return Toolchain(folder)


@pytest.fixture(autouse=True)
def _hopper_only(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
