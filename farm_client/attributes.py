"""Keeps an edit of a remote attribute's copy from being lost unnoticed."""

import sys
import warnings
from collections import deque
from typing import Any

from farm_client.protocol.errors import FarmError
from farm_client.protocol.values import dumps, loads, travels


class ReadValues:
    """The containers that were read as `env.unwrapped.config`, since the env last ran."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[Any, bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._read)

    def add(self, name: str, value: Any) -> Any:
        """Returns what to give the user: an object to which nothing else of ours refers."""
        self._settle(name, warn=False)  # `config["a"] = env.config["b"]` may come before an assignment
        if isinstance(value, dict | list | tuple | set | deque | bytearray) and (data := contents(value)):
            self._read[name] = (value := loads(data)), data
        return value

    def forget(self, name: str) -> None:
        self._read.pop(name, None)

    def check(self) -> None:
        for name in list(self._read):
            self._settle(name, warn=True)

    def _settle(self, name: str, *, warn: bool) -> None:
        entry, unheld = self._read.pop(name, None), ([0],)
        if entry is None or contents(entry[0]) == entry[1]:
            return
        text = (
            f"You have edited a copy of the remote env's {name!r}, and the env has not changed. Assign it "
            f"back: `env.unwrapped.{name} = edited`. For a copy of your own, use get_wrapper_attr({name!r})."
        )
        if sys.getrefcount(entry[0]) == sys.getrefcount(unheld[0]):  # so nobody can assign it back any more
            raise FarmError(text)
        if warn:
            warnings.warn(text, stacklevel=5)


def contents(value: Any) -> bytes | None:
    return dumps(value) if travels(value) else None
