"""A process that has imported one version's client, and runs what a test tells it to.

What it runs cannot use the harness, which is written for this checkout alone.
"""

import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import farm
import farm_client


class Trainer:
    def __init__(self, version, folder):
        self.version = version
        self._pipe, theirs = Pipe()
        program = f"import {__name__} as trainers; trainers.serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                env=version.environment(),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        assert self.run(_roots) == {version.root}, "the trainer runs another version"

    def run(self, function, /, *args, **kwargs):
        self._pipe.send((function, args, kwargs))
        assert self._pipe.poll(100), f"{function} has not returned"
        result, error = self._pipe.recv()
        if error:
            raise TrainerFailed(error)
        return result

    def close(self):
        self._pipe.close()
        try:
            self._process.wait(20)
        finally:
            self._process.kill()


class TrainerFailed(Exception):
    """Its text is the traceback."""


def _roots():
    return {Path(package.__file__).resolve().parents[1] for package in (farm, farm_client)}


def serve(descriptor):
    pipe = Connection(descriptor)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*args, **kwargs), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
