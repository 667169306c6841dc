"""What a worker tells an evaluation about its envs."""

from typing import Any

from msgspec import Struct


class Facts(Struct, frozen=True):
    limited: bool  # it has a time limit
    statistics: str | None  # the key in the info under which a wrapper reports each episode
    records: bool  # a wrapper records videos of it on the farm
    has_opengl: bool  # its process has a context, which would be broken in a fork


# An env, the return and length that its statistics wrapper has counted, and the observation and info with
# which the episode goes on, if it does.
Settled = tuple[int, tuple[tuple[Any, int] | None, tuple[Any, Any] | None]]
