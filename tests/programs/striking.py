"""When faults strike.

A fault's line only arms it. It strikes at once, or when `after` more messages have crossed the link, and the
last of those waits for it. So it lands at about the same point of a call however busy the machine is.
"""

import logging
import os
import signal
import threading
import time
import traceback
from collections import Counter

import farm_client
from programs import clients

log = logging.getLogger("programs")
CLIENT = os.path.dirname(farm_client.__file__)
LONGEST_REPAIR = 90  # seconds


class Interrupted(KeyboardInterrupt):
    """Our Ctrl-C, and not that of whoever runs the test."""


class Keyboard:
    """Once pressed, it signals until one lands in the client's code, in a call that is `armed`."""

    def __init__(self):
        self.armed, self.landed = False, 0
        signal.signal(signal.SIGALRM, self._handle)

    def press(self, delay):
        signal.setitimer(signal.ITIMER_REAL, delay, 0.0007)

    def release(self):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _handle(self, _, frame):
        if self.armed and any(_is_clients(one.f_code) for one, _ in traceback.walk_stack(frame)):
            self.armed, self.landed = False, self.landed + 1
            self.release()
            log.info("Ctrl-C in %s:%s", frame.f_code.co_filename, frame.f_lineno)
            raise Interrupted


def _is_clients(code):
    return code.co_filename.startswith(CLIENT) or code is clients.wait_for_loop.__code__


class Faults:
    """Those of one program, and what they account for."""

    def __init__(self, sites, setting):
        self.sites, self.setting, self.keyboard, self.over = sites, setting, Keyboard(), threading.Event()
        self.deaths = []  # the lease of each worker that one has ended, or None for all at once
        self.allowances = set()  # what else the manual allows after them
        self._landed, self._armed, self._threads = Counter(), [], []
        self._messages, self._struck_at, self._lock = 0, 0.0, threading.Lock()
        for site in sites:
            site.link.on_message = lambda: self._advance(1)

    @property
    def under_way(self):
        """Whether one may still be holding the trainer up."""
        recent = time.monotonic() < self._struck_at + LONGEST_REPAIR
        return recent and any(thread.is_alive() for thread in self._threads)

    def arm(self, line):
        with self._lock:
            self._armed.append((self._messages + line.arguments["after"], line))
        self._advance(0)

    def end(self):
        """Waits until all is put right, and returns how many of each kind have landed."""
        with self._lock:
            self._armed.clear()
        self.over.set()
        for thread in self._threads:
            thread.join()
        self.keyboard.release()
        return self._landed + Counter(ctrl_c=self.keyboard.landed)

    def _advance(self, messages):
        with self._lock:
            self._messages += messages
            due = {threading.Event(): line for when, line in self._armed if when <= self._messages}
            self._armed = [armed for armed in self._armed if armed[0] > self._messages]
            for struck, line in due.items():
                self._threads.append(threading.Thread(target=self._strike, args=(line, struck), daemon=True))
                self._threads[-1].start()
        for struck in due:
            struck.wait()

    def _strike(self, line, struck):
        self._struck_at = time.monotonic()
        arguments = {name: value for name, value in line.arguments.items() if name != "after"}
        site = max(self.sites, key=lambda one: len(one.workers())) if self.sites[1:] else self.sites[0]
        for landed in line.word.function(self, site, **arguments):
            log.info("! %s%s", line, " has missed" * (landed is False))
            self._landed[line.name] += bool(landed)
            struck.set()
