"""The envs that a worker has built, from one lease to the next."""

from __future__ import annotations

import functools
import importlib
import math
import os
import sys
import traceback
from collections.abc import Iterable

from msgspec.structs import replace

from farm import locks
from farm.worker import permissions, runtimes
from farm.worker.config import Assignment, Config
from farm.worker.envs import building, event_loop, known_envs, user_modules, versions, videos
from farm.worker.envs.kinds.interface import Env, Simulator
from farm.worker.envs.lease_state import LeaseState
from farm.worker.envs.stand_ins import with_stand_ins
from farm.worker.process import forkable, helpers, start_turns, status_block, token_files, working_folder
from farm.worker.process.judge import Role
from farm.worker.process.progress import Progress
from farm.worker.process.recycling import RecycleRule
from farm.worker.process.state_paths import StatePaths
from farm.worker.serving.groups import EnvGroup, PackedGroup, group_of
from farm.worker.serving.isolation import Isolation, hold_upload
from farm.worker.serving.rollouts import Rollouts
from farm.worker.serving.snapshots import ReplaySchedule, Snapshots
from farm_client.pickling import changed_globals
from farm_client.protocol import limits
from farm_client.protocol.errors import Failure, NotAllowed, ProtocolError, UnknownEnv
from farm_client.protocol.messages import Build, Description, Recipe, Surroundings, fields, parse
from farm_client.protocol.spaces import custom_spaces
from farm_client.protocol.values import dumps, loads


