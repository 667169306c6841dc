"""One lease's share of a snapshot, as plain data. Users store it, so fields may be added but must stay."""

from typing import Any

from msgspec import Struct


class History(Struct, frozen=True):
    """A whole journal."""

    checkpoints: dict[int, tuple[int, bytes]]
    requests: list[tuple[int, int, bytes, bytes, float]]  # number, op, tree, blob, and allowed seconds
    digests: list[int | None]


class Saved(Struct, frozen=True):
    env: str  # as the daemon calls it
    build: dict[str, Any]
    first: int | None
    # Each worker's snapshot, by id, and the envs in it. There are several, oldest first, while envs move.
    workers: list[tuple[str, list[int]]]
    history: History | None  # in place of those, for envs that cannot be forked
    attributes: dict[int, dict[str, Any]]
    seen: dict[int, Any]  # for a truncation, as `LastSeen.of` gives it

    def __repr__(self) -> str:  # the ids are secrets
        return f"Saved({self.env!r})"
