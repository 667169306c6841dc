"""What a token may do, and the files by which daemon and workers keep track of a named one.

`STATE/tokens/ID` holds its uploads, and `STATE/shares.json` each token's quota and use. The folder of a
snapshot or of a dead worker has a file that names its owner. One that has none belongs to the farm's own.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

ROOT, SHARES = "tokens", "shares.json"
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


class Share(msgspec.Struct, frozen=True):
    """What the daemon tells workers of a token, since they take snapshots without it."""

    quota: int | None = None
    held: int = 0  # its workers, if it has a quota


def uploads(state: Path, owner: str) -> Path:
    return state / ROOT / owner / "uploads" if owner else state / "uploads"


def read_shares(state: Path) -> dict[str, Share]:
    """By owner. Empty if the daemon could not write them."""
    try:
        return msgspec.json.decode((state / SHARES).read_bytes(), type=dict[str, Share])
    except FileNotFoundError:
        return {}


def write_owner(folder: Path, owner: str) -> None:
    if owner:
        (folder / _OWNER).touch(0o600)
        (folder / _OWNER).write_text(owner)


def read_owner(folder: Path) -> str:
    try:
        return (folder / _OWNER).read_text(errors="replace")
    except OSError:
        return OWN.id
