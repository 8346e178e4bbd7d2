import gc
import importlib.util
import os

import interpreter
import pytest
import second_compiler
import torch
from hypothesis import HealthCheck, Phase, settings

# Triton reads this as each kernel is defined, so one process either interprets or compiles.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        interpreter.hasten()

torch.set_num_threads(1)  # the tests run side by side

pytest.register_assert_rewrite("harness", "cutlass_kit")
from harness import AUDIO_BACKENDS, BACKENDS, CRAMPED, IS_EXHAUSTIVE, KERNEL_BACKENDS  # noqa: E402

from snakefuse.backends.webgpu import gpu  # noqa: E402

# Each of lavapipe's shaders and Inductor's kernels runs for a moment, so their compilers need not make them fast.
QUICK_COMPILES = {
    "GALLIVM_PERF": "nopt",
    "LP_NATIVE_VECTOR_WIDTH": "128",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
}
if not IS_EXHAUSTIVE:
    for name, value in QUICK_COMPILES.items():
        os.environ.setdefault(name, value)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # each step of shrinking would compile a kernel
    max_examples=int(os.environ.get("SNAKEFUSE_TEST_EXAMPLES", "10")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that is imported
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True, scope="session")
def _shaders_pass_a_second_compiler():
    source_of = gpu.source_of

    def validated(shader):
        source = source_of(shader)
        assert second_compiler.objection_to(source) is None
        return source

    with pytest.MonkeyPatch.context() as patch:
        if second_compiler.is_expected():
            patch.setattr(gpu, "source_of", validated)
        yield


@pytest.fixture
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(params=BACKENDS)
def on(request):
    """Each back end, on each device that it runs on. Low limits are tested by operator, and in a model's streams."""
    is_of_models = request.path.parent.name in ("ir", "runtime") and request.path.name != "test_streams.py"
    return request.param.or_skip(is_heavy=request.param == CRAMPED and is_of_models)


@pytest.fixture(params=AUDIO_BACKENDS)
def audio(request):
    """The same for the operators with no weight."""
    return request.param.or_skip()


@pytest.fixture(params=KERNEL_BACKENDS)
def on_kernels(request):
    return request.param.or_skip()
