"""The requests that read, call and assign an env's attributes."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

import gymnasium

from farm.worker import permissions
from farm.worker.envs.hosted import Hosted
from farm.worker.envs.kinds.foreign import Foreign
from farm.worker.serving import arguments
from farm.worker.serving.host import Host
from farm_client.protocol.errors import NotAllowed, ProtocolError
from farm_client.protocol.messages import SPACES
from farm_client.protocol.spaces import custom_spaces


def call(host: Host, request: arguments.Call) -> list[Any]:
    def call_one(env: Hosted) -> Any:
        return env.call(request.name, *copy.deepcopy((request.args, request.kwargs)))

    results = host.each(call_one, _allowed(host, request))
    if not host.envs[0].carryover.exact:
        host.note_spaces()
    return results


def apply(host: Host, request: arguments.Apply) -> list[Any]:
    host.check_one_each("arguments", request.each)
    load = functools.partial(permissions.unpickle, host.context.config, python=request.python, what="apply")

    def apply_to_one(env: Hosted) -> Any:
        (function, args), own = load(request.code), request.each[env.index]
        return env.apply(function, args if own is None else (*args, load(own)))

    results = host.each(apply_to_one, host.present(request.indices))
    host.note_spaces()
    return results


def get(host: Host, request: arguments.Attribute) -> list[Any]:
    found = host.each(lambda env: env.get(request.name), _allowed(host, request))
    return [(index, callable(value), None if callable(value) else value) for index, value in found]


def has(host: Host, request: arguments.Attribute) -> list[Any]:
    if request.name == "*":
        return host.each(lambda env: _public_names(host, env), host.present(request.indices))
    return host.each(lambda env: env.env.has_wrapper_attr(request.name), _allowed(host, request))


def assign(host: Host, request: arguments.Set) -> list[Any]:
    host.check_one_each("values", request.values)
    name, values, force = request.name, request.values, bool(request.force)
    results = host.each(lambda env: env.assign(name, values[env.index], force=force), _allowed(host, request))
    host.note_spaces()
    return results


def ask_space(host: Host, request: arguments.AskSpace) -> list[Any]:
    spaces = list(custom_spaces(*host.holders_spaces()))
    if not 0 <= request.number < len(spaces):
        raise ProtocolError(f"A request names custom space {request.number}, but the env has {len(spaces)}.")
    space = spaces[request.number]
    if request.method == "contains":
        return [bool(space.contains(*request.args))]
    twin = copy.deepcopy(space)  # the holder's generator draws, and the env's is left alone
    twin._np_random, kwargs = request.args
    return [(twin.sample(**kwargs), twin._np_random)]


def _public_names(host: Host, env: Hosted) -> list[str]:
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
                permissions.check_attribute(host.context.config, name)
                public.append(name)
    return public


def _allowed(host: Host, request: arguments.Attribute | arguments.Call | arguments.Set) -> list[Hosted]:
    """The envs that the request is for, if the operator lets it name that attribute."""
    permissions.check_attribute(host.context.config, request.name)
    return host.present(request.indices)
