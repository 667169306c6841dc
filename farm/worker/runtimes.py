"""Starts a guest with a runtime's command, and talks to it over its standard input and output."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import gymnasium.error

from farm.worker.config import FARM_VARIABLES, SECRET_VARIABLES, Config
from farm.worker.guest import wire
from farm.worker.process import proc, working_folder
from farm.worker.process.helpers import Fatal
from farm_client.protocol.errors import FarmError, Untravelable

upload: contextvars.ContextVar[Path | None] = contextvars.ContextVar("upload", default=None)  # of py_modules

_EXIT_SECONDS = 10.0
_LAST_LINES = 8
_OF_OUR_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", *SECRET_VARIABLES)
_READ = (
    "import sys; sys.version_info < (3, 7) and sys.exit('A runtime needs Python 3.7 or later.'); "
    "exec(sys.stdin.buffer.readline() or sys.exit('The launcher must pass its standard input on to Python.'))"
)
# A container has none of our variables, and Python reads its hash seed only as it starts.
_BOOT = (
    "import os, sys; read, ours = {!r}, {!r}; set(ours) - set(os.environ) and "
    "os.execve(sys.executable, [sys.executable, '-u', '-c', read], dict(ours, **os.environ)); exec(read)"
)
_LOAD = """
sys.path[:] = filter(None, sys.path)  # a file in the working folder must not stand in for a library
for name, source in {!r}.items():
    module = sys.modules[name] = type(sys)(name)
    module.__package__ = "_farm_guest"
    exec(compile(source, "<%s>" % name, "exec"), vars(module))
module.main()
"""


class Guest:
    def __init__(
        self,
        config: Config,
        runtime: str,
        revive: Callable[[str, Any], Any],
        log: IO[bytes] | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        """`revive` makes something of an object that the guest can only describe."""
        self.runtime, self._imports = runtime, config.runtimes[runtime].imports
        self._path = [*config.path, *sys.path]
        self._revive, self._log, self._owner = revive, log, os.getpid()
        self._is_busy = True  # it takes no request: it is starting, owes a reply, or is closed
        variables = {k: v for k, v in (environment or os.environ).items() if k not in _OF_OUR_PYTHON}
        ours = {name: variables[name] for name in FARM_VARIABLES if name in variables}
        command = [*config.runtimes[runtime].command, "-u", "-c", _BOOT.format(_READ, ours)]
        pipe = subprocess.PIPE
        # In a session of its own, or under isolation="thread" the trainer's Ctrl-C would end it.
        self._process = process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=variables, start_new_session=True,
            cwd=working_folder.before,  # the command may have relative paths
        )  # fmt: skip
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout

    def start(self) -> None:
        """Sends it its source and the holder's modules, and has it import what the operator has named."""
        self._exchange(_source())
        if (folder := upload.get()) and not self.ask("exists", str(folder)):
            files = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
            named = [(str(path.relative_to(folder)), path) for path in files]
            for name, path in named:
                folder = self.ask("put", name, path.read_bytes(), path.stat().st_mode & 0o777)
        library = os.path.dirname(os.__file__)
        users = [one for one in self._path if not one.startswith(library) and "-packages" not in one]
        self.ask("start", folder and str(folder), list(dict.fromkeys(users)), self._imports)

    def ask(self, *request: Any) -> Any:
        """Calls that method of the guest's `Host`. Raises what that raises, or `Fatal` if it has died."""
        message = wire.dumps(request, self._cannot_send)
        if self._is_busy or os.getpid() != self._owner:
            raise RuntimeError(f"The env in the runtime {self.runtime} is closed, or another's.")
        return self._exchange(message)

    def close(self) -> None:
        """Closes its env, and gives it time for its exit handlers."""
        try:
            if not self._is_busy:
                self.ask("close")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS)
        except Fatal as fatal:  # the worker's other envs must still be closed
            raise RuntimeError(f"While it closed the env, the worker {fatal}.") from None
        finally:
            self._is_busy = True
            with contextlib.suppress(OSError):
                self._requests.close()  # the guest's parent kills it when this pipe closes
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            self._process.wait()
            self._replies.close()

    def kill(self) -> None:
        """The launcher, and so in turn the guest. Any thread may call it."""
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _exchange(self, message: bytes) -> Any:
        self._is_busy = True
        with contextlib.suppress(BrokenPipeError):  # the reply tells why
            self._requests.write(message)
            self._requests.flush()
        try:
            outcome, value, warned, spaces = wire.read(self._replies, self._print, self._revive)
        except EOFError:
            code = self._process.wait()  # launchers report a signal as a shell does
            raise self._lost(128 - code if 128 < code <= 128 + signal.SIGRTMAX else code) from None
        except wire.Malformed as error:
            raise Fatal(f"got a malformed reply from the runtime {self.runtime} ({error})") from None
        if outcome == "exited":
            raise self._lost(value)
        self._is_busy = False
        for mro, text, file, line in warned:
            self._warn(_local_class(Warning, *mro)(text), file, line)
        if spaces:
            self._follow_spaces(*spaces)
        if outcome == "refused":
            self._refused(value)
        if outcome == "raised":
            mro, text, trace = value
            raise _local_class(Exception, *mro)(text) from InRuntime(trace.rstrip())
        return value

    def _lost(self, code: int) -> Fatal:
        return Fatal(f"lost its guest in the runtime {self.runtime}, which {proc.describe_exit(code)}")

    def _warn(self, warning: Warning, file: str, line: int) -> None:
        """For a subclass, as are the next two."""

    def _follow_spaces(self, observation_space: Any, action_space: Any) -> None:
        pass

    def _refused(self, act: str) -> None:
        pass

    def _print(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._log.fileno() if self._log else 2, data)

    def _cannot_send(self, value: Any) -> Any:
        raise Untravelable(refusal(f"A {type(value).__name__}", self.runtime))


