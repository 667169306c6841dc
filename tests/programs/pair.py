"""A remote env and its twin, and the verdict on each result.

Every result must equal the twin's. The only exceptions are those that the manual makes, in `may_be_lost`
and the two `unless_` methods, and each needs a fault that has really struck.
"""

import contextlib
import copy
import difflib
import itertools
import logging
import pprint
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from farm_client import CannotSnapshot, EnvCrashed, FarmFull, LimitExceeded, SnapshotLost
from harness import assert_same
from programs.striking import Interrupted

log = logging.getLogger("programs")


class Differs(Exception):
    """A result is not the twin's."""


class Lost(Exception):
    """A result shows that a crash has ended an episode."""


@dataclass
class Saved:
    snapshot: Any
    twin: Any
    owner: Any  # the pair with which it ends, unless it is kept
    lost_since: int | None  # if its envs may have lost their episodes before it was taken


class Pair:
    def __init__(self, trainer, remote):
        self.trainer, self.remote, self.twin = trainer, remote, trainer.client.make_twin()
        self.client, self.setting = trainer.client, trainer.setting
        self.faults, self.random = trainer.faults, trainer.random
        self._sound_at = len(self.faults.deaths)  # it has been seen to survive the deaths before that one
        self._resets_then = 0
        self.was_evaluated = False  # and so perhaps restored from a fork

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

    def compare(self, actual, expected, transitions=0, restarts=False):
        """`restarts` says that episodes may begin in it which the twin does not play."""
        try:
            assert_same(actual, expected)
        except AssertionError as error:
            if "'env_crashed'" in repr(actual):
                raise Lost("An episode was truncated by a crash.") from None
            # An env that is built anew between two episodes has nothing to announce, but has lost its seed.
            if self.may_be_lost() and (restarts or self._resets() > self._resets_then):
                raise Lost("An env has started afresh.") from None
            raise Differs(f"{str(error)[:100]}\n{_difference(actual, expected)}") from None
        self.trainer.note_right_result(transitions)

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


def _difference(actual, expected):
    lines = (pprint.pformat(value, sort_dicts=False).splitlines() for value in (expected, actual))
    return "\n".join(itertools.islice(difflib.unified_diff(*lines, "twin", "farm", lineterm=""), 30))
