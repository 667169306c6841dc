"""The ways to train. Each compares every transition with a local twin's, and yields after each round."""

import contextlib
import copy
import itertools
import re
from collections import Counter
from functools import partial

import gymnasium
import numpy as np
from gymnasium.error import NoAsyncCallError

import farm_client
from farm_client.core.options import JOURNAL_BYTES
from harness import assert_same, sync
from policy_tools import actor_of, seeded
from sims import Slides, Walk

CARTPOLE = "CartPole-v1"
OPTIONS = {"on_crash": "replay", "call_timeout": 2}


class Truncated(Exception):
    """A crash has cut an episode short."""


def check(info, actual, expected):
    if "env_crashed" in info or "env_crashed" in info.get("final_info", ()):
        raise Truncated(info)
    assert_same(actual, expected)


class Trainer:
    workers, flags = 2, ()
    movable = True  # its envs keep nothing across episodes that a checkpoint lacks
    armed = False  # it is in a call that it can resume after Ctrl-C
    restores = False
    snapshot_rounds = 0  # if it depends on snapshots: after so many rounds it needs none that it has now

    def __init__(self):
        self.counts = Counter()  # for the summary

    def may_interrupt(self, file):
        return True

    def attempt(self, function, *args, **kwargs):
        """The result in a list, which is empty after Ctrl-C."""
        results = []
        with contextlib.suppress(KeyboardInterrupt):
            self.armed = True
            try:
                results.append(function(*args, **kwargs))
            finally:
                self.armed = False
        return results


