"""The envs that a worker has built, from one lease to the next."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import math
import os
import random
import traceback
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

import gymnasium
import numpy as np
from msgspec.structs import replace

from farm.worker.config import Assignment
from farm.worker.envs import building, known
from farm.worker.envs.hosted import Context
from farm.worker.process import status_block
from farm.worker.process.recycling import Wear
from farm.worker.serving.host import Host
from farm_client.protocol import limits
from farm_client.protocol.errors import Failure, NotAllowed, ProtocolError, UnknownEnv
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import Build, Description, Notes, Op, Recipe, fields, parse
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.spaces import custom_spaces
from farm_client.protocol.values import Message, decode, dumps, loads, with_stand_ins


class Tenancy:
    def __init__(self, folder: str, assignment: Assignment, status: memoryview[float]) -> None:
        self.host: Host | None = None
        self._folder = folder
        self._slot = assignment.slot
        self._config = assignment.config
        self._page = status
        self._wear = Wear(self._config, status)
        self._envs: list[gymnasium.Env[Any, Any]] = []
        self._recipes: list[bytes] = []  # of those envs
        self.warm = assignment.warm  # the env to build ahead of each lease
        self._tainted = False  # code that we don't know has run here

    def answer(self, op: int, message: Message) -> Outgoing:
        if self.host and op != Op.DESCRIBE:
            return self.host.answer(op, message)
        try:
            if op == Op.PREPARE:
                return encode_reply([self.prepare(*decode(message))])
            if op == Op.BUILD:
                self._host(parse(decode(message)[0], Build))
            if self.host is None:
                raise ProtocolError("The lease's env has not been built yet.")
            return self.host.reply(op, [fields(self._describe(self.host))])
        except Exception as error:
            place = len(self._envs) if op == Op.BUILD and len(self._envs) < len(self._recipes) else None
            return encode_reply([], Notes([Failure.of(error, place)]))

    def prepare(self, env: str) -> bool:
        """Builds a listed env ahead of need. Returns whether the env may share a process."""
        source = building.find(self._config, Recipe(env))
        if env in self._config.envs and not self._envs:
            self._build([dumps(fields(Recipe(env)))], self._config.call_timeout)
            self._page[status_block.PHASE] = status_block.IDLE
        return building.may_share_process(source)

    def clear(self, lease: str) -> bool:
        """Ends the lease. Returns whether the process can serve another."""
        used, self.host = self.host is not None, None
        failed = self._page[status_block.PHASE] == status_block.BUILDING
        self._page[status_block.PHASE] = status_block.CLEARING
        self._page[status_block.ENDED] = status_block.tag(
            lease
        )  # after the phase: the daemon reads them the other way round
        due = self._wear.is_due(0)
        if not (due or failed) and (self._config.reuse or not used):
            return True
        closed = self.close()
        if self._config.own_process:
            random.seed()
            np.random.seed()
        return closed and not (due or self._tainted)

    def close(self) -> bool:
        envs, self._envs, self._recipes = self._envs, [], []
        clean = True
        for env in envs:
            try:
                env.close()
            except Exception:
                traceback.print_exc()
                clean = False
        return clean

    def _host(self, build: Build) -> None:
        limits.check(
            "The number of envs in a worker", len(build.recipes), limits.ENVS_PER_WORKER, "Use more."
        )
        if not build.recipes:
            raise ProtocolError("A build needs at least one recipe.")
        recipes = {data: self._normal(data) for data in set(build.recipes)}
        if (wanted := [recipes[data] for data in build.recipes]) != self._recipes:
            self.close()
            self._build(wanted, build.timeout)
        _check_spaces(self._envs)
        config = self._config
        context = Context(self._wear, config, build.autoreset, build.track, config.own_process)
        host = Host(self._envs, context, self._page)
        for env in host.envs:
            env.here = not build.vacant
            if env.here:
                env.announce()
        context.with_globals &= len(host.envs) == 1
        self.host = host
        first = parse(loads(wanted[0]), Recipe).env
        self.warm = first if first in config.envs else None
        self._page[status_block.PHASE] = status_block.SERVING

    def _normal(self, data: bytes) -> bytes:
        """So that a recipe which leaves the id out matches the env that was built ahead."""
        recipe = parse(loads(data), Recipe)
        return data if recipe.factory else dumps(fields(replace(recipe, env=self._config.served(recipe.env))))

    def _build(self, recipes: list[bytes], timeout: float) -> None:
        status = self._page
        status[status_block.PHASE], self._recipes = status_block.BUILDING, recipes
        with self.turn_to_start():
            for place, data in enumerate(recipes):
                status[status_block.PLACE], status[status_block.ALLOWED_SECONDS] = place, timeout
                status[status_block.DEADLINE] = monotonic() + timeout
                recipe = parse(loads(data), Recipe)
                tainted, self._tainted = self._tainted, True
                try:
                    env = building.build(self._config, recipe)
                except (UnknownEnv, NotAllowed):
                    self._tainted = tainted or (self._config.allow_code and recipe.python is not None)
                    raise
                self._envs.append(env)
                self._tainted = tainted or recipe.python is not None or not known.is_known(env)

    @contextlib.contextmanager
    def turn_to_start(self) -> Iterator[None]:
        """One of --start-concurrency file locks, which a death frees. Waiting counts against no deadline."""
        turns = self._config.start_concurrency
        self._page[status_block.DEADLINE] = math.inf
        for tried in itertools.count(1):
            path = os.path.join(self._folder, "..", "..", "turns", str((self._slot + tried) % turns))
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if tried % turns == 0:  # waiting for one lock could mean waiting for the slowest
                        sleep(0.1)
                    continue
                yield
                return
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # a child that the constructor forked shares the lock
                os.close(fd)

    def _describe(self, host: Host) -> Description:
        env = self._envs[0]
        names = ("id", "reward_threshold", "nondeterministic", "max_episode_steps")
        spec = env.spec
        return Description(
            env.observation_space,
            env.action_space,
            with_stand_ins(dict(env.metadata), "metadata", lambda path, stand_in: None),
            env.render_mode,
            {name: getattr(spec, name) for name in names} if spec else None,
            self._recipes,
            all(hosted.exact for hosted in host.envs),
        )


def _check_spaces(envs: list[gymnasium.Env[Any, Any]]) -> None:
    for name in ("observation_space", "action_space"):
        first = getattr(envs[0], name)
        for place, env in enumerate(envs[1:], 1):
            own = getattr(env, name)
            # A custom space need not define equality, so compare what the client would see.
            if own != first and not (list(custom_spaces(own)) and loads(dumps(own)) == loads(dumps(first))):
                raise RuntimeError(
                    f"Env {place} of this worker has the {name} {own}, but its first has {first}. "
                    "All envs of a vector need the same spaces."
                )
