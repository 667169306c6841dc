"""Keeps an env to the version of its simulator, on every worker that it or a copy of it gets."""

from collections.abc import Mapping

from farm_client.core.effects import HasOthers, Procedure
from farm_client.core.lease import Lease
from farm_client.core.states import State
from farm_client.protocol.errors import UnknownEnv
from farm_client.protocol.messages import Description
from farm_client.protocol.text import printable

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


def keep(lease: Lease, built: Description) -> Procedure[None]:
    """After each build. The user's own code may change on the env's own farm, as by `farm renew`."""
    farm, found, wanted = lease.streams[0].farm, built.versions, lease.build.versions
    home = lease.built_on or (lease.state is not State.STARTING and lease.workers[0][0])  # a fork built none
    if clashes(found, wanted) and (farm is home or not (yield HasOthers(farm))):
        wanted = {name: wanted[name] for name in wanted if name.partition(" ")[0] not in built.modules}
    if error := refusal(lease, found, wanted):
        raise error
    lease.note_versions(found)
