"""Runs one program, and decides whether it has failed.

Every result must equal the twin's. The only exceptions are those that the manual makes, in `Pair.may_be_lost`
and the two `unless_` methods, and each needs a fault that has really struck.
"""

import contextlib
import copy
import gc
import logging
import os
import signal
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

import farm_client
from farm_client import CannotSnapshot, EnvCrashed, FarmFull, LimitExceeded, SnapshotLost
from harness import assert_same
from programs import clients

log = logging.getLogger("programs")
CLIENT = os.path.dirname(farm_client.__file__)
SHORT_JOURNAL = 6000  # bytes for each worker: about 16 steps, or a few rollouts


class Differs(Exception):
    """A result is not the twin's."""


class Lost(Exception):
    """A result shows that a crash has ended an episode."""


class LeftBehind(Exception):
    """Something has outlived its use."""


class Interrupted(KeyboardInterrupt):
    """Our Ctrl-C, and not that of whoever runs the test."""


class Keyboard:
    """Once pressed, it signals until one lands in the client's code, in a call that is `armed`."""

    def __init__(self, counts):
        self.armed, self._counts = False, counts
        signal.signal(signal.SIGALRM, self._handle)

    def press(self, delay):
        signal.setitimer(signal.ITIMER_REAL, delay, 0.0007)

    def release(self):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _handle(self, _, frame):
        codes = [one.f_code for one, _ in traceback.walk_stack(frame)] if self.armed else []
        if any(
            code.co_filename.startswith(CLIENT) or code is clients.wait_for_loop.__code__ for code in codes
        ):
            self.armed = False
            self.release()
            self._counts["ctrl_c"] += 1
            log.info("Ctrl-C in %s:%s", frame.f_code.co_filename, frame.f_lineno)
            raise Interrupted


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
        self.client, self.setting, self.random = trainer.client, trainer.setting, trainer.random
        self._sound_at = len(trainer.deaths)  # it has been seen to survive the deaths before that one
        self._resets_then = 0

    # Calls

    def attempt(self, function, *args):
        """A call in which Ctrl-C may land."""
        keyboard = self.trainer.keyboard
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
            raise Differs(str(error)[:1000]) from None
        self.trainer.counts["transitions"] += transitions

    def may_be_lost(self):
        deaths = self.trainer.deaths[self._sound_at :]
        if self.setting.on_crash != "replay" or "lost bases" in self.trainer.allowances:
            return bool(deaths)
        workers = [lease for lease in deaths if lease]
        return len(set(workers)) < len(workers)  # a replay may fail if its worker dies too

    @contextlib.contextmanager
    def stepping(self):
        """Around calls whose results show that all the envs have survived what came before."""
        since = len(self.trainer.deaths)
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
            at_quota = self.trainer.quota and isinstance(error, LimitExceeded)
            if not (at_quota or "refusals" in self.trainer.allowances):
                raise
            self.trainer.counts["copies refused"] += 1

    @contextlib.contextmanager
    def unless_gone(self, saved):
        try:
            yield
        except SnapshotLost as error:
            if "lost snapshots" not in self.trainer.allowances:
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
    """`watch(what)` is called before each thing that must end within the patience."""

    def __init__(self, program, sites, patience, watch):
        self.program, self.sites, self._patience, self._watch = program, sites, patience, watch
        self.setting = setting = program.setting
        self.client, self.random = (
            clients.CLIENTS[setting.client](setting),
            np.random.default_rng(setting.seed),
        )
        self.quota = setting.quota and setting.quota * setting.workers
        self.address = [site.address(self.quota) for site in sites]
        self.pairs, self.snapshots = [], []
        self.deaths = []  # the lease of each worker that a fault has ended, or None for all at once
        self.allowances = set()  # what else the faults so far account for
        self.counts, self.landed = Counter(), Counter()
        self.keyboard, self.over = Keyboard(self.landed), threading.Event()
        self._armed, self._messages, self._striking, self._repairs = [], 0, threading.RLock(), []

    def run(self):
        descriptors = _descriptors()
        self._watch("make")
        self.add(self.client.make(self.address, **self._options())).reset(self.setting.seed)
        for site in self.sites:
            site.link.on_message = self._count_message
        for line in self.program.lines:
            log.info("> %s", line)
            self._watch(str(line))
            self._arm(line) if "after" in line.arguments else self._perform(line)
        self._finish()
        unheard = "unheard releases" in self.allowances
        self._await_none(lambda: [left for site in self.sites for left in site.leftovers(unheard)])
        self._await_none(lambda: [f"{n} descriptors" for n in [_descriptors() - descriptors] if n > 0])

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
        return not self.quota or self.sites[0].room(self.quota) >= envs * self.setting.workers

    def _options(self):
        frozen = any(line.name == "freeze" for line in self.program.lines)
        options = {"on_crash": self.setting.on_crash, "call_timeout": 3 if frozen else 60}
        return options | (
            {"journal_bytes": SHORT_JOURNAL * self.setting.workers} if self.setting.short_journal else {}
        )

    def _perform(self, line):
        arguments = dict(line.arguments)
        self.pairs[arguments.pop("on") % len(self.pairs)].perform(line.word.function, **arguments)
        self.counts["operations"] += 1

    def _finish(self):
        """Each env takes a last step. Snapshots are closed first, since most would end with their envs."""
        self._watch("the last steps")
        for pair in self.pairs:
            pair.perform(Pair.step)
        self._watch("closing")
        while self.snapshots:
            self.close_snapshot(self.snapshots[0])
        self._await_none(lambda: [f"snapshot {name}" for site in self.sites for name in site.snapshots()])
        while self.pairs:
            self.close(self.pairs[0])
        with self._striking:
            self._armed.clear()
        self.over.set()
        self.keyboard.release()
        for repair in self._repairs:
            repair.join()

    def _await_none(self, find):
        self._watch("looking for leftovers", 2 * self._patience)
        deadline, pause = time.monotonic() + self._patience, 0.01
        while left := find():
            if time.monotonic() > deadline:
                raise LeftBehind(", ".join(left))
            if pause > 0.1:
                gc.collect()  # what Ctrl-C has dropped may be part of a cycle
            time.sleep(pause := min(2 * pause, 0.5))
        self._watch("closing")

    # Faults

    def _arm(self, line):
        with self._striking:
            self._armed.append((self._messages + line.arguments["after"], line))
            self._strike_those_due()

    def _count_message(self):
        with self._striking:
            self._messages += 1
            self._strike_those_due()

    def _strike_those_due(self):
        for _, line in [armed for armed in self._armed if armed[0] <= self._messages]:
            arguments = {name: value for name, value in line.arguments.items() if name != "after"}
            site = max(self.sites, key=lambda site: len(site.workers()))
            fault = line.word.function(self, site, **arguments)
            self.landed[line.name] += (landed := next(fault))
            log.info("! %s%s", line, "" if landed or line.name == "ctrl_c" else " has missed")
            self._repairs.append(threading.Thread(target=list, args=(fault,), daemon=True))
            self._repairs[-1].start()
        self._armed = [armed for armed in self._armed if armed[0] > self._messages]


def _descriptors():
    return len(os.listdir("/proc/self/fd"))
