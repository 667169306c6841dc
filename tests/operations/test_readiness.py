"""`farm ping --ready` and /readyz, and recycles while the farm is not ready."""

import contextlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import psutil
import pytest

import farm_client
from farm_client import EnvCrashed
from harness import Relay, play_alike, run_farm, sync, wait_until
from namespaces import isolated

pytestmark = pytest.mark.slow

MODULE = """
import os, sims
with open("imports", "a") as file:
    file.write(".")
if os.path.exists("broken"):
    raise RuntimeError("the password is swordfish")
"""
SLOW_MODULE = """
import contextlib, os, time
with contextlib.suppress(FileNotFoundError):
    os.remove("slow")
    time.sleep(5)
"""


def start(serve, folder, *flags):
    (folder / "fragile.py").write_text(MODULE)
    return serve("--import", "fragile", "--http", 0, *flags, folder=folder)


@pytest.fixture(scope="module")
def box(serve_module, tmp_path_factory):
    return start(serve_module, tmp_path_factory.mktemp("ready"), "--workers", 2)


def await_unready(box):
    text = wait_until(lambda: (answer := box.get("/readyz", None))[0] == 503 and answer[1].decode())
    assert box.get("/healthz", None)[0] == 200 and str(box.folder) not in text
    return text


def await_ready(box):
    wait_until(lambda: box.get("/readyz", None)[0] == 200)


@contextlib.contextmanager
def broken_import(box):
    (box.folder / "broken").touch()
    try:
        yield "exited with code 1"
    finally:
        (box.folder / "broken").unlink()


@contextlib.contextmanager
def no_state_directory(box):
    away = box.state.rename(box.folder / "away")
    try:
        yield "state directory is gone"
    finally:
        away.rename(box.state)


@contextlib.contextmanager
def few_descriptors(box):
    """Enough for a call and for a file, but not for a worker."""
    daemon = psutil.Process(box.daemon.pid)
    usual = daemon.rlimit(psutil.RLIMIT_NOFILE)
    taken = {int(path.name) for path in box.folder.joinpath(f"/proc/{daemon.pid}/fd").iterdir()}
    daemon.rlimit(psutil.RLIMIT_NOFILE, (sorted(set(range(len(taken) + 4)) - taken)[3], usual[1]))
    try:
        yield "Too many open files"
    finally:
        daemon.rlimit(psutil.RLIMIT_NOFILE, usual)


@pytest.mark.parametrize("fault", [broken_import, no_state_directory])
def test_a_fault_shows_and_passes_with_no_client_asking_for_a_worker(box, fault):
    await_ready(box)
    with fault(box) as reason:
        text = await_unready(box)
        assert reason in text and "swordfish" not in text
        result = run_farm("ping", "--ready", box.address)
        assert result.returncode == 1 and reason in result.stderr
        assert box.call("ping") == "pong"
    await_ready(box)
    if fault is broken_import:
        assert "swordfish" in box.log and "info can start workers" in box.log
    farm_client.make("CartPole-v1", box.address).close()


def test_a_full_farm_and_one_whose_client_has_a_broken_env_are_ready(box, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    with pytest.raises(EnvCrashed):
        farm_client.make("Faulty-v0", box.address, stage="build", fault="segfault", fuse=str(fuse))
    assert box.get("/readyz", None)[0] == 200
    with farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=1):
        result = run_farm("ping", "--ready", box.address)
        assert result.returncode == 0 and "is ready" in result.stdout


def test_a_flood_of_probes_shares_a_few_trials(box):
    before = len((box.folder / "imports").read_text())
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: box.get("/readyz", None)[0], range(200))) == {200}
    assert len((box.folder / "imports").read_text()) - before < 20


@pytest.mark.parametrize("count", [1, 2], ids=["one env", "packed"])
@pytest.mark.parametrize("fault", [broken_import, no_state_directory, few_descriptors])
def test_a_recycle_that_can_start_no_successor_is_put_off(box, fault, count):
    if count == 1:
        env, local = farm_client.make("CartPole-v1", box.address), gymnasium.make("CartPole-v1")
    else:
        env = farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=2)
        local = sync("CartPole-v1", 2)
    with env:
        await_ready(box)  # which must not vouch for the successor
        (worker,) = box.held()
        lease = worker["lease"]
        box.call(
            "recycle", id=re.search(r"[0-9a-f]{40}", (box.state / f"leases/{lease}.json").read_text())[0]
        )
        with fault(box):
            play_alike(env, local, 60)
        assert [one["pid"] for one in box.held()] == [worker["pid"]]

        def has_moved():
            play_alike(env, local, 30)
            return worker["pid"] not in [one["pid"] for one in box.held()]

        wait_until(has_moved)


def test_a_holder_that_waits_for_the_trial_of_a_successor_keeps_its_lease(serve, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_MODULE)
    box = serve("--import", "slow", "--grace", 3, folder=tmp_path)
    with Relay(box.address) as relay, farm_client.make("CartPole-v1", relay.address) as env:
        which = {"id": env.lease_id, "worker": box.held()[0]["name"]}
        (mark := tmp_path / "slow").touch()
        with ThreadPoolExecutor() as threads:
            move = threads.submit(box.call, "replace", **which, timeout=20, reason="move")
            wait_until(lambda: not mark.exists())
            relay.refuses = True
            relay.cut()
            move.result()
        relay.refuses = False
        assert "lapsed" not in box.log.partition(" replacing ")[0]


@isolated
def test_a_full_disk_shows_until_there_is_room(serve, tmp_path):
    (state := tmp_path / "state").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", state], check=True)
    box = start(serve, tmp_path)
    with contextlib.suppress(OSError):
        (state / "filler").write_bytes(bytes(2 << 20))
    assert "No space left" in await_unready(box)
    (state / "filler").unlink()
    await_ready(box)
