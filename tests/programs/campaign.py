"""Runs programs on several lanes at once, since each mostly waits, and shrinks those that fail."""

import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from programs.settings import flags_for

TESTS = Path(__file__).parents[1]
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@functools.cache
def may_mount():
    """In a mount namespace of its own, a lane gives each state directory a small disk that it can fill."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        return not subprocess.run(
            [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True
        ).returncode


def _needs(program):
    """What takes a lane seconds to set up."""
    return program.setting.farm, flags_for(program), program.setting.client == "sb3"


class LaneProcess:
    """It is started when it is needed, and again after each failure."""

    def __init__(self, checkout, patience):
        self._checkout, self._patience, self._process, self.has = checkout, patience, None, None

    def run(self, program):
        if not self._process:
            self._start()
        self.has = _needs(program)
        print(program, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        outcome = json.loads(answer) if answer else {"failure": "Exit", "text": "The lane has died."}
        if "failure" in outcome:
            self.close()
        return outcome

    def close(self):
        """Returns what went wrong as its farms stopped, if anything."""
        if not self._process:
            return None
        last_words, _ = self._process.communicate()
        self._folder.cleanup()
        self._process = self.has = None
        return last_words

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="programs")
        # The checkout's own harness.py knows how to start its farm.
        path = os.pathsep.join(map(str, [self._checkout, self._checkout / "tests" / "support", TESTS]))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
        environment |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        options = {"folder": self._folder.name, "patience": self._patience, "small_disk": bool(may_mount())}
        command = [*UNSHARE * bool(may_mount()), sys.executable, "-m", "programs.lane", json.dumps(options)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            cwd=self._folder.name,
            start_new_session=True,  # the kernel hangs up on a group that loses its shell while one is paused
        )


class Campaign:
    def __init__(self, lanes, patience=40, checkout=TESTS.parent):
        self._lanes = [LaneProcess(Path(checkout).resolve(), patience) for _ in range(lanes)]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        troubles = [*filter(None, map(LaneProcess.close, self._lanes))]
        assert not troubles or exc_info[0], f"A farm did not stop in good order: {troubles}"

    def run(self, programs):
        """Yields `(number, outcome)` as they end. If the caller stops early, the rest are not run."""
        waiting, lock, outcomes = dict(enumerate(map(_needs, programs))), threading.Lock(), queue.Queue()

        def take(lane):
            """One that suits the lane's farm, or else one of the kind with the most left for each lane."""
            with lock:
                if not waiting:
                    return None
                left, lanes = Counter(waiting.values()), Counter(one.has for one in self._lanes)
                kind = (
                    lane.has if lane.has in left else max(left, key=lambda one: left[one] / (lanes[one] + 1))
                )
                number = next(number for number, needs in waiting.items() if needs == kind)
                lane.has = waiting.pop(number)
                return number

        def work(lane):
            try:
                while (number := take(lane)) is not None:
                    outcomes.put((number, lane.run(programs[number])))
            finally:
                outcomes.put(None)

        threads = [threading.Thread(target=work, args=(lane,)) for lane in self._lanes]
        for thread in threads:
            thread.start()
        try:
            for _ in threads:
                yield from iter(outcomes.get, None)
        finally:
            with lock:
                waiting.clear()
            for thread in threads:
                thread.join()

    def shrink(self, program, outcome, seconds):
        """The shortest program that was seen to fail in the same way within `seconds`, and its outcome."""
        deadline, tries = time.monotonic() + seconds, Counter()
        while time.monotonic() < deadline:
            # A fault's timing is not quite fixed, so each edit gets a second try.
            edits = [(one, _edit(program, one)) for one in program.simpler()]
            edits = sorted((pair for pair in edits if tries[pair[1]] < 2), key=lambda pair: tries[pair[1]])
            if not (batch := edits[: len(self._lanes)]):
                break
            ends = [(batch[number], end) for number, end in self.run([one for one, _ in batch])]
            tries.update(edit for (_, edit), end in ends if end.get("failure") != outcome["failure"])
            failing = [(one, end) for (one, _), end in ends if end.get("failure") == outcome["failure"]]
            program, outcome = min(failing, key=lambda pair: len(str(pair[0])), default=(program, outcome))
        return program, outcome


def _edit(program, simpler):
    """What was changed, so that an edit that did not work is not tried again after every other one."""
    before, after = (Counter(map(str, (one.head, *one.lines))) for one in (program, simpler))
    if program.head != simpler.head:
        return frozenset(simpler.head.arguments.items() - program.head.arguments.items())
    return frozenset((before - after).items()), frozenset(after - before)
