"""What an env keeps outside its process is never shared by copies, nor edited twice by a replay unseen."""

import contextlib
import os
import re
import sqlite3
import time
import warnings
from pathlib import Path

import pytest

import farm_client
import forking_sims
from farm_client import CannotSnapshot, SnapshotLost
from harness import assert_same, wait_until

slow = pytest.mark.slow


def cases(quick, *others):
    return [quick, *(pytest.param(one, marks=slow) for one in others)]


@pytest.fixture
def shop():
    with forking_sims.Shop() as server:
        yield server
        server.shutdown()


@pytest.fixture
def make(address, tmp_path, request):
    """A counter that has been reset, with its total in `tmp_path / "total"` or at the shop."""
    with contextlib.ExitStack() as stack:

        def make(kind, **kwargs):
            if kind in ("AtServer", "StaysConnected"):
                kwargs["place"] = request.getfixturevalue("shop").port
            elif kind in ("InFolderOfSlot", "InShell", "InWorkspace"):
                kwargs.setdefault("place", str(tmp_path))
            elif kind not in ("InTemporaryFolder", "AtOwnServer"):
                kwargs["place"] = str(tmp_path / "total")
            env = stack.enter_context(farm_client.make(f"forking_sims:{kind}-v0", address, **kwargs))
            env.reset(seed=0)
            return env

        yield make


def rewards(env, *actions):
    return [env.step(action)[1] for action in actions]


def test_an_env_with_a_tempfile_folder_elsewhere_is_refused_with_its_path_and_the_remedy(make, tmp_path):
    env = make("InTemporaryFolder", parent=str(tmp_path))
    with pytest.raises(CannotSnapshot, match=rf"folder {tmp_path}/.*farm_forkable.*on_crash='replay'"):
        env.fork(2)
    assert rewards(env, 1) == [1]


@pytest.mark.parametrize("kind", cases("InFolderOfSlot", "AtOwnServer"))
def test_an_env_whose_outside_state_is_its_own_is_copied_by_its_history(make, kind):
    env = make(kind, on_crash="replay")
    assert rewards(env, 1) == [1]
    snapshot, twins = env.snapshot(), env.fork(2)
    assert [rewards(one, action) for one, action in zip(twins, (5, 1), strict=True)] == [[6], [2]]
    for twin in twins:
        twin.close()
    assert rewards(env, 2) == [3]
    env.restore(snapshot)
    assert rewards(env, 3) == [4]


@pytest.mark.parametrize("kind", cases("InFile", "Appends", "InDatabase", "InMap", "AtServer"))
@pytest.mark.parametrize("on_crash", cases("replay", "raise"))
def test_an_env_with_state_at_a_fixed_place_is_refused_and_unharmed(make, kind, on_crash):
    env = make(kind, on_crash=on_crash)
    assert rewards(env, 1, 2) == [1, 3]
    for copy in (env.fork, env.snapshot):
        with pytest.raises(CannotSnapshot, match=r"(/total|127.0.0.1:\d+) and a copy would too.*in memory"):
            copy()
    assert rewards(env, 4) == [7]


@slow
def test_an_env_that_starts_programs_is_not_forked_unless_its_author_allows_it(make):
    env = make("RunsProgram")
    rewards(env, 1)
    with pytest.raises(CannotSnapshot, match=r"starts a program \(echo\)"):
        env.fork()
    env.set_wrapper_attr("farm_forkable", True)
    with env.fork()[0] as twin:
        assert rewards(twin, 2) == rewards(env, 2) == [2]


@pytest.mark.parametrize("how", cases("cwd", "named", "held"))
def test_an_env_whose_programs_run_in_a_fixed_folder_is_refused_and_unharmed(make, tmp_path, how):
    env = make("InShell", how=how, on_crash="replay")
    assert rewards(env, 1) == [1]
    with pytest.raises(CannotSnapshot, match=rf"runs .*{tmp_path.name}.*a copy would too.*farm_replayable"):
        env.fork()
    assert rewards(env, 2) == [3]


@slow
def test_the_farms_own_folder_is_fixed_though_its_name_has_the_slots_number(serve, tmp_path):
    box = serve("--import", "forking_sims", "--workers", 1, folder=tmp_path / "run0")
    kwargs = {"how": "named", "place": str(tmp_path), "on_crash": "replay"}
    with farm_client.make("InShell-v0", box.address, acquire_timeout=0.5, **kwargs) as env:
        env.reset(seed=0)
        with pytest.raises(CannotSnapshot, match="a copy would too"):
            env.fork()


