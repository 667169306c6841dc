"""`gymnasium.make("farm_client:Farm-v0", env=..., address=...)`, and `make_vec` likewise."""

from typing import Any

import gymnasium

from farm_client import env, spec, vector


def make(**kwargs: Any) -> env.RemoteEnv:
    return spec.from_spec(env.make, kwargs)


def make_vec(**kwargs: Any) -> vector.RemoteVectorEnv:
    return spec.from_spec(vector.make_vec, kwargs)


def register() -> None:
    if "Farm-v0" not in gymnasium.registry:
        gymnasium.register(
            "Farm-v0",
            entry_point=spec.ENTRY_POINT,
            vector_entry_point=f"{__name__}:make_vec",
            order_enforce=False,  # the farm does both
            disable_env_checker=True,
        )
