"""The daemon's side: stock proxies, the queue, the flags, and the processes that it starts."""

import fcntl
import gc
import math
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import psutil
import Pyro5.errors
import pytest

import farm_client
from farm.worker.process.keeper import LOG_BYTES
from farm_client import FarmFull, LeaseLost, NotAllowed, UnknownEnv
from harness import is_alive, play_alike, wait_until
from sims import AddOne, Walk, fresh


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "sims", "--workers", 3)


@pytest.mark.parametrize(("name", "serializer"), [("CartPole-v1", "serpent"), ("Pendulum-v1", "json")])
def test_a_stock_proxy_plays_an_episode_with_plain_values(shared_box, name, serializer):
    local = gymnasium.make(name, max_episode_steps=30)
    with shared_box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        assert proxy.ping() == "pong"
        lease = proxy.acquire(name, max_episode_steps=30)
        assert proxy.spaces(lease)["observation_space"]["high"] == local.observation_space.high.tolist()
        with pytest.raises(RuntimeError, match=r"^EnvError: .*ResetNeeded"):
            proxy.step(lease, local.action_space.sample().tolist())
        assert list(proxy.reset(lease, seed=0)) == [local.reset(seed=0)[0].tolist(), {}]
        ended = False
        while not ended:
            action = local.action_space.sample()
            observation, *rest = local.step(action)
            assert list(proxy.step(lease, action.tolist())) == [observation.tolist(), *rest]
            ended = rest[1] or rest[2]
        assert (proxy.release(lease), proxy.release(lease)) == (True, False)
        with pytest.raises(LookupError, match=r"^LeaseLost: "):
            proxy.step(lease, 0)
        with pytest.raises(LookupError, match=r"^UnknownEnv: "):
            proxy.acquire("Nothing-v0")


def test_a_stock_proxy_carries_nan_and_nested_actions(reusing_box):
    def echo(env, action):
        return action["push"], float("nan"), False, False, {"dtype": str(action["push"].dtype)}

    space = gymnasium.spaces.Dict(push=gymnasium.spaces.Box(0, 1, (2,)))
    env = farm_client.make(fresh(on_step=echo, action_space=space), reusing_box.address)
    with env, reusing_box.proxy() as proxy:
        proxy.reset(env.lease_id)
        observation, reward, *_, info = proxy.step(env.lease_id, {"push": [float("nan"), 1]})
        proxy.release(env.lease_id)
    assert (math.isnan(observation[0]), math.isnan(reward), info) == (True, True, {"dtype": "float32"})


def test_a_token_is_made_kept_and_required_by_default(serve):
    box = serve(token=None)
    token = (box.state / "token").read_text().strip()
    assert str(box.state / "token") in box.banner
    with pytest.raises(farm_client.AuthError, match="FARM_TOKEN"):
        farm_client.make("CartPole-v1", box.address)
    with pytest.raises(Pyro5.errors.CommunicationError, match="AuthError"):
        box.proxy().ping()
    box.kill()
    box.start()
    box.token = token
    assert box.proxy().ping() == "pong"


def test_a_slow_call_delays_no_other(box, tmp_path):
    marks = tmp_path / "marks"
    with box.proxy() as proxy, ThreadPoolExecutor() as pool:
        slow, quick = proxy.acquire("Walk-v0", pause=100, marks=str(marks)), proxy.acquire("CartPole-v1")
        proxy.reset(slow)
        stuck = pool.submit(lambda: box.proxy().step(slow, 0))
        wait_until(lambda: "stepping" in marks.read_text())
        proxy.reset(quick)
        assert proxy.step(quick, 0)[1] == 1
        assert not stuck.done()
        proxy.release(quick)
        proxy.release(slow)
        with pytest.raises(LookupError, match="LeaseLost"):
            stuck.result()


def test_a_full_farm_serves_those_who_wait_in_order_then_says_that_it_is_full(serve):
    box = serve("--workers", 2)
    first, second = (farm_client.make("CartPole-v1", box.address) for _ in range(2))
    with pytest.raises(FarmFull, match="can never fit"):
        farm_client.make_vec("CartPole-v1", 3, box.address, envs_per_worker=1, acquire_timeout=1000)
    with pytest.raises(FarmFull, match="acquire_timeout"):
        farm_client.make("CartPole-v1", box.address, acquire_timeout=0.2)
    order = []

    def take(count):
        with farm_client.make_vec("CartPole-v1", count, box.address, envs_per_worker=1):
            order.append(count)

    with ThreadPoolExecutor() as pool:
        for waiting, count in enumerate((2, 1), 1):
            pool.submit(take, count)
            wait_until(lambda: box.status()["waiting"] == waiting)  # noqa: B023
        first.close()
        assert box.status()["waiting"] == 2, "the small request jumped the queue"
        second.close()
    assert order == [2, 1]


