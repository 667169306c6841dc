"""The procedures that start leases: they get workers and build envs on them, all or none."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from farm_client.core import acquiring, workers
from farm_client.core.effects import FAILURES, NOW, Procedure
from farm_client.core.fleet import LACKING, Fleet, Need, each, find_lease
from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.core.states import Event
from farm_client.core.stream import Crashed
from farm_client.protocol.messages import Build, Op


class _TryElsewhere(Exception):
    """One farm is at fault, and the fleet has others."""


def build(lease: Lease) -> Procedure[None]:
    lease.describe((yield from workers.build(lease, vacant=False)))
    lease.fire(Event.BUILT)


def start(
    fleet: Fleet,
    needs: Sequence[Need],
    acquire: Callable[[float], Procedure[list[Lease]]],
    seconds: float,
    progress: Callable[[int], None] | None = None,
    procedure: Callable[[Lease], Procedure[Any]] = build,
) -> Procedure[list[Lease]]:
    """Runs `procedure` on each lease that `acquire` gives. `needs` has one for each, or one for all."""
    began, alike = (yield NOW), len(set(needs)) == 1

    def attempt(lease: Lease, need: Need) -> Procedure[bool]:
        farm = lease.streams[0].farm
        try:
            yield from procedure(lease)
            return True
        except Crashed as crashed:
            in_time = (yield NOW) < fleet.deadline(began, seconds)
            if not (farm.down_since and in_time and (yield from farm.has_others())):
                raise crashed.to_error(lease.where()) from None
        except LACKING as error:
            if not (yield from fleet.pass_over(farm, error, need)):
                raise
        if alike:
            raise _TryElsewhere
        return False  # the others go on, so that one try tells where each of them cannot be

    while True:
        leases = yield from acquire(max(fleet.deadline(began, seconds) - (yield NOW), 0))
        wanted = dict(zip(leases, itertools.cycle(needs)))
        with contextlib.suppress(_TryElsewhere):
            started = yield from workers.all_or_none(
                leases, [*map(attempt, leases, wanted.values())], progress
            )
            try:
                if not (all(started) and (yield from _agree_on_versions(fleet, wanted))):
                    raise _TryElsewhere
                return leases
            except FAILURES:
                yield from each(map(workers.close, leases), shielded=True)
                raise


def may_share_a_process(fleet: Fleet, env: str | None, options: Options) -> Procedure[bool]:
    """Whether the env of this id may, on every farm that has it. It warms workers up, too."""
    answers: dict[Lease, list[Any]] = {}

    def acquire(seconds: float) -> Procedure[list[Lease]]:
        granted = yield from acquiring.sample(fleet, Need(env), seconds)
        return [Lease(fleet, one, Build([]), options) for one in granted]

    def prepare(lease: Lease) -> Procedure[None]:
        yield from workers.set_up(lease)
        seconds = lease.streams[0].start_timeout + lease.grant.call_timeout
        answers[lease] = yield from workers.ask(lease, seconds, Op.PREPARE, lease.grant.env)

    leases = yield from start(fleet, [Need(env)], acquire, options.acquire_timeout, procedure=prepare)
    yield from each(map(workers.close, leases), shielded=True)
    return all(answers[lease] == [True] for lease in leases)


def attach(fleet: Fleet, lease_id: str, options: Options) -> Procedure[Lease]:
    """Takes over envs that another holder has built."""
    granted = yield from find_lease(fleet.listing, lease_id, options.acquire_timeout)
    lease = Lease(fleet, granted, Build([]), options)
    try:
        if lease.grant.crash:
            raise Crashed(lease.streams[0], lease.grant.crash)
        lease.adopt((yield from workers.ask(lease, lease.streams[0].timeout, Op.DESCRIBE)))
    except Crashed as crashed:
        raise crashed.to_error(lease.where()) from None
    lease.fire(Event.BUILT)
    return lease


def _agree_on_versions(fleet: Fleet, needs: dict[Lease, Need]) -> Procedure[bool]:
    """If they differ, the simulator's version with the most room is kept, and other farms are passed over."""
    kinds: dict[tuple[Any, ...], dict[str, str]]
    kinds = {(one.streams[0].farm, *one.build.versions.items()): one.build.versions for one in needs}

    def room(kind: tuple[Any, ...]) -> int:
        agreeing = {other[0] for other in kinds if not workers.clashes(kinds[other], kinds[kind])}
        return sum(farm.offer.room for farm in agreeing if farm.offer)

    kept: dict[str, str] = {}
    for kind in sorted(kinds, key=room, reverse=True):
        if not workers.clashes(kinds[kind], kept):
            kept |= kinds[kind]
    errors = {one: error for one in needs if (error := workers.version_error(one, one.build.versions, kept))}
    for lease, error in errors.items():
        if not (yield from fleet.pass_over(lease.streams[0].farm, error, needs[lease])):
            raise error
    return not errors
