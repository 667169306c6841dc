"""Loads a client's ONNX model, which may compute and do nothing else."""

from __future__ import annotations

from typing import Any

from farm_client.protocol.errors import NotAllowed
from farm_client.protocol.policies import find_all, names_files
from farm_client.support.extras import needed

_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}


def load(data: bytes, name: str) -> Any:
    """An `onnxruntime.InferenceSession`."""
    with needed("onnx"):
        import onnx

        from farm_client.policies.onnx_graphs import open_session

        _check(onnx.load_from_string(data), name)
        return open_session(data)


def _check(model: Any, name: str) -> None:
    if names_files(model):
        raise NotAllowed(
            f"The policy {name!r} names external data, and a model may not read the farm's files. "
            "Save it with its weights inside."
        )
    own = {(function.domain, function.name) for function in model.functions}
    for node in find_all(model, "NodeProto"):
        operator = node.domain, node.op_type
        # The runtime prefers its own operator to a model's function of the same name.
        if node.domain not in _STANDARD_DOMAINS and (operator not in own or node.domain.startswith("com.")):
            raise NotAllowed(
                f"The policy {name!r} uses the custom operator {'.'.join(operator)!r}. "
                "Export it with ONNX's standard operators only."
            )