@slow
@pytest.mark.parametrize("how", ["cwd", "named", "held"])
def test_an_env_whose_programs_run_in_its_temporary_folder_is_copied(make, how):
    env = make("InShell", how=how, place=None, on_crash="replay")
    rewards(env, 1)
    with env.fork()[0] as twin:
        assert rewards(twin, 5) + rewards(env, 2) == [6, 3]


@slow
def test_a_copy_by_history_cannot_be_the_first_to_run_a_program_in_a_fixed_folder(make, tmp_path):
    (tmp_path / "total").write_text("0")
    env = make("InShell", how="cwd", lazy=True, on_crash="replay")
    env.apply(lambda env: os.pipe())
    with env.fork()[0] as twin, pytest.raises(CannotSnapshot, match="must not write where its original"):
        twin.step(5)
    assert rewards(env, 1) == [1]


@pytest.mark.parametrize("how", cases("text", "file", "folder", "mode", "log", "attached"))
def test_under_replay_each_copy_has_its_own_workspace_from_the_reset_on(make, how):
    env = make("InWorkspace", how=how, on_crash="replay")
    snapshot = env.snapshot()
    with env.fork()[0] as twin:
        assert rewards(twin, 9, 1) + rewards(env, 8, 9) == [0, 10, 0, 0]
    env.restore(snapshot)
    assert rewards(env, 8, 2) == [0, 2]


@pytest.mark.parametrize("how", cases("folder", "moved", "mode", "attached"))
def test_new_folders_modes_and_attached_databases_are_outside_state(make, how):
    env = make("InWorkspace", how=how)
    snapshot = env.snapshot()
    with env.fork()[0] as twin, pytest.raises(CannotSnapshot, match=r"is a fork.*on_crash='replay'"):
        twin.step(5)
    assert rewards(env, 1) == [1]
    with pytest.raises(SnapshotLost, match="which no snapshot holds"):
        env.restore(snapshot)
    with pytest.raises(CannotSnapshot, match="which a fork would share"):
        env.fork()


@slow
@pytest.mark.parametrize("how", ["file", "folder"])
def test_a_restored_env_never_lists_what_the_abandoned_branch_has_made(make, how):
    env = make("InWorkspace", how=how)
    snapshot = env.snapshot()
    env.step(9)
    env.restore(snapshot)
    with pytest.raises(CannotSnapshot, match=r"lists /.*has changed it"):
        env.step(8)


@slow
def test_a_refusal_names_no_remedy_that_is_in_use(make, shared_box):
    def has_automatic_snapshot():
        return any(env.lease_id[:8] in name for name in os.listdir(shared_box.state / "snapshots"))

    env = make("InWorkspace", how="text", on_crash="replay", journal_bytes=40_000)
    wait_until(lambda: rewards(env, *[0] * 10) and has_automatic_snapshot())  # so there is no history to copy
    with env.fork()[0] as twin, pytest.raises(CannotSnapshot, match="in memory") as refusal:
        twin.step(1)
    assert not re.search("on_crash", refusal.value.args[0])


@slow
def test_the_authors_word_also_covers_threads_and_sockets(make):
    env = make("AtOwnServer", word="farm_forkable")
    with env.fork()[0] as twin:
        assert rewards(twin, 2) + rewards(env, 3) == [2, 5]  # as its author wants, they share the server


@slow
def test_an_env_that_says_its_sessions_are_apart_is_rebuilt_despite_its_server(make):
    env = make("AtServer", on_crash="replay", word="farm_replayable")
    rewards(env, 2)
    with env.fork()[0] as twin:
        assert rewards(twin, 1) == [3]


@pytest.mark.parametrize("kind", cases("InFile", "WritesFirst", "Appends", "InDatabase", "AtServer"))
@pytest.mark.parametrize("swallows", cases(False, True))
def test_a_fork_cannot_edit_state_that_nothing_had_touched_when_it_was_made(make, tmp_path, kind, swallows):
    if kind != "InDatabase":
        (tmp_path / "total").write_text("0\n")
    env = make(kind, lazy=True, swallows=swallows)
    with env.fork()[0] as twin, pytest.raises(CannotSnapshot, match=r"is a fork.*farm_forkable"):
        twin.step(5)
    assert rewards(env, 1) == [1]


