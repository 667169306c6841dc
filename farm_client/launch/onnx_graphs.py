"""Parts an ONNX model into its graph and its weights."""

import os
from collections.abc import Callable, Iterable

import onnx
from google.protobuf.message import DecodeError

from farm_client.launch.models import WEIGHT, Model, Weights
from farm_client.protocol.graphs import find_all, names_files
from farm_client.protocol.policies import digest

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def read(source: bytes | str | os.PathLike[str], name: str) -> Model:
    try:
        proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
    except DecodeError as error:
        raise ValueError(f"The policy {name!r} is not an ONNX model: {error}") from None
    if not proto.graph.output:
        raise ValueError(f"The policy {name!r} is not an ONNX model: it has no outputs.")
    for tensor in find_all(proto, "TensorProto"):
        if not tensor.data_location:
            del tensor.external_data[:]
    if names_files(proto):
        raise ValueError(f"The policy {name!r} keeps its weights in another file. Give from_onnx its path.")
    weights = _lift_weights(proto)
    return finish(proto, weights.copy, weights, name)


def finish(
    proto: onnx.ModelProto, read_weights: Callable[[], Weights], parameters: Iterable[str], name: str
) -> Model:
    """`proto` has an input for each weight."""
    nodes = list(find_all(proto, "NodeProto"))
    if random := next((node.op_type for node in nodes if node.op_type.startswith(_RANDOM)), None):
        raise ValueError(
            f"The policy {name!r} draws random numbers ({random}), which no seed could repeat. "
            'Return logits, or a mean and log_std, and pass distribution="categorical" or "normal".'
        )
    for node in nodes:  # stack traces, which would make equal graphs differ
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    graph = proto.graph
    used = {value for node in nodes for value in node.input} | {output.name for output in graph.output}
    for unused in [
        value for value in graph.input if value.name.startswith(WEIGHT) and value.name not in used
    ]:
        graph.input.remove(unused)
    inputs = {
        key: (array.shape, array.dtype) for key, array in read_weights().items() if WEIGHT + key in used
    }
    data = proto.SerializeToString(deterministic=True)
    return Model(data, digest(data), inputs, read_weights, tuple(parameters))


def _lift_weights(proto: onnx.ModelProto) -> Weights:
    """Turns the floating-point initializers into inputs. The rest are shapes and axes, and stay."""
    graph = proto.graph
    lifted = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type in _FLOATS}
    weights = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in lifted.items()}
    for value in [value for value in graph.input if value.name in lifted]:  # older exporters list them twice
        graph.input.remove(value)
    for name, tensor in lifted.items():
        graph.input.append(onnx.helper.make_tensor_value_info(WEIGHT + name, tensor.data_type, tensor.dims))
        graph.node.insert(0, onnx.helper.make_node("Identity", [WEIGHT + name], [name]))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in lifted:
            del graph.initializer[index]
    return weights
