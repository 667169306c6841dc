"""Notices when an env replaces, changes or seeds its spaces, so that the holder's copies can follow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from zlib import crc32

import gymnasium
import numpy as np
from gymnasium import Space

from farm_client.protocol.spaces import custom_spaces, walk
from farm_client.protocol.values import dumps, loads

_NAMES = ("observation_space", "action_space")
_PLAIN = (bool, int, float, str, bytes, np.generic, np.dtype, frozenset, type(None))
_BOUNDS = ("low", "high", "nvec", "start")
_WATCHED_BYTES = 4096  # comparing an image's bounds would cost as much as sending it
_RANDOM_SEED = 1 << 96  # numpy's own seeds have 128 bits, and people's have far fewer

Key = tuple[str, Any]  # "observation" or "action", and the agent
AgentChange = tuple[list[Key], bool, Space[Any]]  # who shares it, whether it is new and seeded, and a copy


class _Part(NamedTuple):
    """A space or one of its members, as it was at some moment."""

    space: Space[Any]
    generator: Any
    fields: Any
    edited: Callable[[], bool]  # a quick test of whether it may have changed in place since


class SpaceWatch:
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env
        self._parts = {name: _look_at(getattr(env, name)) for name in _NAMES}

    def replaced_or_seeded(self) -> bool:
        """Cheap enough for every step. An edit of large bounds or a custom space shows only in `changes`."""
        for name, parts in self._parts.items():  # noqa: SIM110, since `any` takes twice as long
            if _may_differ(getattr(self._env, name), parts):
                return True
        return False

    def changes(self) -> dict[str, Space[Any]]:
        """Each space that differs from when this was last asked.

        Only its parts that were seeded meanwhile have a generator, as the holder has drawn from the others.
        """
        changed = {}
        for name in _NAMES:
            before, now = self._parts[name], _look_at(getattr(self._env, name))
            self._parts[name] = now
            seeded = [_was_seeded(part.generator, part.space, before) for part in now]
            same = [(id(p.space), p.fields) for p in before] == [(id(p.space), p.fields) for p in now]
            if (any(seeded) or not same) and isinstance(now[0].space, Space):
                changed[name] = _copy(now, seeded)
        return changed


class AgentSpaceWatch:
    """The same for a game, which has a space for each kind and agent, and may share one among agents."""

    def __init__(self, space_of: Callable[[str, Any], Any]) -> None:
        self._space_of = space_of
        self._parts: dict[Key, list[_Part]] = {}

    def add(self, key: Key, space: Space[Any]) -> None:
        """The holder is given this space."""
        if key not in self._parts:
            self._parts[key] = _look_at(space)

    def after_reset(self, live: Iterable[Any], possible: Iterable[Any]) -> list[AgentChange]:
        keys = [(kind, agent) for agent in live for kind in ("observation", "action")]
        agents = set(possible)
        kept = {key: parts for key, parts in self._parts.items() if key[1] in agents}
        self._parts = kept | {key: self._parts.get(key, []) for key in keys}
        return self._changes(self._spaces())

    def after_step(self) -> list[AgentChange]:
        spaces = self._spaces().items()
        return self._changes({key: one for key, one in spaces if _may_differ(one, self._parts[key])})

    def _spaces(self) -> dict[Key, Space[Any]]:
        spaces = {}
        for key in list(self._parts):
            try:
                spaces[key] = self._space_of(*key)
            except Exception:  # a game need not have spaces for an agent that has left
                del self._parts[key]
        return spaces

    def _changes(self, spaces: dict[Key, Space[Any]]) -> list[AgentChange]:
        sharing: dict[int, list[Key]] = {}
        for key, space in spaces.items():
            sharing.setdefault(id(space), []).append(key)
        changes = []
        for keys in sharing.values():
            space = spaces[keys[0]]
            earlier, now = [self._parts[key] for key in keys], _look_at(space)
            self._parts.update(dict.fromkeys(keys, now))
            before = next((parts for parts in earlier if parts and parts[0].space is space), earlier[0])
            seeded = [_was_seeded(part.generator, part.space, before) for part in now]
            same = all(_contents(parts) == _contents(now) for parts in earlier)
            if (any(seeded) or not same) and isinstance(space, Space):
                rebuilt = any(seeded) and not (before and before[0].space is space)
                changes.append((keys, rebuilt, _copy(now, seeded)))
        return changes


def _may_differ(space: Space[Any], before: list[_Part]) -> bool:
    if space is not before[0].space or getattr(space, "_np_random", None) is not before[0].generator:
        return True
    for part in before:  # noqa: SIM110
        if part.edited():
            return True
    return False


def _contents(parts: list[_Part]) -> list[Any]:
    return [(type(part.space), part.fields) for part in parts]


def _look_at(space: Space[Any]) -> list[_Part]:
    return [
        _Part(one, getattr(one, "_np_random", None), _fields(one), _edit_test(one)) for one in walk(space)
    ]


def _edit_test(space: Space[Any]) -> Callable[[], bool]:
    if not isinstance(space, Space) or any(one is space for one in custom_spaces(space)):
        return bool  # its attributes may change at each step, and the holder asks the real one
    live = [vars(space), *(one for one in [getattr(space, "spaces", None)] if isinstance(one, dict))]
    bounds = (vars(space).get(name) for name in _BOUNDS)
    readers = [one.tobytes for one in bounds if isinstance(one, np.ndarray) and one.nbytes <= _WATCHED_BYTES]
    then, contents = [one.copy() for one in live], [(read, read()) for read in readers]

    def edited() -> bool:
        for read, data in contents:
            if read() != data:
                return True
        try:
            return live != then  # quick, since values that are the same object are not compared
        except ValueError:  # an array was replaced
            return True

    return edited


def _fields(space: Space[Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in getattr(space, "__dict__", {}).items():
        if isinstance(value, np.ndarray):
            fields[name] = value.shape, value.dtype, crc32(value.tobytes())
        elif name == "spaces" and isinstance(value, dict):
            fields[name] = list(value)
        elif isinstance(value, _PLAIN) and name != "_np_random":
            fields[name] = repr(value)  # a NaN is not equal to itself
    return fields


def _was_seeded(generator: Any, space: Space[Any], before: list[_Part]) -> bool:
    if generator is None or any(generator is part.generator for part in before):
        return False
    if any(space is part.space and part.generator is not None for part in before):
        return True
    # A space that has no generator makes one for its first sample, from a random seed.
    seed = getattr(getattr(getattr(generator, "bit_generator", None), "_seed_seq", None), "entropy", None)
    return not (isinstance(seed, int) and seed > _RANDOM_SEED)


def _copy(parts: list[_Part], seeded: list[bool]) -> Space[Any]:
    copy: Space[Any] = loads(dumps(parts[0].space))
    for member, keeps_generator in zip(walk(copy), seeded, strict=True):
        if not keeps_generator:
            vars(member)["_np_random"] = None
    return copy
