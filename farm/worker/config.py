"""What the operator has told workers to do and to allow."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from msgspec import Struct

from farm_client.protocol.errors import UnknownEnv

THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM",
)  # fmt: skip
SECRET_VARIABLES = ("FARM_TOKEN", "FARM_ADDRESS")  # workers do not get them
# The farm decides these for its workers, whatever the environment says.
FARM_VARIABLES = (
    *THREAD_VARIABLES,
    *SECRET_VARIABLES,
    "FARM_SLOT",
    "TMPDIR",
    "FARM_WORKER_NAME",
    "PYTHONHASHSEED",
    "ORT_DISABLE_TELEMETRY",
)


class Runtime(Struct, frozen=True):
    command: tuple[str, ...]  # it starts another Python
    imports: tuple[str, ...] = ()


class Config(Struct, frozen=True):
    imports: tuple[str, ...] = ()
    envs: dict[str, str | None] = {}  # those served, each perhaps with its "module:callable"
    allow_code: bool = False
    reuse: bool = False
    threads: int = 1
    start_concurrency: int = 16
    call_timeout: float = 600.0
    recycle_resets: int | None = None
    recycle_steps: int | None = None
    recycle_memory: int | None = None
    path: tuple[str, ...] = ()  # joins sys.path once our own packages are loaded
    own_process: bool = True  # False in a thread of the caller, whose globals are not ours to touch
    preload: tuple[str, ...] = ()  # those of `imports` that the template imports
    max_snapshots: int = 256
    orphan_timeout: float = 60.0
    worker_memory: int | None = None
    runtimes: dict[str, Runtime] = {}

    def runtime_of(self, env: str) -> str | None:
        """The name after the "@" of its id, or of the callable that it stands for, if that is a runtime's."""
        _, at, name = (self.envs.get(env) or env).rpartition("@")
        return name if at and name in self.runtimes else None

    def served(self, env: str | None) -> str:
        """The id that a request for `env` stands for."""
        if env is None:
            if len(self.envs) == 1:
                return next(iter(self.envs))
            choice = f" It serves {', '.join(self.envs)}." if self.envs else ""
            raise UnknownEnv(f"Name the env: it may be left out only where a farm serves just one.{choice}")
        name, at, runtime = env.rpartition("@")
        if at and env not in self.envs:
            if name in self.envs and self.runtime_of(name) == runtime:
                return name
            if runtime not in self.runtimes and not env.startswith("gem:"):  # only GEM's ids may have an "@"
                raise UnknownEnv(
                    f"This farm has no runtime {runtime!r}.{close_matches(runtime, self.runtimes)} "
                    "Its operator can add one with --runtime NAME=COMMAND."
                )
        if self.envs and env not in self.envs:
            raise UnknownEnv(
                f"{env!r} is not served here.{close_matches(env, self.envs)} "
                f"This farm serves only {', '.join(self.envs)}; its operator can add one with --env."
            )
        return env


class Assignment(Struct, frozen=True):
    """A worker's config.json."""

    config: Config
    slot: int
    warm: str | None  # the env to build ahead of need
    started: float
    protocol: int
    snapshot: str | None = None  # the name of the one that it is a copy of
    trial: bool = False  # it only shows that a worker can start, and exits after its imports


def close_matches(name: str, names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name[:200], names, n=3)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


class SnapshotLimit(Struct, frozen=True):
    """The pool sets these for each token, and its workers apply them."""

    what: str  # is counted, for the error
    most: int
    remedy: str
    besides: int = 0  # counts as well
    of_all: bool = False  # every token's snapshots count, and not only its own
    is_quota: bool = False
