"""Finds GEM's envs, which are named `gem:ID`. Once built, they are hosted as any env without spaces."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from farm.worker import permissions
from farm.worker.config import Config, close_matches
from farm_client.protocol.errors import UnknownEnv

PREFIX = "gem:"


def find(config: Config, name: str) -> Callable[..., Any] | None:
    """None if `gem` is some other package here, which may register ids with Gymnasium."""
    # Not for any client's asking, since some of GEM's envs run the code in an action.
    if name not in config.envs and not permissions.names_module(config, "gem"):
        permissions.check_code(config, "to import gem")
    try:
        library = importlib.import_module("gem")
    except ModuleNotFoundError as error:
        raise UnknownEnv(
            f"{name!r} cannot be found: {error}. Run `pip install gem-llm` on the farm."
        ) from None
    registration = getattr(getattr(library, "envs", None), "registration", None)
    if (ids := getattr(registration, "ENV_REGISTRY", None)) is None:
        return None
    if (env_id := name.removeprefix(PREFIX)) not in ids:
        matches = close_matches(name, [PREFIX + one for one in ids])
        raise UnknownEnv(f"{env_id!r} is not registered with GEM on this farm.{matches}")
    return functools.partial(library.make, env_id)
