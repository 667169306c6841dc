"""How a daemon tells of the files that envs have written under `fetch_to`."""

import urllib.parse
from typing import Annotated, Literal

from msgspec import Meta, Struct

from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.text import printable

READ_BYTES, CHECK_BYTES, MOST_PARTS = 4 << 20, 32 << 20, 500  # in one call

Size = Annotated[int, Meta(ge=0, lt=1 << 61)]
Part = tuple[str, Size, Size]  # a path, an offset and a size
FileParts = Annotated[list[Part], Meta(max_length=MOST_PARTS)]
State = Literal["live", "ended", "absent"]


class Listing(Struct, frozen=True):
    """One worker's files. A path starts with the index of its env in that worker."""

    state: State
    entries: list[tuple[str, Size, int]]  # a path, a size, and a stamp that changes with the file, or 0
    complete: bool = True


def quoted(path: str) -> str:
    """A name need not be UTF-8, and JSON must."""
    return urllib.parse.quote(path, errors="surrogateescape")


def names_in(path: str) -> list[str]:
    """Raises for a path that could lead out of its folder."""
    names = urllib.parse.unquote(path, errors="surrogateescape").split("/")
    if len(names) < 2 or any(name in ("", ".", "..") or "\0" in name for name in names):
        raise ProtocolError(f"{printable(path, 200)} is not the path of a file in an env's folder.")
    return names
