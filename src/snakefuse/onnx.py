"""`InferenceSession`, in place of onnxruntime's. It needs the extra `onnx`, which is imported when one is made."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from snakefuse.ops.context import check_backend_name, with_options
from snakefuse.runtime.plan import check_precision

if TYPE_CHECKING:
    from snakefuse.runtime.onnx.model import OnnxReport

__all__ = ["InferenceSession"]


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs an ONNX model's 1-D convolutions, and what lies between them, on the kernels. onnxruntime has the rest.

    sess_options  onnxruntime's. Its `intra_op_num_threads` holds for the kernels too.
    providers     onnxruntime's. One for CUDA puts the kernels on that GPU.
    precision     as for `accelerate`
    backend       the back end to use, and not the fastest for each layer

    The first call checks the kernels against onnxruntime.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        *,
        precision: str | None = None,
        backend: str | None = None,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise TypeError(f"the model must be a path or bytes, got {type(path_or_bytes).__name__}")
        check_precision(precision)
        if backend is not None:
            check_backend_name(backend)
        try:
            from snakefuse.runtime.onnx.engines import Engines
            from snakefuse.runtime.onnx.model import OnnxModel
        except ModuleNotFoundError as error:
            raise RuntimeError(f"this needs {error.name}: install snakefuse with its extra [onnx]") from None
        source = os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None  # kokoro-onnx reads it from onnxruntime's
        self._engines = Engines(sess_options, providers, with_options(backend))
        self._model = OnnxModel(source, self._engines, precision)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs of these names, or with None all, as numpy arrays."""
        return list((self._model.whole or self._model).run(output_names, input_feed, run_options))

    def report(self) -> "OnnxReport":
        """What was fused, what stayed in onnxruntime and why, the launches, the precision and the SNR. Print it."""
        return self._model.report()

    def get_inputs(self) -> list[NodeArg]:
        return (
            list(self._model.whole.get_inputs()) if self._model.whole else _described(self._model.file.inputs.values())
        )

    def get_outputs(self) -> list[NodeArg]:
        model = self._model
        return list(model.whole.get_outputs()) if model.whole else _described(model.file.outputs.values())

    def get_providers(self) -> list[str]:
        """Those of onnxruntime's parts."""
        model = self._model
        return list(model.whole.get_providers()) if model.whole else model.providers or ["CPUExecutionProvider"]

    def get_session_options(self) -> Any:
        return self._engines.options

    def get_modelmeta(self) -> ModelMetadata:
        if self._model.whole:
            return ModelMetadata(*(getattr(self._model.whole.get_modelmeta(), name) for name in ModelMetadata._fields))
        model = self._model.file.model
        texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
        version = model.model_version if model.HasField("model_version") else 2**63 - 1  # as onnxruntime has it
        return ModelMetadata(*texts, version, {each.key: each.value for each in model.metadata_props})


def _described(tensors: Iterable[Any]) -> list[NodeArg]:
    from onnx import TensorProto

    return [
        NodeArg(
            each.name,
            f"tensor({TensorProto.DataType.Name(each.type.tensor_type.elem_type).lower()})",
            [
                it.dim_value if it.HasField("dim_value") else it.dim_param or None
                for it in each.type.tensor_type.shape.dim
            ],
        )
        for each in tensors
    ]
