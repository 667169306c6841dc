"""--worker-memory, and whom the kernel kills first."""

import re
from pathlib import Path

import psutil
import pytest

import farm
import farm_client
from daemon_sims import Hungry
from farm_client import EnvCrashed
from harness import CRASHED, assert_same, is_alive, learn, wait_until

pytestmark = pytest.mark.slow

FLAGS = ("--import", "daemon_sims", "--worker-memory", "150MiB")
CAUSE = r"was killed for using ([\d.]+) MiB, over the farm's --worker-memory of 150 MiB"


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module(*FLAGS, prefix=["choom", "-n", "200", "--"])


def make(box, **kwargs):
    return farm_client.make("Hungry-v0", box.address, **kwargs)


def score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def test_a_worker_is_killed_within_a_call_and_the_crash_gives_the_figure(box):
    with make(box) as env:
        env.reset()
        with pytest.raises(EnvCrashed, match=CAUSE) as caught:
            env.call("take", 200, 30)
        assert 150 <= float(re.search(CAUSE, str(caught.value))[1]) < 280
        assert re.fullmatch(CAUSE, box.status()["crashes"][-1]["cause"])
        env.reset()


def test_a_detached_grandchild_counts_and_dies_too(box):
    with make(box, on_crash="truncate") as env:
        env.reset()
        helper = env.call("take_in_a_detached_grandchild", 200)
        wait_until(lambda: not is_alive(helper))
        assert env.step(0)[3:] == (True, CRASHED)
        assert re.fullmatch(CAUSE, box.status()["crashes"][-1]["cause"])


def test_shared_pages_count_once_until_they_are_written(box):
    with make(box, at_build=70) as env:
        pid = env.call("pid")
        env.call("share_with", children=3, threads=3)
        learn(2.5)
        env.reset()
        (box.folder / "write").touch()
        wait_until(lambda: not is_alive(pid), 10)
        with pytest.raises(EnvCrashed, match=CAUSE):
            env.step(0)


def test_a_copy_has_a_limit_of_its_own_and_counts_nothing_against_its_original(box):
    with make(box) as env:
        env.reset(seed=0)
        with env.snapshot() as snapshot:
            twins = [farm_client.resume(snapshot, box.address) for _ in range(2)]
            for one in (env, *twins):
                one.call("take", 80)
            with pytest.raises(EnvCrashed, match=CAUSE):
                twins[0].call("take", 120, 30)
            learn(1.2)
            assert_same(twins[1].step(1), env.step(1))
            for twin in twins:
                twin.close()


def test_a_replay_that_passes_the_limit_again_ends_the_episode(box):
    with make(box, on_crash="replay", at_third_step=200) as env:
        pid, deaths = env.call("pid"), box.status()["deaths"]
        env.reset(seed=0)
        for _ in range(3):
            if env.step(0)[3]:  # the keeper happened to look during that very step
                break
        else:
            wait_until(lambda: not is_alive(pid))
            assert env.step(0)[3:] == (True, CRASHED)
        assert box.status()["deaths"] - deaths <= 6
        assert_same(env.reset(seed=1), Hungry().reset(seed=1))


def test_an_env_that_is_built_over_the_limit_fails_its_first_call(box):
    with pytest.raises(EnvCrashed, match=CAUSE), make(box, on_crash="replay", at_build=200) as env:
        env.reset()


def test_the_kernel_prefers_workers_and_snapshots_to_keepers_and_the_daemon(box):
    with make(box) as env, env.snapshot() as snapshot, farm_client.resume(snapshot, box.address) as twin:
        workers = [psutil.Process(one.call("pid")) for one in (env, twin)]
        assert [score(one.pid) for one in workers] == [1000, 1000]
        assert {score(one.pid) for one in box.processes("snapshots")} == {1000}
        assert [score(one.ppid()) for one in workers] == [score(box.daemon.pid)] * 2 == [200, 200]


def test_a_fresh_interpreter_is_killed_with_no_daemon_and_the_next_daemon_says_why(serve):
    box = serve(*FLAGS, "--start-method", "spawn")
    with make(box) as env:
        worker = psutil.Process(env.call("pid"))
        keeper = worker.ppid()
        assert (score(worker.pid), score(keeper)) == (1000, score(box.daemon.pid))
        env.reset()
        box.kill()
        helper = env.call("take_in_a_detached_grandchild", 200)
        wait_until(lambda: not any(map(is_alive, (worker.pid, helper, keeper))))
        box.start()
        with pytest.raises(EnvCrashed, match=CAUSE):
            env.step(0)


def test_a_local_farm_takes_the_limit_unless_its_workers_are_threads():
    with pytest.raises(ValueError, match="isolation='process'"):
        farm.local(isolation="thread", worker_memory="1GiB")
    with (
        farm.local(worker_memory="150MiB") as local,
        farm_client.make(Hungry, local.address) as env,
        pytest.raises(EnvCrashed, match=CAUSE),
    ):
        env.call("take", 200, 30)
