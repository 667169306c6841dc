"""Envs on a farm, used as if they were local.

env = farm_client.make("HalfCheetah-v5", "farm://TOKEN@box:20099")
envs = farm_client.make_vec("ALE/Pong-v5", 16, "farm://TOKEN@box:20099")
"""

import importlib
from types import ModuleType

from farm_client import registration
from farm_client.collector import Collector, collect
from farm_client.env import RemoteEnv, attach, make
from farm_client.evaluation import Episode, Evaluation, Task, evaluate
from farm_client.policy import Policy
from farm_client.protocol.errors import (
    AuthError,
    CannotSnapshot,
    EnvCrashed,
    EnvError,
    EnvTimeout,
    FarmError,
    FarmFull,
    FarmUnavailable,
    LeaseLost,
    LimitExceeded,
    NotAllowed,
    ProtocolError,
    SnapshotLost,
    UnknownEnv,
)
from farm_client.protocol.spaces import CustomSpace
from farm_client.protocol.values import Opaque
from farm_client.rollout import Rollout
from farm_client.segments import Segment
from farm_client.snapshot import Snapshot, resume
from farm_client.vector import RemoteVectorEnv, make_vec
from farm_client.vector.rollouts import PendingRollout

__all__ = [
    "AuthError",
    "CannotSnapshot",
    "Collector",
    "CustomSpace",
    "EnvCrashed",
    "EnvError",
    "EnvTimeout",
    "Episode",
    "Evaluation",
    "FarmError",
    "FarmFull",
    "FarmUnavailable",
    "LeaseLost",
    "LimitExceeded",
    "NotAllowed",
    "Opaque",
    "PendingRollout",
    "Policy",
    "ProtocolError",
    "RemoteEnv",
    "RemoteVectorEnv",
    "Rollout",
    "Segment",
    "Snapshot",
    "SnapshotLost",
    "Task",
    "UnknownEnv",
    "attach",
    "collect",
    "evaluate",
    "make",
    "make_vec",
    "resume",
]

registration.register()


def __getattr__(name: str) -> ModuleType:
    if name in ("aio", "sb3", "pettingzoo", "tianshou"):  # they import their libraries, so only on first use
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
