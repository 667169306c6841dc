"""Watches what envs do outside their process and their temporary folder, which no snapshot holds.

An env has outside state if it reads a file or folder that it also writes or, once built, starts a program or
connects somewhere. Such an env is not forked. But it may first show that state when it has been copied
already, or in a replay. The act is then refused before it changes what is shared.

audit.py reports the acts to outside_files.py and programs.py, and those ask judge.py what follows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from farm.worker.process.judge import REPLAYABLE, Envs, Judge, Role
from farm.worker.process.outside_files import Files
from farm.worker.process.programs import Programs
from farm.worker.process.temporary_folder import TemporaryFolder


class Watch:
    def __init__(self, envs: Envs, folder: TemporaryFolder) -> None:
        self.judge = Judge(envs, folder)
        self.files, self.programs = Files(self.judge), Programs(self.judge)

    @property
    def role(self) -> Role:
        return self.judge.role

    def before_building(self, given: bytes, *, takes_over: bool) -> None:
        """`given` has the envs' arguments. With `takes_over`, they have run in another worker before."""
        self.judge.before_building(given)
        self.files.before_building(takes_over=takes_over)

    def after_building(self) -> None:
        self.files.after_building()
        self.judge.after_building()

    def forget(self) -> None:
        """The envs have been closed."""
        for part in (self.judge, self.files, self.programs):
            part.forget()

    def before_fork(self) -> None:
        self.judge.before_fork()
        self.files.before_fork()

    def become(self, role: Role, logs: Collection[str] = ()) -> None:
        """In a fork. `logs` are open for writing."""
        self.judge.become(role)
        self.files.after_fork(logs)

    def state(self, named: Iterable[str]) -> str | None:
        """What the env does that makes a fork wrong, if anything. `named` may be paths that it knows."""
        self.files.prune()
        if folder := self.files.kept_folder():
            return f"keeps the folder {folder}"
        unseen = (_writes_unseen(path) for path in self._changed_unseen(named))
        return next(iter(self.judge.noted.values()), None) or next(unseen, None)

    def has_own_place(self) -> bool:
        """It may be a log, or state that has not shown yet."""
        self.files.prune()
        return bool(self.judge.own) and not self.judge.is_vouched()

    def fixed_place(self, named: Iterable[str], *, connected: bool) -> str | None:
        """Where a new env with the same history would write too. `connected`: a socket is open."""
        self.files.prune()
        if path := self.files.fixed_place():
            return f"writes to {path}"
        if self.judge.is_vouched(REPLAYABLE):
            return None
        unseen = (_writes_unseen(path) for path in self._changed_unseen(named) if not self.judge.is_own(path))
        return self.programs.fixed_place(connected=connected) or next(unseen, None)

    def _changed_unseen(self, named: Iterable[str]) -> list[str]:
        return self.files.changed_unseen([*named, *self.programs.named])


def _writes_unseen(path: str) -> str:
    return f"writes to {path} through native code or a program"
