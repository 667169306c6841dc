"""A lease's state machine under random faults, against a model farm. No process is started."""

import contextlib
import copy
import random
import re

import numpy as np
import pytest

from farm_client import EnvCrashed, FarmError, FarmUnavailable, LeaseLost, SnapshotLost
from farm_client.core import recovery, starting, workers
from farm_client.core.bringing_up import bring_up
from farm_client.core.calls import Call
from farm_client.core.fleet import Fleet, Listing
from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.core.states import TRANSITIONS, Event, State
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Build, Notes, Op
from farm_client.protocol.replies import encode_actions, encode_reply
from farm_client.protocol.values import encode
from harness import ROOT
from interrupts import interrupt, run_with
from model_farm import RECIPE, ModelFarm

CUTS = ["lose the request", "lose the reply", "stay silent"]
DEATHS = ["die", "die before replying"]
HARMLESS = [*CUTS[:2], "interrupt", "daemon down"]
UNKNOWN = {"exact": False, "snapshots_every": 7}  # a user's own simulator


class Run:
    """One lease, a driver for it in miniature, and the faults that it meets."""

    def __init__(self, seed, on_crash, size=3, faults=(), deaths_per_call=0, farm=None, **options):
        self.random, self.faults, self.deaths_left = random.Random(seed), [], 0
        self.farm, self.deaths_per_call = ModelFarm(self.fault, **farm or {}), deaths_per_call
        build = Build([RECIPE] * size, track=on_crash == "replay")
        self.lease = self.new_lease(None, build, Options(on_crash=on_crash, **options))
        self.run(starting.build(self.lease))
        self.faults, self.transferring = faults, False

    def fault(self, moment):
        if not self.faults or self.random.random() > 0.1:
            return None
        if moment == "control":
            return "daemon down" in self.faults
        fault = self.random.choice(self.faults)
        self.deaths_left -= fault in DEATHS
        return None if fault in DEATHS and self.deaths_left < 0 else fault

    def run(self, procedure):
        self.farm.run(procedure)

    def new_lease(self, snapshot, build, options):
        fleet = Fleet(Listing(self.farm))
        return Lease(fleet, (fleet.listing.only, self.farm.grant(snapshot)), build, options, 0)

    def step(self, actions):
        if "recycle" in self.faults and self.random.random() < 0.2:
            self.farm.held[self.lease.grant.worker].due = True
        if "lose snapshots" in self.faults and self.random.random() < 0.2:
            self.farm.end_replay_snapshots()
        return self.finish(
            Call(self.lease, Op.STEP_BATCH, encode_actions(np.array(actions)), persistent=True)
        )

    def snapshot(self):
        (saved,) = self.finish(Call(self.lease, Op.SNAPSHOT, encode((None,)), persistent=True)).results
        return saved

    def restore(self, saved):
        """Its errors."""
        return self.finish(Call.restore(self.lease, saved)).errors

    def resume(self, saved):
        """Closes the lease, and goes on with a new one."""
        faults, self.faults, old = self.faults, (), self.lease
        self.run(workers.close(old))
        self.lease = self.new_lease(saved.workers[0][0] if saved.workers else None, old.build, old.options)
        self.deaths_left = self.deaths_per_call
        self.faults = [fault for fault in faults if fault != "daemon down"]  # `resume` would just raise
        self.run(bring_up(self.lease, saved))
        self.faults = faults

    def finish(self, call):
        """The finished call. The lease is driven as a driver must: `check` follows each interrupt."""
        lease, self.deaths_left = self.lease, self.deaths_per_call
        for _ in range(1000):
            if "interrupt" in self.faults and self.random.random() < 0.5:
                run_with(interrupt, self.random.randrange(80), lambda: self.turn(call), "core/")
            else:
                self.turn(call)
            self.review()
            if call.done:
                return call
            if lease.needs_procedure and lease.calls:
                with contextlib.suppress(FarmUnavailable):
                    self.run(recovery.recover(lease, lease.calls[0]))
            self.farm.now += 3
        raise AssertionError("the call never finished")

    def review(self):
        if self.transferring:
            self.lease.disconnect()
        self.transferring = False
        self.lease.check(self.farm.now)

    def turn(self, call):
        lease, now = self.lease, self.farm.now
        self.review()
        lease.submit(call)
        self.transferring = True
        unsent = dict(lease.outgoing(now)) if lease.calls and lease.state is State.LIVE else {}
        for stream in lease.streams if lease.state is State.LIVE else ():
            try:
                if stream in unsent:
                    stream.connection.send(unsent[stream])
                if frame := stream.connection.read():
                    lease.receive(stream, frame, now)
            except OSError:
                stream.disconnect()
            except FarmError as error:
                lease.reject(error)
        self.transferring = False


