"""What a client can do with a stock Pyro5 proxy."""

import contextlib
import secrets

import numpy as np
import Pyro5.errors
import pytest
from compliance.client import PROBE, VERSION, Op
from compliance.envs import Probe
from compliance.values import encode

from harness import wait_until

pytest_plugins = ["compliance.fixtures"]

GRANT = {"lease", "env", "worker", "call_timeout", "ticket", "crash"}
CRASH = {"worker", "env", "cause", "timed_out", "index", "log", "time"}


def lease(proxy, **changes):
    usual = {"env": PROBE, "count": 1, "holder": "a test", "timeout": 30, "protocol": VERSION}
    return proxy.lease(**usual | {"key": secrets.token_hex(16)} | changes)


@pytest.mark.parametrize("serializer", ["serpent", "json"])
def test_a_client_can_play_in_plain_lists(control, serializer):
    control._pyroSerializer, local = serializer, Probe(actions="box", length=1)
    id = control.acquire(PROBE, {"actions": "box"}, length=1, nonce=serializer, call_timeout=20)
    observation, info = local.reset(seed=3, options={"start": 2})
    assert list(control.reset(id, seed=3, options={"start": 2})) == [observation.tolist(), info]
    action = np.arange(6, dtype=np.float32).reshape(2, 3)
    observation, *rest = local.step(action)
    assert list(control.step(id, action.tolist())) == [observation.tolist(), *rest]
    space = control.spaces(id)["action_space"]
    assert (space["type"], list(space["shape"]), space["dtype"]) == ("Box", [2, 3], "float32")
    assert control.spaces(id)["observation_space"]["dtype"] == "float64"
    assert (control.release(id[:8]), control.release(id)) == (True, False)


def test_a_lease_outlives_its_connection(tested_farm):
    id = tested_farm.call("acquire", env=PROBE, nonce="outlives")
    assert tested_farm.call("reset", id=id, seed=1)[0] == Probe().reset(seed=1)[0].tolist()
    assert tested_farm.call("release", id=id) is True


def test_a_client_needs_the_token(control):
    control._pyroHandshake = "another token"
    with pytest.raises(Pyro5.errors.CommunicationError, match="token"):
        control.ping()


def test_an_error_is_a_builtin_that_starts_with_its_name(control):
    with pytest.raises(Exception, match=r"^LeaseLost:") as caught:
        control.step("0" * 32, 0)
    assert caught.type.__module__ == "builtins"


def test_a_client_can_look_at_the_farm(control, holder):
    assert control.ping() == "pong"
    status = control.status()
    (worker,) = [worker for worker in status["workers"] if worker["lease"]]
    assert (status["protocol"], status["leases"]) == (VERSION, 1)
    assert (worker["name"], worker["lease"], worker["holder"]) == (holder.worker, holder.id[:8], "a test")
    assert isinstance(control.logs(holder.worker), str)
    assert control.logs("w00000000") is None


def test_a_client_can_ask_for_room(control, take_lease):
    before = control.offer()
    take_lease()
    after = control.offer()
    assert (before["cores"], before["capacity"], before["room"]) == (2, 3, 3)
    assert (after["farm"], after["room"]) == (before["farm"], 2)


def test_a_retry_with_the_same_key_gets_the_same_leases(control):
    first, again = (lease(control, count=2, key="one key") for _ in range(2))
    ids = [grant["lease"] for grant in first]
    assert [grant["lease"] for grant in again] == ids
    assert len(set(ids)) == control.status()["leases"] == 2
    for grant in first:
        assert grant.keys() >= GRANT
        assert (grant["env"], grant["call_timeout"], grant["crash"]) == (PROBE, 600, None)
        assert control.leave(id=grant["lease"], worker=grant["worker"]) is None
    assert control.status()["leases"] == 0


def test_a_client_gets_all_its_leases_or_none(control, holder):
    with pytest.raises(Exception, match=r"^FarmFull:"):
        lease(control, count=3, timeout=0)
    assert control.status()["leases"] == 1


def test_a_client_of_another_protocol_is_told_both_versions(control, holder):
    with pytest.raises(Exception, match=rf"^ProtocolError: .* 1000 and the farm {VERSION}\. Upgrade"):
        lease(control, protocol=1000)
    with pytest.raises(Exception, match=rf"^ProtocolError: .* 1 and the farm {VERSION}\. Upgrade"):
        control.connect(id=holder.id)


def test_a_client_can_learn_why_its_worker_died_and_get_a_successor(control, holder):
    holder.build()
    holder.stream.send(Op.CALL, 2, *encode(("die", (), {})))
    assert holder.stream.receive() is None
    crash = wait_until(lambda: control.connect(id=holder.id, worker=holder.worker, protocol=VERSION)["crash"])
    assert crash.keys() >= CRASH
    assert [crash[key] for key in ("worker", "env", "timed_out", "index")] == [holder.worker, PROBE, False, 0]
    assert "3" in crash["cause"]
    assert "last words" in crash["log"]
    assert "last words" in control.logs(holder.worker)

    grant = control.replace(id=holder.id, worker=holder.worker, protocol=VERSION, timeout=30)
    assert grant["lease"] == holder.id
    assert grant["worker"] != holder.worker
    assert holder.other(grant).hello(grant["ticket"]).op == Op.HELLO


def test_a_client_can_have_a_worker_killed(control, holder):
    crash = control.expire(id=holder.id, worker=holder.worker, protocol=VERSION)["crash"]
    assert (crash["worker"], crash["timed_out"]) == (holder.worker, True)
    assert holder.stream.receive() is None


def test_an_unknown_lease_has_no_successor(control):
    assert control.replace(id="0" * 32, worker="w00000000", protocol=VERSION, timeout=1) is None


def test_an_operator_can_resize_drain_and_stop(serve):
    with (farm := serve()).proxy() as proxy:
        assert proxy.renew(workers=7) is None
        assert proxy.offer()["capacity"] == 7
        assert proxy.drain() is None
        with pytest.raises(Exception, match=r"^FarmFull:"):
            lease(proxy, env="CartPole-v1")
        with contextlib.suppress(Pyro5.errors.ConnectionClosedError):  # it may exit before it has replied
            assert proxy.stop(keep_workers=False) is None
        assert farm.daemon.wait(30) == 0