@slow
def test_a_fork_takes_back_what_it_wrote_before_it_showed_that_to_be_state(make, tmp_path):
    with make("WritesFirst").fork()[0] as twin, pytest.raises(CannotSnapshot, match="reads back"):
        twin.step(5)
    assert (tmp_path / "total").read_text() == "0"


@slow
def test_no_env_reads_what_another_of_its_forks_has_overwritten(make, tmp_path):
    env = make("InFile")
    with env.fork()[0] as twin:
        twin.call("clear")
    with pytest.raises(CannotSnapshot, match=r"another env that was forked.*has changed it"):
        env.step(1)


@slow
@pytest.mark.parametrize("kind", ["InFile", "AtServer"])
def test_a_snapshot_is_given_up_when_its_env_first_edits_outside_state(make, kind):
    env = make(kind, lazy=kind == "AtServer")
    snapshot = env.snapshot()
    assert rewards(env, 1) == [1]
    with pytest.raises(SnapshotLost, match="which no snapshot holds"):
        env.restore(snapshot)
    assert rewards(env, 1) == [2]


@slow
def test_a_copy_by_history_cannot_reach_a_server_that_its_original_had_not_used_yet(make, shop):
    env = make("AtServer", lazy=True, on_crash="replay")
    env.apply(lambda env: os.pipe())
    with env.fork()[0] as twin, pytest.raises(CannotSnapshot, match="must not write where its original"):
        twin.step(5)
    assert shop.total == 0


@slow
@pytest.mark.parametrize("kind", ["InFile", "Appends", "InDatabase", "InMap"])
def test_a_replay_takes_no_snapshot_of_such_an_env_and_is_exact_if_it_clears_its_state(
    make, shared_box, kind
):
    env = make(kind, on_crash="replay", journal_bytes=40_000)
    assert rewards(env, *[1] * 60)[-1] == 60
    assert not [name for name in os.listdir(shared_box.state / "snapshots") if env.lease_id[:8] in name]
    shared_box.kill_worker(env)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert env.step(1)[1:4] == (61, False, False)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("InShell", {"how": "cwd"}),
        *(
            pytest.param(*one, marks=slow)
            for one in [
                ("InShell", {"how": "named"}),
                ("AtServer", {}),
                ("InHeldFile", {}),
            ]
        ),
    ],
)
def test_a_replay_repeats_no_step_that_acts_unseen_at_a_fixed_place(
    make, shared_box, tmp_path, kind, arguments
):
    (tmp_path / "total").write_text("0")
    env = make(kind, on_crash="replay", lazy=True, blind=True, **arguments)
    rewards(env, 1, 2)
    shared_box.kill_worker(env)
    with pytest.warns(UserWarning, match=r"could not be replayed.*a second time.*farm_replayable"):
        assert env.step(4)[3]
    env.reset()
    assert env.call("add", 1) == 4


@slow
@pytest.mark.parametrize(("kind", "arguments"), [("AtServer", {}), ("InShell", {"how": "cwd"})])
def test_an_env_that_says_that_a_repeat_is_harmless_is_replayed(make, shared_box, tmp_path, kind, arguments):
    (tmp_path / "total").write_text("0")
    env = make(kind, on_crash="replay", word="farm_replayable", lazy=True, blind=True, **arguments)
    rewards(env, 1, 2)
    shared_box.kill_worker(env)
    assert not env.step(4)[3]
    assert env.call("add", 1) == 11  # 1 and 2 twice


@slow
@pytest.mark.filterwarnings("error", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("kind", "arguments"), [("AtServer", {}), ("InShell", {"how": "cwd"})])
def test_a_replay_repeats_the_steps_where_the_reset_acts_too(make, shared_box, kind, arguments):
    env = make(kind, on_crash="replay", **arguments)
    rewards(env, 1, 2)
    shared_box.kill_worker(env)
    assert env.step(4)[1:4] == (7, False, False)


