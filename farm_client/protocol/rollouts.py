"""What a worker is asked for in a rollout, and what it answers."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct

from farm_client.protocol.policies import Digest, PolicyRecipe

KEPT_REQUESTS = 4  # a worker keeps the parts of the policies that its last so many rollouts have used
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


def unlike_extras(first: str, second: str) -> str:
    return f"The policies {first!r} and {second!r} must have the same extras."


def shapes_of(extras: dict[str, Any]) -> dict[str, Any]:
    return {key: column.shape[1:] for key, column in extras.items()}


class RolloutRequest(Struct, frozen=True):
    """The lists have an item for each of the worker's envs."""

    steps: list[_Count]
    assignment: list[_Count]  # which of `policies`
    policies: list[PolicyRecipe]
    parts: dict[Digest, bytes] = {}  # those that the worker is thought to lack
    until_end: bool = False  # an env stops when its episode ends


class Choices(Struct, frozen=True):
    """For `steps` steps of the envs at `indices`. Each column goes step by step, and in each env by env."""

    indices: list[_Count]
    steps: _Count
    observations: Any  # what the policy saw
    actions: Any
    extras: dict[str, np.ndarray] | None  # None if the policy failed on each row, and each action was ignored
    policy: str  # the name of one of theirs, for an error


class Outcomes(Struct, frozen=True):
    """Likewise. An env that was suspended has a choice in one reply, and its outcome in the next."""

    indices: list[_Count]
    steps: _Count
    rewards: np.ndarray
    flags: np.ndarray
    infos: list[tuple[np.ndarray | None, dict[Any, Any]]]  # tables


class Played(Struct, frozen=True):
    """A rollout's first result. A batch may follow, with each env's latest transition."""

    choices: list[Choices] = []
    outcomes: list[Outcomes] = []
