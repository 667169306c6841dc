"""Workers are forked from a template, which the operator need never think about."""

import json

import psutil
import pytest

import farm_client
from harness import is_alive, run_farm, wait_until

pytestmark = pytest.mark.slow

MODULE = """
import os, random, gymnasium, numpy, sims
IMPORTED_IN, SLOT = os.getpid(), os.environ.get("FARM_SLOT")
{}
class Mine(sims.Walk):
    def facts(self):
        return IMPORTED_IN, SLOT, os.environ["FARM_SLOT"], {}
    def draws(self):
        return [one.random() for one in (random, numpy.random, self.np_random, self.action_space.np_random)]
gymnasium.register("Mine", Mine)
"""


@pytest.fixture
def serve_module(serve, tmp_path):
    def write(top="", version=1):
        (tmp_path / "box0").mkdir(exist_ok=True)
        (tmp_path / "box0" / "mine.py").write_text(MODULE.format(top, version))

    def start(*flags, top=""):
        write(top)
        box = serve(*flags, "--log-format", "json")
        box.edit = write
        return box

    return start


def facts(box, count=3):
    with farm_client.make_vec("Mine", count, box.address) as envs:
        return envs.call("facts"), envs.call("pid"), envs.call("draws")


def template_of(box):
    return wait_until(lambda: [one for one in box.processes("template") if one.ppid() == box.daemon.pid])[0]


@pytest.mark.parametrize("flags", [(), ("--start-method", "spawn")])
def test_each_worker_imports_the_users_module_itself(serve_module, flags):
    box = serve_module("--import", "mine", *flags)
    found, pids, _ = facts(box)
    assert tuple(pid for pid, *_ in found) == pids
    assert len({slot for _, slot, now, _ in found if slot == now}) == 3
    assert box.status()["start_method"] == ("spawn" if flags else "forkserver")
    assert bool(box.processes("template")) != bool(flags)


def test_a_preloaded_module_is_imported_once_and_workers_draw_different_numbers(serve_module):
    box = serve_module(
        "--preload", "mine", "--threads", 2, top="numpy.ones((300, 300)) @ numpy.ones((300, 300))"
    )
    found, _, draws = facts(box)
    assert {pid for pid, *_ in found} == {template_of(box).pid}
    assert len({number for own in draws for number in own}) == 12


def test_a_preloaded_torch_draws_different_numbers_too(serve):
    pytest.importorskip("torch")
    from sims import Walk

    with farm_client.make_vec(Walk, 2, serve("--preload", "torch", "--allow-code").address) as envs:
        assert len(set(envs.apply(lambda env: __import__("torch").rand(1).item()))) == 2


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_template_that_dies_or_freezes_is_replaced_unseen(serve_module, fault):
    box = serve_module("--preload", "mine")
    with farm_client.make("Mine", box.address) as env:
        env.reset()
        getattr(old := template_of(box), fault)()
        assert {pid for pid, *_ in facts(box, 5)[0]} - {old.pid} == {template_of(box).pid}
        assert env.step(0)[4] == {"time": 1}
    assert not box.status()["crashes"] and not is_alive(old.pid)


def test_a_restart_and_a_renew_each_bring_a_new_template(serve_module):
    box = serve_module("--preload", "mine")
    with farm_client.make("Mine", box.address) as env:
        env.reset()
        old = template_of(box)
        box.kill()
        wait_until(lambda: not is_alive(old.pid))
        box.start()
        assert env.step(0)[4] == {"time": 1}
    old = template_of(box)
    box.edit(version=22)
    assert run_farm("renew", box.address).returncode == 0
    assert {version for *_, version in facts(box)[0]} == {22}
    wait_until(lambda: not psutil.pid_exists(old.pid))


@pytest.mark.parametrize(
    ("top", "reason"),
    [
        (
            "import threading, time; threading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
            "thread",
        ),
        ("import socket; LICENCE = socket.socket()", "an open socket"),
    ],
)
def test_a_preloaded_module_that_cannot_be_forked_gets_a_warning_and_fresh_interpreters(
    serve_module, top, reason
):
    box = serve_module("--preload", "mine", top=top)
    found, pids, _ = facts(box)
    assert tuple(pid for pid, *_ in found) == pids and box.status()["start_method"] == "spawn"
    (warning,) = [line for line in map(json.loads, box.log.splitlines()) if line["level"] == "warning"]
    assert warning["reason"].startswith("mine leaves the process with") and reason in warning["reason"]


def test_a_preloaded_module_that_is_missing_stops_the_start_with_its_name(tmp_path):
    result = run_farm("serve", "--port", 0, "--state-dir", tmp_path, "--preload", "no_such_module")
    assert result.returncode == 1 and "No module named 'no_such_module'" in result.stderr
