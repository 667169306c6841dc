"""ONNX models from elsewhere, with numpy as the oracle, and what a worker will not load."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from farm.worker.config import Config
from farm.worker.policies import Memory, PolicyError, PolicyStore
from farm_client import NotAllowed, ProtocolError
from farm_client.policy import Policy
from farm_client.protocol.policies import PolicyRecipe, digest
from farm_client.protocol.values import dumps
from farm_client.support.extras import install_command
from harness import assert_same, clean_environment
from policy_tools import actor_of, assert_close, batch_of, seeded

onnx = pytest.importorskip("onnx")
parse_model = pytest.importorskip("onnx.parser").parse_model

SEEN, PUSH = spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 1, (2,))
MATRIX = np.arange(6, dtype=np.float32).reshape(3, 2)


def model(graph, **weights):
    proto = parse_model(f'<ir_version: 8, opset_import: ["": 17, "mine": 1]> policy {graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in weights.items())
    return proto


def linear(matrix=MATRIX, rows="n"):
    return model(f"(float[{rows}, 3] x) => (float[{rows}, 2] y) {{ y = MatMul(x, w) }}", w=matrix)


def policy_of(proto, distribution=None):
    return Policy.from_onnx(proto.SerializeToString(), distribution, name="mine")


def test_models_that_differ_in_weights_share_a_graph():
    policies = policy_of(linear()), policy_of(linear(2 * MATRIX))
    policies += policies[0].with_weights({"w": 3 * MATRIX}), policies[0].with_weights(4 * MATRIX.ravel())
    assert len({policy.pack()[0].model for policy in policies}) == 1
    store, observations = PolicyStore(Config()), batch_of(SEEN, 4)
    actors = [actor_of(policy, SEEN, PUSH, store) for policy in policies]
    for factor, actor in enumerate(actors, 1):
        assert_close(actor.act(observations, seeded(range(4)))[0], factor * observations @ MATRIX)


def test_a_path_brings_its_data_file_along_and_bytes_cannot(tmp_path):
    path, observations = tmp_path / "walker.onnx", batch_of(SEEN, 1)
    onnx.save(linear(), path, save_as_external_data=True, size_threshold=0)
    policy = Policy.from_onnx(path)
    assert policy.name == "walker.onnx"
    assert_close(actor_of(policy, SEEN, PUSH).act(observations, [Memory()])[0], observations @ MATRIX)
    with pytest.raises(ValueError, match="another file"):
        Policy.from_onnx(path.read_bytes())


def test_a_model_for_one_row_gives_what_a_batched_one_does():
    graph = """(float[{0}, 3] a, float[{0}, 2] state_in_h)
        => (float[{0}, 2] mean, float[{0}, 2] state_out_h, float[2] log_std, float[{0}, 2] hidden)
        {{ hidden = MatMul(a, w)  mean = Add(hidden, state_in_h)  state_out_h = Identity(mean) }}"""
    space, results = spaces.Dict(a=SEEN, b=SEEN), []
    observations = batch_of(space, 3)
    for rows in ("n", 1):
        proto = model(graph.format(rows), w=MATRIX, log_std=np.full(2, -30, np.float32))
        actor, memories = actor_of(policy_of(proto, "normal"), space, PUSH), seeded(range(3))
        for step in (1, 2):
            actions, extras = actor.act(observations, memories)
            assert_close(actions, step * observations["a"] @ MATRIX)
            assert_close(extras["hidden"], observations["a"] @ MATRIX)
        results.append(extras["log_prob"])
    assert_same(*results)


@pytest.mark.parametrize(
    ("proto", "space", "text"),
    [
        (linear(), spaces.Box(0, 1, (4,)), r"shape \(3,\), but the env gives float32 of the shape \(4,\)"),
        (linear(), spaces.Dict(a=SEEN), "input 'x' is no part of the observation space"),
        (linear(rows=4), SEEN, "only batches of 4"),
        (model("(uint8[n, 3] x) => (uint8[n, 3] y) { y = Identity(x) }"), SEEN, "a batch of uint8"),
        (
            model("(float[n, 3] x, float[n, 3] state_in) => (float[n, 3] y) { y = Add(x, state_in) }"),
            SEEN,
            "state_out",
        ),
        (model("(float[n, 3] x) => (float[n, 3] y) { y = Unheard(x) }"), SEEN, "Unheard"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_any_step(proto, space, text):
    with pytest.raises(PolicyError, match=f"(?s)'mine' cannot be loaded.*{text}"):
        actor_of(policy_of(proto), space, PUSH)


def test_a_model_that_fails_in_a_run_is_named_and_can_run_again():
    graph = "(int64[n] x) => (float[n, 2] y) { y = Gather(w, x) }"
    actor = actor_of(policy_of(model(graph, w=MATRIX)), spaces.Discrete(9), PUSH)
    for rows in ([1], [0, 2]):
        with pytest.raises(PolicyError, match=r"'mine' raised .*out of data bounds"):
            actor.act(np.array(rows) + 5, seeded(rows))
        assert_same(actor.act(np.array(rows), seeded(rows))[0], MATRIX[rows])


def test_an_input_that_is_the_observation_may_have_a_name_like_a_states():
    graph = "(float[n, 3] state_input) => (float[n, 2] y) { y = MatMul(state_input, w) }"
    policy, x = policy_of(model(graph, w=MATRIX)), batch_of(SEEN, 2)
    assert_close(actor_of(policy, SEEN, PUSH).act(x, seeded(range(2)))[0], x @ MATRIX)
    graph = """(float[n, 3] a, float[n, 3] state_info) => (float[n, 2] y)
        { x = Add(a, state_info)  y = MatMul(x, w) }"""
    actor = actor_of(policy_of(model(graph, w=MATRIX)), spaces.Dict(a=SEEN, state_info=SEEN), PUSH)
    assert_close(actor.act({"a": x, "state_info": x}, seeded(range(2)))[0], 2 * x @ MATRIX)


def test_float64_runs_where_the_runtime_has_an_operator_for_float32_only():
    graph = """(double[n, 3] x) => (double[n, 2] y)
        { a = Sub(x, far)  b = Elu(a)  c = HardSwish(b)  y = MatMul(c, w) }"""
    policy, x = policy_of(model(graph, w=MATRIX.astype(float), far=np.array(1e9))), batch_of(SEEN, 4)
    elu = np.where(x > 0, x, np.expm1(x))
    assert_close(
        actor_of(policy, SEEN, PUSH).act(x + 1e9, seeded(range(4)))[0], elu * (elu / 6 + 0.5) @ MATRIX
    )


@pytest.mark.parametrize("mode", ["on", "computed"])
def test_dropout_is_refused_in_training_mode_only(mode):
    graph = """(float[n, 3] x) => (float[n, 2] y) {{ off = Constant<value = bool {{0}}>()  computed = Not(off)
        kept = Dropout(x, ratio, {})  y = MatMul(kept, w) }}"""
    weights, x = {"w": MATRIX, "ratio": np.array(0.5, np.float32), "on": np.array(True)}, batch_of(SEEN, 2)
    with pytest.raises(ValueError, match=r"'mine'.*draws random numbers \(Dropout"):
        policy_of(model(graph.format(mode), **weights))
    actor = actor_of(policy_of(model(graph.format("off"), **weights)), SEEN, PUSH)
    assert_close(actor.act(x, seeded(range(2)))[0], x @ MATRIX)


@pytest.mark.parametrize("data", [b"", b"not a model"])
def test_what_is_no_model_is_refused_at_the_trainer(data):
    with pytest.raises(ValueError, match="is not an ONNX model"):
        Policy.from_onnx(data)


def load_unchecked(data, weights=None):
    """As from a client that is not ours."""
    store, parts = PolicyStore(Config()), [data] if weights is None else [data, dumps(weights)]
    store.add({digest(part): part for part in parts})
    return store.actor(PolicyRecipe("mine", "onnx", *map(digest, parts)), SEEN, PUSH)


def test_a_worker_reads_no_file_that_a_model_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(plain := linear(), "model.onnx", save_as_external_data=True, size_threshold=0)
    branch = "g () => (float[3, 2] v) { v = Constant<value = float[1] {0}>() }"
    nested = model(
        "(float[n, 3] x) => (float[n, 2] y) { c = Constant<value = bool {1}>()"
        f" w = If<then_branch = {branch}, else_branch = {branch}>(c)  y = MatMul(x, w) }}"
    )
    nested.graph.node[1].attribute[0].g.node[0].attribute[0].t.CopyFrom(plain.graph.initializer[0])
    for proto in (plain, nested):
        with pytest.raises(NotAllowed, match="'mine' names external data"):
            load_unchecked(proto.SerializeToString())


def test_a_worker_refuses_custom_operators_and_malformed_parts():
    custom = model("(float[n, 3] x) => (float[n, 2] y) { y = mine.Magic(x) }")
    with pytest.raises(NotAllowed, match=r"custom operator 'mine\.Magic'"):
        load_unchecked(custom.SerializeToString())
    with pytest.raises(PolicyError, match="'mine' cannot be loaded"):
        load_unchecked(b"not a model")
    with pytest.raises(ProtocolError, match="must be arrays"):
        load_unchecked(linear().SerializeToString(), {"x": "text"})


def test_a_missing_runtime_names_the_command_that_installs_it(monkeypatch):
    policy = policy_of(linear())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(PolicyError, match=r"'mine'.*onnxruntime") as caught:
        actor_of(policy, SEEN, PUSH)
    assert install_command("onnx") in str(caught.value)


IN_A_FRESH_PROCESS = """
import os, sys
from test_onnx_policies import *

class Spy:
    def find_spec(self, name, path, target=None):
        if name == "onnxruntime":
            assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
            print("telemetry is off")

sys.meta_path.insert(0, Spy())
actor = actor_of(policy_of(linear()), SEEN, PUSH)
actor.act(batch_of(SEEN, 1), [Memory()])
print(len(os.listdir("/proc/self/task")), "torch" in sys.modules, flush=True)
if not os.fork():
    print(actor.act(np.ones((1, 3)), [Memory()])[0].tolist(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow
def test_a_worker_with_a_model_has_no_telemetry_torch_or_thread_and_can_be_forked():
    environment = clean_environment()
    environment.pop("ORT_DISABLE_TELEMETRY", None)  # the spy stops the import unless the worker has set it
    output = subprocess.check_output([sys.executable, "-c", IN_A_FRESH_PROCESS], env=environment, text=True)
    assert output.splitlines() == ["telemetry is off", "1 False", "[[6.0, 9.0]]"]
