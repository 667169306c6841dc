"""From a user's arguments to a blocking driver whose envs are built."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from farm_client.building import py_modules as modules
from farm_client.building.py_modules import PyModules
from farm_client.core import acquiring, starting
from farm_client.core.effects import Procedure
from farm_client.core.fleet import Fleet, Need
from farm_client.core.lease import Lease, differing
from farm_client.core.options import Options
from farm_client.farms import address as addressing
from farm_client.farms import fetching, output
from farm_client.farms.address import Addresses
from farm_client.farms.listing import AddressListing
from farm_client.protocol.messages import Build, Op, Recipe, Surroundings, parse
from farm_client.protocol.spaces import CustomSpace, custom_spaces
from farm_client.protocol.values import encode, loads
from farm_client.support import progress
from farm_client.transport.driver import Driver
from farm_client.transport.procedures import run

_embedded: set[str] = set()  # the URLs of the farms that this process has started


def note_embedded(url: str, running: bool) -> None:
    (_embedded.add if running else _embedded.discard)(addressing.parse(url).url())


def reach(
    address: Addresses, token: str | None, options: Options, py_modules: PyModules
) -> tuple[Fleet, Options]:
    """Reads the user's files now, so that whatever is rebuilt later gets this very code."""
    options = dataclasses.replace(options, fetch_to=_fetch_folder(options.fetch_to))
    paths = modules.paths(py_modules)
    archive = modules.pack(paths) if paths else None
    fleet = Fleet(AddressListing(address, token), archive)
    return fleet, surrounded(
        fleet, dataclasses.replace(options, py_modules=paths, code=archive.digest if archive else None)
    )


def _fetch_folder(fetch_to: object) -> str | None:
    """Makes it and returns its absolute path. A bad one raises now, and not at the end of the run."""
    if fetch_to is None:
        return None
    if not (isinstance(fetch_to, str | os.PathLike) and os.fspath(fetch_to)):
        raise ValueError(f"fetch_to must be the path of a folder, not {fetch_to!r}.")
    try:
        os.makedirs(path := os.path.abspath(os.path.expanduser(os.fsdecode(fetch_to))), exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ValueError(
            f"fetch_to cannot be {path} ({error.strerror}). Give a folder to write to."
        ) from None
    return path


def surrounded(fleet: Fleet, options: Options) -> Options:
    """The workers of a farm that this process has started take on its surroundings."""
    if not (_embedded and isinstance(url := fleet.listing.address, str) and url in _embedded):
        return dataclasses.replace(options, surroundings=None)
    surroundings = Surroundings(os.getcwd(), [os.path.abspath(entry) for entry in sys.path], dict(os.environ))
    return dataclasses.replace(options, surroundings=surroundings)


def open_leases(
    fleet: Fleet, env: str | None, builds: Sequence[Build], options: Options, sizes: Sequence[int] = ()
) -> Driver:
    """One lease for each build, started in parallel. For a vector, `sizes` counts the envs of each."""
    options = dataclasses.replace(options, journal_bytes=max(options.journal_bytes // len(builds), 1))
    names = {
        first: _name(first, env) for first in {build.recipes[0] for build in builds} - {builds[0].recipes[0]}
    }
    needs = [Need(names.get(build.recipes[0], env), frozenset(build.recipes)) for build in builds]

    leases: list[Lease] = []

    def acquire(seconds: float) -> Procedure[list[Lease]]:
        firsts = itertools.accumulate(sizes, initial=0) if sizes else [None]
        each = zip((yield from acquiring.place(fleet, needs, seconds)), builds, firsts, strict=False)
        leases[:] = [Lease(fleet, granted, build, options, first) for granted, build, first in each]
        return leases

    try:
        with progress.bar("Starting workers", len(builds), show=bool(sizes)) as report:
            run(starting.start(fleet, needs, acquire, options.acquire_timeout, report))
    except BaseException:
        Driver(leases, fetching.finish).close()  # for their warnings, and for files that may tell why
        raise
    return driver_for(leases)


def _name(recipe: bytes, first: str | None) -> str | None:
    """What the daemon is to call this env, in a vector whose first env it calls `first`."""
    if (read := parse(loads(recipe), Recipe)).factory is None:
        return read.env
    return first if first and first.startswith("<") else "<factory>"


def driver_for(leases: Sequence[Lease]) -> Driver:
    """Once their envs have been built."""
    first, driver = leases[0], Driver(leases, after_close=_after_close)
    with closed_on_error(driver):  # a warning may be an error
        bind_spaces(driver)
        for lease in leases:
            if names := differing(first.modules, lease.modules):
                lease.warn_once(f"runs another version of {names} than env 0. Send it with py_modules.")
        if first.options.forward_output:
            output.forward(leases)
        fetching.follow(leases)
        driver.keep_alive()
        driver.issue_warnings()
    return driver


def _after_close(leases: Sequence[Lease]) -> None:
    output.finish(leases)
    fetching.finish(leases)


@contextlib.contextmanager
def closed_on_error(env: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        env.close()
        raise


def bind_spaces(driver: Driver) -> None:
    """Lets the first env's real custom spaces answer for their stand-ins."""
    description = driver.leases[0].description
    for number, space in enumerate(custom_spaces(description.observation_space, description.action_space)):
        if isinstance(space, CustomSpace):
            space.bind(functools.partial(_ask_space, driver, number))


def _ask_space(driver: Driver, number: int, method: str, *args: Any) -> Any:
    return driver.results(driver.start(Op.SPACE, encode((number, method, args), "arguments")))[0]
