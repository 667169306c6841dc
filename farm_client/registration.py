"""`gymnasium.make("farm_client:Farm-v0", env=..., address=...)`, and `make_vec` likewise."""

import sys
from typing import Any

import gymnasium

from farm_client import env, spec, vector
from farm_client.protocol.errors import EnvError


def make(**kwargs: Any) -> env.RemoteEnv:
    # `gymnasium.make` keeps this argument for a time limit of its own, which alone can only shorten episodes.
    caller = sys._getframe(1)
    wanted = caller.f_locals.get("max_episode_steps") if caller.f_code is gymnasium.make.__code__ else None
    made = _make(kwargs.copy())
    own = made.spec and made.spec.max_episode_steps
    if not (wanted and own and (wanted > own or wanted == -1)):
        return made
    made.close()
    return _make(kwargs | {"env_kwargs": (kwargs.get("env_kwargs") or {}) | {"max_episode_steps": wanted}})


def _make(kwargs: dict[str, Any]) -> env.RemoteEnv:
    try:
        return spec.from_spec(env.make, _without_alias(kwargs))
    except EnvError as error:
        if isinstance(error.__cause__, TypeError):  # TorchRL tries `frameskip`, and drops it at a TypeError
            raise _type_error(error) from None
        raise


def make_vec(**kwargs: Any) -> vector.RemoteVectorEnv:
    return spec.from_spec(vector.make_vec, _without_alias(kwargs))


def register() -> None:
    if "Farm-v0" not in gymnasium.registry:
        gymnasium.register(
            "Farm-v0",
            entry_point=spec.ENTRY_POINT,
            vector_entry_point=f"{__name__}:make_vec",
            order_enforce=False,  # the farm does both
            disable_env_checker=True,
        )


def _without_alias(kwargs: dict[str, Any]) -> dict[str, Any]:
    """`env_id` stands for `env`, a name that callers such as TorchRL's `GymEnv` take for themselves.

    Beside `env`, it goes to the env's constructor.
    """
    if "env_id" in kwargs and "env" not in kwargs:
        kwargs["env"] = kwargs.pop("env_id")
    return kwargs


def _type_error(error: EnvError) -> EnvError:
    """One that keeps its text when `gymnasium.make` raises it anew with the kwargs, token and all."""

    class EnvTypeError(EnvError, TypeError):
        def __init__(self, message: str) -> None:
            super().__init__(str(error))
            vars(self).update(vars(error))

    return EnvTypeError(str(error))
