"""This checkout's daemon takes the place of a release's, whose workers are in mid-episode."""

import http.client
import io
import os
import signal
from urllib.parse import urlsplit

import gymnasium
import numpy as np
import pytest
from compatibility.farms import WITH_ORIGINS
from compatibility.releases import CHECKOUT
from compatibility.trainers import TrainerFailed
from compatibility.twins import Single, Vector
from gymnasium.wrappers import NormalizeReward
from PIL import Image

from harness import Relay, is_alive, wait_until

pytest_plugins = ["compatibility.fixtures"]


@pytest.fixture
def farm(release, serve_version):
    return serve_version(release, "--http", 0, *WITH_ORIGINS)


class Stock:
    """Like `Single`, through a stock proxy."""

    def __init__(self, farm):
        self.farm, self.local = farm, gymnasium.make("CartPole-v1")
        self.id = farm.call("acquire", "CartPole-v1")
        assert farm.call("reset", self.id, seed=0)[0] == self.local.reset(seed=0)[0].tolist()

    def play(self, steps):
        for number in range(steps):
            observation, *rest = self.local.step(number % 2)
            assert list(self.farm.call("step", self.id, number % 2)) == [observation.tolist(), *rest]


def facts(farm):
    kept = ("name", "slot", "pid", "state", "env", "envs", "lease", "holder", "restarts", "steps", "resets")
    return [{field: worker[field] for field in kept} for worker in farm.held()]


@pytest.mark.parametrize("crash", [False, True], ids=["stopped", "killed"])
def test_every_holder_goes_on_with_its_episode(farm, release, old_trainer, new_trainer, until_the_end, crash):
    kinds = (Single, Vector) if crash else (Vector, Single)
    envs = [
        until_the_end(old_trainer.new(kinds[0], farm.address)),
        until_the_end(new_trainer.new(kinds[1], farm.address)),
        Stock(farm),
    ]
    for env in envs:
        env.play(4)
    before = facts(farm)
    farm.upgrade(CHECKOUT, crash=crash)
    assert facts(farm) == before
    for env in envs:
        env.play(12)
    for old, new in zip(before, facts(farm), strict=True):
        assert (new["pid"], new["restarts"]) == (old["pid"], 0)
        assert new["steps"] == 16 * new["envs"]
    assert (len(before), farm.versions_held()) == (3, {release})


def test_adopted_workers_get_new_streams(farm, release, old_trainer, new_trainer, until_the_end):
    with Relay(farm.address) as relay:
        envs = [until_the_end(trainer.new(Single, relay.address)) for trainer in (old_trainer, new_trainer)]
        pids = [worker["pid"] for worker in farm.held()]
        farm.upgrade(CHECKOUT)
        relay.cut()
        for env in envs:
            assert env.play(4) == 0
            env.attach(farm.address)
            assert env.play(4) == 1
    assert [worker["pid"] for worker in farm.held()] == pids
    assert farm.versions_held() == {release}


def test_an_adopted_worker_is_drawn_and_then_released(farm, old_trainer, new_trainer, until_the_end):
    env = until_the_end(old_trainer.new(Single, farm.address))
    env.play(4)
    farm.upgrade(CHECKOUT)
    (worker,) = farm.held()

    page = until_the_end(http.client.HTTPConnection(urlsplit(farm.page).netloc, timeout=30))
    page.request("GET", f"/frames/{worker['name']}/0", headers={"Authorization": f"Bearer {farm.token}"})
    response = page.getresponse()
    assert response.status == 200, response.read()
    picture = Image.open(io.BytesIO(response.read())).convert("RGB")
    assert np.array_equal(picture, env.picture())
    assert isinstance(farm.call("logs", worker["name"]), str)

    assert farm.call("release", worker["lease"]) is True
    with pytest.raises(TrainerFailed, match="LeaseLost"):
        env.play(1)
    assert farm.call("status")["leases"] == 0
    assert until_the_end(new_trainer.new(Single, farm.address)).play(8) == 1


def test_an_old_workers_checkpoints_replay_on_a_new_worker(farm, old_trainer, new_trainer, until_the_end):
    envs = [
        until_the_end(old_trainer.new(Vector, farm.address, on_crash="replay")),
        until_the_end(new_trainer.new(Single, farm.address, on_crash="replay")),
        until_the_end(new_trainer.new(Single, farm.address, [NormalizeReward], on_crash="replay")),
    ]
    for env in envs:
        env.play(20)
    farm.upgrade(CHECKOUT)
    for worker in farm.held():
        os.kill(worker["pid"], signal.SIGKILL)
    for env in envs:
        assert env.play(20) >= 2
    assert [worker["restarts"] for worker in farm.held()] == [1, 1, 1]
    assert farm.versions_held() == {CHECKOUT}
    assert ["SIGKILL" in crash["cause"] for crash in farm.call("status")["crashes"]] == [True] * 3


@pytest.mark.parametrize("holder", ["old", "new"])
def test_renewing_moves_envs_from_old_workers_to_new(farm, old_trainer, new_trainer, until_the_end, holder):
    trainer = old_trainer if holder == "old" else new_trainer
    envs = [until_the_end(trainer.new(kind, farm.address)) for kind in (Single, Vector)]
    pids = [worker["pid"] for worker in farm.held()]
    farm.upgrade(CHECKOUT)
    farm.call("renew")
    for env in envs:
        assert env.play(32) >= 4
    wait_until(lambda: not any(map(is_alive, pids)), what="the old workers to exit")
    assert farm.versions_held() == {CHECKOUT}
    assert farm.call("status")["deaths"] == 0


def test_the_token_and_the_certificate_last(release, serve_version, old_trainer, new_trainer, until_the_end):
    farm = serve_version(release, "--tls", token=None)
    address = farm.address
    env = until_the_end(old_trainer.new(Single, address))
    farm.upgrade(CHECKOUT)
    assert "pin=" in address
    assert farm.address == address
    env.attach(address)  # the old worker shakes hands, with what the new daemon tells it
    assert env.play(8) == 1
    assert until_the_end(new_trainer.new(Single, address)).play(8) == 1
