"""What a worker needs first: the user's code, and on an embedded farm the trainer's surroundings."""

import dataclasses
import os
import sys

from farm_client.building import py_modules as modules
from farm_client.building.py_modules import PyModules
from farm_client.core.options import Options
from farm_client.farms import address as addressing
from farm_client.farms.address import Addresses
from farm_client.farms.fleet import Fleet
from farm_client.protocol.messages import Surroundings

_embedded: set[str] = set()  # the URLs of the farms that this process has started


def note_embedded(url: str, running: bool) -> None:
    (_embedded.add if running else _embedded.discard)(addressing.parse(url).url())


def reach(
    address: Addresses, token: str | None, options: Options, py_modules: PyModules
) -> tuple[Fleet, Options]:
    """Reads the user's files now, so that whatever is rebuilt later gets this very code."""
    paths = modules.paths(py_modules)
    archive = modules.pack(paths) if paths else None
    fleet = Fleet(address, token, archive)
    return fleet, surrounded(
        fleet, dataclasses.replace(options, py_modules=paths, code=archive.digest if archive else None)
    )


def surrounded(fleet: Fleet, options: Options) -> Options:
    if not (_embedded and isinstance(url := fleet.without_tokens(), str) and url in _embedded):
        return dataclasses.replace(options, surroundings=None)
    surroundings = Surroundings(os.getcwd(), [os.path.abspath(entry) for entry in sys.path], dict(os.environ))
    return dataclasses.replace(options, surroundings=surroundings)
