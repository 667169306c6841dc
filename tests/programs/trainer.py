"""Runs one program, and decides whether it has failed.

Every result must equal the twin's. The only exceptions are those that the manual makes, in `Pair.may_be_lost`
and the two `unless_` methods, and each needs a fault that has really struck.
"""

import contextlib
import copy
import difflib
import gc
import itertools
import logging
import os
import pprint
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from farm_client import CannotSnapshot, EnvCrashed, FarmFull, LimitExceeded, SnapshotLost
from harness import assert_same
from programs import clients
from programs.striking import Faults, Interrupted

log = logging.getLogger("programs")


class Differs(Exception):
    """A result is not the twin's."""


class Lost(Exception):
    """A result shows that a crash has ended an episode."""


class LeftBehind(Exception):
    """Something has outlived its use."""


@dataclass
class Saved:
    snapshot: Any
    twin: Any
    owner: Any  # the pair with which it ends, unless it is kept
    lost_since: int | None  # if its envs may have lost their episodes before it was taken


class Pair:
    """A remote env and its twin."""

    def __init__(self, trainer, remote):
        self.trainer, self.remote, self.twin = trainer, remote, trainer.client.make_twin()
        self.client, self.setting = trainer.client, trainer.setting
        self.faults, self.random = trainer.faults, trainer.random
        self._sound_at = len(self.faults.deaths)  # it has been seen to survive the deaths before that one
        self._resets_then = 0

    # Calls

    def attempt(self, function, *args):
        """A call in which Ctrl-C may land."""
        keyboard = self.faults.keyboard
        try:
            keyboard.armed = True
            return function(*args)
        finally:
            keyboard.armed = False

    def insist(self, function, *args, after_crashes=False):
        """For a call that may be repeated."""
        while True:
            try:
                return self.attempt(function, *args)
            except Interrupted:
                pass
            except EnvCrashed:
                if not (after_crashes and self.may_be_lost()):
                    raise

    def both(self, act, transitions=0, finish=lambda env: None):
        """Has both envs `act` exactly once, and returns the result."""
        try:
            actual = self.attempt(act, self.remote)
        except Interrupted:
            if (actual := finish(self.remote)) is None:
                has_run = not np.array_equal(self.client.state(self.remote), self.client.state(self.twin))
                if self.may_be_lost():
                    raise Lost("The result that Ctrl-C has dropped may have told of a crash.") from None
                return act(self.twin) if has_run else self.both(act, transitions, finish)
        self.compare(actual, expected := act(self.twin), transitions)
        return expected

    def step(self):
        actions = self.client.actions(self.random)
        step = self.both(
            lambda env: self.client.step(env, actions), self.setting.envs, self.client.finish_step
        )
        if self.client.needs_reset(step):
            self.both(lambda env: self.client.reset(env, None))

    def reset(self, seed):
        with self.stepping():
            if seed is None and self.client.parts(self.twin):
                self.both(lambda env: self.client.reset(env, None))
            else:
                actual = self.insist(self.client.reset, self.remote, seed, after_crashes=True)
                self.compare(actual, self.client.reset(self.twin, seed))

    # Verdicts

    def compare(self, actual, expected, transitions=0, announced=False):
        try:
            assert_same(actual, expected)
        except AssertionError as error:
            if "'env_crashed'" in repr(actual):
                raise Lost("An episode was truncated by a crash.") from None
            # An env that is built anew between two episodes has nothing to announce, but has lost its seed.
            if self.may_be_lost() and (announced or self._resets() > self._resets_then):
                raise Lost("An env has started afresh.") from None
            raise Differs(f"{str(error)[:100]}\n{_difference(actual, expected)}") from None
        self.trainer.counts["transitions"] += transitions

    def may_be_lost(self):
        deaths = self.faults.deaths[self._sound_at :]
        if self.setting.on_crash != "replay" or "lost bases" in self.faults.allowances:
            return bool(deaths)
        workers = [lease for lease in deaths if lease]
        return len(set(workers)) < len(workers)  # a replay may fail if its worker dies too

    @contextlib.contextmanager
    def stepping(self):
        """Around calls whose results show that all the envs have survived what came before."""
        since = len(self.faults.deaths)
        yield
        self._sound_at = max(self._sound_at, since)

    def perform(self, function, **arguments):
        """After a loss that the manual allows, the envs must work again from a reset."""
        self._resets_then = self._resets()
        try:
            function(self, **arguments)
        except (Lost, EnvCrashed, ResetNeeded) as error:
            if not self.may_be_lost():
                raise
            log.info("Allowed: %s", error)
            self.trainer.counts[f"episodes lost under {self.setting.on_crash}"] += 1
            self.reset(self.setting.seed)

    @contextlib.contextmanager
    def unless_refused(self):
        """Around a call that makes something. If it does not, the env goes on, and nothing may be left."""
        try:
            yield
        except Interrupted:
            pass
        except (LimitExceeded, CannotSnapshot, FarmFull) as error:
            at_quota = self.setting.quota and isinstance(error, LimitExceeded)
            if not (at_quota or "refusals" in self.faults.allowances):
                raise
            self.trainer.counts["copies refused"] += 1
        except SnapshotLost:  # the one that a fork takes for itself
            if "lost snapshots" not in self.faults.allowances:
                raise
            self.trainer.counts["snapshots lost"] += 1

    @contextlib.contextmanager
    def unless_gone(self, saved):
        try:
            yield
        except SnapshotLost as error:
            if "lost snapshots" not in self.faults.allowances:
                raise
            self.trainer.counts["snapshots lost"] += 1
            self.trainer.close_snapshot(saved)
            if "or reset" in str(error):  # it has failed halfway
                self._start_over()

    # Copies

    def saved_as(self, snapshot, keep):
        lost_since = self._sound_at if self.may_be_lost() else None
        return Saved(snapshot, copy.deepcopy(self.twin), None if keep else self, lost_since)

    def become(self, saved, since):
        self.twin = copy.deepcopy(saved.twin)
        self._sound_at = since if saved.lost_since is None else saved.lost_since

    def _start_over(self):
        if self.setting.offers("assign"):
            for env in (self.remote, self.twin):
                self.insist(self.client.assign, env, "force_mag", 10.0, after_crashes=True)
        self.reset(self.setting.seed)

    def _resets(self):
        return sum(part.unseeded_resets for part in self.client.parts(self.twin))


