"""The things that the pool keeps, is told, and asks to have done. Only the pool changes them."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from farm_client.protocol.errors import FarmError
from farm_client.protocol.messages import Crash

SHORT = 8  # this much of a lease's id may be shown
URGENT = ("crash", "restore", "restart")  # reasons for a new worker with which the old one cannot go on
START_UP_CHECK = "start-up check"  # the holder of the leases with which a daemon tries its flags


def token_name(owner: str) -> str:
    """An *owner* is the id of a token. That of the farm's own is empty, and so is its name."""
    return owner.partition(".")[0]


def reaches(caller: str, owner: str | None) -> bool:
    """The farm's own token reaches everything, and a named one only what is its own."""
    return caller in ("", owner)


class State(enum.Enum):
    IDLE = "idle"
    HELD = "held"
    CLEARING = "clearing"  # its lease has ended; it will turn idle or exit
    STOPPING = "stopping"


@dataclass(frozen=True)
class Rules:
    grace: float
    idle_timeout: float
    spares: int  # the most idle workers that we start ahead of need
    warm: tuple[str, ...] = ()
    reuse: bool = False
    most_workers: int = sys.maxsize  # that the daemon has descriptors for, whatever --workers says
    most_snapshots: int = 256


class Lease(msgspec.Struct):
    """Stored as JSON across releases, so fields may be added, but their stored names must stay."""

    id: str
    key: str  # of the request, which may be retried
    env: str
    holder: str
    stock: bool = False  # held through Pyro5 alone, so no stream shows that its holder lives
    recipe: bytes | None = None  # of a stock lease, whose holder cannot rebuild the env itself
    call_timeout: float | None = None  # likewise
    worker: str | None = None
    former: str | None = None  # the latest of the workers that its envs are leaving
    earlier: list[str] = []  # the others of those, oldest first
    crash: Crash | None = None  # the latest
    losses: list[Crash] = []  # of workers that died while it had others, until its holder deals with them
    snapshot: str | None = None  # the name of the one that its latest worker is forked from
    restarts: int = 0
    reserved: bool = msgspec.field(default=True, name="seated")  # it counts against the capacity
    wants_worker: bool = True
    since: float = 0.0  # when we last heard of its holder
    lost_at: float = 0.0  # when we last saw one of its workers die
    owner: str = ""

    @property
    def short(self) -> str:
        return self.id[:SHORT]

    @property
    def formers(self) -> list[str]:
        return [*self.earlier, self.former] if self.former else []

    @property
    def workers(self) -> list[str]:
        return [*self.formers, self.worker] if self.worker else self.formers

    def crash_of(self, worker: str) -> Crash | None:
        return next((one for one in (self.crash, *self.losses) if one and one.worker == worker), None)


@dataclass(eq=False)
class Request:
    """An entry in the queue, for new leases or for one that has lost its reservation."""

    key: str
    env: str
    count: int
    holder: str = ""
    leases: list[Lease] = field(default_factory=list)
    admitted: bool = False
    error: FarmError | None = None
    callers: int = 0  # the calls that wait for it: a retry may overlap the first try
    snapshots: Sequence[str] = ()  # by name: those that the new leases are forked from, in turn
    owner: str = ""
    urgent: bool = False  # for a copy or a recovery, so it goes before its holder's new envs
    uncounted: frozenset[str] = frozenset()  # those of `snapshots` that its token's quota overlooks for it

    @property
    def settled(self) -> bool:
        return bool(self.error) or (self.admitted and not any(lease.wants_worker for lease in self.leases))


@dataclass(frozen=True)
class Snapshot:
    """Its times are `time.monotonic()`, unlike the pool's `now`, which skips the daemon's pauses."""

    name: str
    lease: str  # its short id
    owner: str
    for_replay: bool  # a worker took it by itself, and it counts towards no limit
    id: str = ""  # empty while it is being taken
    taken: float = 0.0
    expires: float | None = None  # None: it lasts as long as its lease
    broken: str = ""  # why its process can serve nobody


@dataclass(frozen=True)
class Activity:
    """What a worker's status block says."""

    starting: bool = False
    busy: bool = False  # in a call
    attached: bool = False
    reached: bool = False  # its present holder has opened a stream to it, at some time
    hung_up: float | None = None  # since when its holder has had no connection, in a call that cannot notice
    serving: bool = False  # its envs have been built
    quiet_since: float = 0.0
    ended: str | None = None  # the short id of the last lease that ended there
    closing: bool = False  # it is closing envs, and within its deadline
    cleared: bool = False  # the envs of the lease that has ended are closed


@dataclass(frozen=True)
class Start:
    worker: str
    warm: str | None
    snapshot: str | None = None


@dataclass(frozen=True)
class Stop:
    worker: str
    discard: bool = False  # its envs live on in a copy, so they are not closed


@dataclass(frozen=True)
class Clear:
    worker: str
    lease: str
    reason: str


@dataclass(frozen=True)
class MarkDue:
    worker: str


@dataclass(frozen=True)
class Save:
    lease: Lease


@dataclass(frozen=True)
class Forget:
    lease: Lease


@dataclass(frozen=True)
class Log:
    event: str
    fields: dict[str, Any]
    owner: str


Effect = Start | Stop | Clear | MarkDue | Save | Forget | Log
