"""The requests that read, call and assign an env's attributes."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, Literal

import gymnasium

from farm.worker import permissions
from farm.worker.envs.kinds.foreign import Foreign
from farm.worker.envs.member import Member
from farm.worker.serving.groups import EnvGroup
from farm_client.protocol.errors import NotAllowed, ProtocolError
from farm_client.protocol.messages import SPACES
from farm_client.protocol.spaces import custom_spaces

Indices = list[int] | None  # None means all of the worker's envs


def call(
    group: EnvGroup, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], indices: Indices = None
) -> list[Any]:
    def call_one(env: Member) -> Any:
        return env.call(name, *copy.deepcopy((args, kwargs)))

    results = group.each(call_one, _allowed(group, name, indices))
    if not group.envs[0].carryover.exact:
        group.note_spaces()
    return results


def apply(
    group: EnvGroup, code: bytes, python: str, each: list[bytes | None], indices: Indices = None
) -> list[Any]:
    """`code` is a pickle of the function and its arguments. `each` may have one more for each env."""
    group.check_one_each("arguments", each)
    load = functools.partial(permissions.unpickle, group.lease.config, python=python, what="apply")

    def apply_to_one(env: Member) -> Any:
        (function, args), own = load(code), each[env.index]
        return env.apply(function, args if own is None else (*args, load(own)))

    results = group.each(apply_to_one, group.present(indices))
    group.note_spaces()
    return results


def get(group: EnvGroup, name: str, indices: Indices = None) -> list[Any]:
    found = group.each(lambda env: env.get(name), _allowed(group, name, indices))
    return [(index, callable(value), None if callable(value) else value) for index, value in found]


def has(group: EnvGroup, name: str, indices: Indices = None) -> list[Any]:
    if name == "*":
        return group.each(lambda env: _public_names(group, env), group.present(indices))
    return group.each(lambda env: env.env.has_wrapper_attr(name), _allowed(group, name, indices))


def assign(group: EnvGroup, name: str, values: list[Any], force: Any, indices: Indices = None) -> list[Any]:
    """`values` has one for each env, chosen or not. `force` is any truth value, as in Gymnasium."""
    group.check_one_each("values", values)
    results = group.each(
        lambda env: env.assign(name, values[env.index], force=bool(force)), _allowed(group, name, indices)
    )
    group.note_spaces()
    return results


def ask_space(
    group: EnvGroup, number: int, method: Literal["sample", "contains"], args: tuple[Any, ...]
) -> list[Any]:
    spaces = list(custom_spaces(*group.holders_spaces()))
    if not 0 <= number < len(spaces):
        raise ProtocolError(f"A request names custom space {number}, but the env has {len(spaces)}.")
    space = spaces[number]
    if method == "contains":
        return [bool(space.contains(*args))]
    twin = copy.deepcopy(space)  # the holder's generator draws, and the env's is left alone
    twin._np_random, kwargs = args
    return [(twin.sample(**kwargs), twin._np_random)]


def _public_names(group: EnvGroup, env: Member) -> list[str]:
    """Those of the env and its wrappers that the holder may use. No property is evaluated.

    Where a wrapper holds a value of its own under one of the env's names, "unwrapped.NAME" is there too.
    """
    layer, names, held = env.env, set[str](), set[str]()
    while isinstance(layer, gymnasium.Wrapper):
        names.update(dir(layer))
        held.update(vars(layer).keys() - {"env"})
        held.update(name for name in SPACES if getattr(layer, name) is not getattr(layer.env, name))
        layer = layer.env
    own = {*dir(layer), *((*dir(layer._outer), *dir(layer._core)) if isinstance(layer, Foreign) else ())}
    names |= own | {f"unwrapped.{name}" for name in own & held if not name.startswith("_")}
    public = []
    for name in sorted(names):
        if not name.startswith("_"):
            with contextlib.suppress(NotAllowed):
                permissions.check_attribute(group.lease.config, name)
                public.append(name)
    return public


def _allowed(group: EnvGroup, name: str, indices: Indices) -> list[Member]:
    """The envs that the request is for, if the operator lets it name that attribute."""
    permissions.check_attribute(group.lease.config, name)
    return group.present(indices)
