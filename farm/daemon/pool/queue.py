"""The requests that wait for room: which goes next, and what a token's quota allows. No I/O.

Each token has a `Line` of its own. Among the heads of the lines:
1. One that must wait for its own token to give something back is left out, and so holds up nobody.
2. One that has been overtaken too often goes first, so that none is starved.
3. Otherwise the token that holds the fewest workers goes first, and among equals the oldest request.
Whichever goes next keeps the room that comes free until it fits, so small requests do not use that up.
"""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from farm.daemon.pool.leases import Leases
from farm.daemon.pool.records import START_UP_CHECK, Request, reaches, token_name
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError, FarmFull
from farm_client.protocol.messages import count_snapshots

# Later requests may take as many workers as the farm has ahead of a request, and on a small farm this many.
_LEAST_OVERTAKING = 8


@dataclass
class _Entry:
    number: int  # in the order of arrival
    overtaken: int = 0  # the workers that later requests have got while this one could have had them


def is_start_up_check(request: Request) -> bool:
    return request.holder == START_UP_CHECK and not request.owner  # a client chooses its holder's name


class Line:
    """One token's requests. No method takes longer for a long line.

    Leases that recover go first, since they have waited once. Then the holders take turns, so that one with
    thousands of requests shuts no other out. A holder's own go in order, its urgent ones first.
    """

    def __init__(self) -> None:
        self.workers = 0  # that they want in all
        self._size = 0
        self._recoveries: OrderedDict[Request, None] = OrderedDict()
        self._holders: OrderedDict[str, tuple[OrderedDict[Request, None], ...]] = OrderedDict()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Request]:
        yield from self._recoveries
        for parts in self._holders.values():
            yield from itertools.chain(*parts)

    @property
    def head(self) -> Request:
        return next(iter(self))

    def add(self, request: Request) -> None:
        self._part_for(request)[request] = None
        self._size, self.workers = self._size + 1, self.workers + request.count

    def remove(self, request: Request) -> None:
        del self._part_for(request)[request]
        self._size, self.workers = self._size - 1, self.workers - request.count
        if not (request.leases or any(self._holders[request.holder])):
            del self._holders[request.holder]

    def end_turn(self, request: Request) -> None:
        if not request.leases:
            self._holders.move_to_end(request.holder)

    def _part_for(self, request: Request) -> OrderedDict[Request, None]:
        if request.leases:
            return self._recoveries
        urgent, others = self._holders.setdefault(request.holder, (OrderedDict(), OrderedDict()))
        return urgent if request.urgent else others


