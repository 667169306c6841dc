"""What the core asks its driver to do.

A *procedure* is a generator that yields effects. The driver performs each, and sends back its result
or throws in its exception. The driver supplies the daemons and connections, and only it does I/O on them.
"""

from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from farm_client.protocol.frames import Frame

T = TypeVar("T")


class Cancelled(BaseException):
    """Thrown into a procedure once, and never at `NOW`. The procedure may go on yielding, to tidy up."""


FAILURES = (Exception, Cancelled, KeyboardInterrupt, SystemExit)  # all after which a procedure can tidy up


class Effect(Struct, frozen=True):
    pass


Procedure = Generator[Effect, Any, T]


class Sleep(Effect, frozen=True):
    """Gives the time afterwards."""

    seconds: float


NOW = Sleep(0)


class Together(Effect, frozen=True):
    """Runs procedures side by side, and gives their results. The first to raise cancels the others."""

    procedures: Sequence[Procedure[Any]]
    shielded: bool = False  # they tidy up, so nothing cancels them
    progress: Callable[[int], None] | None = None  # is told how many have finished


class InTurn(Effect, frozen=True):
    """Gives the procedure's result, or None if its turn has not come by the deadline.

    An event loop may have thousands of procedures in one `line`, and runs only the first few.
    """

    line: Hashable
    procedure: Procedure[Any]
    deadline: Callable[[], float]


# With daemons


class ListFarms(Effect, frozen=True):
    """Reads the listing's files and DNS names again, unless someone else has `since` then."""

    listing: Any
    since: float


class Ask(Effect, frozen=True):
    """One attempt at a call. It fails at once if another has found the daemon down `since` then."""

    daemon: Any
    method: str
    arguments: dict[str, Any]
    seconds: float
    since: float


class AskLater(Effect, frozen=True):
    """Has the call made in the background, once the daemon is back."""

    daemon: Any
    method: str
    arguments: dict[str, Any]


class Enqueue(Effect, frozen=True):
    """Waits in the daemon's queue, and gives the grants. If it is cancelled, they are given back."""

    daemon: Any
    method: str  # "lease" or "replace"
    arguments: dict[str, Any]
    deadline: float
    extension: float = 0  # it waits at least this long after this process was last granted a lease there
    retry: bool = True  # whether it also waits for a daemon that is down


class Upload(Effect, frozen=True):
    """One attempt at sending the user's code that has this digest. `archive` may be that code."""

    daemon: Any
    digest: str
    archive: Any


# With workers


class Open(Effect, frozen=True):
    """Gives a connection to the ticket's worker, or raises OSError."""

    daemon: Any
    ticket: str
    deadline: float


class Exchange(Effect, frozen=True):
    """Sends `frame`, if any. Gives the next frame that comes, or None at the deadline, or raises OSError."""

    connection: Any
    frame: Frame | None
    deadline: float


class HangUp(Effect, frozen=True):
    connection: Any
