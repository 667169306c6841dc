"""Losing a box, and retiring one."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest

from farm_client import EnvCrashed, FarmFull, make, make_vec
from harness import CRASHED, TOKEN, assert_same, play_alike, take, wait_until
from namespaces import Host, isolated, private_hosts_file

CARTPOLE = "CartPole-v1"


@pytest.fixture(scope="module")
def refuge(serve_module):
    """The farm that envs move to."""
    return serve_module("--workers", 4, "--allow-code", environment={"HAS_SIMULATOR": "1"})


@pytest.fixture
def file(tmp_path):
    return FarmFile(tmp_path / "farms.txt")


class FarmFile:
    def __init__(self, path):
        self._path = path

    def list(self, *boxes):
        self._path.write_text("".join(f"{box.address}\n" for box in boxes))
        return f"@{self._path}"


def twin(count):
    return gymnasium.make_vec(CARTPOLE, count, "sync")


def leases(box):
    return box.status()["leases"]


def lose(box):
    """As a power cut would, but for the kernel, which still refuses connections."""
    box.kill()
    box.kill_processes()
    wait_until(lambda: not box.processes())


def at(events):
    return lambda step: events.pop(step, lambda: None)()


@pytest.mark.slow
def test_the_envs_of_a_lost_box_move_as_on_crash_says(serve, refuge, file):
    box = serve()
    address = file.list(box)
    modes = ("raise", "truncate", "replay")
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(make(CARTPOLE, address, on_crash=mode)) for mode in modes]
        local = gymnasium.make(CARTPOLE)
        for env in (*envs, local):
            env.reset(seed=5)
            last, *_ = env.step(0)
        file.list(box, refuge)
        lose(box)

        def step(index):
            try:
                results[index] = envs[index].step(1)
            except EnvCrashed as error:
                results[index] = error

        results = [None] * 3
        threads = [threading.Thread(target=step, args=(index,)) for index in range(3)]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)
        raised, truncated, replayed = results
        assert isinstance(raised, EnvCrashed)
        assert f"127.0.0.1:{box.port}" in str(raised)
        assert_same(truncated[0], last)
        assert truncated[1:] == (0, False, True, CRASHED)
        assert_same(replayed, local.step(1))
        for env in envs:
            play_alike(env, local, 30)
        assert leases(refuge) == 3


@pytest.mark.slow
def test_a_box_whose_address_now_has_another_token_counts_as_lost(serve, refuge, file):
    box = serve()

    def replace_the_box():
        lose(box)
        serve("--port", box.port, token="another-token")

    with make(CARTPOLE, file.list(box), on_crash="replay") as env:
        file.list(box, refuge)
        play_alike(env, gymnasium.make(CARTPOLE), 30, before_step=at({10: replace_the_box}))
        assert leases(refuge) == 1


@pytest.mark.slow
def test_a_daemon_that_restarts_keeps_its_envs_in_a_fleet(serve, refuge, file):
    box = serve()
    with make(CARTPOLE, file.list(box)) as env:
        file.list(box, refuge)
        play_alike(env, gymnasium.make(CARTPOLE), 60, before_step=at({10: box.kill, 30: box.start}))
        assert (leases(box), leases(refuge)) == (1, 0)


@pytest.mark.slow
def test_a_dead_farm_is_used_once_it_is_back(serve, refuge):
    box = serve("--workers", 1)
    box.kill()
    restart = threading.Timer(0.5, box.start)
    restart.start()
    with make_vec(CARTPOLE, 5, [box.address, refuge.address], envs_per_worker=1) as envs:
        restart.join()
        assert leases(box) == 1
        play_alike(envs, twin(5), 10)


@pytest.mark.slow
def test_a_box_that_dies_while_an_env_is_built_is_passed_over(serve, refuge):
    from fleet_envs import fatal

    box = serve("--workers", 8, "--allow-code", environment={"DOOMED": "1"})
    with make(fatal, [box.address, refuge.address]) as env:
        assert box.daemon.poll() is not None
        play_alike(env, gymnasium.make(CARTPOLE).unwrapped, 10)


@pytest.mark.slow
def test_failover_passes_over_a_box_that_lacks_the_simulator(serve, refuge, file):
    box = serve("--allow-code", environment={"HAS_SIMULATOR": "1"})
    lacking = serve("--allow-code", "--workers", 8)
    with make("fleet_envs:Picky-v0", file.list(box), on_crash="replay") as env:
        file.list(lacking, refuge)
        play_alike(env, gymnasium.make(CARTPOLE).unwrapped, 40, before_step=at({5: lambda: lose(box)}))
        assert (leases(lacking), leases(refuge)) == (0, 1)


def test_a_drained_farm_refuses_leases_and_its_envs_move_at_their_resets(serve, refuge, file):
    box = serve()
    local, local_vector = gymnasium.make(CARTPOLE), twin(5)
    with (
        make(CARTPOLE, file.list(box)) as env,
        make_vec(CARTPOLE, 5, file.list(box), envs_per_worker=5) as envs,
    ):
        file.list(box, refuge)
        assert_same(env.reset(seed=0), local.reset(seed=0))
        play_alike(envs, local_vector, 3)
        box.call("drain")
        with pytest.raises(FarmFull, match="draining"):
            make(CARTPOLE, box.address)
        make(CARTPOLE, [box.address, refuge.address]).close()

        ended = False
        while not ended:
            assert leases(box) == 2
            assert_same(env.step(1), expected := local.step(1))
            ended = expected[2]
        assert_same(env.reset(), local.reset())
        assert (leases(box), leases(refuge)) == (1, 1)
        for step in range(200):
            if step == 100:
                assert (leases(box), leases(refuge)) == (0, 2)
                box.stop()
            actions = local_vector.action_space.sample()
            assert_same(envs.step(actions), local_vector.step(actions))
        assert_same(env.step(0), local.step(0))


@pytest.mark.slow
def test_envs_stay_on_a_drained_farm_until_another_will_have_them(serve, refuge, file, tmp_path):
    box = serve()
    local = gymnasium.make(CARTPOLE)
    with make(CARTPOLE, file.list(box)) as env:
        box.call("drain")
        (tmp_path / "farms.txt").write_text(f"{box.address}\n{refuge.address.replace(TOKEN, 'wrong')}\n")
        play_alike(env, local, 100)
        assert leases(box) == 1
        file.list(box, refuge)
        wait_until(lambda: assert_same(env.reset(), local.reset()) or not leases(box))
        assert_same(env.step(1), local.step(1))


@pytest.mark.slow
def test_a_box_that_dies_while_envs_move_to_it_cuts_no_episode_short(serve, file):
    from fleet_envs import fatal

    box, doomed = serve("--allow-code"), serve("--allow-code", environment={"DOOMED": "1"})
    with make_vec(fatal, 3, file.list(box), envs_per_worker=3) as envs:
        file.list(box, doomed)
        box.call("drain")
        play_alike(envs, twin(3), 60)
        assert doomed.daemon.poll() is not None


@pytest.mark.slow
def test_first_ready_stepping_goes_on_through_a_drain_and_a_loss(serve, refuge, file):
    drained, lost = serve("--workers", 1), serve("--workers", 1)
    twins = [twin(1) for _ in range(4)]
    expected = [one.reset(seed=index)[0] for index, one in enumerate(twins)]
    address = file.list(drained, lost)
    with make_vec(CARTPOLE, 4, address, envs_per_worker=2, batch_size=2, on_crash="replay") as envs:
        file.list(drained, lost, refuge)
        envs.async_reset(seed=0)
        events = at({10: lambda: drained.call("drain"), 20: lambda: lose(lost)})
        random, step, steps_since = np.random.default_rng(0), 0, np.zeros(4)
        while steps_since.min() < 150:
            events(step := step + 1)
            observations, *_, info = envs.recv()
            actions = random.integers(2, size=2)
            for row, index in enumerate(info["env_id"]):
                assert_same(observations[row], expected[index][0])
                expected[index] = twins[index].step(actions[row : row + 1])[0]
                steps_since[index] += step > 20
            envs.send(actions, info["env_id"])
        assert (leases(drained), leases(refuge)) == (0, 2)


@pytest.mark.slow
@isolated
def test_a_vector_equals_its_twin_though_one_farm_is_cut_off_and_one_killed(serve, file):
    def start(host):
        return serve("--workers", 3, "--grace", 1, host=host.ip, prefix=host.prefix)

    hosts = [Host(number) for number in (1, 2, 3, 4)]
    boxes = cut, killed, spared = [start(host) for host in hosts[:3]]

    def add():
        boxes.append(start(hosts[3]))
        file.list(*boxes)

    with make_vec(CARTPOLE, 12, file.list(*boxes), envs_per_worker=2, on_crash="replay") as envs:
        assert [leases(box) for box in boxes] == [2, 2, 2]
        joining = threading.Timer(1, add)  # the one farm that is left has no room for all
        events = {50: hosts[0].cut_off, 100: lambda: (lose(killed), joining.start())}
        play_alike(envs, twin(12), 300, before_step=at(events))
        assert not events
        assert [leases(box) for box in (spared, boxes[3])] == [3, 3]
        hosts[0].reconnect()
        wait_until(lambda: not leases(cut), 60, "the farm that was cut off to free its workers")


@pytest.mark.slow
@isolated
def test_boxes_join_and_leave_through_the_records_of_a_name(serve, tmp_path):
    hosts = private_hosts_file(tmp_path)
    boxes = [serve("--port", 20099, "--workers", 2, host=f"127.0.0.{number}") for number in (2, 3, 4)]

    def publish(*listed):
        hosts.write_text("".join(f"{box.host} fleet.test\n" for box in listed))

    publish(*boxes[:2])
    with make_vec(CARTPOLE, 2, "fleet.test", token=TOKEN, envs_per_worker=1):
        assert [leases(box) for box in boxes] == [1, 1, 0]
    publish(boxes[0])
    with make(CARTPOLE, "fleet.test", token=TOKEN, on_crash="replay", acquire_timeout=1000) as env:
        events = {10: lambda: (lose(boxes[0]), threading.Timer(1, publish, [boxes[2]]).start())}
        play_alike(env, gymnasium.make(CARTPOLE), 60, before_step=at(events))
        assert [leases(box) for box in boxes[1:]] == [0, 1]


@pytest.mark.slow
def test_a_fleet_says_why_a_farms_free_workers_are_not_on_offer(serve, file):
    box, drained = serve("--workers", 2, "--grace", 1000), serve("--workers", 1)
    (grant,) = take(box)
    take(drained)  # or it would have nothing left to drain
    drained.call("drain")
    with ThreadPoolExecutor() as pool:
        pool.submit(take, box, 2, timeout=10, holder="gpu1:4276")
        wait_until(lambda: box.status()["waiting"])
        with pytest.raises(FarmFull) as refusal:
            make(CARTPOLE, file.list(box, drained), acquire_timeout=0)
        box.call("release", id=grant["lease"])
    text = str(refusal.value)
    assert (
        "0 of 2 free (it keeps 1 more for its queue, led by gpu1:4276, who asked first for 2 workers)" in text
    )
    assert "0 of 1 free (it is draining" in text
