"""Compares a local value with the one that came from a farm, allowing for the documented conversions."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from farm.worker.envs.stand_ins import with_stand_ins
from farm_client.protocol.records import as_dict
from farm_client.protocol.values import Opaque, dumps, loads, travels


class Comparison:
    def __init__(self) -> None:
        self.conversions: dict[str, str] = {}  # by path, the first that was seen there

    def first(self, paths: Iterable[str], local: Iterable[Any], remote: Iterable[Any]) -> str | None:
        """The first difference, in words."""
        found = (self._difference(*each) for each in zip(paths, local, remote, strict=True))
        return next(filter(None, found), None)

    def _difference(self, path: str, local: Any, remote: Any) -> str | None:
        here, there = type(local).__name__, type(remote).__name__
        if here != there:
            converted = _converted(local, remote)
            if type(converted).__name__ != there:
                return f"{path} has the type {here} here and {there} on the farm"
            if isinstance(remote, Opaque):  # its repr may hold an address
                self._note(path, f"{here} arrives as Opaque, and is not compared")
                return None
            self._note(path, f"{here} arrives as {there}")
            local = local if isinstance(local, dict | list | tuple) else converted
        if isinstance(local, dict):
            if len(local) != len(remote) or self.first([f"a key of {path}"] * len(local), local, remote):
                return f"{path} has the keys {list(local)} here and {list(remote)} on the farm"
            return self.first([f"{path}[{key!r}]" for key in local], local.values(), remote.values())
        if isinstance(local, list | tuple) and len(local) == len(remote):
            return self.first([f"{path}[{index}]" for index in range(len(local))], local, remote)
        if isinstance(local, np.ndarray) and not local.flags.c_contiguous:
            self._note(path, "a strided or Fortran-ordered array arrives as a C-ordered copy")
        if _is_same(local, remote):
            return None
        if isinstance(local, np.ndarray):
            if (local.dtype, local.shape) != (remote.dtype, remote.shape):
                return (
                    f"{path} is {local.dtype}{local.shape} here and {remote.dtype}{remote.shape} on the farm"
                )
            for index in np.ndindex(local.shape):
                if found := self._difference(f"{path}{list(index)}", local[index], remote[index]):
                    return found
        return f"{path} is {local!r} here and {remote!r} on the farm"

    def _note(self, path: str, conversion: str) -> None:
        self.conversions.setdefault(re.sub(r"\[\d+\]", "[...]", path), conversion)


def _converted(local: Any, remote: Any) -> Any:
    """What `local` would arrive as."""
    if type(remote) is np.ndarray and hasattr(local, "__array__") and not travels(local):
        return np.asarray(local)
    if (fields := as_dict(local)) is not local:
        return fields  # each is then compared, and converted, in its turn
    return loads(dumps(with_stand_ins(local, "", lambda path, stand_in: None)))


def _is_same(local: Any, remote: Any) -> bool:
    if isinstance(local, set | frozenset):
        return bool(local == remote)
    return travels(local) and dumps(local) == dumps(remote)
