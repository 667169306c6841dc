"""Runs one program, and looks for what it has left behind."""

import gc
import logging
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from programs import clients
from programs.pair import Pair
from programs.settings import freezes
from programs.striking import Faults

log = logging.getLogger("programs")


class LeftBehind(Exception):
    """Something has outlived its use."""


class Trainer:
    def __init__(self, program, sites, watchdog):
        self.program, self.setting, self.sites, self._watchdog = program, program.setting, sites, watchdog
        self.client = clients.CLIENTS[self.setting.client](self.setting)
        self.random = np.random.default_rng(self.setting.seed)
        self.address = [site.address(self.setting.most_workers) for site in sites]
        self.faults, self.counts = Faults(sites, self.setting), Counter()
        self.pairs, self.snapshots = [], []
        self.fetched = Path(tempfile.mkdtemp(dir=sites[0].box.folder))

    def run(self):
        """Returns what it has counted."""
        descriptors = _descriptors()
        self._watchdog.expect("make")
        self.add(self.client.make(self.address, **self.options())).reset(self.setting.seed)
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

    def note_right_result(self, transitions):
        """Each call has its own time, since an operation may make dozens that each start several workers."""
        self.counts["transitions"] += transitions
        self._watchdog.note_progress()

    def has_room(self, envs):
        most = self.setting.most_workers
        return not most or self.sites[0].room(most) >= envs * self.setting.workers

    def options(self):
        options = {"on_crash": self.setting.on_crash, "call_timeout": 3 if freezes(self.program) else 60}
        if self.setting.journal:
            options["journal_bytes"] = self.setting.journal * self.setting.workers
        if self.setting.env == "logged":
            options["fetch_to"] = self.fetched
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


def _descriptors():
    return len(os.listdir("/proc/self/fd"))