@slow
@pytest.mark.filterwarnings("error", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_replay_repeats_a_program_that_names_no_place(make, shared_box):
    env = make("RunsProgram", on_crash="replay")
    rewards(env, 1, 2)
    shared_box.kill_worker(env)
    assert env.step(4)[1:4] == (4, False, False)


@slow
@pytest.mark.parametrize(("kind", "arguments"), [("StaysConnected", {}), ("InShell", {"how": "held"})])
def test_a_replay_says_that_it_has_used_a_held_connection_again(make, shared_box, kind, arguments):
    env = make(kind, on_crash="replay", **arguments)
    rewards(env, 1, 2)
    shared_box.kill_worker(env)
    with pytest.warns(UserWarning, match="a replay has repeated its steps there"):
        assert env.step(4)[1:4] == (7, False, False)


@pytest.mark.parametrize("on_crash", cases("raise", "replay"))
def test_an_env_whose_native_code_writes_to_a_file_that_it_names_is_refused(make, tmp_path, on_crash):
    env, built = make("InNativeFile", on_crash=on_crash), time.time()
    wait_until(
        lambda: rewards(env, 1) and (tmp_path / "total").stat().st_mtime > built
    )  # that time is coarse
    total = rewards(env, 1)[0]
    with pytest.raises(CannotSnapshot, match="/total through native code"):
        env.fork()
    assert rewards(env, 1) == [total + 1]


@slow
def test_a_program_in_the_temporary_folder_that_writes_elsewhere_is_outside_state(make, tmp_path):
    env, beyond = make("InShell", how="cwd", place=None), tmp_path / "beyond"
    with env.fork()[0] as twin, pytest.raises(CannotSnapshot, match="is a fork"):
        twin.call("run", f"echo 1 >> {beyond}")
    assert not beyond.exists()
    env.call("run", f"sleep 0.02; cp total {beyond}")  # a file's time is coarse
    with pytest.raises(CannotSnapshot, match="/beyond through native code or a program"):
        env.fork()


@pytest.mark.parametrize("how", cases("exists", "size"))
def test_no_env_learns_from_stat_what_another_of_its_forks_has_written(make, how):
    env = make("InMarks", how=how)
    with env.fork()[0] as twin:
        assert rewards(twin, 2) == [2]
    with pytest.raises(CannotSnapshot, match=r"looks at /.*forked from the same state has changed it"):
        env.step(1)


@slow
@pytest.mark.parametrize("kind", ["InFile", "Appends", "InDatabase", "AtServer"])
def test_a_replay_ends_the_episode_rather_than_repeat_an_edit(make, shared_box, tmp_path, kind):
    if kind != "InDatabase":
        (tmp_path / "total").write_text("0\n")
    env = make(kind, on_crash="replay", lazy=True, blind=True)
    rewards(env, 1, 2)
    shared_box.kill_worker(env)
    with pytest.warns(UserWarning, match=r"could not be replayed.*a second time"):
        assert env.step(4)[3]
    env.reset()
    assert env.call("add", 1) == 4


@slow
def test_automatic_snapshots_are_given_up_when_the_env_first_edits_outside_state(make, shared_box):
    def taken():
        return [name for name in os.listdir(shared_box.state / "snapshots") if env.lease_id[:8] in name]

    env = make("InFile", on_crash="replay", journal_bytes=40_000)
    wait_until(lambda: rewards(env, *[0] * 10) and taken())
    rewards(env, 1)
    assert not taken()


@pytest.mark.parametrize(
    "what",
    cases(
        *("appends_to_a_log", "holds_a_log", "saves_its_progress", "reads_data", "reads_a_database"),
        *("uses_scratch_files", "imports_a_module", "finds_a_library", "draws_with_matplotlib"),
        *("shows_progress", "uses_pandas", "has_had_a_foreign_thread", "has_a_timer"),
        *(
            "asks_for_its_log",
            "holds_a_native_log",
            "attaches_a_database",
            "logs_beside_its_levels",
            "logs_to_new_files",
        ),
    ),
)
def test_an_env_that_keeps_nothing_outside_is_forked_and_restored(address, tmp_path, what):
    (tmp_path / "data").write_text("data"), (tmp_path / "late.py").touch()
    with contextlib.closing(sqlite3.connect(tmp_path / "data.db")) as database, database:
        database.execute("create table data as select 1")
    with farm_client.make("forking_sims:Harmless-v0", address, what=what, place=str(tmp_path)) as env:
        env.reset(seed=0), env.step(0), env.step(0)
        snapshot = env.snapshot()
        with env.fork()[0] as twin:
            expected = env.step(1)
            assert_same(twin.step(1), expected)
            twin.fork()[0].close()
        env.step(1)
        env.restore(snapshot)
        assert_same(env.step(1), expected)


@slow
@pytest.mark.parametrize("name", ["CartPole-v1", "CarRacing-v3"])
def test_an_env_that_has_drawn_with_pygame_is_forked_and_its_copy_draws_and_closes(address, name):
    with farm_client.make(name, address, render_mode="rgb_array") as env, warnings.catch_warnings():
        env.reset(seed=0), env.render()
        warnings.simplefilter("error", UserWarning)
        action = env.action_space.sample()
        with env.fork()[0] as twin:
            assert_same((twin.step(action), twin.render()), (env.step(action), env.render()))


@slow
def test_each_copy_lists_a_folder_on_from_where_its_original_was(address, tmp_path):
    for number in range(3000):
        (tmp_path / f"level-{number}").touch()
    names = [entry.name for entry in os.scandir(tmp_path)]
    with farm_client.make(
        "forking_sims:Harmless-v0", address, what="lists_levels", place=str(tmp_path)
    ) as env:
        env.reset(), env.step(0)
        snapshot = env.snapshot()
        with env.fork()[0] as twin:
            for one in (twin, env, None, env):
                if one is None:
                    env.restore(snapshot)
                else:
                    assert [name for _ in range(29) for name in one.step(0)[4]["got"]] == names[100:]


def test_each_line_of_a_buffered_log_reaches_it_once(address, tmp_path):
    with farm_client.make(
        "forking_sims:Harmless-v0", address, what="holds_a_log", place=str(tmp_path)
    ) as env:
        env.reset()
        env.step_many([0] * 10)
        snapshot = env.snapshot()
        env.fork()[0].close()
        env.step_many([0] * 100)
        env.restore(snapshot)
        env.step_many([0] * 5)
    expected = sorted([*range(1, 111), *range(11, 16)])
    wait_until(lambda: sorted(map(int, Path(tmp_path, "held.log").read_text().split())) == expected)


def logged(folder):
    """The numbers in all logs there, those of earlier workers first."""
    paths = sorted(folder.glob("*.log*"), key=lambda path: path.suffix == ".log")
    return [int(word) for path in paths for word in path.read_text().split() if word != "step"]


@pytest.mark.parametrize("how", cases("reopened", "flushed", "buffered", "logging"))
@pytest.mark.parametrize("journal", cases({}, {"journal_bytes": 40_000}))
def test_a_replay_repeats_no_line_of_a_log_and_loses_none(address, shared_box, tmp_path, how, journal):
    arguments = {"how": how, "place": str(tmp_path), "on_crash": "replay", **journal}
    with farm_client.make("forking_sims:Logs-v0", address, **arguments) as env:
        env.reset(seed=0)
        for _ in range(2):
            rewards(env, *[0] * 70)
            shared_box.kill_worker(env, wait=True)
        rewards(env, 0)
    assert logged(tmp_path) == [*range(1, 142)]


@slow
def test_a_copy_by_history_repeats_no_line_of_a_log(address, tmp_path):
    arguments = {"how": "reopened", "place": str(tmp_path), "on_crash": "replay"}
    with farm_client.make("forking_sims:Logs-v0", address, **arguments) as env:
        env.reset(seed=0), env.apply(lambda env: os.pipe()), rewards(env, 0, 0, 0)
        with env.fork()[0] as twin:
            twin.step(0)
    assert logged(tmp_path) == [1, 2, 3, 4]


@slow
@pytest.mark.parametrize("how", ["flushed", "headed"])
def test_a_new_workers_constructor_erases_no_line_of_a_log(address, shared_box, tmp_path, how):
    arguments = {"how": how, "place": str(tmp_path), "on_crash": "truncate"}
    with farm_client.make("forking_sims:Logs-v0", address, **arguments) as env:
        env.reset(seed=0), rewards(env, 0, 0, 0)
        shared_box.kill_worker(env, wait=True)
        env.reset(), rewards(env, 0, 0)
    assert logged(tmp_path) == [1, 2, 3, 1, 2]
    assert (tmp_path / "sim.log").read_text().count("step") == 1
