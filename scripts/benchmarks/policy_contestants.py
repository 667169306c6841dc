"""Ways to collect steps under the actor of examples/ppo.py. All sample, and keep what a learner needs."""

import contextlib
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch

import farm_client
from benchmarks.harness import Runner, timed
from farm.worker.config import Config
from farm.worker.policies import Memory, PolicyStore

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import ppo
from ppo import ENVS, STEPS

Act = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # to actions and their log-probabilities
Make = Callable[[], Any]


class Agent:
    """One actor, and the three ways to run it: `in_torch`, `in_onnx`, and `policy` on a farm."""

    def __init__(self, env_id: str) -> None:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        with contextlib.closing(gymnasium.make_vec(env_id, 2, "sync")) as envs:
            self.actor, (example, _) = ppo.make_actor(envs), envs.reset(seed=0)
        self.inputs, start = example.shape[1], time.perf_counter()
        self.policy = farm_client.Policy.from_torch(self.actor, example, self.actor.distribution)
        self.export_seconds = time.perf_counter() - start

        (recipe, parts), store = self.policy.pack(), PolicyStore(Config())
        store.add(parts)
        self._onnx = store.actor(recipe, envs.single_observation_space, envs.single_action_space)
        self._memories = [Memory() for _ in range(ENVS)]

    @torch.inference_mode()
    def in_torch(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """It samples by hand, since torch.distributions would take longer than the network."""
        outputs = self.actor(torch.from_numpy(observations).float())
        if self.actor.distribution == "categorical":
            log_probs = outputs.log_softmax(1)
            actions = torch.multinomial(log_probs.exp(), 1)
            return actions.numpy()[:, 0], log_probs.gather(1, actions).numpy()[:, 0]
        mean, log_std = outputs
        noise = torch.randn_like(mean)
        log_probs = (-0.5 * noise.square() - log_std).sum(1).numpy() - mean.shape[1] * _HALF_LOG_TAU
        return torch.addcmul(mean, log_std.exp(), noise).numpy(), log_probs

    def in_onnx(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The very code that a worker runs."""
        actions, extras = self._onnx.act(observations, self._memories)
        return actions, extras["log_prob"]

    def updated(self) -> farm_client.Policy:
        """As after a learner's update, so that each rollout has new weights to send."""
        next(self.actor.parameters()).data += 1e-6
        return self.policy


_HALF_LOG_TAU = float(np.log(2 * np.pi) / 2)


class Stepper:
    """The usual loop: act at the trainer, step, and write the results into arrays that are made once."""

    def __init__(self, envs: Any, act: Act) -> None:
        self._envs, self._act, self._rows = envs, act, itertools.cycle(range(STEPS))
        self._seen = envs.reset()[0]
        actions, log_probs = act(self._seen)
        flags = np.zeros(ENVS, bool)
        examples = self._seen, actions, log_probs, np.zeros(ENVS), flags, flags
        self._columns = [np.stack([example] * STEPS) for example in examples]

    def step(self) -> None:
        observations, actions, log_probs, rewards, terminated, truncated = self._columns
        row = next(self._rows)
        observations[row] = self._seen
        actions[row], log_probs[row] = self._act(self._seen)
        self._seen, rewards[row], terminated[row], truncated[row], _ = self._envs.step(actions[row])

    def rollout(self) -> SimpleNamespace:
        """With the attributes of a `farm_client.Rollout` that PPO reads."""
        for _ in range(STEPS):
            self.step()
        names = "observations", "actions", "log_prob", "rewards", "terminated", "truncated"
        columns = dict(zip(names, self._columns, strict=True))
        extras = {"log_prob": columns.pop("log_prob")}
        return SimpleNamespace(**columns, extras=extras, next_observations=self._seen)


def async_vector(env_id: str) -> Any:
    """The loop copies the observations itself, so the vector need not."""
    return gymnasium.make_vec(env_id, ENVS, "async", vector_kwargs={"copy": False})


def envpool_vector(env_id: str) -> Any:
    import envpool

    return envpool.make_gymnasium(env_id, num_envs=ENVS)


@contextlib.contextmanager
def stepping(make: Make, act: Act) -> Iterator[Runner]:
    with contextlib.closing(make()) as envs:
        yield timed(Stepper(envs, act).step, ENVS)


@contextlib.contextmanager
def rollouts(make: Make, agent: Agent) -> Iterator[Runner]:
    with make() as envs:
        envs.reset(seed=0)
        yield timed(lambda: envs.rollout(agent.updated(), STEPS), envs.num_envs * STEPS)


@contextlib.contextmanager
def two_in_flight(make: Make, agent: Agent) -> Iterator[Runner]:
    with make() as envs:
        envs.reset(seed=0)
        pending: deque[Any] = deque()

        def take_one() -> None:
            while len(pending) < 2:
                pending.append(envs.rollout_async(agent.updated(), STEPS))
            pending.popleft().result()

        def from_a_running_start(seconds: float) -> float:
            take_one()  # so the clock starts as it stops: when a rollout arrives, with the next under way
            rate = timed(take_one, envs.num_envs * STEPS)(seconds)
            pending.popleft().result()
            return rate

        yield from_a_running_start


@contextlib.contextmanager
def learning(make: Make, agent: Agent, steps: int, *, on_farm: bool) -> Iterator[Runner]:
    """Each run trains anew from the same weights, for `steps` steps however long they take."""
    weights = {name: tensor.clone() for name, tensor in agent.actor.state_dict().items()}
    lengths = itertools.chain([ENVS * STEPS], itertools.repeat(steps))  # a race's first run only warms up
    with contextlib.closing(make()) as envs:

        def run(_seconds: float) -> float:
            agent.actor.load_state_dict(weights)
            envs.reset(seed=0)
            collect = (
                (lambda: envs.rollout(agent.policy, STEPS))
                if on_farm
                else Stepper(envs, agent.in_torch).rollout
            )
            length, start = next(lengths), time.perf_counter()
            ppo.train(agent.actor, collect, agent.inputs, length)
            return length / (time.perf_counter() - start)

        yield run