def rows_of(call, size):
    """Each env's observation and flags."""
    assert not call.errors
    rows = []
    for observations, indices, _, flags, _ in call.results:
        rows += zip(range(size) if indices is None else indices, observations, *flags, strict=True)
    assert sorted(row[0] for row in rows) == list(range(size))
    return [row[1:] for row in sorted(rows)]


def play_alike(run, steps=60, going_back=False):
    twins, earlier = run.farm.new_envs(run.lease.size), []
    for _ in range(steps):
        if going_back and run.random.random() < 0.3:
            twins = branch(run, twins, earlier)
        actions = [run.random.randrange(256) for _ in twins]
        pairs = zip(twins, actions, strict=True)
        expected = [(*(twin.reset() if twin.ended else twin.step(action)), False) for twin, action in pairs]
        assert rows_of(run.step(actions), len(twins)) == expected
    run.faults = ()
    run.run(workers.close(run.lease))
    assert run.lease.state is State.CLOSED and not run.farm.held


def branch(run, twins, earlier):
    """Takes a snapshot, or goes back to one. Returns twins in the state that the envs must then be in."""
    if not earlier or run.random.random() < 0.3:
        earlier.append((run.snapshot(), copy.deepcopy(twins)))
        return twins
    saved, then = run.random.choice(earlier)
    if run.random.random() < 0.3:
        run.resume(saved)
        return copy.deepcopy(then)
    gone = False
    while errors := run.restore(saved):
        assert isinstance(errors[0], FarmUnavailable)
        gone |= "earlier state is gone" in str(errors[0])
        if not gone and run.random.random() < 0.5:
            return twins
    return copy.deepcopy(then)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
def test_cuts_moves_and_interrupts_change_nothing(on_crash, size):
    for seed in range(10):
        play_alike(Run(seed, on_crash, size, [*HARMLESS, "recycle"]), going_back=seed % 2)


@pytest.mark.parametrize("size", [1, 3])
def test_replay_hides_crashes_too_and_every_transition_is_taken(size, monkeypatch):
    taken, fire = set(), Lease.fire
    monkeypatch.setattr(
        Lease, "fire", lambda lease, event: taken.add((lease.state, event)) or fire(lease, event)
    )
    for seed in range(40):
        play_alike(Run(seed, "replay", size, [*HARMLESS, *DEATHS, "recycle"], 1))
    for seed in range(20):
        play_alike(Run(seed, "replay", size, [*HARMLESS, *DEATHS, "recycle"], 1), going_back=True)
    impossible = {(State.MOVING, Event.CRASHED)} if size > 1 else set()  # packed envs keep their old worker
    assert taken >= {key for key, after in TRANSITIONS.items() if after is not State.CLOSED} - impossible


@pytest.mark.parametrize("size", [1, 3])
def test_rolling_snapshots_keep_what_no_checkpoint_holds_and_bound_the_journal(size):
    for seed in range(10):
        run = Run(seed, "replay", size, [*HARMLESS, *DEATHS], 1, UNKNOWN | {"remembers": True})
        play_alike(run, 150, going_back=seed % 2)
        assert run.farm.forked_for["crash"] and len(run.lease.journal.entries) < 50 and not run.lease.warnings


@pytest.mark.parametrize("size", [1, 3])
def test_the_checkpoints_of_episodes_stand_in_for_a_snapshot_that_is_lost_or_left_behind(size):
    warned = 0
    for seed in range(20):
        run = Run(seed, "replay", size, [*HARMLESS, *DEATHS, "lose snapshots", "recycle"], 1, UNKNOWN)
        play_alike(run)
        warned += any("from the start of its episode" in text for text in run.lease.warnings)
    assert warned


