"""A worker's snapshots: those that its holder asks for, and those that bound a replay."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from time import monotonic

from farm.worker.config import Config
from farm.worker.envs import event_loop, known_envs, videos
from farm.worker.envs.member import Phase
from farm.worker.process import (
    audit,
    files,
    folder_store,
    forkable,
    outside_state,
    snapshot_files,
    snapshot_process,
    status_block,
    token_files,
    working_folder,
)
from farm.worker.process.judge import FORKABLE, REPEATS, REPLAYABLE, Role
from farm.worker.process.snapshot_files import FOR_REPLAY, FOR_USER
from farm.worker.process.state_paths import StatePaths
from farm.worker.process.temporary_folder import TemporaryFolder
from farm.worker.serving.groups import EnvGroup
from farm.worker.serving.isolation import Isolation
from farm_client.protocol import messages
from farm_client.protocol.errors import CannotCopy, CannotSnapshot, NotAllowed
from farm_client.protocol.messages import JOURNAL_ENTRY_BYTES

# A replay starts from a new snapshot once the calls since the last have taken this long, or this much room.
_REPLAY_SECONDS, _REPLAY_BYTES = 5.0, 4 << 20
_MOST_OVERHEAD = 0.02  # but a large process, whose fork is slow, is not forked so often that this is passed
_CHEAP_SECONDS = 0.01  # a temporary folder that is copied in this time delays no snapshot
_FORK_SECONDS = 10.0  # the least deadline for a snapshot: a call_timeout may be chosen for quick steps alone


class _Envs:
    """The worker's envs, as the watch on their outside state knows them."""

    def __init__(self, outdate_snapshots: Callable[[str], None]) -> None:
        self.group: EnvGroup | None = None
        self.refusals: list[str] = []  # during a replay
        self.outdate_snapshots = outdate_snapshots

    def follow(self, group: EnvGroup | None) -> None:
        self.group = group

    @property
    def replaying(self) -> bool:
        return self.group is not None and self.group.lease.replaying

    @property
    def is_recorded(self) -> bool:
        return self.group is not None and self.group.lease.track

    def vouch(self, word: str) -> bool:
        """Gymnasium's own envs need not, if they are packed with one that does."""
        envs = [one.env for one in self.group.envs] if self.group else []
        words = [env.has_wrapper_attr(word) and env.get_wrapper_attr(word) is True for env in envs]
        return any(words) and all(
            said or known_envs.is_known(env) for said, env in zip(words, envs, strict=True)
        )

    @property
    def are_known(self) -> bool:
        return all(known_envs.is_known(one.env) for one in (self.group.envs if self.group else ()))

    def named(self) -> Iterator[str]:
        """What may be a path among their attributes."""
        for env in (one.env for one in (self.group.envs if self.group else ())):
            for layer in () if known_envs.is_known(env) else (*known_envs.wrappers(env), env.unwrapped):
                values = [*getattr(layer, "__dict__", {}).values()]
                yield from (str(one) for one in values if isinstance(one, str | PurePath))

    def refuse(self, error: CannotSnapshot) -> None:
        if self.group:
            index = max(self.group.status.index, 0)
            if self.replaying:
                self.group.envs[index].fail_replay()
                self.refusals = self.refusals or [str(error)]
            else:
                self.group.lease.fail(error, index)


