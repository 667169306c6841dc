"""Loads a client's ONNX model, which may compute and do nothing else."""

from __future__ import annotations

import os
from typing import Any

from farm_client.protocol.errors import NotAllowed
from farm_client.protocol.graphs import find_all, names_files
from farm_client.support.extras import needed

_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}


def load(data: bytes, name: str) -> Any:
    """An `onnxruntime.InferenceSession`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports to its maker unless this is set before the import
    with needed("onnx"):
        import onnx
        import onnxruntime  # type: ignore[import-untyped, unused-ignore]

    _check(onnx.load_from_string(data), name)
    options = onnxruntime.SessionOptions()
    # At 1 it starts no thread, so the process can still be forked. The other cores have workers of their own.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # its errors reach the client as exceptions
    options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was checked
    return onnxruntime.InferenceSession(
        data, options, ["CPUExecutionProvider"], enable_fallback=False, read_config_from_model=False
    )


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
