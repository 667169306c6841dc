"""A process that has imported one version's client, and runs what a test tells it to.

What it runs cannot use the harness, which is written for this checkout alone.
"""

import functools
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe

from compatibility import origin

_objects = []  # in the trainer's process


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
        assert self.run(origin.roots) == {version.root}, "the trainer runs another version"

    def run(self, function, /, *args, **kwargs):
        self._pipe.send((function, args, kwargs))
        assert self._pipe.poll(100), f"{function} has not returned"
        result, error = self._pipe.recv()
        if error:
            raise TrainerFailed(error)
        return result

    def new(self, kind, /, *args, **kwargs):
        """Makes an object there, and returns a handle that has its methods."""
        return _Handle(self, self.run(_keep, kind, args, kwargs))

    def close(self):
        self._pipe.close()
        try:
            self._process.wait(20)
        finally:
            self._process.kill()


class TrainerFailed(Exception):
    """Its text is the traceback."""


class _Handle:
    def __init__(self, trainer, number):
        self._trainer, self._number = trainer, number

    def __getattr__(self, name):
        return functools.partial(self._trainer.run, _call, self._number, name)


def _keep(kind, args, kwargs):
    _objects.append(kind(*args, **kwargs))
    return len(_objects) - 1


def _call(number, name, /, *args, **kwargs):
    return getattr(_objects[number], name)(*args, **kwargs)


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