class BuiltEnvs:
    def __init__(
        self,
        folder: str,
        assignment: Assignment,
        status: status_block.Status,
        progress: Progress,
        snapshots: Snapshots,
        isolation: Isolation,
    ) -> None:
        self.snapshots = snapshots
        self.schedule: ReplaySchedule | None = None  # if the holder keeps a journal
        self.group: EnvGroup | None = None  # from a lease's BUILD to its end
        self.rollouts: Rollouts | None = None  # as long, if the group can do them
        self._isolation = isolation
        self._folder = folder
        self._slot = assignment.slot
        self._config = assignment.config
        self._status, self._progress = status, progress
        self._recycle_rule = RecycleRule(self._config, status)
        self._simulators: list[Simulator] = []
        self._dropped: set[int] = set()  # those of them that have been closed ahead of the others
        self._were_used = False  # by an earlier lease
        self._recipes: list[bytes] = []  # of those, and of any that are still to be built
        self._warm = assignment.warm  # the env to build ahead of each lease
        self._tainted = False  # code that we don't know has run here
        self._has_holders_code, self._checksum = False, 0
        self._installed = _installed(sys.path)
        self._unpickled = permissions.unpickled  # as the last build left it
        self._is_copy = self._is_set_up = False
        self._is_seeded = False  # its envs are an evaluation's, which must be new for each lease
        self._code: str | None = None
        self._owner = token_files.OWN.id

    @property
    def unbuilt(self) -> int | None:
        """The index of the env whose constructor has failed, if one has."""
        return len(self._simulators) if len(self._simulators) < len(self._recipes) else None

    def serve(self, token: token_files.Token) -> None:
        """Before a stream's first request. A process that has lost the right to run code never regains it."""
        self._config, self._owner = permissions.for_token(self._config, token), token.id
        if self.group:
            before = self.group.lease.config
            self.group.lease.reconfigure(self._config)
            if before.allow_code != self._config.allow_code:
                self._forget_policies()

    def reconfigure(self, config: Config) -> None:
        """In a copy, before it serves. Its snapshot may be from a daemon that had other flags."""
        self._config = config
        self._recycle_rule.obey(config)
        self.snapshots.reconfigure(config)

    def check_allowed(self) -> None:
        """Raises if the envs of a copy could not be built under its flags."""
        config = self._config
        if self._code:
            permissions.check_code(config, "py_modules")
        for recipe in (parse(loads(data), Recipe) for data in set(self._recipes)):
            permissions.check_factory(config) if recipe.factory else config.served(recipe.env)
            if recipe.code_kwargs:
                permissions.check_code(config, "kwargs that are not plain data")
            for wrapper in recipe.wrappers:
                module = (wrapper.name or "").partition(":")[0]
                if wrapper.code and not permissions.names_module(config, module):
                    permissions.check_code(config, "a wrapper")

    def may_serve(self, recipes: int) -> bool:
        """Before a lease, given its recipes' checksum. Not if packages have been installed since it started.

        A holder's code may change how any env behaves, so --reuse keeps it only for the very same envs.
        """
        if not (self._has_holders_code and self._checksum):
            self._checksum = recipes
        return recipes in (0, self._checksum) and self._installed == _installed(self._installed)

    def import_modules(self) -> None:
        config = self._config
        if config.imports:
            user_modules.before_importing()
            with start_turns.turn_to_start(self._folder, self._slot, config.start_concurrency, self._status):
                status_block.set_deadline(self._status, config.call_timeout)
                for module in config.imports:
                    importlib.import_module(module)
            self._isolation.record_modules(config)

    def build_ahead(self) -> None:
        if self._warm:
            self.prepare(self._warm)

    def set_up(self, code: str | None, surroundings: Surroundings | None) -> bool:
        """False if the farm lacks that upload. A process is set up once, and then always in the same way."""
        config = self._config
        permissions.check_code(config, "py_modules" if code else "a trainer's environment")
        if self._is_set_up and self._isolation.owns_globals:
            return True
        status_block.set_deadline(self._status, config.call_timeout)
        changed = bool(surroundings and self._isolation.adopt(surroundings))
        if changed or code:
            self._close_kept()
        uploads = StatePaths.above(self._folder).uploads(self._owner)
        if code:
            if not hold_upload(uploads / code):
                return False
            self._isolation.use_code(config, uploads / code)
            runtimes.upload.set(uploads / code)
        self._is_set_up, self._code = True, code
        self._tainted = self._tainted or bool(code)
        return True

    def prepare(self, env: str | None) -> bool:
        """Builds a listed env ahead of need. Returns whether the env may share a process."""
        self.snapshots.open_folder()
        user_modules.before_importing()
        self._tainted = self._tainted or self._imports_for_holder(env)
        source = building.find(self._config, Recipe(env))
        self._isolation.record_modules(self._config)
        if env in self._config.envs and not self._simulators:
            self._build([dumps(fields(Recipe(env)))], self._config.call_timeout)
            self._status.phase = status_block.IDLE
        return building.may_share_process(source)

    def begin_lease(self, build: Build) -> None:
        """Builds the envs, unless the very same are here already."""
        config, count = self._config, len(build.recipes)
        limits.check("The number of envs in a worker", count, limits.ENVS_PER_WORKER, "Use more.")
        if not count:
            raise ProtocolError("A build needs at least one recipe.")
        recipes = {data: self._with_id(data) for data in set(build.recipes)}
        if build.copy:
            self.snapshots.watch.judge.become_rebuilt()
        wanted = [recipes[data] for data in build.recipes]
        if wanted != self._recipes or (build.anew and self._were_used) or build.fetch:
            self._close_kept()
            if build.fetch:
                self.snapshots.open_working_folder()
            self._build(wanted, build.timeout, takes_over=build.vacant and not build.copy)
        self._were_used = True
        for simulator in self._simulators if build.vacant else ():
            videos.continue_numbering(simulator.env)
            videos.avoid_overwriting(simulator.env, lambda: self.snapshots.envs.replaying)
        _check_spaces([simulator.env for simulator in self._simulators])
        lease = LeaseState(
            config,
            self._status,
            self._progress,
            self._recycle_rule,
            build,
            exact=self._exact(),
            owns_globals=self._isolation.owns_globals,
        )
        self.group = group_of(self._simulators, lease, vacant=build.vacant)
        self.snapshots.envs.follow(self.group)
        self._forget_policies()
        self._isolation.begin_lease(lease, packed=count > 1)
        if build.track:
            self.schedule = ReplaySchedule(self.snapshots, self.group, build.journal_bytes)
        first = parse(loads(wanted[0]), Recipe).env
        self._warm = first if first in config.envs else None
        self._status.phase = status_block.SERVING

    def drop(self, group: EnvGroup, indices: list[int]) -> None:
        """Closes envs that have been restarted in another worker."""
        for env in group.present(indices):
            env.vacate()
            self._dropped.add(env.index)
            self._status.index = env.index
            working_folder.enter(env.index)
            self._progress.renew()
            try:
                env.env.close()
            except Exception as error:
                group.lease.warn(f"an env failed to close for its restart ({error!r}).")
        if all(env.carryover.exact for env in group.present()):
            self._status.due = 1  # the others lose nothing by following, so the lease needs only one worker

    def _forget_policies(self) -> None:
        self.rollouts = Rollouts(self.group) if isinstance(self.group, PackedGroup) else None

    def go_on_as_copy(self) -> None:
        """In a worker that has just been forked from a snapshot. It serves one lease, and builds nothing."""
        earlier, self._is_copy = self.snapshots.status_then, True
        self._recycle_rule.inherit(earlier)
        self._status.envs = earlier.envs
        self._status.phase = status_block.SERVING

    def describe(self) -> Description:
        env = self._simulators[0].env
        names = ("id", "reward_threshold", "nondeterministic", "max_episode_steps")
        spec = env.spec
        return Description(
            env.observation_space,
            env.action_space,
            with_stand_ins(dict(env.metadata), "metadata", lambda path, stand_in: None),
            env.render_mode,
            {name: getattr(spec, name) for name in names} if spec else None,
            self._recipes,
            self._exact(),
            self._code,
            user_modules.versions(),
            versions.of(self._simulators),
        )

    def end_lease(self, lease: str, timeout: float) -> tuple[bool, list[Failure]]:
        """Returns whether the process can serve another lease, and what the envs' `close` raised."""
        status = self._status
        used, self.group, self.schedule, self.rollouts = self.group is not None, None, None, None
        failed = status.phase == status_block.BUILDING
        changed = permissions.unpickled != self._unpickled or any(
            one.carryover.reached for one in self._simulators
        )
        # In this order: the daemon takes a worker whose lease has ended and that is not CLEARING for free.
        status.phase = status_block.CLEARING
        status.ended = status_block.tag(lease)
        if used:
            self._isolation.end_lease(self._config)
        is_copy = self._is_copy or self.snapshots.watch.role is not Role.ORIGINAL
        due = is_copy or (changed and self._isolation.owns_globals) or self._recycle_rule.is_due(0)
        due = due or bool(self._dropped) or working_folder.is_in_use()
        reuse = self._config.reuse and not self._is_seeded
        if not (due or failed) and (reuse or not used):
            self.snapshots.envs.follow(None)
            if not (self._recipes or self._tainted):
                self.snapshots.close_folder()
            return True, []
        failures = self.close(timeout)
        self._isolation.reseed()
        return not (failures or due or self._tainted) and self.snapshots.are_possible(), failures

    def close(self, timeout: float) -> list[Failure]:
        """Each env has `timeout` seconds."""
        simulators, self._simulators, self._recipes = self._simulators, [], []
        dropped, self._dropped, self._were_used = self._dropped, set(), False
        failures = []
        for index, simulator in enumerate(simulators):
            if index in dropped:
                continue
            self._status.index = index
            status_block.set_deadline(self._status, timeout)
            self._progress.renew()
            try:
                working_folder.enter(index)
                simulator.env.close()
            except Exception as error:
                traceback.print_exc()
                failures.append(Failure.of(error, index))
        event_loop.cancel_tasks()
        if simulators and self._isolation.owns_globals:
            forkable.flush_files()  # the garbage collector may close a file before its buffer
        helpers.OF_PROCESS.forget()
        self.snapshots.envs.follow(None)
        self.snapshots.watch.forget()
        self._status.index = -1
        return failures

    def _close_kept(self) -> None:
        """Those that were built ahead, or kept for --reuse. What they print is not the new holder's."""
        if self._recipes:
            self.close(self._config.call_timeout)
            self._isolation.mark_log("0" * 8)

    def _imports_for_holder(self, env: str | None) -> bool:
        module = (env or "").rpartition(":")[0]
        named = env in self._config.envs or permissions.names_module(
            self._config, module, "ale_py", "minigrid"
        )
        return bool(module and self._config.allow_code and not named)

    def _exact(self) -> bool:
        return all(simulator.carryover.exact for simulator in self._simulators)

    def _with_id(self, data: bytes) -> bytes:
        """So that a recipe which leaves the id out matches the env that was built ahead."""
        recipe = parse(loads(data), Recipe)
        return data if recipe.factory else dumps(fields(replace(recipe, env=self._config.served(recipe.env))))

    def _build(self, recipes: list[bytes], timeout: float, *, takes_over: bool = False) -> None:
        config, status = self._config, self._status
        status.phase, self._recipes = status_block.BUILDING, recipes
        self.snapshots.open_folder()
        self.snapshots.watch.before_building(b"".join(set(recipes)), takes_over=takes_over)
        changed_globals.undo()
        locks.follow_envs(lambda: status.index)
        user_modules.before_importing()
        tell_holder = functools.partial(self._progress.renew, math.inf)
        with start_turns.turn_to_start(
            self._folder, self._slot, config.start_concurrency, status, tell_holder
        ):
            for index, data in enumerate(recipes):
                status.index = index
                working_folder.enter(index)
                status_block.set_deadline(status, timeout)
                recipe = parse(loads(data), Recipe)
                self._is_seeded = recipe.seed is not None
                tainted, self._tainted = self._tainted, True
                try:
                    simulator = building.build_simulator(config, recipe)
                except (UnknownEnv, NotAllowed):
                    ran_code = config.allow_code and recipe.python is not None
                    self._tainted = tainted or ran_code or self._imports_for_holder(recipe.env)
                    raise
                self._simulators.append(simulator)
                simulator.set_judge(self.snapshots.watch.judge)
                self._has_holders_code |= recipe.python is not None or self._imports_for_holder(recipe.env)
                self._tainted = tainted or self._has_holders_code or not known_envs.is_known(simulator.env)
        self.snapshots.watch.after_building()
        self._unpickled = permissions.unpickled
        self._isolation.record_modules(config)


def _installed(path: Iterable[str]) -> dict[str, int]:
    """When each folder of packages last changed, which it does with every install or upgrade."""
    return {one: os.stat(one).st_mtime_ns for one in path if one.endswith("-packages") and os.path.isdir(one)}


def _check_spaces(envs: list[Env]) -> None:
    for name in ("observation_space", "action_space"):
        first = getattr(envs[0], name)
        for index, env in enumerate(envs[1:], 1):
            own = getattr(env, name)
            # A custom space need not define equality, so compare what the client would see.
            if own != first and not (list(custom_spaces(own)) and loads(dumps(own)) == loads(dumps(first))):
                raise RuntimeError(
                    f"Env {index} of this worker has the {name} {own}, but its first has {first}. "
                    "All envs of a vector need the same spaces."
                )