class InRuntime(Exception):
    """Holds the guest's traceback, as the cause of the exception that is raised here."""


def refusal(what: str, runtime: str) -> str:
    return (
        f"{what} cannot be sent to the runtime {runtime}, which is another Python. Only numbers, strings, "
        "numpy arrays and containers of those can. Put the code in a module, as a function that makes the "
        f"env or a method for `call`, send that with py_modules, and make 'MODULE:FUNCTION@{runtime}'."
    )


def probe(config: Config, environment: dict[str, str], stop: threading.Event, runtime: str) -> Any:
    """Its Python and main packages, or a `FarmError` with its last lines. `stop` cuts it short."""
    over, deadline = threading.Event(), time.monotonic() + config.call_timeout

    def kill_when_late() -> None:
        while not over.wait(0.1):
            if stop.is_set() or time.monotonic() > deadline:
                guest.kill()

    with tempfile.TemporaryFile("a+b") as log:
        try:
            guest = Guest(config, runtime, wire.Described, log, environment)
        except OSError as error:
            raise FarmError(f"{error.filename}: {error.strerror}.") from None
        threading.Thread(target=kill_when_late, daemon=True).start()
        try:
            with contextlib.closing(guest):
                guest.start()
                return guest.ask("report", config.runtimes[runtime].imports)
        except Fatal as fatal:
            late = f"did not answer within the --call-timeout of {config.call_timeout:g} s"
            ending = f"It {late if time.monotonic() > deadline else str(fatal).rpartition(', which ')[2]}."
        except Exception as error:
            ending = str(error.__cause__ or error)
        finally:
            over.set()
        log.seek(max(0, os.fstat(log.fileno()).st_size - 4000))
        lines = [line.strip() for line in f"{log.read().decode(errors='replace')}\n{ending}".splitlines()]
    own = [line for line in lines if line and not line.startswith(('File "<', "Traceback"))]
    raise FarmError(" | ".join(own[-_LAST_LINES:]))


@functools.cache
def _source() -> bytes:
    """One line of Python."""
    names = "places", "wire", "outside", "robosuite_spaces", "simulator", "process"  # each after its imports
    sources = {f"_farm_guest.{name}": Path(wire.__file__).with_stem(name).read_text() for name in names}
    return f"exec({_LOAD.format({'_farm_guest': ''} | sources)!a})\n".encode()


@functools.lru_cache(256)
def _local_class(root: type[BaseException], *mro: tuple[str, str]) -> Any:
    """A class with the names of the guest's and of its bases. It derives from the first that we have too."""
    homes = {"builtins": builtins, "gym.error": gymnasium.error, "gymnasium.error": gymnasium.error}
    known = (getattr(homes.get(module), name, None) for module, name in mro if "Group" not in name)
    made: type = next(one for one in known if isinstance(one, type) and issubclass(one, root))
    own = [(module, name) for module, name in mro if module != "builtins"]
    plain = {"__init__": Exception.__init__, "__str__": Exception.__str__}  # a KeyError's text is a repr
    for module, name in reversed(own or mro[:1]):
        facts = {"__module__": module, "__qualname__": name}
        made = type(name.rpartition(".")[2], (made,), plain | facts)
    return made
