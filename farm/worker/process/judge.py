"""What follows when an env touches outside state: it is noted, or refused. See outside_state.py."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from farm.worker.guest import places
from farm.worker.process.temporary_folder import TemporaryFolder
from farm_client.protocol.errors import CannotSnapshot

FORKABLE, REPLAYABLE = "farm_forkable", "farm_replayable"
REPEATS = "a replay would do that a second time"


class Role(enum.Enum):
    """Each value says why the process may not touch outside state that is not its own."""

    ORIGINAL = ""
    FORK = "it is a fork, and shares that with its original"
    REBUILT = "it is a copy, and must not write where its original does"
    DRAWING = "it is only being drawn for an onlooker"


class Envs(Protocol):
    """What the watch asks of the worker's envs, and tells them."""

    @property
    def replaying(self) -> bool: ...

    @property
    def is_recorded(self) -> bool: ...

    @property
    def outdate_snapshots(self) -> Callable[[str], None]: ...

    def vouch(self, word: str) -> bool: ...

    def refuse(self, error: CannotSnapshot) -> None:
        """The env may catch the error, so the holder is told as well."""


class Judge:
    def __init__(self, envs: Envs, folder: TemporaryFolder) -> None:
        self.envs, self.folder = envs, folder
        self.role = Role.ORIGINAL
        self.given = b""  # the envs' arguments and the working folder: no env has chosen a name in those
        self.settled: set[tuple[Any, ...]] = set()  # opens that would tell nothing new
        self.forget()

    def forget(self) -> None:
        """The envs have been closed."""
        self.built = False  # a constructor may download or compile what it needs
        self.noted: dict[str, str] = {}  # by path or server: what the env does there
        self.own: dict[str, bool] = {}  # paths that no other env would choose, and whether tempfile did
        self.inherited: dict[str, bool] = {}  # those of a fork's original
        self._original: tuple[Role, dict[str, bool], dict[str, bool]] | None = None
        self._new: set[str] = set()  # those of our own that are in no snapshot
        self.snapshots = self._outdated_after = 0
        self.settled.clear()

    def before_building(self, given: bytes) -> None:
        self.given = given + os.fsencode(places.working_folder())

    def after_building(self) -> None:
        self.built = True

    def before_fork(self) -> None:
        self.snapshots += 1
        self._new.clear()
        self.settled.clear()

    def become_rebuilt(self) -> None:
        self.role = Role.REBUILT

    def take_over(self) -> None:
        """A fork's original is gone, and no other copy of it will be made."""
        if self._original:
            (self.role, self.own, self.inherited), self._original = self._original, None
            self.settled.clear()

    def become(self, role: Role) -> None:
        self._original = self.role, self.own, self.inherited
        self.role, self.inherited, self.own = role, self.inherited | self.own, {}
        self.settled.clear()

    # Whose a path is

    def is_inside(self, path: str) -> bool:
        """Whether a snapshot holds it. The process that draws an env has no folder of its own."""
        return self.folder.holds(path) and self.role is not Role.DRAWING

    def is_own(self, path: str) -> bool:
        """Whether a new env with the same history would have another."""
        by_slot = self.role in (Role.ORIGINAL, Role.REBUILT) and places.is_of_slot(path, self.given)
        return by_slot or self.is_inside(path) or any(one in self.own for one in places.with_parents(path))

    def is_shared(self, path: str) -> bool:
        """Whether this is a copy, and others have that path too."""
        return bool(self.role.value) and not self.is_own(path) and not self.is_vouched()

    def choose(self, path: str, *, temporary: bool) -> None:
        if path not in self.own:
            self.own[path] = temporary
            self._new.add(path)

    def drop_removed(self) -> set[str]:
        """Returns those of our own paths that are gone."""
        if gone := {path for path in self.own if not os.path.lexists(path)}:
            self.own = {path: temporary for path, temporary in self.own.items() if path not in gone}
            self._new -= gone
            self.settled.clear()
        return gone

    # What follows

    def note(self, place: str, act: str, *, edited: bool) -> None:
        self.noted.setdefault(place, act)
        unseen = self._outdated_after < self.snapshots and self._new.isdisjoint(places.with_parents(place))
        if edited and unseen and self.role is not Role.DRAWING and not self.is_vouched():
            self._outdated_after = self.snapshots
            self.envs.outdate_snapshots(act)

    def is_vouched(self, word: str = FORKABLE) -> bool:
        return self.role is not Role.DRAWING and (self.envs.vouch(FORKABLE) or self.envs.vouch(word))

    def refuse(self, act: str, reason: str, place: str = "", word: str = FORKABLE) -> NoReturn:
        self.settled.clear()
        self.envs.refuse(error := CannotSnapshot(f"it {act}, but {reason}. {self.remedy(word, place)}"))
        raise error

    def remedy(self, word: str, place: str = "") -> str:
        """It names nothing that is in use already."""
        where = "in the folder that the tempfile module gives it"
        if self.folder.is_anothers(place):
            where = "make the env with on_crash='replay', or let the farm's kernel give it mount namespaces"
        elif any(one in self.own or one in self.inherited for one in places.with_parents(place)):
            replays = self.envs.is_recorded or self.role is Role.REBUILT
            where += ", or use it in reset already" if replays else ", or make the env with on_crash='replay'"
        return (
            f"Keep that state in memory, or {where}. "
            f"If copies cannot disturb each other there, set {word} = True on the env."
        )
