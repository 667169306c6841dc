"""A request of the user's to one lease, from when it is queued until it is done."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from farm_client.core.journal import Saved
from farm_client.protocol.errors import FarmError
from farm_client.protocol.messages import Unfinished
from farm_client.protocol.values import Message

_SHRINK = 8  # after a crash a request is for this many times fewer steps, since a crash loses them all


class Call(Struct, eq=False):
    """A step, say, and what came of it."""

    lease: Any
    op: int
    message: Message
    persistent: bool = False  # it stays queued, and does not fail, if no new worker can be had
    saved: Saved | None = None  # for a restore
    series: Series | None = None
    restarts: frozenset[int] = frozenset()  # the envs, for a restart

    queued: bool = False
    number: int = 0  # of its request in flight
    rest: Rest | None = None  # if that request is a CONTINUE
    moves: bool = False  # its suspended envs have yet to be given a worker
    crashes: int = 0  # how many workers were lost since it last made progress
    blamed: int = 0  # how many of those died, by the daemon's report, with this call in flight
    results: Any = None  # a list, once all the replies have been applied
    errors: Sequence[FarmError] = ()  # one for each env that raised, or why the call failed
    done: bool = False

    @classmethod
    def restore(cls, lease: Any, saved: Saved) -> Call:
        """It takes its turn among the calls, but a procedure carries it out. So it has no op."""
        return cls(lease, 0, Message(b"", b""), saved=saved)

    @classmethod
    def restart(cls, lease: Any, indices: Iterable[int]) -> Call:
        """Nor has this."""
        return cls(lease, 0, Message(b"", b""), restarts=frozenset(indices))

    @property
    def suspended(self) -> set[int]:
        """The envs that have stopped before a reset, and of which we hold a checkpoint."""
        unfinished = self.rest.unfinished if self.rest else {}
        return {index for index, (_, checkpoint) in unfinished.items() if checkpoint}

    def what_is_left(self, unfinished: Unfinished, results: list[Any], *, failed: bool) -> Rest | None:
        """After an error only the resets of suspended envs are left to run."""
        if failed:
            suspended = {index: one for index, one in unfinished.items() if one[1]}
            return Rest(suspended, results, 0) if suspended else None
        before = self.rest or Rest({}, [], self.series.steps if self.series else 0)
        stalled = any(one == before.unfinished.get(index, (0, None)) for index, one in unfinished.items())
        return Rest(unfinished, results, before.most_steps, before.stalls + 1 if stalled else 0)

    def note_done_by_procedure(self) -> None:
        self.results = []

    def discount_crash(self) -> None:
        """Its last crash no longer counts against it."""
        self.blamed -= 1

    def note_crash(self, envs: int, *, blame: bool) -> None:
        """It gets a new number, since the next worker's first requests come before it."""
        self.number, self.crashes, self.blamed = 0, self.crashes + 1, self.blamed + blame
        if self.series:
            rest = self.rest or Rest(dict.fromkeys(range(envs), (0, None)), [], self.series.steps)
            self.rest = replace(rest, most_steps=math.ceil(rest.most_steps / _SHRINK))
            if rest.most_steps > 1:  # it is not to blame until it is down to the step that crashes
                self.blamed = 0


class Series(Struct, frozen=True):
    """Of a call that takes many steps. It can be done in parts, and sent while another such is in flight."""

    steps: int
    arguments: Callable[[bool], Any]  # its request's: whole, or else without what a worker keeps of them


class Rest(Struct, frozen=True):
    """What is left of a call that its first request has not finished."""

    unfinished: Unfinished
    results: list[Any]  # so far
    most_steps: int  # for one request
    stalls: int = 0  # requests in a row that have left an env where it was