def test_a_caller_that_leaves_gives_up_its_place_in_the_queue(serve):
    box = serve("--workers", 1)
    with farm_client.make("CartPole-v1", box.address), box.proxy() as proxy:
        proxy._pyroTimeout = 0.5
        with pytest.raises(Pyro5.errors.TimeoutError):
            proxy.acquire("CartPole-v1", acquire_timeout=1000)
        wait_until(lambda: box.status()["waiting"] == 0)


@pytest.mark.slow
def test_200_threads_never_share_an_env_or_get_anothers_reply(serve):
    box = serve("--workers", 3)
    start = threading.Barrier(200)

    def play(seed):
        local = gymnasium.make("CartPole-v1")
        expected = [local.reset(seed=seed)[0].tolist(), *(local.step(seed % 2)[0].tolist() for _ in range(5))]
        start.wait()
        if seed % 4:
            with farm_client.make("CartPole-v1", box.address) as env:
                seen = [env.reset(seed=seed), *(env.step(seed % 2) for _ in range(5))]
                lease = env.lease_id
        else:
            with box.proxy() as proxy:
                lease = proxy.acquire("CartPole-v1")
                seen = [proxy.reset(lease, seed=seed), *(proxy.step(lease, seed % 2) for _ in range(5))]
                proxy.release(lease)
        assert [np.asarray(result[0]).tolist() for result in seen] == expected
        return lease

    with ThreadPoolExecutor(200) as pool:
        assert len(set(pool.map(play, range(200)))) == 200
    assert (box.status()["leases"], len(box.status()["workers"])) == (0, 3)


def test_more_than_80_connections_work_at_once(box):
    proxies = [box.proxy() for _ in range(150)]
    assert [proxy.ping() for proxy in proxies * 2] == ["pong"] * 300


def test_a_released_id_is_lost_and_the_next_holder_is_untouched(serve):
    box = serve("--workers", 1)
    env = farm_client.make("CartPole-v1", box.address)
    env.reset()
    box.call("release", id=env.lease_id)
    with farm_client.make("CartPole-v1", box.address) as successor:

        def meddle(step):
            with pytest.raises(LeaseLost, match="released"):
                env.step(0)
            if step == 5:
                assert not box.call("release", id=env.lease_id)

        play_alike(successor, gymnasium.make("CartPole-v1"), 10, before_step=meddle)


@pytest.mark.slow
def test_1000_leases_leave_descriptors_threads_and_memory_flat(serve):
    box = serve("--workers", 1)

    def cycle(count):
        for _ in range(count):
            with farm_client.make("CartPole-v1", box.address) as env:
                env.reset()
                pid = box.pid_of(env)
        gc.collect()
        return [psutil.Process(), psutil.Process(box.daemon.pid), psutil.Process(pid)]

    processes = cycle(200)
    before = [(one.num_fds(), one.num_threads(), one.memory_info().rss) for one in processes]
    assert cycle(1000) == processes
    for process, (fds, threads, memory) in zip(processes, before, strict=True):
        wait_until(lambda: process.num_fds() <= fds and process.num_threads() <= threads)  # noqa: B023
        assert process.memory_info().rss < memory + (4 << 20)


def test_imported_packages_give_ids_and_wrappers_and_code_is_refused(box):
    with farm_client.make("Walk-v0", box.address, wrappers=[AddOne, "sims:AddOne"], length=4) as env:
        play_alike(env, AddOne(AddOne(Walk(length=4))), 10)
    with pytest.raises(NotAllowed, match="--allow-code"):
        farm_client.make(lambda: Walk(), box.address)


def test_code_from_another_python_is_refused_before_it_is_unpickled(address, monkeypatch):
    monkeypatch.setattr("farm_client.building.recipes.PYTHON", "3.2")
    with pytest.raises(NotAllowed, match=r"Python 3\.2 .*Use the same version.*py_modules"):
        farm_client.make(lambda: Walk(), address)


def test_a_listed_env_is_kept_warm_needs_no_name_and_is_the_only_one(serve, tmp_path):
    folder = tmp_path / "box0"
    folder.mkdir()
    (folder / "farm.py").write_text("raise SystemExit('the wrong farm')")
    (folder / "mine.py").write_text("import sims\ndef make(): return sims.Walk(length=4, marks='marks')")
    box = serve("--env", "Mine=mine:make", "--workers", 1)
    (warm,) = box.status()["workers"]
    with farm_client.make(address=box.address) as env:
        play_alike(env, Walk(length=4), 10)
        assert (folder / "marks").read_text().split() == [
            "building",
            str(warm["pid"]),
            "built",
            str(warm["pid"]),
        ]
    wait_until(lambda: (folder / "marks").read_text().count("built") == 2, what="the next to be built ahead")
    with pytest.raises(UnknownEnv, match="only Mine"):
        farm_client.make("CartPole-v1", box.address)


