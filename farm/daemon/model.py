"""The things that the pool keeps, is told, and asks to have done."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from farm_client.protocol.errors import FarmError
from farm_client.protocol.messages import Crash

SHORT = 8  # this much of a lease's id may be shown


class State(enum.Enum):
    IDLE = "idle"
    HELD = "held"
    CLEARING = "clearing"  # its lease has ended; it will turn idle or exit
    STOPPING = "stopping"


@dataclass
class Worker:
    name: str
    slot: int
    env: str | None  # None until it has served one
    since: float  # in this state
    state: State = State.IDLE
    lease: str | None = None
    stale: bool = False  # it runs old code or old settings, so it serves no further lease


class Lease(Struct):
    """Stored as it is, so fields may be added but not renamed."""

    id: str
    key: str  # of the request, which may be retried
    env: str
    holder: str
    stock: bool = False  # held through Pyro5 alone, so no stream shows that its holder lives
    recipe: bytes | None = None  # of a stock lease, whose holder cannot rebuild the env itself
    call_timeout: float | None = None  # likewise
    worker: str | None = None
    former: str | None = None  # the worker that its envs are leaving
    crash: Crash | None = None  # the latest
    restarts: int = 0
    seated: bool = True  # it counts against the capacity
    wants_worker: bool = True
    since: float = 0.0  # when we last heard of its holder

    @property
    def short(self) -> str:
        return self.id[:SHORT]


@dataclass(eq=False)
class Request:
    """A place in the queue, for new leases or for one that has lost its seat."""

    key: str
    env: str
    count: int
    holder: str = ""
    leases: list[Lease] = field(default_factory=list)
    admitted: bool = False
    error: FarmError | None = None
    callers: int = 0

    @property
    def settled(self) -> bool:
        return bool(self.error) or (self.admitted and not any(lease.wants_worker for lease in self.leases))


@dataclass(frozen=True)
class Activity:
    """What a worker's status page says."""

    starting: bool = False
    busy: bool = False  # in a call
    attached: bool = False
    serving: bool = False  # its envs have been built
    quiet_since: float = 0.0
    ended: str | None = None  # the short id of the last lease that ended there
    cleared: bool = False  # and it is ready for the next


@dataclass(frozen=True)
class Start:
    worker: Worker
    warm: str | None


@dataclass(frozen=True)
class Stop:
    worker: str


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


Effect = Start | Stop | Clear | MarkDue | Save | Forget | Log
