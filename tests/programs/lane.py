"""A process that reads programs, one a line, and answers each with a line of JSON.

Its farms serve one program after another. After a failure nothing can be trusted, so it ends them and exits.
"""

import faulthandler
import gc
import io
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

from programs import clients, twins
from programs.settings import flags_for
from programs.sites import Site
from programs.trainer import Trainer
from programs.writing import read


class Watchdog:
    """Calls `on_hang(what)` when that has taken too long. Time starts anew while `is_excused()`."""

    def __init__(self, patience, on_hang):
        self.patience, self.is_excused, self._on_hang = patience, lambda: False, on_hang
        self.expect(None)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def waited(self):
        return time.monotonic() - self._since

    def expect(self, what):
        self._since, self._what = time.monotonic(), what

    def note_progress(self):
        self._since = time.monotonic()

    def _watch(self):
        while not (self._what and self.waited > self.patience):
            time.sleep(0.5)
            if self.is_excused():
                self.note_progress()
        self._on_hang(self._what)


class Lane:
    def __init__(self, folder, patience, small_disk):
        self._folder, self._small_disk = Path(folder), small_disk
        self._watchdog = Watchdog(patience, self._fail_as_hung)
        self._farm, self._sites, self._made = None, [], 0
        self._failing, self._log = threading.Lock(), io.StringIO()
        self._answers, sys.stdout = sys.stdout, sys.stderr
        logging.basicConfig(stream=self._log, level=logging.INFO, format="%(asctime)s %(message).600s")
        threading.excepthook = lambda raised: self._fail_with(raised.exc_value)

    def serve(self, texts):
        try:
            for text in texts:
                self._answer(self._run(read(text)))
            self._close_sites()
        except BaseException as error:
            self._fail_with(error)

    def _run(self, program):
        self._set_up(program.setting, flags_for(program))
        self._log.seek(self._log.truncate(0))
        trainer = Trainer(program, self._sites, self._watchdog)
        self._watchdog.is_excused = lambda: trainer.faults.under_way
        outcome = trainer.run()
        self._watchdog.expect(None)
        if "Traceback" in (logged := "".join(site.new_log() for site in self._sites)):
            self._fail("DaemonError", logged)
        return outcome

    def _set_up(self, setting, flags):
        if (setting.farm, flags) != self._farm:
            self._close_sites()
            self._farm = setting.farm, flags
            for _ in range(2 if setting.farm == "fleet" else 1):
                self._made += 1
                folder, path = self._folder / str(self._made), os.environ["PYTHONPATH"]
                self._sites.append(Site(folder, flags, path, self._small_disk))
        if setting.client == "vector":
            twins.learn_draws(self._sites[0].box.address)
        clients.loop()
        clients.CLIENTS[setting.client](setting).make_twin()  # which imports its library
        gc.freeze()  # or each collection would search those libraries

    def _close_sites(self, orderly=True):
        while self._sites:
            self._sites.pop().close(orderly)

    def _fail_as_hung(self, what):
        stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident])
        self._fail("Hangs", f"{what} does not return:\n{''.join(stack[3:])}")

    def _fail_with(self, error):
        self._fail(type(error).__name__, "".join(traceback.format_exception(error)))

    def _fail(self, kind, text):
        """From any thread."""
        self._failing.acquire()
        try:
            logs = {"The trainer's": self._log.getvalue()}
            logs |= {f"Daemon {number}'s": site.new_log() for number, site in enumerate(self._sites)}
            text += "".join(f"\n{whose} log ends:\n{log[-6000:]}" for whose, log in logs.items())
            self._close_sites(orderly=False)
            self._answer({"failure": kind, "text": text})
        finally:
            os._exit(1)

    def _answer(self, outcome):
        print(json.dumps(outcome), file=self._answers, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    faulthandler.enable()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup our daemons would inherit it as ignored
    Lane(**json.loads(sys.argv[1])).serve(sys.stdin)
