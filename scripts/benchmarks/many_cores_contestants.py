"""Loops that step a farm and its peers alike, with a policy or without."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import psutil
import torch
from torch import nn

import farm_client
from benchmarks import contestants
from benchmarks.harness import Runner, timed
from benchmarks.many_cores_envs import any_of

Act = Callable[[Any], np.ndarray]
Make = Callable[[], Any]


class NoPolicy:
    label = "no policy"

    def __init__(self, env: gymnasium.Env) -> None:
        self._space = env.action_space

    def at_trainer(self, rows: int) -> Act:
        drawn = contestants.actions(self._space, rows)
        return lambda observations: next(drawn)

    def on_farm(self) -> farm_client.Policy:
        return farm_client.Policy(partial(any_of, next(contestants.actions(self._space, 251))))


class Network(nn.Module):
    """DQN's convolutions for each picture, and two layers of 256 over those and any state. It is greedy."""

    def __init__(self, example: Any, space: gymnasium.Space) -> None:
        super().__init__()
        self.high = float(space.high.min()) if isinstance(space, gymnasium.spaces.Box) else None
        self.encoders = nn.ModuleList(
            self._convolutions(part.shape[2]) if part.ndim == 4 else nn.Identity()
            for part in self._parts(example)
        )
        last = nn.Linear(256, space.shape[0] if self.high else int(space.n))
        self.head = nn.Sequential(nn.LazyLinear(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), last)
        self(tensors(example, "cpu"))  # gives the lazy layers their sizes

    def forward(self, observations: Any) -> torch.Tensor:
        features = []
        for encoder, part in zip(self.encoders, self._parts(observations), strict=True):
            if part.ndim == 4:
                part = (part.permute(0, 3, 1, 2) if part.shape[3] == 3 else part) / 255
            features.append(encoder(part.float()))
        outputs = self.head(torch.cat(features, 1))
        return self.high * outputs.tanh() if self.high else outputs.argmax(1)

    @staticmethod
    def _parts(observations: Any) -> list[Any]:
        return (
            [observations[key] for key in sorted(observations)]
            if isinstance(observations, dict)
            else [observations]
        )

    @staticmethod
    def _convolutions(side: int) -> nn.Module:
        layers = nn.LazyConv2d(32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
        pool = nn.MaxPool2d(round(side / 84))  # or a large picture would need ten million weights
        return nn.Sequential(*(one for layer in layers for one in (layer, nn.ReLU())), pool, nn.Flatten())


def tensors(observations: Any, device: str) -> Any:
    if isinstance(observations, dict):
        return {key: tensors(part, device) for key, part in observations.items()}
    return torch.as_tensor(observations, device=device)


class WithPolicy:
    """At the trainer it runs on `device`. In rollouts the workers run it, on their cores."""

    def __init__(self, env: gymnasium.Env, device: str) -> None:
        torch.manual_seed(0)
        self.label, self._device = f"policy on {'the GPU' if device == 'cuda' else device}", device
        example = gymnasium.vector.utils.batch_space(env.observation_space, 2).sample()
        self._policy = farm_client.Policy.from_torch(Network(example, env.action_space), example)
        self._network = Network(example, env.action_space).to(device)

    def at_trainer(self, rows: int) -> Act:
        @torch.inference_mode()
        def act(observations: Any) -> np.ndarray:
            return self._network(tensors(observations, self._device)).cpu().numpy()

        return act

    def on_farm(self) -> farm_client.Policy:
        return self._policy


Agent = NoPolicy | WithPolicy


@contextlib.contextmanager
def lockstep(make: Make, agent: Agent, count: int) -> Iterator[Runner]:
    with contextlib.closing(make()) as envs:
        act, seen = agent.at_trainer(count), envs.reset()[0]

        def step() -> None:
            nonlocal seen
            seen = envs.step(act(seen))[0]

        yield _taking_turns(envs, timed(step, count))


@contextlib.contextmanager
def first_ready(make: Make, agent: Agent, batch: int) -> Iterator[Runner]:
    with contextlib.closing(make()) as envs:
        act = agent.at_trainer(batch)
        envs.async_reset()

        def step() -> None:
            observations, *_, info = envs.recv()
            envs.send(act(observations), info["env_id"])

        yield _taking_turns(envs, contestants.from_a_running_start(timed(step, batch)))


@contextlib.contextmanager
def rollouts(make: Make, agent: Agent, count: int, steps: int) -> Iterator[Runner]:
    with make() as envs:
        envs.reset()
        yield timed(partial(envs.rollout, agent.on_farm(), steps), count * steps)


def _taking_turns(envs: Any, runner: Runner) -> Runner:
    """PufferLib's workers spin for half a second after a step, which would slow the next contestant."""
    if not isinstance(envs, Puffer):
        return runner

    def run(seconds: float) -> float:
        envs.each_worker(psutil.Process.resume)
        runner(0.02)  # after a pause they look for work only every 10 ms
        rate = runner(seconds)
        envs.each_worker(psutil.Process.suspend)
        return rate

    return run


class Puffer:
    """PufferLib's multiprocessing backend, with the methods of the others."""

    def __init__(self, make: Callable[[], gymnasium.Env], count: int, **settings: Any) -> None:
        from pufferlib import emulation, vector

        emulated = partial(emulation.GymnasiumPufferEnv, env_creator=make)
        self._envs = envs = vector.make(
            emulated, backend=vector.Multiprocessing, num_envs=count, overwork=True, **settings
        )
        self._fields = envs.driver_env.obs_dtype if envs.driver_env.is_obs_emulated else None
        self.async_reset = envs.async_reset

    def reset(self) -> tuple[Any, ...]:
        self.async_reset()
        return self.recv()

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.send(actions, None)
        return self.recv()

    def send(self, actions: np.ndarray, env_id: None) -> None:
        self._envs.send(actions)

    def recv(self) -> tuple[Any, ...]:
        observations = self._envs.recv()[0]
        if self._fields is not None:  # a Dict comes as rows of bytes
            records = observations.view(self._fields)[:, 0]
            observations = {name: records[name] for name in self._fields.names}
        return observations, {"env_id": None}

    def each_worker(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._envs.processes:
            action(psutil.Process(process.pid))

    def close(self) -> None:
        for process in self._envs.processes:
            process.kill()  # its own `close` sends a signal that a suspended process does not take
            process.join()
        self._envs.close()
