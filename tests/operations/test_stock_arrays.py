"""A stock Pyro5 proxy that asks for arrays as bytes."""

import base64
import contextlib

import gymnasium
import numpy as np
import pytest
import serpent
from gymnasium import spaces

import farm_client
from harness import assert_same
from sims import fresh

SERIALIZERS = ["serpent", "json", pytest.param("msgpack", marks=pytest.mark.slow)]


def read(sent):
    if isinstance(sent, dict) and sent.keys() == {"dtype", "shape", "data"}:
        return np.frombuffer(bytearray(serpent.tobytes(sent["data"])), sent["dtype"]).reshape(sent["shape"])
    if isinstance(sent, dict):
        return {key: read(item) for key, item in sent.items()}
    return [*map(read, sent)] if isinstance(sent, list | tuple) else sent


def written(array, serializer="serpent"):
    data = array.tobytes()
    data = {"encoding": "base64", "data": base64.b64encode(data).decode()} if serializer == "json" else data
    return {"dtype": array.dtype.str, "shape": array.shape, "data": data}


@contextlib.contextmanager
def echoing(box, serializer="serpent"):
    """Gives a proxy and a lease whose env shows each action, and counts them in its reward."""

    def echo(env, action):
        env.count = getattr(env, "count", 0) + 1
        info = {"turned": action["push"].T, "words": np.array(["a"]), "one": np.float32(0.5)}
        return action, env.count, False, False, info

    space = spaces.Dict(push=spaces.Box(0, 1, (2, 3)), more=spaces.Sequence(spaces.Box(0, 1)))
    with farm_client.make(fresh(on_step=echo, action_space=space), box.address) as env, box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        proxy.reset(env.lease_id)
        yield proxy, env.lease_id
        proxy.release(env.lease_id)


@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_observations_and_spaces_have_the_bits_of_local_ones_and_lists_stay_the_default(
    shared_box, serializer
):
    local, action = gymnasium.make("Pendulum-v1"), np.array([0.3])  # float64, which a list would not keep
    with shared_box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        lease = proxy.acquire("Pendulum-v1")
        assert_same(read(proxy.spaces(lease, arrays="bytes"))["action_space"]["low"], local.action_space.low)
        assert_same(read(proxy.reset(lease, seed=0, arrays="bytes")), list(local.reset(seed=0)))
        observation, *rest = read(proxy.step(lease, written(action, serializer), arrays="bytes"))
        expected = local.step(action)
        assert_same(observation, expected[0])
        assert rest == list(expected[1:])
        assert proxy.step(lease, [0.5])[0] == local.step(np.float32([0.5]))[0].tolist()
        proxy.release(lease)


@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_nested_arrays_travel_in_actions_observations_and_infos(reusing_box, serializer):
    push = np.array([[np.nan, -0.0, np.inf], [1, 2, 3]], np.float32)
    more = [np.zeros((0, 2)), np.array(7, np.int8), np.array([True]), np.array([1j]), np.ones(2, ">u2")]
    action = {"push": written(push, serializer), "more": [written(one, serializer) for one in more]}
    with echoing(reusing_box, serializer) as (proxy, lease):
        observation, *_, info = read(proxy.step(lease, action, arrays="bytes"))
    assert_same(observation, {"push": push, "more": more})
    assert_same(info, {"turned": push.T.copy(), "words": ["a"], "one": 0.5})


def test_a_malformed_request_is_refused_before_the_env_steps(reusing_box):
    good = written(np.zeros((2, 3), np.float32))
    with echoing(reusing_box) as (proxy, lease):
        first = proxy.step(lease, {"push": good, "more": []}, arrays="bytes")[1]
        with pytest.raises(ValueError, match=r'^ProtocolError: arrays must be "lists" or "bytes"'):
            proxy.step(lease, {"push": [1], "more": []}, arrays="raw")
        for wrong in ({"dtype": "|O8"}, {"dtype": "<U1"}, {"shape": [7]}, {"shape": "x"}, {"data": "text"}):
            with pytest.raises(ValueError, match=r"^ProtocolError: An array is malformed"):
                proxy.step(lease, {"push": good | wrong, "more": []}, arrays="bytes")
        assert proxy.step(lease, {"push": good, "more": []}, arrays="bytes")[1] == first + 1
