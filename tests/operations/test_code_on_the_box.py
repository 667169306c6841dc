"""A new lease gets the code that is on disk, and a running job is told if its code changes under it."""

import os
import signal
import sys
import warnings

import pytest

import farm
import farm_client
from harness import run_farm, wait_until
from sims import Walk

pytestmark = pytest.mark.slow

MODULE = """
import gymnasium, sims, tuning
class Mine(sims.Walk):
    version = tuning.VERSION
gymnasium.register("Mine-v0", Mine)
"""


@pytest.fixture
def edit(tmp_path):
    (tmp_path / "box0").mkdir()
    (tmp_path / "box0" / "mine.py").write_text(MODULE)

    def write(version):
        (tmp_path / "box0" / "tuning.py").write_text(f"VERSION = {version}\n")

    write(1)
    return write


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (("--import", "mine"), "Mine-v0"),
        (("--preload", "mine"), "Mine-v0"),
        (("--env", "Mine=mine:Mine", "--reuse"), "Mine"),
        (("--allow-code", "--reuse", "--start-method", "spawn"), "mine:Mine-v0"),
    ],
)
def test_a_new_lease_never_gets_code_that_has_changed_on_disk(serve, edit, flags, name):
    box = serve(*flags, "--workers", 3)
    for version in (1, 22, 333):
        edit(version)
        with farm_client.make_vec(name, 3, box.address) as envs:
            assert envs.get_attr("version") == (version,) * 3
        wait_until(
            lambda: (
                "idle" in (states := {one["state"] for one in box.status()["workers"]}) and len(states) == 1
            )
        )
    assert not box.status()["crashes"]


def test_unchanged_code_keeps_its_worker(serve, edit):
    box, pids = serve("--import", "mine", "--reuse", "--workers", 1), set()
    for _ in range(3):
        with farm_client.make("Mine-v0", box.address) as env:
            pids.add(env.call("pid"))
    assert len(pids) == 1


def test_a_job_that_is_rebuilt_on_changed_code_is_told(serve, edit):
    box = serve("--import", "mine")
    with farm_client.make("Mine-v0", box.address, on_crash="replay") as env:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            box.kill_worker(env)
            env.reset()
        edit(22)
        box.kill_worker(env)
        with pytest.warns(UserWarning, match=r"runs other code than before: tuning changed.*py_modules"):
            env.step(0)


def test_a_copy_that_is_renewed_onto_changed_code_is_told(serve, edit):
    box = serve("--import", "mine")
    with farm_client.make("Mine-v0", box.address) as env:
        env.reset()
        snapshot = env.snapshot(keep=60)
    edit(22)
    assert run_farm("renew", box.address).returncode == 0
    with snapshot, farm_client.resume(snapshot) as copy:
        assert copy.version != 22
        with pytest.warns(UserWarning, match="runs other code than before: tuning changed"):
            wait_until(lambda: copy.reset() and copy.version == 22)


def test_a_vector_does_not_span_boxes_with_different_code(serve, edit, tmp_path):
    (tmp_path / "box1").mkdir()
    (tmp_path / "box1" / "mine.py").write_text(MODULE)
    (tmp_path / "box1" / "tuning.py").write_text("VERSION = 2\n")
    fleet = [serve("--import", "mine", "--workers", 1).address for _ in range(2)]
    with pytest.raises(farm_client.FarmFull, match=r"Env 1 .* would run tuning .* checksum.*py_modules"):
        farm_client.make_vec("Mine-v0", 2, fleet)


def test_renew_idle_leaves_held_workers_alone(serve):
    box = serve("--workers", 2)
    with farm_client.make("CartPole-v1", box.address) as env:
        with farm_client.make("CartPole-v1", box.address) as other:
            old = {box.pid_of(env), box.pid_of(other)}
        held = box.pid_of(env)
        assert "renewing its idle workers" in run_farm("renew", "--idle", box.address).stdout
        env.reset(), env.reset()
        assert box.pid_of(env) == held
        wait_until(lambda: {one["pid"] for one in box.status()["workers"]} & old == {held})
    wait_until(lambda: not {one["pid"] for one in box.status()["workers"]} & old)


@pytest.mark.parametrize("reuse", [False, True])
def test_an_embedded_farm_follows_the_trainer_as_it_is_at_each_make(tmp_path, monkeypatch, reuse):
    def look(env):
        return os.getcwd(), os.environ.get("LEVEL"), os.environ.get("GONE"), sys.modules["late"].NAME

    monkeypatch.setenv("GONE", "there at the start")
    with farm.local(reuse=reuse) as local:
        monkeypatch.delenv("GONE")
        made = {}
        for name in ("a", "b"):
            (folder := tmp_path / name).mkdir()
            (folder / "late.py").write_text(f"import sims\nNAME = {name!r}")
            monkeypatch.chdir(folder), monkeypatch.setenv("LEVEL", name), monkeypatch.syspath_prepend(folder)
            farm_client.make("late:Walk-v0", local.address).close()
            made[name] = farm_client.make_vec("late:Walk-v0", 2, local.address, on_crash="truncate")
        os.kill(made["a"].call("pid")[0], signal.SIGKILL)  # its successor gets what it had
        for name, envs in made.items():
            envs.reset()
            assert envs.apply(look) == ((str(tmp_path / name), name, None, name),) * 2
            assert (
                envs.call("variable", "FARM_TOKEN") == (None, None)
                and len(set(envs.call("variable", "FARM_SLOT"))) == 2
            )
            envs.close()


def test_a_farm_that_is_not_embedded_gets_none_of_the_trainers_environment(address, monkeypatch):
    monkeypatch.setenv("TRAINERS_SECRET", "1")
    with farm.local(), farm_client.make(Walk, address) as env:
        assert env.call("variable", "TRAINERS_SECRET") is None