class Snapshots:
    def __init__(
        self, folder: str, config: Config, isolation: Isolation, own_descriptors: Callable[[], set[int]]
    ) -> None:
        self._state = StatePaths.above(folder)
        self.envs = _Envs(self._outdate)
        self._folder = TemporaryFolder(folder)
        self.watch = outside_state.Watch(self.envs, self._folder)
        self._isolation = isolation
        isolation.watch(self.watch)
        self._bases_file = Path(folder, files.BASES)
        self._config, self._own_descriptors = config, own_descriptors
        self.status_then = status_block.Status()  # the status block at the last snapshot, for its copies
        self._lease, self._worker, self._token = "", "", token_files.OWN
        self._for_replay: list[str] = []  # oldest first

    def serve(self, lease: str, worker: str, token: token_files.Token) -> None:
        self._lease, self._worker, self._token = lease, worker, token
        self._offer_files()

    def reconfigure(self, config: Config) -> None:
        self._config = config

    def open_folder(self) -> None:
        """Before an env's code is loaded. In a thread, TMPDIR is the trainer's."""
        if self._config.own_process:
            self._folder.open(self._lease[:8])

    def close_folder(self) -> bool:
        """False if it is not empty, and so stays."""
        self._lease = ""
        return self._folder.close()

    def open_working_folder(self) -> None:
        if not self._config.own_process:
            raise NotAllowed("fetch_to needs a process to itself. Leave it out, or isolation='thread'.")
        self.open_folder()
        working_folder.begin(self._folder.path)
        self._offer_files()

    def _offer_files(self) -> None:
        working_folder.offer(self._state.workers / self._worker, self._token.id, self._lease)

    def are_possible(self) -> bool:
        """For the next lease, with no env here."""
        return self._isolation.is_clean(self._inspect) and self.close_folder()

    def take(self, group: EnvGroup, keep: float | None, key: str) -> str:
        """Returns its id."""

        def check_room() -> None:
            snapshot_files.check_room(self._state, self._token.id)

        if self._prefers_history():
            raise CannotSnapshot("it has a file or folder of its own, which a fork would share")
        if self._config.own_process and not self.envs.are_known:
            audit.follow_probes(self.watch)
        try:
            return self._take(group, messages.snapshot_id(self._lease, self._worker, key), keep, check_room)
        except CannotSnapshot as error:
            if not (act := self._fixed_place()):
                raise
            word = FORKABLE if act.startswith("writes") else REPLAYABLE
            raise CannotCopy(
                f"{error}. Nor can a copy be rebuilt from its history, since it {act} and a copy would too. "
                f"The env is unharmed. {self.watch.judge.remedy(word)}"
            ) from None

    def _prefers_history(self) -> bool:
        """A fork is right only if that place holds mere logs. A copy by history is right either way.

        But once an env's history starts at a snapshot, the holder has none to copy.
        """
        has_history = self.envs.is_recorded and not self._for_replay and self.watch.role is not Role.FORK
        return has_history and self.watch.has_own_place() and not self._fixed_place()

    def _fixed_place(self) -> str | None:
        return self.watch.fixed_place(self.envs.named(), connected=self._is_connected())

    @contextlib.contextmanager
    def replay(self, group: EnvGroup) -> Iterator[None]:
        """Around each part of one. Its warnings come at the end, since a replay drops its envs' own."""
        is_watched = self._config.own_process and not self.envs.are_known
        with group.lease.replay(), self.watch.files.logs.muted() if is_watched else contextlib.nullcontext():
            yield
        has_stopped = bool(self.envs.refusals)
        while self.envs.refusals:
            group.lease.warn(f"could not be replayed: {self.envs.refusals.pop(0)}")
        act = is_watched and not has_stopped and self.watch.programs.held_open(self._is_connected)
        if act and not self.watch.judge.is_vouched(REPLAYABLE):  # whether reset clears its state is unseen
            group.lease.warn(
                f"{act}, and a replay has repeated its steps there. That is right if a new connection or a "
                f"reset starts afresh: then set {REPLAYABLE} = True on the env. Else use on_crash='truncate'."
            )

    def may_repeat(self, group: EnvGroup, op: int) -> bool:
        """Before each call of a replay. If not, the replay has failed."""
        path = op not in messages.RESETS and self.watch.files.held_open()
        if not path or self.watch.judge.is_vouched(REPLAYABLE):
            return True
        for env in group.present():
            env.fail_replay()
        refusal = f"it edits {path}, but {REPEATS}. {self.watch.judge.remedy(REPLAYABLE)}"
        self.envs.refusals = self.envs.refusals or [refusal]
        return False

    def take_for_replay(self, group: EnvGroup, unconfirmed: int = 0) -> None:
        """The last one that the holder knows stays too, since later replies may never arrive.

        `unconfirmed` counts those that it may not know yet. They count towards no quota: replay must work at
        a full one.
        """
        if not self._config.max_snapshots:
            return
        taken = self._for_replay
        while len(taken) > 1 + unconfirmed:
            if snapshot_files.lease_of(old := taken.pop(0)) == self._lease[:8]:  # and not our original's
                snapshot_files.end(self._root / snapshot_files.name_of(old), None)
        if not files.is_read(str(self._state.bell)):  # there is no daemon to do it
            folder_store.empty_trash(self._state)
        taken.append(snapshot_files.new_id(FOR_REPLAY, self._lease))  # first, so that a copy has it too
        try:
            self._take(group, taken[-1], None, lambda: None)
        except CannotSnapshot:
            taken.pop()
            raise
        group.lease.offer_snapshot(taken[-1], [env.index for env in group.present()])

    def seconds_to_copy(self) -> float:
        """That the temporary folder is likely to take."""
        return self._folder.measure().seconds

    def keep_for_replay(self, ids: list[str]) -> None:
        """Ends the lease's other automatic snapshots, whichever of its workers took them."""
        names = snapshot_files.names(self._root, FOR_REPLAY + self._lease[:8])
        for name in set(names).difference(map(snapshot_files.name_of, ids)):
            snapshot_files.end(self._root / name, None)

    @property
    def _root(self) -> Path:
        return self._state.snapshots

    def _descriptors(self) -> set[int]:
        return self._own_descriptors() | event_loop.descriptors() | self.watch.files.descriptors()

    def _is_connected(self) -> bool:
        return self._isolation.has_socket(self._descriptors())

    def _inspect(self) -> forkable.Descriptors:
        trusted = self.envs.vouch(FORKABLE)
        descriptors = forkable.inspect(
            self._descriptors(), self._state, trusted=trusted, is_copied=self._folder.holds
        )
        if not trusted and (act := self.watch.state(self.envs.named())):
            raise CannotSnapshot(
                f"it {act}, which a fork would share (if that is harmless, set {FORKABLE} = True on the env)"
            )
        return descriptors

    def _outdate(self, act: str) -> None:
        """The lease's snapshots lack what the env is about to change outside."""
        why = f"its env {act}, which no snapshot holds. If that is harmless, set {FORKABLE} = True on the env"
        for kind in (FOR_USER, FOR_REPLAY):
            for name in snapshot_files.names(self._root, kind + self._lease[:8]):
                snapshot_files.end(self._root / name, why)

    def _list_bases(self) -> None:
        """For the keeper, which counts them towards --worker-memory."""
        folders = [
            self._root / name for name in snapshot_files.names(self._root, FOR_REPLAY + self._lease[:8])
        ]
        records = [(record, folder) for folder in folders if (record := snapshot_files.read(folder))]
        with contextlib.suppress(OSError):
            self._bases_file.write_text(
                "".join(
                    f"{one.pid} {folder}\n" for one, folder in sorted(records, key=lambda pair: pair[0].taken)
                )
            )

    def _take(
        self, group: EnvGroup, snapshot_id: str, keep: float | None, check_room: Callable[[], None]
    ) -> str:
        config = self._config
        self._isolation.check_can_fork()
        for env in group.envs:
            env.simulator.check_can_fork()
        left = group.lease.progress.renew(seconds := max(group.lease.progress.allowed, _FORK_SECONDS))
        folder = self._root / snapshot_files.name_of(snapshot_id)
        self.status_then = status_block.Status.from_buffer_copy(group.status)

        def save_folder() -> int:
            size = self._folder.save(folder, lambda: group.lease.progress.renew(seconds))
            return size * (1 + group.lease.track)  # under replay each copy takes a snapshot at once

        try:
            descriptors = self._inspect()
            forkable.flush_files()  # first, since it moves their offsets
            self._folder.inspect(descriptors.inside, may_know_path=not self.envs.are_known)
            folder.mkdir(0o700)
            token_files.write_owner(folder, self._token.id)
            check_room()
            for env in group.envs:
                videos.avoid_overwriting(env.env, lambda: self.envs.replaying)
            self.watch.before_fork()
            snapshot_process.freeze(
                folder, snapshot_id, keep, config.orphan_timeout, descriptors, self._folder, save_folder
            )
        except snapshot_process.Copied as copied:
            # A replay's copy takes the place of a dead worker, and so has no original to share with.
            if snapshot_id.startswith(FOR_USER):
                self.watch.become(Role.FORK, descriptors.logs)
            else:
                self.watch.files.after_crash(descriptors.logs)
            self._bases_file = Path(copied.birth.folder, files.BASES)
            if config.worker_memory and snapshot_id.startswith(FOR_REPLAY):
                self._list_bases()
            raise
        except Exception as error:
            snapshot_files.end(folder, None)
            group.lease.progress.renew(left)
            if isinstance(error, forkable.Unforkable):
                raise CannotSnapshot(
                    f"its process has {error}, which a copy could not have to itself"
                ) from None
            if isinstance(error, OSError):
                raise CannotSnapshot(f"its process could not be forked ({error.strerror or error})") from None
            raise
        if config.worker_memory and snapshot_id.startswith(FOR_REPLAY):
            self._list_bases()
        group.lease.progress.renew(left)
        return snapshot_id