def test_reuse_keeps_the_env_object_and_still_demands_a_reset(reusing_box):
    factory = fresh(Walk)
    for total in (1, 2, 3):
        with farm_client.make(factory, reusing_box.address) as env:
            with pytest.raises(gymnasium.error.ResetNeeded):
                env.step(0)
            env.reset()
            assert env.step(0)[0][1] == total


def test_start_concurrency_limits_the_constructors_that_run_at_once(serve, tmp_path):
    marks = tmp_path / "marks"
    box = serve("--import", "sims", "--start-concurrency", 1, "--threads", 2)
    with farm_client.make_vec("Walk-v0", 3, box.address, marks=str(marks), start_pause=0.3) as envs:
        assert marks.read_text().split()[::2] == ["building", "built"] * 3
        assert (
            envs.call("variable", "OPENBLAS_NUM_THREADS")
            == envs.call("variable", "OMP_NUM_THREADS")
            == ("2",) * 3
        )


def test_workers_are_fresh_processes_with_their_own_slots_generators_and_one_blas_thread(box):
    with farm_client.make_vec("Walk-v0", 3, box.address) as envs:
        assert all(envs.call("has_own_import"))
        assert len(set(envs.call("global_draw"))) == len(set(envs.call("variable", "FARM_SLOT"))) == 3
        assert envs.call("blas_threads") == (1, 1, 1)
        assert envs.call("sum_in_children") == (10, 10, 10)


def test_sigterm_ends_an_envs_child_that_has_only_just_been_forked(box):
    with farm_client.make("Walk-v0", box.address) as env:
        for _ in range(20):
            assert env.call("terminate_a_new_child") == -signal.SIGTERM


def test_an_env_that_prints_megabytes_neither_blocks_nor_fills_the_disk(box):
    with farm_client.make("Walk-v0", box.address) as env:
        env.call("shout", 20)
        (worker,) = box.held()
        logs = list((box.state / "workers" / worker["name"]).glob("log*"))
        assert 0 < sum(log.stat().st_size for log in logs) <= 2 * LOG_BYTES


@pytest.mark.slow
def test_a_slots_old_process_is_gone_before_its_successor_starts(serve):
    box = serve("--import", "sims", "--workers", 1, "--recycle-resets", 1)
    name, pids = uuid.uuid4().hex, []
    for _ in range(2):
        with farm_client.make("OnItsSlot-v0", box.address, name=name) as env, pytest.warns(match="moved"):
            for _ in range(2):
                env.reset()
                assert not any(map(is_alive, pids))
                pids.append(env.call("pid"))


@pytest.mark.slow
def test_a_trainer_that_computes_for_long_keeps_its_env(serve):
    box = serve("--grace", 0, "--idle-timeout", 0.1, "--call-timeout", 1, "--orphan-timeout", 0.1)
    with farm_client.make("CartPole-v1", box.address) as env:
        env.reset()
        time.sleep(4)  # past every clock, and past the time that a new holder has to open its stream
        assert env.step(0)[1] == 1


def test_the_state_directory_may_lie_deeper_than_a_sockets_path_allows(serve, tmp_path):
    box = serve(folder=tmp_path / ("deep" * 30))
    with farm_client.make("CartPole-v1", box.address) as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 3)
    assert os.stat(box.state).st_mode & 0o777 == 0o700


def test_asking_for_spaces_or_stepping_takes_nothing_from_a_vector_env(shared_box):
    with (
        farm_client.make_vec("CartPole-v1", 2, shared_box.address, envs_per_worker=2) as envs,
        shared_box.proxy() as proxy,
    ):
        lease = envs._shards[0].lease.grant.lease
        for meddle in (proxy.spaces, proxy.reset):
            with pytest.raises(PermissionError, match="NotAllowed"):
                meddle(lease)
        envs.reset()


def test_a_reader_of_the_log_who_stalls_does_not_stall_the_daemon(serve, tmp_path):
    fifo = tmp_path / "box0" / "stderr"
    fifo.parent.mkdir()
    os.mkfifo(fifo)
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 8192)
    box = serve()
    for _ in range(40):
        farm_client.make("CartPole-v1", box.address).close()
    assert 0 < os.read(reader, 1 << 16).count(b"released") < 40
    os.close(reader)
