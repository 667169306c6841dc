"""`Snapshot` and `resume`, and the methods that every kind of remote env has for them."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from gymnasium.spaces import Space

from farm_client.building import opening, py_modules
from farm_client.core import copying
from farm_client.core.calls import Call
from farm_client.core.effects import Procedure
from farm_client.core.fleet import Fleet
from farm_client.core.journal import Saved
from farm_client.core.lease import Lease
from farm_client.core.options import Options, positive
from farm_client.farms.address import Addresses
from farm_client.farms.listing import AddressListing
from farm_client.protocol.errors import FarmError, SnapshotLost
from farm_client.protocol.messages import Recipe, parse
from farm_client.protocol.spaces import walk
from farm_client.protocol.values import dumps, loads
from farm_client.spec import with_known_tokens
from farm_client.transport.driver import Driver
from farm_client.transport.procedures import run

T = TypeVar("T")
C = TypeVar("C", bound="Copyable")
_CLASS_ID = re.compile(rb"\x8c\x20[0-9a-f]{32}")  # cloudpickle draws one in each process


class Layer(NamedTuple):
    """The client's own state of one object: an env, a vector, or an adapter around either."""

    kind: type[Copyable]
    form: str
    state: dict[str, Any]


class Snapshot:
    """A saved state of an env, for `restore` and `resume`. `env.snapshot()` returns it.

    The state stays on the farm, so this object is small, unless it is portable. It can be pickled, holds no
    token, and is a context manager.
    """

    def __init__(self, parts: list[Saved], options: Options, layers: list[Layer], fleet: Fleet) -> None:
        self._parts, self._options, self._layers = parts, options, layers
        self._fleet: Fleet | None = fleet
        self._address = fleet.listing.address
        self._closed = False

    def close(self) -> None:
        """Frees the state on the farm. Envs that were made from it go on. It never raises."""
        if not self._closed:
            run(self._free())
            self._closed = True

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Snapshot of {self._layers[-1].form}{', closed' * self._closed}>"

    def __getstate__(self) -> dict[str, Any]:
        """Only public classes and plain data, so that later releases can read it."""
        return {
            "parts": dumps([_as_data(saved) for saved in self._parts]),
            "options": {**self._options.as_arguments(), "code": self._options.code},
            "layers": [tuple(layer) for layer in self._layers],
            "address": self._address,
            "closed": self._closed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parts, self._options = parse(loads(state["parts"]), list[Saved]), Options(**state["options"])
        self._layers = [Layer(*layer) for layer in state["layers"]]
        self._fleet, self._address, self._closed = None, state["address"], state["closed"]

    def _reach(self, address: Addresses = None, token: str | None = None) -> Fleet:
        if address is None and token is None:
            return self._fleet or Fleet(AddressListing(with_known_tokens(self._address)), self._code())
        return Fleet(AddressListing(self._address if address is None else address, token), self._code())

    def _code(self) -> Any:
        """Another farm lacks the py_modules. It is sent those that are here now, unless they have changed."""
        if self._fleet:
            return self._fleet.code
        with contextlib.suppress(OSError, ValueError, FarmError):
            if self._options.code and not all(saved.workers for saved in self._parts):
                return py_modules.pack(self._options.py_modules)
        return None

    def _free(self) -> Procedure[None]:
        return copying.free(self._reach().listing, copying.ids(self._parts))

    def _note_home(self, fleet: Fleet) -> None:
        """One that was unpickled can now be closed, with the token that has resumed it."""
        self._fleet = self._fleet or fleet

    def _open_parts(self) -> list[Saved]:
        if self._closed:
            raise SnapshotLost("The snapshot is gone: it was closed. Take another.")
        return self._parts

    def _parts_for(self, forms: list[tuple[type, str]], leases: Sequence[Lease]) -> list[Saved]:
        """Raises unless objects of these kinds and forms, around these leases, can be restored from it."""
        layers, parts, options = self._layers, self._open_parts(), leases[0].options
        ours = [layer[:2] for layer in layers], [saved.build["track"] for saved in parts]
        if ours != (forms, [lease.build.track for lease in leases]):
            raise ValueError(
                f"The snapshot is of {layers[-1].form} with on_crash={self._options.on_crash!r}, "
                f"and this is {forms[-1][1]} with on_crash={options.on_crash!r}. "
                "Use farm_client.resume, which makes a new env."
            )
        if tuple(self._options.crash_on) != tuple(options.crash_on):
            raise ValueError("The snapshot is of an env with another crash_on. Use farm_client.resume.")
        if bool(self._options.fetch_to) != bool(options.fetch_to):
            raise ValueError("Only one of this env and the snapshot's has fetch_to. Use farm_client.resume.")
        if self._options.code != options.code:
            raise ValueError("The snapshot is of another version of py_modules. Use farm_client.resume.")
        for saved, lease in zip(parts, leases, strict=True):
            if [*map(_arguments, saved.build["recipes"])] != [*map(_arguments, lease.build.recipes)]:
                raise ValueError(
                    "The snapshot is of an env that was made with other arguments, wrappers or code. "
                    "Use farm_client.resume, which makes a new env."
                )
        return parts

    def _copies(self, fleet: Fleet, count: int) -> list[Any]:
        parts, drivers = self._open_parts(), list[Driver]()
        leases = run(copying.copy(fleet, parts, opening.surrounded(fleet, self._options), count))
        try:
            self._note_home(fleet)
            for at in range(0, len(leases), len(parts)):
                drivers.append(opening.driver_for(leases[at : at + len(parts)]))
            made: list[Any] = drivers
            for kind, _, state in self._layers:
                made = [kind._copy_around(inner, copy.deepcopy(state)) for inner in made]
        except BaseException:
            for driver in (*drivers, Driver(leases[len(drivers) * len(parts) :])):
                driver.close()
            raise
        return made


@functools.lru_cache(16)
def _arguments(data: bytes) -> bytes:
    """Those of a recipe, without what differs when the same env is made twice."""
    recipe = parse(loads(data), Recipe)
    kwargs = recipe.kwargs | {"seed": None} if recipe.api == "native" else recipe.kwargs
    wrappers = [(one.name, one.args, sorted(one.kwargs.items()), one.code) for one in recipe.wrappers]
    code = recipe.factory, recipe.code_kwargs
    return _CLASS_ID.sub(b"", dumps((recipe.api, sorted(kwargs.items()), wrappers, code)))


def _as_data(saved: Saved) -> dict[str, Any]:
    return msgspec.structs.asdict(saved) | {
        "history": saved.history and msgspec.structs.asdict(saved.history)
    }


def resume(snapshot: Snapshot, address: Addresses = None, *, token: str | None = None) -> Any:
    """Returns a new env of the original's kind in the snapshot's state, with the original's settings.

    Any process may call it. The default address is the original's. See docs/guide/snapshots.md.
    """
    env = checked(snapshot)._copies(snapshot._reach(address, token), 1)[0]
    try:
        env._resumed(snapshot._layers[-1].state)
    except BaseException:
        env.close()
        raise
    return env


class Copyable:
    """A subclass lies around a driver or another `Copyable`, and says what state it has at the client."""

    def snapshot(self, keep: float | None = None, *, portable: bool = False) -> Snapshot:
        """Saves the present state on the farm, in mid-episode too, and returns a `Snapshot`.

        The snapshot lasts until it or this env is closed. With `keep` it lasts for that many seconds, even if
        the env is closed or this process is killed. A `portable` one holds the env's history, so it lasts
        for ever and works on any farm. That needs `on_crash="replay"`.
        """
        return self._with_snapshot(checked_keep(keep), lambda snapshot: snapshot, portable)

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a snapshot's state, any number of times.

        The snapshot may be of another env that was made with the same arguments.
        """
        driver, objects = self._unwrap()
        forms = [(type(one), one._form()) for one in objects]
        parts, first = checked(snapshot)._parts_for(forms, driver.leases), driver.leases[0]
        run(copying.check_all_there(first.fleet.listing, parts, first.options.acquire_timeout))
        calls = _complete(driver, [*map(Call.restore, driver.leases, parts)])
        if errors := [call.errors[0] for call in calls if call.errors]:
            if len(errors) < len(calls):
                errors[0].add_remark("The other envs have been restored. Restore again, or reset.")
            raise errors[0]
        for one, layer in zip(objects, snapshot._layers, strict=True):
            one._rewind(copy.deepcopy(layer.state))

    def fork(self: C, count: int = 1) -> list[C]:
        """Returns a list of `count` independent copies in the present state. Close each of them."""
        return self._fork(positive("count", count))

    def __deepcopy__(self: C, memo: dict[int, Any]) -> C:
        memo[id(self)] = twin = self._fork(1)[0]
        for name in vars(self).keys() - vars(twin).keys():  # what the user has put on this object
            vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
        return twin

    def _fork(self: C, count: int) -> list[C]:
        twins: list[C] = []

        def make_copies(snapshot: Snapshot) -> list[C]:
            twins.extend(snapshot._copies(snapshot._reach(), count))
            snapshot.close()
            return twins

        try:
            return self._with_snapshot(None, make_copies)
        except BaseException:  # Ctrl-C while the snapshot is closed
            for twin in twins:
                twin._unwrap()[0].close()
            raise

    def _with_snapshot(self, keep: float | None, use: Callable[[Snapshot], T], portable: bool = False) -> T:
        """If this raises, Ctrl-C included, the snapshot is freed."""
        driver, objects = self._unwrap()
        for one in objects:
            one._check_at_rest()
        calls = [copying.snapshot_call(lease, keep, portable) for lease in driver.leases]
        try:
            parts = run(copying.parts_of(_complete(driver, calls)))
            layers = [Layer(type(one), one._form(), copy.deepcopy(one._client_state())) for one in objects]
            return use(Snapshot(parts, driver.leases[0].options, layers, driver.leases[0].fleet))
        except BaseException:
            if all(call.done for call in calls):
                run(copying.discard(calls))
            else:  # the workers may still take it
                driver.finish_in_background(calls, then=lambda: run(copying.discard(calls)))
            raise

    def _unwrap(self) -> tuple[Driver, list[Copyable]]:
        """The driver, and the objects around it from the inside out."""
        if isinstance(inner := self._inner(), Copyable):
            driver, objects = inner._unwrap()
            return driver, [*objects, self]
        return inner, [self]

    def _inner(self) -> Driver | Copyable:
        raise NotImplementedError

    def _form(self) -> str:
        """In words, what must be the same for a restore."""
        raise NotImplementedError

    def _check_at_rest(self) -> None:
        """Raises if results are under way that a copy could not deliver."""

    def _client_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _rewind(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _resumed(self, state: dict[str, Any]) -> None:
        """Takes up what belongs to the run, and so to no fork."""

    @classmethod
    def _copy_around(cls: type[C], inner: Any, state: dict[str, Any]) -> C:
        raise NotImplementedError


def _complete(driver: Driver, calls: list[Call]) -> list[Call]:
    driver.submit(calls)
    for call in calls:  # one by one, since a wait for several ends at the first crash
        driver.wait([call])
    return calls


def generators_of(*spaces: Space[Any]) -> dict[int, Any]:
    """Those that have been seeded or used, so that a copy's spaces draw the same samples."""
    return {at: space._np_random for at, space in enumerate(walk(*spaces)) if space._np_random is not None}


def set_generators(generators: dict[int, Any], *spaces: Space[Any]) -> None:
    for at, space in enumerate(walk(*spaces)):
        vars(space)["_np_random"] = generators.get(at)


def checked_keep(keep: object) -> float | None:
    if keep is None:
        return None
    if isinstance(keep, bool) or not isinstance(keep, numbers.Real) or not 0 < float(keep) < math.inf:
        raise ValueError(f"keep must be a number of seconds above 0, or None, not {keep!r}.")
    return float(keep)


def checked(snapshot: object) -> Snapshot:
    if not isinstance(snapshot, Snapshot):
        raise TypeError(
            f"A Snapshot, as `env.snapshot()` returns it, was expected, not a {type(snapshot).__name__}."
        )
    return snapshot