class ReplaySchedule:
    """Follows the holder's journal, and takes a snapshot when that has grown long."""

    def __init__(self, snapshots: Snapshots, group: EnvGroup, journal_bytes: int) -> None:
        self.due = False
        self._snapshots, self._group = snapshots, group
        self._most_bytes = journal_bytes / 4
        self._seconds, self._bytes = 0.0, 0
        self._not_before, self._last = -math.inf, monotonic()
        group.lease.take_checkpointed()  # those from the envs' construction shorten no replay

    def size_of(self, entry: list[bytes]) -> int:
        """In the journal, which joins it with those of the lease's other workers."""
        return sum(map(len, entry)) * len(self._group.envs) // max(len(self._group.present()), 1)

    def count(self, seconds: float, size: int, timeout: float, now: float) -> None:
        self._seconds += seconds
        self._bytes += size + JOURNAL_ENTRY_BYTES
        if self._bytes > self._most_bytes:
            self.due = True
        elif self._bytes > _REPLAY_BYTES or self._seconds > _REPLAY_SECONDS or 4 * self._seconds > timeout:
            self.due = now > self._not_before

    def run(self, unconfirmed: int) -> None:
        """Between two calls. Envs that have all had a checkpoint since the last time need no snapshot."""
        self.due, group, start = False, self._group, monotonic()
        if self._bytes <= self._most_bytes:  # or the holder is about to run out of room
            cost = self._snapshots.seconds_to_copy()
            if cost > _CHEAP_SECONDS and start < self._last + cost / _MOST_OVERHEAD:
                self._not_before = self._last + cost / _MOST_OVERHEAD
                return
        self._seconds, self._bytes, self._last = 0.0, 0, start
        # An env that is vacant may stay so for good, as when it has been restarted in another worker.
        is_moving = any(env.phase is Phase.SUSPENDED for env in group.envs)
        if {env.index for env in group.present()} - group.lease.take_checkpointed() and not is_moving:
            with contextlib.suppress(CannotSnapshot):  # the holder keeps the base that it has
                self._snapshots.take_for_replay(group, unconfirmed)
            self._not_before = start + (monotonic() - start) / _MOST_OVERHEAD
