"""Specs that rebuild a remote env, and hold no token."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from farm_client.farms import address
from farm_client.protocol.errors import EnvError, retyped

ENTRY_POINT = "farm_client.registration:make"
T = TypeVar("T")


class RemoteSpec(EnvSpec):
    def make(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        if self.additional_wrappers:
            return super().make(**kwargs)
        # The farm applies the time limit. `gymnasium.make` would add a second one here.
        if "max_episode_steps" in kwargs:
            limit = {"max_episode_steps": kwargs.pop("max_episode_steps")}
            kwargs["env_kwargs"] = (self.kwargs.get("env_kwargs") or {}) | limit
        return cast(gymnasium.Env[Any, Any], load_env_creator(ENTRY_POINT)(**self.kwargs | kwargs))


def remote_spec(remote: dict[str, Any], arguments: dict[str, Any]) -> RemoteSpec:
    """The remote env's fields, with the `arguments` for `farm_client.make` as its kwargs."""
    kept: dict[str, Any] = {name: remote.get(name) for name in ("reward_threshold", "max_episode_steps")}
    if "env_id" in arguments:  # it is the constructor's, but the entry point would read it as `env`
        arguments = dict(arguments)
        arguments["env_kwargs"] = (arguments["env_kwargs"] or {}) | {"env_id": arguments.pop("env_id")}
    return RemoteSpec(
        id=remote["id"],
        entry_point=ENTRY_POINT,
        nondeterministic=bool(remote.get("nondeterministic")),
        order_enforce=False,
        disable_env_checker=True,
        kwargs=arguments,
        **kept,
    )


def without_token(spec: EnvSpec | None) -> EnvSpec | None:
    if spec is None:
        return None
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "token"}
    if kwargs.get("address") is not None:
        kwargs["address"] = address.without_tokens(kwargs["address"])
    return dataclasses.replace(spec, kwargs=kwargs)


def from_spec(make: Callable[..., T], kwargs: dict[str, Any]) -> T:
    """Calls `make` as an entry point: with the tokens that this process knows, and never a TypeError."""
    if kwargs.get("address") is not None and not kwargs.get("token"):
        kwargs["address"] = with_known_tokens(kwargs["address"])
    try:
        return make(**kwargs)
    except TypeError as error:  # Gymnasium would print the kwargs, and with them the token
        raise retyped(error, EnvError if isinstance(error, EnvError) else ValueError) from error


def with_known_tokens(addresses: address.Addresses) -> list[str]:
    return [_with_known_token(entry) for entry in address.entries(addresses)]


def _with_known_token(entry: str) -> str:
    if entry.startswith("@") or (parsed := address.parse(entry)).token:
        return entry
    return dataclasses.replace(parsed, token=address.recall_token(parsed)).url(with_token=True)
