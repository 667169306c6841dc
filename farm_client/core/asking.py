"""Requests that the procedures of a lease make on their own account."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from farm_client.core import connecting
from farm_client.core.effects import HasOthers, Procedure, Upload
from farm_client.core.lease import Lease
from farm_client.core.states import State
from farm_client.core.stream import Stream
from farm_client.protocol.errors import ProtocolError, UnknownEnv
from farm_client.protocol.messages import Description, Op, fields, parse
from farm_client.protocol.text import printable

_UPLOADS = 3  # others' uploads may push ours out of the farm's cache before the worker has it


def ask(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[list[Any]]:
    """The results of a request to the newest worker. Raises if an env did."""
    request = lease.request(op, *args)
    results, notes = yield from connecting.exchange(lease.streams[0], request, seconds)
    if notes and (errors := lease.note(notes, request.number)):
        raise errors[0]
    return results


def describe(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[Description]:
    return parse(next(iter((yield from ask(lease, seconds, op, *args))), None), Description)


def set_up(lease: Lease) -> Procedure[None]:
    """Gives the newest worker the user's code, which is sent only if its farm lacks it."""
    stream, options = lease.streams[0], lease.options
    surroundings = options.surroundings and fields(options.surroundings)
    for _ in range(_UPLOADS if options.set_up else 0):
        seconds = stream.start_timeout + stream.grant.call_timeout
        if (yield from ask(lease, seconds, Op.SET_UP, options.code, surroundings)) == [True]:
            return
        yield Upload(stream.farm, options.code or "", options.acquire_timeout)
    if options.set_up:
        raise ProtocolError(
            f"{lease.where()}: the farm loses py_modules once it has them. Check its state directory."
        )


def build(lease: Lease, *, vacant: bool) -> Procedure[Description]:
    yield from set_up(lease)
    stream = lease.streams[0]
    wanted = replace(
        lease.build, vacant=vacant, timeout=stream.start_timeout, journal_bytes=lease.journal.limit
    )
    description = yield from describe(lease, stream.start_timeout * lease.size, Op.BUILD, fields(wanted))
    yield from _keep_versions(lease, description)
    lease.note_modules(description.modules)
    return description


def let_go(lease: Lease, stream: Stream) -> Procedure[None]:
    """Gives back one of several workers."""
    shares_id = sum(other.grant.lease == stream.grant.lease for other in lease.streams) > 1
    yield from connecting.release(stream, lease.request(Op.CLOSE), keep_lease=shares_id)
    lease.drop(stream)


def end_other_snapshots(lease: Lease) -> Procedure[None]:
    """Those that earlier workers took for a replay, and that are no env's base any more."""
    if lease.build.track:
        yield from ask(lease, lease.streams[0].timeout, Op.KEEP_SNAPSHOTS, sorted(lease.journal.snapshots))


Versions = Mapping[str, str]  # by a name that starts with a module's


def clashes(found: Versions, wanted: Versions) -> list[str]:
    return [name for name, version in found.items() if wanted.get(name, version) != version]


def refusal(lease: Lease, found: Versions, wanted: Versions) -> UnknownEnv | None:
    if not (names := clashes(found, wanted)[:2]):
        return None
    has, keeps = (printable(" and ".join(f"{name} {one[name]}" for name in names)) for one in (found, wanted))
    return UnknownEnv(
        f"{lease.where()} would run {has}, but this run keeps to {keeps}, since results can differ. "
        "Install that version there and run `farm renew`, or send your own code with py_modules."
    )


def _keep_versions(lease: Lease, built: Description) -> Procedure[None]:
    """After each build. The user's own code may change on the env's own farm, as by `farm renew`."""
    farm, found, wanted = lease.streams[0].farm, built.versions, lease.build.versions
    home = lease.built_on or (lease.state is not State.STARTING and lease.workers[0][0])  # a fork built none
    if clashes(found, wanted) and (farm is home or not (yield HasOthers(farm))):
        wanted = {name: wanted[name] for name in wanted if name.partition(" ")[0] not in built.modules}
    if error := refusal(lease, found, wanted):
        raise error
    lease.note_versions(found)
