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
import traceback
import warnings
from pathlib import Path

from programs import clients, twins
from programs.settings import FLAGS
from programs.sites import Site
from programs.trainer import Trainer
from programs.writing import read

SETTING_UP_SECONDS = 120


class Lane:
    def __init__(self, folder, patience, small_disk):
        self._folder, self._patience, self._small_disk = Path(folder), patience, small_disk
        self._farm, self._sites, self._made = None, [], 0
        self._timer, self._failing, self._log = None, threading.Lock(), io.StringIO()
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
        self._watch("setting up", SETTING_UP_SECONDS)
        self._set_up(program.setting)
        self._log.seek(self._log.truncate(0))
        trainer = Trainer(program, self._sites, self._patience, self._watch)
        trainer.run()
        self._timer.cancel()
        if "Traceback" in (logged := "".join(site.new_log() for site in self._sites)):
            self._fail("DaemonError", logged)
        return {"counts": trainer.counts, "faults": +trainer.landed}

    def _set_up(self, setting):
        if setting.farm != self._farm:
            self._close_sites()
            self._farm = setting.farm
            for _ in range(2 if setting.farm == "fleet" else 1):
                self._made += 1
                folder, path = self._folder / str(self._made), os.environ["PYTHONPATH"]
                self._sites.append(Site(folder, FLAGS[setting.farm], path, self._small_disk))
        if setting.client == "vector":
            twins.learn_draws(self._sites[0].box.address)
        clients.loop()
        clients.CLIENTS[setting.client](setting).make_twin()  # which imports its library
        gc.freeze()  # or each collection would search those libraries

    def _close_sites(self, orderly=True):
        while self._sites:
            self._sites.pop().close(orderly)

    def _watch(self, what, seconds=None):
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds or self._patience, self._fail_as_hung, [what])
        self._timer.daemon = True
        self._timer.start()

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
