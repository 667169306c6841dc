"""Looks through an ONNX model, without needing the `onnx` package to be imported."""

from collections.abc import Iterator
from typing import Any


def find_all(message: Any, kind: str) -> Iterator[Any]:
    """Every message of a kind, such as "NodeProto", at any depth: in subgraphs, functions and attributes."""
    if message.DESCRIPTOR.name == kind:
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):  # a repeated field
            for item in value:
                yield from find_all(item, kind)
        elif message.HasField(field.name):
            yield from find_all(value, kind)


def names_files(model: Any) -> bool:
    """Whether any tensor's data is said to lie outside the model."""
    return any(tensor.data_location or tensor.external_data for tensor in find_all(model, "TensorProto"))
