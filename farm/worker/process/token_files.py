"""What a token may do, and the files by which daemon and workers keep track of a named one.

`STATE/tokens/ID` holds its uploads and the number of its workers. The folder of a snapshot or of a dead
worker has a file that names its owner. One that has none belongs to the farm's own token.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

ROOT = "tokens"
_HELD, _OWNER = "held", "owner"


class Token(msgspec.Struct, frozen=True):
    """It holds no secret."""

    id: str  # "NAME.RANDOM", so that a token which is added under an old name inherits nothing
    max_workers: int | None
    allow_code: bool  # if the farm does too

    @property
    def name(self) -> str:
        return self.id.partition(".")[0]


OWN = Token("", None, True)  # the farm's own


def uploads(state: Path, owner: str) -> Path:
    return state / ROOT / owner / "uploads" if owner else state / "uploads"


def held_file(state: Path, owner: str) -> Path:
    return state / ROOT / owner / _HELD


def read_held(state: Path, owner: str) -> int:
    """For a worker, so it is at least 1."""
    try:
        return max(int(held_file(state, owner).read_bytes()), 1)
    except (FileNotFoundError, ValueError):
        return 1


def write_owner(folder: Path, owner: str) -> None:
    if owner:
        (folder / _OWNER).touch(0o600)
        (folder / _OWNER).write_text(owner)


def read_owner(folder: Path) -> str:
    try:
        return (folder / _OWNER).read_text(errors="replace")
    except OSError:
        return OWN.id
