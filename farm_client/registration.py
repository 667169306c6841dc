"""`gymnasium.make("farm_client:Farm-v0", env=..., address=...)`, and `make_vec` likewise."""

from typing import Any

import gymnasium

from farm_client import env, spec, vector
from farm_client.protocol.errors import EnvError


def make(**kwargs: Any) -> env.RemoteEnv:
    try:
        return spec.from_spec(env.make, _without_alias(kwargs))
    except EnvError as error:
        if isinstance(error.__cause__, TypeError):  # TorchRL tries `frameskip`, and drops it at a TypeError
            raise _type_error(str(error)) from None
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


def _type_error(text: str) -> EnvError:
    """One that keeps its text when `gymnasium.make` raises it anew with the kwargs, token and all."""

    class EnvTypeError(EnvError, TypeError):
        def __init__(self, message: str) -> None:
            super().__init__(text)

    return EnvTypeError(text)