class Lockstep(Trainer):
    env, count, mode = CARTPOLE, 6, "NextStep"
    journal_bytes = JOURNAL_BYTES

    def run(self, address, seed):
        twin = sync(self.env, self.count, self.mode)
        twin.action_space.seed(seed)
        options = {"envs_per_worker": self.count // self.workers, "autoreset_mode": self.mode, **OPTIONS}
        options["journal_bytes"] = self.journal_bytes
        with farm_client.make_vec(self.env, self.count, address, **options) as envs:
            assert_same(envs.reset(seed=seed), twin.reset(seed=seed))
            while True:
                actions = twin.action_space.sample()
                try:
                    (step,) = self.attempt(envs.step, actions) or [envs.step_wait()]
                except NoAsyncCallError:  # Ctrl-C came before it began
                    step = envs.step(actions)
                check(step[4], step, twin.step(actions))
                yield self.count


class Stateful(Lockstep):
    """Its env counts its steps across episodes, so it is replayed from its construction."""

    env, count, mode, movable = partial(Walk), 4, "SameStep", False
    flags = ("--max-snapshots", 0)


class Rolling(Stateful):
    """The same env. Its journal is short, so a replay starts from a snapshot that is often renewed."""

    flags, journal_bytes, snapshot_rounds = (), 800_000, 300


class Encrypted(Lockstep):
    """Each reply is compressed against the last, under TLS."""

    env, count, flags = partial(Slides), 4, ("--tls",)


class OnFarm(Lockstep):
    """Two rollouts are in flight. A twin of the policy checks the draws, as the envs' twins do the steps."""

    count, steps = 4, 12

    def run(self, address, seed):
        twin = sync(self.env, self.count, self.mode)
        weights = np.arange(twin.single_action_space.n)
        policy = farm_client.Policy(lambda seen: np.outer(seen[:, 0].clip(-1, 1), weights), "categorical")
        actor = actor_of(policy, twin.single_observation_space, twin.single_action_space)
        memories = seeded(range(seed, seed + self.count))
        options = {"envs_per_worker": 2, "autoreset_mode": self.mode, "journal_bytes": self.journal_bytes}
        with farm_client.make_vec(self.env, self.count, address, **options, **OPTIONS) as envs:
            assert_same(envs.reset(seed=seed), (first := twin.reset(seed=seed)))
            seen, pending = first[0], envs.rollout_async(policy, self.steps)
            while True:
                following = envs.rollout_async(policy, self.steps)
                (rollout,), pending = self.attempt(pending.result) or [pending.result()], following
                columns = rollout.observations, rollout.actions, rollout.rewards, rollout.terminated
                for *step, info in zip(*columns, rollout.truncated, rollout.infos, strict=True):
                    actions = actor.act(seen, memories)[0]
                    expected = seen, actions, *(stepped := twin.step(actions))[1:]
                    check(info, (*step, info), expected)
                    seen = stepped[0]
                yield self.count * self.steps


class OnFarmRolling(OnFarm):
    """Rollouts of an env that is replayed from snapshots."""

    env, mode, movable = partial(Walk), "SameStep", False
    journal_bytes, snapshot_rounds = 800_000, 300


class Single(Trainer):
    workers = 1

    def run(self, address, seed):
        twin = gymnasium.make(CARTPOLE)
        twin.action_space.seed(seed)
        with farm_client.make(CARTPOLE, address, **OPTIONS) as env:
            assert_same(env.reset(seed=seed), twin.reset(seed=seed))
            while True:
                action = twin.action_space.sample()
                pending = env.step_async(action)
                (step,) = self.attempt(pending.result) or [pending.result()]
                check(step[4], step, twin.step(action))
                if step[2] or step[3]:
                    assert_same(env.reset(), twin.reset())
                yield 1


class Branching(Trainer):
    """It takes a snapshot, plays on, plays a copy from there, and goes back. Ctrl-C lands in the restore."""

    restores, snapshot_rounds = True, 20

    def run(self, address, seed):
        twin, random = gymnasium.make(CARTPOLE), np.random.default_rng(seed)
        with farm_client.make(CARTPOLE, address, **OPTIONS) as env:
            assert_same(env.reset(seed=seed), twin.reset(seed=seed))
            while True:
                yield from self.play(env, twin, random)
                with self.unless_refused(), env.snapshot(keep=600) as snapshot:
                    then = copy.deepcopy(twin)  # which is right for CartPole
                    yield from self.play(env, twin, random)
                    while not self.attempt(env.restore, snapshot):
                        pass
                    twin = then
                    self.counts["(restores)"] += 1
                with self.unless_refused(), copy.deepcopy(env) as fork:
                    yield from self.play(fork, copy.deepcopy(twin), random)
                    self.counts["(forks)"] += 1

    def play(self, env, twin, random):
        for action in random.integers(2, size=4):
            step = env.step(action)
            check(step[4], step, twin.step(action))
            if step[2] or step[3]:
                assert_same(env.reset(), twin.reset())
            yield 1

    @contextlib.contextmanager
    def unless_refused(self):
        """The documented refusals, after which the env must go on as it was."""
        try:
            yield
        except (farm_client.CannotSnapshot, farm_client.FarmFull, farm_client.SnapshotLost) as error:
            if not re.search("No space left|draining|its holder was gone", str(error)):
                raise
            self.counts["(snapshots and forks refused)"] += 1


def whole_rounds(rows, count):
    """From an endless run of (env, transitions): a round is over when every env has been seen."""
    seen, total = set(), 0
    for index, transitions in rows:
        seen, total = seen | {index}, total + transitions
        if len(seen) == count:
            yield total
            seen, total = set(), 0


class FirstReady(Trainer):
    def run(self, address, seed):
        with farm_client.make_vec(CARTPOLE, 6, address, envs_per_worker=3, batch_size=2, **OPTIONS) as envs:
            yield from whole_rounds(self.rows(envs, seed), 6)

    def rows(self, envs, seed):
        twins, random = [sync(CARTPOLE, 1) for _ in range(6)], np.random.default_rng(seed)
        first = np.zeros(1), np.zeros(1, bool), np.zeros(1, bool)
        expected = [(twin.reset(seed=seed + index)[0], *first) for index, twin in enumerate(twins)]
        envs.async_reset(seed=seed)
        while True:
            ((*columns, info),) = self.attempt(envs.recv) or [envs.recv()]
            actions, ids = random.integers(2, size=2), info["env_id"]
            for row, index in enumerate(ids):
                check(info, tuple(column[row : row + 1] for column in columns), expected[index])
                expected[index] = twins[index].step(actions[row : row + 1])[:4]
            if not self.attempt(envs.send, actions, ids):
                with contextlib.suppress(ValueError):  # they had been sent
                    envs.send(actions, ids)
            yield from zip(ids, itertools.repeat(1))


class Collecting(Trainer):
    def run(self, address, seed):
        random = np.random.default_rng(seed)
        with (
            farm_client.make_vec(CARTPOLE, 4, address, envs_per_worker=2, batch_size=2, **OPTIONS) as envs,
            farm_client.collect(envs, lambda _: random.integers(2, size=2), 3, seed=seed) as segments,
        ):
            yield from whole_rounds(self.rows(segments, seed), 4)

    def rows(self, segments, seed):
        twins = [gymnasium.make(CARTPOLE) for _ in range(4)]
        latest = [twin.reset(seed=seed + index)[0] for index, twin in enumerate(twins)]
        while True:
            (segment,) = self.attempt(segments.get) or [segments.get()]
            index = segment.env_id
            for seen, action, reward in zip(
                segment.observations, segment.actions, segment.rewards, strict=True
            ):
                check(segment.infos[-1], seen, latest[index])
                latest[index], expected_reward, *flags, _ = twins[index].step(action)
                assert reward == expected_reward
            assert_same(
                [segment.next_observation, segment.terminated, segment.truncated], [latest[index], *flags]
            )
            if any(flags):
                latest[index] = twins[index].reset()[0]
            yield index, len(segment)


class StableBaselines(Trainer):
    def __init__(self):
        from stable_baselines3.common.env_util import make_vec_env

        super().__init__()
        self.make_twin = make_vec_env

    def may_interrupt(self, file):
        return file == "transport/driver.py"  # elsewhere the step's result is dropped, as documented

    def run(self, address, seed):
        twin, random = self.make_twin(CARTPOLE, 4, seed), np.random.default_rng(seed)
        with farm_client.sb3.make_vec_env(CARTPOLE, 4, address, seed, envs_per_worker=2, **OPTIONS) as envs:
            assert_same(envs.reset(), twin.reset())
            while True:
                actions = random.integers(2, size=4)
                ((*step, infos),) = self.attempt(envs.step, actions) or [envs.step_wait()]
                *expected, expected_infos = twin.step(actions)
                for info, expected_info in zip(infos, expected_infos, strict=True):
                    for one in (info, expected_info):
                        one.get("episode", {}).pop("t", None)
                    check(info, (step, info), (expected, expected_info))
                yield 4


class Game(Trainer):
    workers = 1

    def __init__(self):
        from pettingzoo.classic import rps_v2

        super().__init__()
        self.module = rps_v2

    def run(self, address, seed):
        twin, random = self.module.parallel_env(), np.random.default_rng(seed)
        with farm_client.pettingzoo.parallel_env(self.module, address, **OPTIONS) as game:
            while True:
                assert_same(game.reset(seed=seed), twin.reset(seed=seed))
                while twin.agents:
                    actions = {agent: int(random.integers(3)) for agent in twin.agents}
                    if steps := self.attempt(game.step, actions):
                        check(
                            next(iter(steps[0][4].values())),
                            steps[0][:4],
                            tuple(map(dict, twin.step(actions)[:4])),
                        )
                    elif game.num_moves != twin.unwrapped.num_moves:  # it ran, and its result is dropped
                        twin.step(actions)
                    yield 1


TRAINERS = {
    "lockstep": Lockstep, "first-ready": FirstReady, "collector": Collecting, "sb3": StableBaselines,
    "pettingzoo": Game, "tls": Encrypted, "stateful": Stateful, "single": Single,
    "rolling": Rolling, "branching": Branching, "rollouts": OnFarm, "rolling-rollouts": OnFarmRolling,
}  # fmt: skip
