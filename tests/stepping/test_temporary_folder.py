"""An env's temporary folder is copied with it, and goes with it."""

import contextlib
import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import farm
import farm_client
from farm_client import CannotSnapshot, FarmError
from harness import TOKEN, search, wait_until
from teams import farm_token

slow = pytest.mark.slow
LEDGER = "folder_sims:Ledger-v0"
WAYS = ["fixed_name", "cwd", "shell", "log", "nameless", "lock", "map", "wal"]
# Neither has any right beyond its own files, whoever runs the tests.
ORDINARY = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
_FORBID = 'for kind in mnt user; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
REFUSING = ["unshare", "--map-root-user", "sh", "-c", _FORBID, "sh"]


@pytest.fixture(scope="module", autouse=True)
def _namespaces():
    if not shutil.which("unshare") or subprocess.run([*ORDINARY, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")


@pytest.fixture(scope="module")
def ordinary(serve_module):
    return serve_module("--import", "folder_sims", "--workers", 12, prefix=ORDINARY)


@pytest.fixture(scope="module")
def refusing(serve_module):
    return serve_module("--import", "folder_sims", "--workers", 6, prefix=REFUSING)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def make(address, stack):
    def make(box=None, name="Ledger-v0", **kwargs):
        where = (name, box.address) if box else (f"folder_sims:{name}", address)
        env = stack.enter_context(farm_client.make(*where, **kwargs))
        env.reset(seed=0)
        return env

    return make


def rewards(env, *actions):
    return [env.step(action)[1] for action in actions]


def stored(box):
    """All that is in the farm's store of temporary folders."""
    store = box.state / "tmp"
    found = search(lambda: {*store.glob("*"), *store.glob("*/*")})
    return found - {store / "t", store / "kept", store / "trash"}


def automatic(box, env):
    return {path.name for path in (box.state / "snapshots").glob(f"r{env.lease_id[:8]}*")}


def check_copies(env, stack):
    assert rewards(env, 1) == [1]
    snapshot, twins = stack.enter_context(env.snapshot()), [*map(stack.enter_context, env.fork(2))]
    assert rewards(twins[0], 5) + rewards(twins[1], 1) + rewards(env, 2) == [6, 2, 3]
    twins[0].close()
    assert rewards(twins[1], 1) + rewards(env, 2) == [3, 5]
    env.restore(snapshot)
    assert rewards(env, 3) + rewards(twins[1], 1) == [4, 4]
    env.close()
    assert rewards(twins[1], 1) == [5]


@pytest.mark.parametrize("how", ["files", "sqlite", *(pytest.param(one, marks=slow) for one in WAYS)])
def test_forks_do_not_disturb_each_other_and_a_restore_rewinds_the_files(make, stack, how):
    check_copies(make(how=how), stack)


@slow
@pytest.mark.parametrize("how", ["shell", "wal"])
def test_an_ordinary_user_gets_the_same(make, stack, ordinary, how):
    check_copies(make(ordinary, how=how), stack)


@slow
def test_a_copy_has_no_more_rights_than_its_original(make, ordinary):
    with make(ordinary).fork()[0] as twin:
        assert twin.call("may_overwrite_a_read_only_file") is False


@slow
def test_copies_of_copies_outlive_their_ancestors_at_any_depth(make, ordinary):
    env = make(ordinary, how="sqlite")
    for depth in range(1, 35):  # user namespaces nest 32 deep
        assert rewards(env, 1) == [depth]
        with env as parent:
            (env,) = parent.fork()
    env.call("shell", "mkdir -p locked/up; chmod 500 locked/up locked; mv locked ..")
    env.close()
    wait_until(lambda: not stored(ordinary))


@slow
def test_a_copy_has_the_links_modes_and_times_of_its_original(make):
    env, listing = make(), "stat -c '%n %F %a %h %y %s' *; cat soft"
    env.call("shell", "echo 1 > a; ln a hard; ln -s a soft; chmod 741 a; mkfifo pipe; truncate -s 1G sparse")
    with env.fork()[0] as twin:
        assert twin.call("shell", listing) == env.call("shell", listing)
        assert twin.call("shell", "echo 2 > hard; cat soft") + env.call("shell", "cat soft") == "2\n1\n"


@slow
def test_a_link_that_leads_out_of_the_folder_is_outside_state(make, tmp_path):
    env = make()
    env.call("shell", f"ln -sf {tmp_path}/shared ledger")
    rewards(env, 1)
    with pytest.raises(CannotSnapshot, match=f"reads back {tmp_path}/shared"):
        env.fork()


def test_an_empty_folder_whose_path_the_env_knows_is_its_own_in_each_copy(make):
    env = make(name="Late-v0")
    with env.fork()[0] as twin:
        assert rewards(twin, 5) + rewards(env, 1) == [5, 1]


@slow
def test_packed_envs_are_copied_with_their_folder(address):
    with farm_client.make_vec(LEDGER, 4, address, envs_per_worker=2, how="sqlite") as envs:
        envs.reset(seed=0), envs.step([1, 2, 3, 4])
        with contextlib.closing(envs.fork()[0]) as twins:
            assert twins.step([5, 5, 5, 5])[1].tolist() == [6, 7, 8, 9]
        assert envs.step([1, 1, 1, 1])[1].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("how", ["files", *(pytest.param(one, marks=slow) for one in ("shell", "wal"))])
def test_a_replay_after_an_automatic_snapshot_applies_each_edit_once(make, shared_box, how):
    env, total = make(how=how, on_crash="replay", journal_bytes=10_000), 0
    for _ in range(2):
        before = automatic(shared_box, env)
        while not automatic(shared_box, env) - before:
            assert rewards(env, 1) == [total := total + 1]
            assert total < 1000
        assert rewards(env, 1, 1)[-1] == (total := total + 2)
        shared_box.kill_worker(env, wait=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert rewards(env, 1) == [total := total + 1]


def test_a_new_worker_starts_with_an_empty_folder_at_the_same_path(make, shared_box):
    env, other = make(how="fixed_name", on_crash="replay"), make(how="fixed_name")
    path, variable = env.call("where")
    assert path == variable != other.call("where")[0]
    assert rewards(env, 1, 2) + rewards(other, 1) == [1, 3, 1]
    shared_box.kill_worker(env, wait=True)
    assert rewards(env, 4) == [7]
    assert env.call("where") == (path, path)
    env.close()
    wait_until(lambda: not os.path.exists(path))


@slow
def test_a_recycled_env_starts_with_an_empty_folder(make, serve):
    box = serve("--import", "folder_sims", "--workers", 2, "--recycle-resets", 1)
    env = make(box, how="fixed_name")
    first = box.pid_of(env)
    rewards(env, 5)
    with pytest.warns(UserWarning, match="moved to a new worker"):
        wait_until(lambda: env.reset() and box.pid_of(env) != first)
    assert rewards(env, 1) == [1]
    wait_until(lambda: len(stored(box)) == 1)


@slow
def test_where_namespaces_are_refused_an_env_with_files_is_refused_with_that_reason(make, refusing):
    env = make(refusing)
    with pytest.raises(
        CannotSnapshot, match=r"temporary folder.*refuses mount namespaces.*on_crash='replay'"
    ):
        env.fork()
    assert rewards(env, 1) == [1]


@slow
@pytest.mark.parametrize("how", ["files", "shell", "sqlite"])
def test_where_namespaces_are_refused_it_is_copied_by_its_history(make, stack, refusing, how):
    check_copies(make(refusing, how=how, on_crash="replay"), stack)


@slow
def test_where_namespaces_are_refused_each_copy_still_has_its_own_files_fetched(serve, tmp_path):
    box = serve("--preload", "helper_sims", "--workers", 4, prefix=REFUSING)
    with farm_client.make("HelpedScribe-v0", box.address, fetch_to=tmp_path, on_crash="replay") as env:
        env.reset()
        env.step(0)
        with env.fork()[0] as twin:
            twin.step(0)
    logs = [(tmp_path / name / "sim.log").read_text() for name in ("0", f"0-{twin.lease_id[:8]}")]
    assert logs == ["1\n", "1\n2\n"]


@slow
def test_where_namespaces_are_refused_a_fork_never_writes_to_its_originals_empty_folder(make, refusing):
    env = make(refusing, "Late-v0")
    with env.fork()[0] as twin:
        assert twin.call("where") != env.call("where")
        with pytest.raises(CannotSnapshot, match=r"is a fork.*mount namespaces"):
            twin.step(5)
    assert rewards(env, 1) == [1]


@slow
def test_folders_go_after_a_kill_of_trainer_or_daemon_and_at_a_stop(make, serve):
    box = serve("--import", "folder_sims", "--workers", 4, "--grace", 1)
    store, env = (box.state / "tmp").resolve(), make(box)
    rewards(env, 1)
    program = "import farm_client, os, sys; env = farm_client.make('Ledger-v0', sys.argv[1]); "
    program += "kept = env.snapshot(), env.fork(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program, box.address]).returncode == -9
    own = {box.state / "tmp" / "t" / env.lease_id[:8]}
    wait_until(lambda: stored(box) == own, 30)

    snapshot, twin = env.snapshot(keep=600), env.fork()[0]
    pid = box.pid_of(twin)
    box.kill(), os.kill(pid, 9), box.start()
    assert rewards(env, 2) == [3]
    twin.close(), env.close()
    with farm_client.resume(snapshot) as resumed:
        assert rewards(resumed, 1) == [2]
    snapshot.close()
    wait_until(lambda: not stored(box))
    make(box).snapshot(keep=600)
    box.stop()
    assert not store.exists()


def die_before_linking(env):
    Path.symlink_to = lambda *_: os.kill(os.getpid(), 9)


@slow
def test_the_folder_of_a_worker_that_dies_as_it_makes_it_goes_too(serve, make, stack):
    box = serve("--import", "folder_sims", "--workers", 3, "--allow-code")
    env, doomed = make(box), make(box)
    rewards(env, 1)
    snapshot, twin = env.snapshot(), stack.enter_context(env.fork()[0])
    doomed.apply(die_before_linking)
    with pytest.raises(farm_client.EnvCrashed):
        doomed.snapshot()
    doomed.close()
    (box.state / "tmp" / "t" / "0123abcd").mkdir()  # as one that dies as it begins to build
    wait_until(lambda: not [path for path in stored(box) if path.name == "0123abcd"], 60)
    wait_until(lambda: not [path for path in stored(box) if doomed.lease_id[:8] in path.name], 60)
    assert rewards(twin, 5) + rewards(env, 2) == [6, 3]
    env.restore(snapshot)
    assert rewards(env, 3) == [4]


@slow
def test_a_reused_worker_keeps_a_folder_only_with_its_env(serve):
    box = serve("--import", "folder_sims", "--workers", 1, "--reuse")
    for expected in (1, 2):
        with farm_client.make("Ledger-v0", box.address) as env:
            env.reset()
            assert rewards(env, 1) == [expected]


@slow
def test_the_next_lease_of_a_worker_finds_no_file_of_the_last(serve):
    box, paths = serve("--workers", 1), []
    for _ in range(2):
        with farm_client.make("CartPole-v1", box.address) as env:
            paths += box.state.glob(f"tmp/t/{env.lease_id[:8]}")
            assert not os.listdir(paths[-1])
            (paths[-1] / "left").touch()
    wait_until(lambda: not stored(box))
    assert len(set(paths)) == 2


@slow
def test_a_copy_sees_no_other_tokens_folder(make, serve):
    box = serve("--import", "folder_sims", "--workers", 3)
    token = farm_token(box.state, "add", "other").stdout.strip()
    with farm_client.make("Ledger-v0", box.address.replace(TOKEN, token)) as theirs:
        env = make(box)
        with env.fork()[0] as twin:
            assert twin.call("shell", "ls $TMPDIR/..").split() == [env.lease_id[:8]] != [theirs.lease_id[:8]]


@slow
def test_a_full_disk_gives_a_clear_error_and_loses_nothing(make, serve, tmp_path):
    (small := tmp_path / "small").mkdir()
    mount = f'mount -t tmpfs -o size=9m tmpfs {small} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    box = serve("--import", "folder_sims", "--workers", 5, prefix=prefix, environment={"TMPDIR": str(small)})
    env = make(box, ballast=2 << 20)
    rewards(env, 1)
    snapshot = env.snapshot()
    with pytest.raises(CannotSnapshot, match=r"No space left on device.*TMPDIR"):
        env.fork(3)
    assert rewards(env, 2) == [3]
    fill = "head -c 3500000 /dev/zero > more"
    wait_until(lambda: not env.call("shell", fill))  # the failed fork's snapshot is being removed
    for attempt in (env.snapshot, lambda: env.restore(snapshot)):
        with pytest.raises(CannotSnapshot, match=r"No space left on device.*TMPDIR"):
            attempt()
    assert rewards(env, 2) == [5]
    env.call("shell", "rm more")
    env.restore(snapshot)
    assert rewards(env, 1) == [2]


@slow
def test_a_copy_that_cannot_get_its_folder_says_why_and_harms_no_other(make, ordinary):
    env = make(ordinary, how="log")
    rewards(env, 1), env.call("shell", "chmod 400 ledger")  # which it has open for writing
    with pytest.raises(FarmError, match=r"temporary folder could not be copied.*Permission denied"):
        env.fork()
    assert rewards(env, 2) == [3]


@slow
def test_a_large_folder_puts_off_automatic_snapshots(make, shared_box):
    """A quarter of call_timeout makes one due. That of the large folder is due only after minutes."""
    small, large = (make(how="shell", on_crash="replay", call_timeout=8) for _ in range(2))
    for first in range(0, 20_000, 5000):
        large.call("shell", f"mkdir {first}; cd {first}; seq 5000 | xargs touch")
    for _ in range(3):
        with ThreadPoolExecutor() as threads:
            [*threads.map(lambda env: env.call("shell", "sleep 0.8"), (small, large))]
    rewards(small, 1), rewards(large, 1)
    assert automatic(shared_box, small) and not automatic(shared_box, large)


@slow
def test_a_local_farm_copies_the_folder_and_leaves_nothing():
    with farm.local(4) as local, contextlib.ExitStack() as envs:
        env = envs.enter_context(farm_client.make(LEDGER, local.address))
        path = Path(env.call("where")[0])
        env.reset()
        check_copies(env, envs)
    assert not path.parents[1].exists()
