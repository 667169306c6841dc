"""Parts an ONNX model into its graph and its weights, and opens a graph in ONNX Runtime."""

import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from farm_client.policies.models import DRAWS, WEIGHT, Model, Weights
from farm_client.protocol.policies import digest, find_all, names_files

_FLOAT, _DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_FLOATS = (_FLOAT, _DOUBLE, onnx.TensorProto.FLOAT16)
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
    if random := next(_random_operators(proto), None):
        raise ValueError(f"The policy {name!r} cannot run on the farm: {DRAWS.format(random)}")
    weights = _lift_weights(proto)
    graph, used = finish(proto)
    inputs = {WEIGHT + key: key for key in weights if WEIGHT + key in used}
    return Model(graph, digest(graph), inputs, weights, tuple(weights))


def finish(proto: onnx.ModelProto) -> tuple[bytes, set[str]]:
    """`proto` has an input for each weight. Returns it without the unused ones, and the names in use."""
    nodes, graph = list(find_all(proto, "NodeProto")), proto.graph
    for node in nodes:  # stack traces, which would make equal graphs differ
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    used = {value for node in nodes for value in node.input} | {output.name for output in graph.output}
    for unused in [
        value for value in graph.input if value.name.startswith(WEIGHT) and value.name not in used
    ]:
        graph.input.remove(unused)
    return proto.SerializeToString(deterministic=True), used


def open_session(graph: bytes) -> Any:
    """An `onnxruntime.InferenceSession`, the same at the trainer and on the farm."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports to its maker unless this is set before the import
    import onnxruntime  # type: ignore[import-untyped, unused-ignore]

    options = onnxruntime.SessionOptions()
    # At 1 it starts no thread, so the process can still be forked. The other cores have workers of their own.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # its errors reach the client as exceptions
    options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that a worker checks

    def session(data: bytes) -> Any:
        return onnxruntime.InferenceSession(
            data, options, ["CPUExecutionProvider"], enable_fallback=False, read_config_from_model=False
        )

    try:
        return session(graph)
    except Exception:
        kernels = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
        if (narrowed := _narrowed(graph, kernels)) is None:
            raise
    return session(narrowed)


def _narrowed(data: bytes, kernels: list[Any]) -> bytes | None:
    """The runtime has Elu, Conv and others for float32 only. Casts around each. None if there is none."""
    proto = onnx.shape_inference.infer_shapes(data)
    version = max((one.version for one in proto.opset_import if one.domain in ("", "ai.onnx")), default=0)
    wide = {"Constant", "CastLike"} | {
        kernel.op_name
        for kernel in kernels
        if kernel.version_range[0] <= version <= kernel.version_range[1]
        and any("tensor(double)" in types for types in kernel.type_constraints.values())
    }
    doubles = {one.name for one in find_all(proto, "TensorProto") if one.data_type == _DOUBLE}
    doubles |= {
        one.name for one in find_all(proto, "ValueInfoProto") if one.type.tensor_type.elem_type == _DOUBLE
    }
    casts = 0
    for graph in list(find_all(proto, "GraphProto")):
        for position, node in reversed(list(enumerate(graph.node))):
            if node.op_type in wide or node.domain not in ("", "ai.onnx"):
                continue
            for names, is_output in ((node.output, True), (node.input, False)):
                for index, name in [pair for pair in enumerate(names) if pair[1] and pair[1] in doubles]:
                    names[index] = narrow = f"{name}.float32.{(casts := casts + 1)}"
                    source, target, to = (narrow, name, _DOUBLE) if is_output else (name, narrow, _FLOAT)
                    cast = onnx.helper.make_node("Cast", [source], [target], to=to)
                    graph.node.insert(position + is_output, cast)
    return proto.SerializeToString() if casts else None


def _random_operators(proto: onnx.ModelProto) -> Iterator[str]:
    nodes = list(find_all(proto, "NodeProto"))
    constants = {tensor.name: tensor for tensor in find_all(proto, "TensorProto")}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    for node in nodes:
        if node.op_type.startswith(_RANDOM):
            yield node.op_type
        mode = "".join(node.input[2:3]) if node.op_type == "Dropout" else ""
        if mode and (mode not in constants or onnx.numpy_helper.to_array(constants[mode]).any()):
            yield "Dropout in training mode"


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
