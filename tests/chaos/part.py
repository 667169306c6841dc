"""One part of a chaos run: a trainer in the main thread, where Ctrl-C lands, and faults from the others."""

import contextlib
import gc
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from chaos import faults
from chaos.trainers import TRAINERS, Truncated

from farm_client import EnvCrashed, SnapshotLost
from farm_client.core.lease import Lease
from farm_client.protocol.messages import Op
from harness import wait_until
from interrupts import CLIENT

log = logging.getLogger("chaos")

# What brings each situation about, and the requests of the client's that show it has come.
SITUATIONS = {
    "replay": (faults.kill_worker, [Op.RESTORE, Op.REPLAY, Op.REPLAY]),
    "recycle": (faults.renew, [Op.BUILD, Op.CONTINUE, Op.CLOSE]),
    "drain": (faults.drain, [Op.CONTINUE]),
    "restore": (faults.cut_connections, [Op.RESUME]),  # which the trainer comes to by itself
}


class Part:
    """Faults come in bursts. The next begins when all are put right and every env has stepped on."""

    def __init__(self, trainer, sites, seed):
        self.trainer, self.sites, self.random = trainer, sites, random.Random(seed)
        spared = faults.MOVING * (not trainer.movable) + faults.ON_SNAPSHOTS * (not trainer.snapshot_rounds)
        self.weights = {fault: weight for fault, weight in faults.WEIGHTS.items() if fault not in spared}
        self.situations = ["replay"] + ["recycle", "drain"] * trainer.movable + ["restore"] * trainer.restores
        self.weights[self.ctrl_c] = 13
        self.over, self.learning = threading.Event(), threading.Lock()
        self.rounds = self.transitions = self.excused = self.faults = self.deaths = 0
        self.counts, self.seconds, self.trap = Counter(), defaultdict(list), None
        self.interrupt_wanted = self.snapshot_killed = self.worker_freed = False
        self.calm = True

    def train(self, address):
        """Any transition that is lost, repeated or changed shows as a difference from the twin."""
        while not self.over.is_set():
            try:
                with contextlib.closing(self.trainer.run(address, self.random.getrandbits(20))) as rounds:
                    for transitions in rounds:
                        self.rounds, self.transitions = self.rounds + 1, self.transitions + transitions
                        with self.learning:
                            if self.over.wait(0.003):
                                break
            except (Truncated, EnvCrashed, SnapshotLost) as error:
                # docs/guide/failures.md allows the first two only after two deaths, of workers or snapshots.
                twice = self.deaths >= 2 or (self.snapshot_killed and self.worker_freed)
                if not (self.snapshot_killed if isinstance(error, SnapshotLost) else twice):
                    raise
                log.warning("Excused: %s", traceback.format_exc(0))
                self.excused += 1
                wait_until(lambda: self.calm, what="the burst to end")  # a draining farm refuses a new run

    def torment(self, count):
        self.await_rounds()
        with ThreadPoolExecutor(8) as self.pool:
            while (left := count - self.faults) > 0:
                self.deaths, start, site = 0, time.perf_counter(), self.busiest_site()
                kinds = self.choose(min(left, self.random.choice([1, 1, 2, 2, 3])))
                self.snapshot_killed, self.calm = faults.kill_snapshot in kinds, False
                self.worker_freed = faults.cut_for_longer_than_the_grace_time in kinds
                if len(kinds) == 2 and self.random.random() < 0.6:
                    self.strike_during(self.random.choice(self.situations), kinds[0], site)
                else:
                    self.strike_together(kinds, site)
                self.calm = True
                self.await_rounds()
                if len(kinds) == 1:
                    self.seconds[name_of(kinds[0])].append(time.perf_counter() - start)
                if self.snapshot_killed:  # it is missed only when it is needed, so wait for its successor
                    self.await_rounds(self.trainer.snapshot_rounds)

    def choose(self, count):
        while True:  # three deaths in a row would end a call, as documented
            kinds = self.random.choices(list(self.weights), list(self.weights.values()), k=count)
            if sum(kind in faults.DEADLY for kind in kinds) < 3:
                return kinds

    def busiest_site(self):
        return max(self.sites, key=lambda site: len(site.workers()))

    def strike_together(self, kinds, site):
        """One time in four the trainer is busy learning until they are over."""
        learns = self.random.random() < 0.25 and self.ctrl_c not in kinds
        with self.learning if learns else contextlib.nullcontext():
            struck = []
            for kind in kinds:
                time.sleep(self.random.uniform(0, 0.05))
                struck.append(self.strike(kind, site))
            for one in struck:
                one.result()
        self.counts["(in a burst of two or three)"] += len(kinds) * (len(kinds) > 1)
        self.counts["(while the trainer was learning)"] += len(kinds) * learns

    def strike_during(self, situation, kind, site):
        cause, requests = SITUATIONS[situation]
        reached, struck = threading.Event(), threading.Event()
        self.trap = self.random.choice(requests), reached, struck
        first = self.strike(cause, site)
        in_time = reached.wait(3)
        self.trap = None
        second = self.strike(kind, self.busiest_site())
        struck.set()
        first.result(), second.result()
        self.counts[f"(during a {situation})"] += in_time

    def watch_request(self, op):
        """Holds the client just before a request of its recovery, until the fault has struck."""
        if (trap := self.trap) and trap[0] == op:
            trap[1].set()
            trap[2].wait(10)

    def strike(self, kind, site):
        """Returns once it has struck, with a future for its end."""
        begun, own = threading.Event(), random.Random(self.random.random())

        def run():
            try:
                self.deaths += kind in faults.DEADLY  # first, since the trainer may notice at once
                for landed in kind(site, own):
                    log.info("%s on %s: %s", name_of(kind), site.box.port, landed)
                    self.deaths -= kind in faults.DEADLY and not landed
                    self.faults += landed
                    self.counts[name_of(kind)] += landed
                    begun.set()
            finally:
                begun.set()

        future = self.pool.submit(run)
        begun.wait()
        return future

    def ctrl_c(self, site, random):
        """Signals until one lands in the client's own code."""
        self.interrupt_wanted, deadline = True, time.monotonic() + 2
        while self.interrupt_wanted and time.monotonic() < deadline:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(random.uniform(0, 0.002))
        landed, self.interrupt_wanted = not self.interrupt_wanted, False
        yield landed

    def on_sigint(self, _, frame):
        files = [one.f_code.co_filename for one, _ in traceback.walk_stack(frame)]
        ours = [file.removeprefix(CLIENT) for file in files if file.startswith(CLIENT)]
        if self.interrupt_wanted and self.trainer.armed and any(map(self.trainer.may_interrupt, ours)):
            self.interrupt_wanted = self.trainer.armed = False
            raise KeyboardInterrupt

    def await_rounds(self, count=3):
        goal, deadline = self.rounds + count, time.monotonic() + 120
        while self.rounds < goal:
            assert not self.over.wait(0.002), "the trainer has stopped"
            if time.monotonic() > deadline:
                stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident])
                raise AssertionError(f"the trainer is stuck:\n{''.join(stack)}")