class Queue:
    """A part of `Pool`. Where a method takes `held`, that is `Leases.held()`."""

    def __init__(self, capacity: int, leases: Leases, ceiling: int) -> None:
        self.capacity, self._ceiling = min(capacity, ceiling), ceiling
        self.quotas: Mapping[str, int] = {}  # by owner
        self.snapshots: Mapping[str, set[str]] = {}  # the names of those that count towards the quotas
        self.by_key: dict[tuple[str, str], Request] = {}  # those for new leases, by owner and key
        self.recoveries: dict[str, Request] = {}  # the others, by their lease's id
        self.decided: set[Request] = set()  # those that wait for room no longer, and still have callers
        self._leases = leases
        self._lines: dict[str, Line] = {}  # by owner, and none is empty
        self._entries: dict[Request, _Entry] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request: Request) -> bool:
        return request in self._entries

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(self._lines.values())

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        self.quotas = quotas
        self._refuse_what_never_fits()

    def set_snapshots(self, snapshots: Mapping[str, set[str]]) -> None:
        self.snapshots = snapshots

    def of(self, owner: str) -> Line:
        return self._lines.get(owner) or Line()

    def add(self, request: Request) -> None:
        """For new leases."""
        if error := self._never_fits(request):
            raise error
        waiting = len(self.of(request.owner)) + 1
        limits.check("The number of waiting acquires", waiting, limits.WAITING_ACQUIRES, "Wait.")
        self.insert(request)

    def insert(self, request: Request) -> None:
        self._lines.setdefault(request.owner, Line()).add(request)
        self._entries[request] = _Entry(next(self._numbers))
        if request.leases:
            self.recoveries[request.leases[0].id] = request
        else:
            self.by_key[request.owner, request.key] = request

    def discard(self, request: Request) -> None:
        if not self._entries.pop(request, None):
            return
        self._lines[request.owner].remove(request)
        if not self._lines[request.owner]:
            del self._lines[request.owner]
        if request.leases:
            del self.recoveries[request.leases[0].id]
        else:
            del self.by_key[request.owner, request.key]
        if request.callers:
            self.decided.add(request)

    def refuse(self, request: Request, error: FarmError) -> None:
        self.discard(request)
        request.error = error

    def resize(self, capacity: int) -> None:
        self.capacity = min(capacity, self._ceiling)
        self._refuse_what_never_fits()

    def how_to_grow(self) -> str:
        if self.capacity < self._ceiling:
            return "give the farm more --workers"
        return "raise the farm's `ulimit -n`, since its limit on open files allows no more workers"

    def first(self, held: Counter[str]) -> Request | None:
        """The one that goes next, as soon as it fits."""

        def rank(request: Request) -> tuple[int, int]:
            entry = self._entries[request]
            overdue = entry.overtaken >= max(self.capacity, _LEAST_OVERTAKING)
            return -1 if overdue else held[request.owner], entry.number

        return min(self._contenders(held), key=rank, default=None)

    def admit(self, request: Request, held: Counter[str]) -> None:
        for entry in map(self._entries.__getitem__, self._contenders(held)):
            if entry.number < self._entries[request].number:
                entry.overtaken += request.count
        self._lines[request.owner].end_turn(request)
        self.discard(request)

    def held_up_by_own_use(self) -> list[tuple[str, int]]:
        """Each owner whose next request waits for it to give something back, and how much."""
        held = self._leases.held()
        excesses = ((owner, self._excess(line.head, held)) for owner, line in self._lines.items())
        return [(owner, excess) for owner, excess in excesses if excess > 0]

    def most(self, owner: str) -> int:
        """The workers that the token could ever hold."""
        return min(self.quotas.get(owner, self.capacity), self.capacity)

    def room(self, owner: str) -> tuple[int, str]:
        """As `Pool.room`."""
        held = self._leases.held()
        free, own = self.capacity - held.total(), self.of(owner).workers
        others = [head for head in self._contenders(held) if head.owner != owner]
        wanted = own + sum(
            min(self.of(head.owner).workers, self._allowance(head.owner, held, head)) for head in others
        )
        room = max(free - wanted, 0)
        if (allowed := max(self._allowance(owner, held) - own, 0)) < room:
            return allowed, self._use_of_quota(owner, held)
        if room < free and (leader := self.first(held) or self.of(owner).head):
            return room, f"it keeps {free - room} more for its queue, led by {_asker(leader, owner)}"
        return room, ""

    def check_overlap(self, owner: str) -> None:
        """A worker that envs are leaving has no reservation, so those have bounds of their own."""
        own = self._leases.of(owner)
        share = max(sum(lease.reserved for lease in own), self.capacity // 2)
        bounds = [
            ("This token", own, min(share, self.most(owner))),
            ("The farm", list(self._leases.values()), self.capacity),
        ]
        for who, leases, most in bounds:
            if sum(len(lease.formers) for lease in leases) >= most:
                raise FarmFull(
                    f"{who} is moving envs out of {_counted(most, 'worker')}, the most that it may. "
                    "Ask again when some have moved."
                )

    def why_over_quota(self, request: Request) -> str | None:
        if request not in self._entries or request.owner not in self.quotas:
            return None
        held, line = self._leases.held(), self.of(request.owner)
        over = max(self._over_quota(one, held) for one in (line.head, request))
        return self._use_of_quota(request.owner, held) if over > 0 else None

    def why_behind(self, request: Request) -> str | None:
        if request not in self._entries or (held := self._leases.held()).total() >= self.capacity:
            return None
        head = self.of(request.owner).head
        ahead = self.first(held) if head is request else head
        return f"it waits behind {_asker(ahead, request.owner)}" if ahead and ahead is not request else None

    def _contenders(self, held: Counter[str]) -> list[Request]:
        return [line.head for line in self._lines.values() if self._excess(line.head, held) <= 0]

    def _excess(self, request: Request, held: Counter[str]) -> int:
        """How much its token must give back before it fits, whatever other tokens do."""
        return (
            0 if is_start_up_check(request) else request.count - self._allowance(request.owner, held, request)
        )

    def _allowance(self, owner: str, held: Counter[str], request: Request | None = None) -> int:
        """How many more workers the token could have if it had the farm to itself."""
        room = self.capacity - held[owner]
        return min(room, self._left_of_quota(owner, held, request)) if owner in self.quotas else room

    def _over_quota(self, request: Request, held: Counter[str]) -> int:
        return request.count - self._left_of_quota(request.owner, held, request)

    def _left_of_quota(self, owner: str, held: Counter[str], request: Request | None) -> int:
        snapshots = count_snapshots(self.snapshots.get(owner, set()))
        uncounted = count_snapshots(self.snapshots.get(owner, set()) & request.uncounted) if request else 0
        return self.quotas[owner] - held[owner] - snapshots + uncounted

    def _use_of_quota(self, owner: str, held: Counter[str]) -> str:
        snapshots = count_snapshots(self.snapshots.get(owner, ()))
        use = f"{_counted(held[owner], 'worker')} and {_counted(snapshots, 'snapshot')}"
        return f"the token {token_name(owner)} has a quota of {self.quotas[owner]}, and holds {use}"

    def _refuse_what_never_fits(self) -> None:
        for request in list(self):
            if error := self._never_fits(request):
                self.refuse(request, error)

    def _never_fits(self, request: Request) -> FarmFull | None:
        if request.count <= (most := self.most(request.owner)):
            return None
        if most < self.capacity:
            return FarmFull(
                f"{request.count} workers can never fit: the token {token_name(request.owner)} has a quota "
                f"of {most}. Pack envs with envs_per_worker, or ask the farm's operator for a larger quota."
            )
        return FarmFull(
            f"{request.count} workers can never fit: this farm runs at most {self.capacity}. "
            f"Pack envs with envs_per_worker, or {self.how_to_grow()}."
        )


def _asker(first: Request, caller: str) -> str:
    if not reaches(caller, first.owner):
        return "a request of another token"
    wish = "to recover a lease" if first.leases else f"for {first.count} workers"
    return f"{first.holder}, who asked first {wish}"


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
