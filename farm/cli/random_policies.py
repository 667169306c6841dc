"""Policies for `farm bench`. They play actions that were drawn ahead, as its other rows do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from farm_client import Policy
from farm_client.protocol import batches

_DRAWN = 101
_NAME = "random actions"


def random_policies(space: Space[Any]) -> Iterator[Policy]:
    """One for a farm that allows code, and one for a farm with the onnx extra.

    The state of each is the number of the env's step in its episode, which picks the action.
    """
    drawn = batch_space(space, _DRAWN).sample()

    def play(observations: Any, step: Any) -> Any:
        return batches.take(space, drawn, step % _DRAWN), step + 1

    yield Policy(play, state=np.zeros((), np.int64), name=_NAME)
    if isinstance(drawn, np.ndarray):
        with contextlib.suppress(ImportError):
            yield Policy.from_onnx(_as_onnx(drawn), name=_NAME)


def _as_onnx(drawn: np.ndarray[Any, Any]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    constants = {"drawn": drawn, "count": np.array(_DRAWN, np.int64), "one": np.array(1, np.int64)}
    graph = helper.make_graph(
        [
            helper.make_node("Mod", ["state_in", "count"], ["row"]),
            helper.make_node("Gather", ["drawn", "row"], ["actions"]),
            helper.make_node("Add", ["state_in", "one"], ["state_out"]),
        ],
        _NAME,
        [helper.make_tensor_value_info("state_in", TensorProto.INT64, ["rows"])],
        [helper.make_empty_tensor_value_info(name) for name in ("actions", "state_out")],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())
