"""What a token may do, and the file that names the owner of a snapshot's or a dead worker's folder.

A folder that has none belongs to the farm's own token.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

_OWNER = "owner"


class Token(msgspec.Struct, frozen=True):
    """It holds no secret."""

    id: str  # "NAME.RANDOM", so that a token which is added under an old name inherits nothing
    max_workers: int | None
    allow_code: bool  # if the farm does too

    @property
    def name(self) -> str:
        return self.id.partition(".")[0]


OWN = Token("", None, True)  # the farm's own


def write_owner(folder: Path, owner: str) -> None:
    if owner:
        (folder / _OWNER).touch(0o600)
        (folder / _OWNER).write_text(owner)


def read_owner(folder: Path) -> str:
    try:
        return (folder / _OWNER).read_text(errors="replace")
    except OSError:
        return OWN.id
