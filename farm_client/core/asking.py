"""Requests that the procedures of a lease make on their own account."""

from typing import Any

from msgspec.structs import replace

from farm_client.core import connecting
from farm_client.core.effects import Procedure
from farm_client.core.lease import Lease
from farm_client.core.stream import Stream
from farm_client.protocol.messages import Description, Op, fields, parse


def ask(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[list[Any]]:
    """The results of a request to the newest worker. Raises if an env did."""
    request = lease.request(op, *args)
    results, notes = yield from connecting.exchange(lease.streams[0], request, seconds)
    if notes and (errors := lease.note(notes, request.number)):
        raise errors[0]
    return results


def describe(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[Description]:
    return parse(next(iter((yield from ask(lease, seconds, op, *args))), None), Description)


def build(lease: Lease, *, vacant: bool) -> Procedure[Description]:
    stream = lease.streams[0]
    wanted = replace(
        lease.build, vacant=vacant, timeout=stream.start_timeout, journal_bytes=lease.journal.limit
    )
    seconds = stream.start_timeout * lease.size + (0 if stream.hears_progress else stream.grant.call_timeout)
    return (yield from describe(lease, seconds, Op.BUILD, fields(wanted)))


def let_go(lease: Lease, stream: Stream) -> Procedure[None]:
    """Gives back one of several workers."""
    shares_id = sum(other.grant.lease == stream.grant.lease for other in lease.streams) > 1
    yield from connecting.release(stream, lease.request(Op.CLOSE), keep_lease=shares_id)
    lease.drop(stream)