class Trainer:
    def __init__(self, program, sites, watchdog):
        self.program, self.setting, self.sites, self._watchdog = program, program.setting, sites, watchdog
        self.client = clients.CLIENTS[self.setting.client](self.setting)
        self.random = np.random.default_rng(self.setting.seed)
        self.address = [site.address(self.setting.most_workers) for site in sites]
        self.faults, self.counts = Faults(sites, self.setting), Counter()
        self.pairs, self.snapshots = [], []

    def run(self):
        """Returns what it has counted."""
        descriptors = _descriptors()
        self._watchdog.expect("make")
        self.add(self.client.make(self.address, **self._options())).reset(self.setting.seed)
        for line in self.program.lines:
            log.info("> %s", line)
            self._watchdog.expect(line)
            self.faults.arm(line) if "after" in line.arguments else self._perform(line)
        self._finish()
        landed = self.faults.end()
        unheard = "unheard releases" in self.faults.allowances
        self._await_none(lambda: [left for site in self.sites for left in site.leftovers(unheard)])
        self._await_none(lambda: ["a descriptor"] * (_descriptors() - descriptors))
        return {"counts": self.counts, "faults": landed}

    def add(self, remote):
        self.pairs.append(Pair(self, remote))
        return self.pairs[-1]

    def close(self, pair):
        self.snapshots = [saved for saved in self.snapshots if saved.owner is not pair]
        self.pairs.remove(pair)
        pair.insist(pair.remote.close)

    def close_snapshot(self, saved):
        self.snapshots.remove(saved)
        self.pairs[0].insist(self.client.close_snapshot, saved.snapshot)

    def has_room(self, envs):
        most = self.setting.most_workers
        return not most or self.sites[0].room(most) >= envs * self.setting.workers

    def _options(self):
        frozen = any(line.name == "freeze" for line in self.program.lines)
        options = {"on_crash": self.setting.on_crash, "call_timeout": 3 if frozen else 60}
        if self.setting.journal:
            options["journal_bytes"] = self.setting.journal * self.setting.workers
        return options

    def _perform(self, line):
        arguments = dict(line.arguments)
        self.pairs[arguments.pop("on") % len(self.pairs)].perform(line.word.function, **arguments)
        self.counts["operations"] += 1

    def _finish(self):
        """Each env takes a last step. Snapshots are closed first, since most would end with their envs."""
        self._watchdog.expect("the last step")
        for pair in self.pairs:
            pair.perform(Pair.step)
        self._watchdog.expect("closing a snapshot")
        while self.snapshots:
            self.close_snapshot(self.snapshots[0])
        self._await_none(lambda: [f"snapshot {name}" for site in self.sites for name in site.snapshots()])
        self._watchdog.expect("closing an env")
        while self.pairs:
            self.close(self.pairs[0])

    def _await_none(self, find):
        self._watchdog.expect("the search for leftovers")
        pause = 0.01
        while left := find():
            if self._watchdog.waited > 0.6 * self._watchdog.patience:
                raise LeftBehind(", ".join(left))
            if pause > 0.1:
                gc.collect()  # what Ctrl-C has dropped may be part of a cycle
            time.sleep(pause := min(2 * pause, 0.5))


def _difference(actual, expected):
    lines = (pprint.pformat(value, sort_dicts=False).splitlines() for value in (expected, actual))
    return "\n".join(itertools.islice(difflib.unified_diff(*lines, "twin", "farm", lineterm=""), 30))


def _descriptors():
    return len(os.listdir("/proc/self/fd"))
