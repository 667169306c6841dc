"""Fleets whose farms have different envs, or different versions of a simulator."""

import gymnasium
import pytest

import farm_client
from farm_client import FarmFull, UnknownEnv
from harness import assert_same, wait_until
from sims import Walk

pytestmark = pytest.mark.slow

ENVS = """
import threading, gymnasium, physics, sims
class Falling(sims.Walk):
    def __init__(self, threaded=False, **kwargs):
        super().__init__(remember=False, **kwargs)
        self.drift, self.done = physics.GRAVITY, threading.Event()
        if threaded:  # so that it cannot be forked
            threading.Thread(target=self.done.wait).start()
    def close(self):
        self.done.set()
gymnasium.register("Falling-v0", Falling, disable_env_checker=True)
"""


def install(folder, version, *modules):
    folder.mkdir(exist_ok=True)
    (folder / "falling.py").write_text(ENVS)
    (site := folder / "site-packages").mkdir(exist_ok=True)
    (site / "physics.py").write_text(f"__version__ = '{version}'\nGRAVITY = {version}\n")
    for module in modules:
        (site / f"{module}.py").write_text(f"NAME = '{module}'\n")
    (folder / "on_path.py").write_text("import os, sys\nsys.path.append(os.path.abspath('site-packages'))\n")


def box_with(serve, folder, version, workers, *modules):
    install(folder, version, *modules)
    return serve("--allow-code", "--import", "on_path,falling", "--workers", workers, folder=folder)


@pytest.fixture(scope="module")
def boxes(serve_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlike")
    return [
        box_with(serve_module, folder / "old", 3.3, 2, "sim_a"),
        box_with(serve_module, folder / "new", 4.2, 3, "sim_b"),
    ]


@pytest.fixture
def fleet(boxes):
    yield [box.address for box in boxes]
    wait_until(lambda: leases(boxes) == [0, 0])


def leases(boxes):
    return [box.status()["leases"] for box in boxes]


def needing(module):
    def make():
        env = Walk()
        env.simulator = __import__(module).NAME
        return env

    return make


@pytest.mark.parametrize("modules", ["ab", "ba", "bb-aa", "-b-a-"])
def test_each_env_of_a_vector_finds_a_farm_that_has_it(fleet, modules):
    envs = [Walk if one == "-" else needing(f"sim_{one}") for one in modules]
    with farm_client.make_vec(envs, address=fleet, acquire_timeout=20) as vector:
        picky = [index for index, one in enumerate(modules) if one != "-"]
        assert vector.select(picky).get_attr("simulator") == [f"sim_{modules[i]}" for i in picky]


def test_listed_envs_find_their_farms_and_so_do_their_replays_and_copies(serve):
    names = ["CartPole-v1", "gymnasium:CartPole-v1"]
    boxes = [serve("--env", name, "--workers", 4) for name in names]
    twin = gymnasium.make_vec("CartPole-v1", 4, "sync")
    with farm_client.make_vec(names * 2, address=[box.address for box in boxes], on_crash="replay") as envs:
        assert_same(envs.reset(seed=0), twin.reset(seed=0))
        for box in boxes:
            box.kill_worker()
        actions = twin.action_space.sample()
        assert_same(envs.step(actions), twin.step(actions))
        with envs.fork()[0] as copy:
            assert_same(copy.step(actions), twin.step(actions))


def test_a_vector_keeps_to_the_version_that_has_the_most_room(boxes, fleet, caplog):
    with farm_client.make_vec("Falling-v0", 3, fleet) as envs:
        assert envs.get_attr("drift") == (4.2,) * 3 and leases(boxes) == [0, 3]
    assert "physics 3.3" in caplog.text and "physics 4.2" in caplog.text
    with pytest.raises(FarmFull, match=r"physics 3\.3.*physics 4\.2"):
        farm_client.make_vec("Falling-v0", 4, fleet, acquire_timeout=5)


def test_a_copy_by_history_passes_over_another_version(boxes, fleet, caplog):
    with farm_client.make("Falling-v0", fleet, on_crash="replay", threaded=True) as env:
        env.reset(seed=0)
        with env.fork()[0] as copy:
            assert leases(boxes) == [0, 2] and "physics 3.3" in caplog.text
            assert_same(copy.step(1), env.step(1))


@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
@pytest.mark.parametrize("leave", ["drain", "stop"])
def test_an_env_that_must_leave_its_farm_keeps_to_its_version(serve, boxes, tmp_path, caplog, leave):
    home, spare = box_with(serve, tmp_path / "home", 3.3, 4), boxes[0]
    fleet = [home.address, boxes[1].address, spare.address]
    with farm_client.make("Falling-v0", fleet, on_crash="replay") as env:
        env.reset(seed=0)
        home.call("drain") if leave == "drain" else home.stop()
        wait_until(lambda: env.reset() and env.step(0) and leases(boxes) != [0, 0])
        assert env.get_wrapper_attr("drift") == 3.3 and "physics 4.2" in caplog.text


def test_an_upgrade_under_a_running_env_is_refused_with_both_versions(serve, tmp_path):
    box = box_with(serve, tmp_path, 3.3, 2)
    with farm_client.make("Falling-v0", box.address, on_crash="truncate") as env:
        env.reset(seed=0)
        install(tmp_path, 4.25)
        box.call("renew", idle=True)
        box.kill_worker(env)
        with pytest.raises(UnknownEnv, match=r"physics 4\.25.*physics 3\.3"):
            env.step(0)


def test_a_client_waits_for_a_farm_file_that_is_still_empty(boxes, tmp_path, monkeypatch):
    monkeypatch.setattr("farm_client.core.acquiring.FIRST_CONTACT_SECONDS", 0)
    (file := tmp_path / "farms.txt").touch()
    stages = iter(["", "", "farm://half-writ:", "127.0.0.1:1", "127.0.0.1:1", boxes[1].address])
    read = farm_client.farms.address.read_file

    def read_as_a_job_writes(path):
        file.write_text(next(stages, boxes[1].address))
        return read(path)

    monkeypatch.setattr(farm_client.farms.address, "read_file", read_as_a_job_writes)
    with farm_client.make("CartPole-v1", f"@{file}", acquire_timeout=600):
        assert leases(boxes) == [0, 1]
