"""What the core asks its driver to do.

A *procedure* is a generator that yields effects. The driver performs each, and sends back its result
or throws in its exception. The driver supplies the farms and connections, and only it looks inside them.
"""

from collections.abc import Generator
from typing import Any, TypeVar

from gymnasium.error import DependencyNotInstalled
from msgspec import Struct

from farm_client.protocol.errors import NotAllowed, UnknownEnv
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Grant

T = TypeVar("T")

# How a farm tells that it lacks an env which another may have. An `EnvError` can be of the last two.
LACKING = (UnknownEnv, NotAllowed, ImportError, DependencyNotInstalled)


class Effect(Struct, frozen=True):
    pass


class Sleep(Effect, frozen=True):
    """Gives the time afterwards."""

    seconds: float


class Exchange(Effect, frozen=True):
    """Sends `frame`, if any. Gives the next frame that comes, or None at the deadline, or raises OSError."""

    connection: Any
    frame: Frame | None
    deadline: float


class HangUp(Effect, frozen=True):
    connection: Any


class Open(Effect, frozen=True):
    """Gives a connection to the ticket's worker, or raises OSError."""

    farm: Any
    ticket: str
    deadline: float


class AskTicket(Effect, frozen=True):
    """Gives a grant with a new ticket or the worker's crash. `kill` first ends a worker that is stuck."""

    farm: Any
    grant: Grant
    seconds: float  # to wait for the daemon
    kill: bool = False


class Replace(Effect, frozen=True):
    """After a crash. Gives a farm and a grant: for the same lease if there is one and its farm has it."""

    farm: Any
    grant: Grant
    released: bool
    seconds: float
    reason: str = "crash"  # or "restore"


class Fork(Effect, frozen=True):
    """As `Replace`, with a worker that is a copy of a snapshot. Raises SnapshotLost if none can be had.

    After a crash only the lease's own farm is asked. The reason "overlap" adds a worker, and stops none.
    """

    farm: Any
    grant: Grant
    snapshot: str
    reason: str
    seconds: float


class AskSuccessor(Effect, frozen=True):
    """For a move. Gives a farm and a grant, or None. With `overlap` the old worker lives on meanwhile."""

    farm: Any
    grant: Grant
    overlap: bool


class Upload(Effect, frozen=True):
    """Sends the farm the user's code that has this digest."""

    farm: Any
    code: str
    seconds: float  # to wait for the daemon


class Leave(Effect, frozen=True):
    """Gives a worker back. It never raises."""

    farm: Any
    grant: Grant
    seconds: float
    keep_lease: bool  # we go on with another of the lease's workers


class PassOver(Effect, frozen=True):
    """Notes that this farm cannot build the env, and tells whether another is left to try."""

    farm: Any
    error: Exception


class HasOthers(Effect, frozen=True):
    """Tells whether the fleet has farms beside this one."""

    farm: Any


NOW = Sleep(0)
Procedure = Generator[Effect, Any, T]