def name_of(kind):
    return kind.__name__.replace("_", " ").capitalize().replace("Ctrl c", "Ctrl-C")


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def watch_requests(part):
    request = Lease.request
    Lease.request = lambda lease, op, *args: part.watch_request(op) or request(lease, op, *args)


def run(name, seed, count):
    trainer = TRAINERS[name]()
    before = descriptors()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # A lone farm is full, so that a rival must wait. In a fleet, either farm has room for all.
        flags = ["--workers", trainer.workers, *trainer.flags] + ["--recycle-resets", 200] * trainer.movable
        sites = []
        # A snapshot stays on its box, so those who need theirs must have no other farm to fail over to.
        for number in range(1 if trainer.snapshot_rounds else 1 + (seed + seed // len(TRAINERS)) % 2):
            sites.append(
                stack.enter_context(contextlib.closing(faults.Site(Path(folder, str(number)), *flags)))
            )
        part = Part(trainer, sites, seed)
        watch_requests(part)
        signal.signal(signal.SIGINT, part.on_sigint)
        with ThreadPoolExecutor(1) as pool:
            tormentor = pool.submit(part.torment, count)
            tormentor.add_done_callback(lambda _: part.over.set())
            try:
                part.train([site.relay.address for site in sites])
                tormentor.result()
            except BaseException:
                print(*(f"A daemon's log ends:\n{site.box.log[-3000:]}" for site in sites), file=sys.stderr)
                raise
            finally:
                part.over.set()
        wait_until(lambda: not any(site.box.status()["leases"] for site in sites), what="the leases to end")
        part.counts.update(trainer.counts)
    assert not psutil.Process().children(), "processes are left"
    wait_until(lambda: descriptors() <= before, what="our descriptors to close")
    return {key: vars(part)[key] for key in ("faults", "transitions", "excused", "counts", "seconds")}


if __name__ == "__main__":
    name, (seed, count, verbose) = sys.argv[1], map(int, sys.argv[2:])
    logging.basicConfig(
        level=logging.INFO if verbose else logging.ERROR, format="%(asctime)s %(message).300s"
    )
    warnings.simplefilter("default" if verbose else "ignore")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup our daemons would inherit it as ignored
    print(json.dumps(run(name, seed, count)))
