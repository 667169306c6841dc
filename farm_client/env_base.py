"""What the blocking and the asyncio client of one env have in common. None of it talks to a farm."""

import sys
import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from farm_client.building import opening, recipes
from farm_client.building.py_modules import PyModules
from farm_client.building.recipes import EnvLike, WrapperLike
from farm_client.core.fleet import Fleet
from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.farms.address import Addresses, without_tokens
from farm_client.protocol.errors import EnvError, FarmError, ProtocolError
from farm_client.protocol.messages import SPACES, Build
from farm_client.protocol.spaces import share_generators
from farm_client.protocol.values import Message, dumps, encode, loads, travels
from farm_client.snapshot import generators_of


class Plan(NamedTuple):
    fleet: Fleet
    options: Options
    build: Build
    arguments: dict[str, Any]  # for `make`, to get another such env. They hold no token
    human: bool  # the farm draws frames, for the client to show


def plan_env(
    env: EnvLike,
    address: Addresses,
    token: str | None,
    wrappers: Iterable[WrapperLike],
    options: Options,
    py_modules: PyModules,
    env_kwargs: dict[str, Any] | None,
    kwargs: dict[str, Any],
) -> Plan:
    fleet, options = opening.reach(address, token, options, py_modules)
    wrappers = recipes.as_list(wrappers)
    remote_kwargs = (env_kwargs or {}) | kwargs
    human = remote_kwargs.get("render_mode") == "human"
    if human:
        remote_kwargs["render_mode"] = "rgb_array"
    build = Build([recipes.write(env, wrappers, remote_kwargs)], track=options.replays)
    arguments = {
        "env": env,
        "address": without_tokens(address),
        "wrappers": [recipes.by_name(wrapper) for wrapper in wrappers],
        "env_kwargs": env_kwargs,
        **options.as_arguments(),
        **kwargs,
    }
    return Plan(fleet, options, build, arguments, human)


class SingleEnv:
    def __init__(self, lease: Lease, arguments: dict[str, Any], *, human: bool = False) -> None:
        self._lease, self._arguments = lease, arguments
        self._description = description = lease.description
        self.observation_space: gymnasium.Space[Any] = description.observation_space
        self.action_space: gymnasium.Space[Any] = description.action_space
        self.metadata: dict[str, Any] = description.metadata
        self.render_mode: str | None = "human" if human else description.render_mode
        self._human = human
        self._last_frame: tuple[str, Any] | None = None  # of this episode, with the worker that drew it

    @property
    def lease_id(self) -> str:
        """The id under which the farm knows this env. With it and the token, a client can `attach`."""
        return self._lease.grant.lease

    def _begin_episode(self, seed: int | None, options: dict[str, Any] | None) -> Message:
        self._last_frame = None
        return encode({"seed": plain_seed(seed), "options": options}, "reset")

    def _sole(self, results: list[Any]) -> Any:
        if len(results) != 1 or type(results[0]) is not tuple or len(results[0]) < 2:
            raise ProtocolError(f"{self._lease.where()} sent a malformed reply.")
        return results[0]

    def _follow_spaces(self) -> None:
        description = self._lease.description
        for name in SPACES:
            if (new := getattr(description, name)) is not getattr(self._description, name):
                vars(self)[name] = updated_space(getattr(self, name), new)  # an assignment would go back
        self._description = description

    def _drawn(self, frame: Any) -> Any:
        self._last_frame = self._lease.grant.worker, frame
        return frame

    def _frame_after(self, error: EnvError) -> Any:
        """A crash leaves no episode to draw, so the last frame stands, as the last observation does."""
        last = self._last_frame
        if last is None or last[0] == self._lease.grant.worker:
            raise error
        return last[1]

    def _form(self) -> str:
        return f"one {self._lease.grant.env} with render_mode={self.render_mode!r}"

    def _client_state(self) -> dict[str, Any]:
        return {
            "arguments": {name: value for name, value in self._arguments.items() if travels(value)},
            "human": self._human,
            "names": [],
            "generator": (None, None),
            "generators": generators_of(self.observation_space, self.action_space),
        }

    def _rewind(self, state: dict[str, Any]) -> None:
        """The spaces keep their generators, or a planner would sample the same actions after each restore."""
        self._last_frame = None
        description = self._lease.description
        for name in SPACES if description is not self._description else ():
            if (space := getattr(description, name)) != getattr(self._description, name):
                vars(self)[name] = space
        self._description = description


def plain_seed(seed: int | None) -> int | None:
    return int(seed) if isinstance(seed, np.integer) else seed


def updated_space(old: gymnasium.Space[Any], new: gymnasium.Space[Any]) -> gymnasium.Space[Any]:
    """If the env only seeded the space, the old object is kept, since the user may hold on to it."""
    share_generators(old, new)
    return old if dumps(old) == dumps(new) else new


class ReadValues:
    """The containers that were read as `env.unwrapped.config`, since the env last ran."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[Any, bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._read)

    def add(self, name: str, value: Any) -> Any:
        """Returns what to give the user: an object to which nothing else of ours refers."""
        self._settle(name, warn=False)  # `config["a"] = env.config["b"]` may come before an assignment
        if isinstance(value, dict | list | tuple | set | deque | bytearray) and (data := contents(value)):
            self._read[name] = (value := loads(data)), data
        return value

    def forget(self, name: str) -> None:
        self._read.pop(name, None)

    def check(self) -> None:
        for name in list(self._read):
            self._settle(name, warn=True)

    def _settle(self, name: str, *, warn: bool) -> None:
        entry, unheld = self._read.pop(name, None), ([0],)
        if entry is None or contents(entry[0]) == entry[1]:
            return
        text = (
            f"You have edited a copy of the remote env's {name!r}, and the env has not changed. Assign it "
            f"back: `env.unwrapped.{name} = edited`. For a copy of your own, use get_wrapper_attr({name!r})."
        )
        if sys.getrefcount(entry[0]) == sys.getrefcount(unheld[0]):  # so nobody can assign it back any more
            raise FarmError(text)
        if warn:
            warnings.warn(text, stacklevel=5)


def contents(value: Any) -> bytes | None:
    return dumps(value) if travels(value) else None