@pytest.mark.parametrize("size", [1, 3])
def test_a_history_stands_in_for_a_snapshot_under_the_same_faults(size):
    for seed in range(10):
        run = Run(seed, "replay", size, [*HARMLESS, *DEATHS, "recycle"], 1, {"forks": False})
        play_alike(run, going_back=True)


def test_a_snapshot_that_is_gone_leaves_the_envs_as_they_were():
    run, unharmed = Run(0, "raise"), Run(0, "raise")
    saved = run.snapshot()
    run.step([0] * 3), unharmed.step([0] * 3)
    run.farm.snapshots.clear()
    assert [type(error) for error in run.restore(saved)] == [SnapshotLost]
    assert rows_of(run.step([1] * 3), 3) == rows_of(unharmed.step([1] * 3), 3)


def test_a_silent_connection_is_replaced_at_its_deadline():
    for seed in range(10):
        play_alike(Run(seed, "raise", 3, ["stay silent", "interrupt"]), 30)


def test_a_truncation_shows_the_last_observation_and_only_follows_a_death():
    truncations = 0
    for seed in range(20):
        run = Run(seed, "truncate", 3, [*CUTS[:2], *DEATHS, "recycle", "interrupt"], 1)
        last = rows_of(run.step([0] * 3), 3)
        for _ in range(40):
            rows = rows_of(run.step([1] * 3), 3)
            for (observation, _, truncated), before in zip(rows, last, strict=True):
                assert not truncated or observation == before[0]
                truncations += truncated
            last = rows
    assert truncations > 20
    run = Run(0, "truncate", 3, [*CUTS[:2], "recycle"])
    assert not any(row[2] for _ in range(100) for row in rows_of(run.step([1] * 3), 3))


def kill(run):
    run.farm.held[run.lease.grant.worker].alive = False


def test_a_crash_is_raised_once_and_the_next_call_gets_a_new_worker():
    run = Run(0, "raise")
    kill(run)
    assert [type(error) for error in run.step([0] * 3).errors] == [EnvCrashed]
    assert run.lease.state is State.REBUILDING
    assert not run.step([0] * 3).errors and run.lease.state is State.LIVE


def test_a_journal_that_overflows_warns_once_and_the_log_then_says_that_the_episode_ends(caplog):
    run = Run(0, "replay", 1, journal_bytes=1)
    while not run.lease.warnings:
        run.step([0])
    kill(run)
    run.step([0])
    assert "episodes end" in caplog.text and "replays" not in caplog.text
    for _ in range(50):
        run.step([1])
    (warning,) = run.lease.warnings
    assert "journal_bytes" in warning


def test_a_recovery_keeps_the_workers_order_though_the_older_has_the_later_snapshot():
    lease = Run(0, "replay").lease
    lease.switch(lease.streams[0].farm, lease.grant, overlap=True)
    lease.hand_to_newest([0])
    lease.note(Notes(snapshots={"of the newer": [0]}), 10)
    lease.note(Notes(snapshots={"of the older": [1, 2]}), 11)
    assert list(lease.journal.plan(range(3))) == ["of the older", "of the newer"]


def test_a_goodbye_closes_the_lease_and_fails_every_call():
    run = Run(0, "replay")
    run.lease.streams[0].connection.frames.append(Frame(Op.GOODBYE, 0, encode("Taken over.")))
    for _ in range(2):
        (error,) = run.step([0] * 3).errors
        assert isinstance(error, LeaseLost) and "Taken over." in str(error)
    run.run(workers.close(run.lease))
    assert run.farm.held  # the lease is another holder's now


def test_a_reply_that_the_client_cannot_use_names_the_cause():
    run = Run(0, "truncate")
    run.farm.held[run.lease.grant.worker].answer = lambda op, n, _: Frame(Op.REPLY, n, encode_reply([None]))
    (error,) = run.step([0] * 3).errors
    assert isinstance(error.__cause__, TypeError) and str(error.__cause__) in str(error)


def test_the_diagram_on_the_architecture_page_is_the_table():
    drawn = re.findall(r"(\w+) --> (\w+): (\w+)", (ROOT / "docs/internals/architecture.md").read_text())
    moves = {(State(before), Event(event)): State(after) for before, after, event in drawn}
    assert moves.items() <= TRANSITIONS.items()
    assert moves.keys() >= {key for key, after in TRANSITIONS.items() if after is not State.CLOSED}
