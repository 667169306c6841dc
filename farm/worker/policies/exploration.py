"""What a recipe adds to its distribution: a mask from the info, random actions, and added noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from farm.worker.policies.distributions import Deterministic, Draws, Extras, Sampler, Shapes, numbers, sampler
from farm.worker.policies.policy_state import Array, Memory
from farm_client.protocol.policies import MASKABLE, PolicyRecipe


def sampler_for(recipe: PolicyRecipe, space: spaces.Space[Any]) -> Sampler:
    chosen = sampler(recipe.distribution, space)
    if recipe.deterministic:
        return Deterministic(chosen)
    if recipe.epsilon is not None:
        chosen = _Epsilon(chosen, space, recipe.epsilon, masked=recipe.distribution in MASKABLE)
    return chosen if recipe.noise is None else _Noisy(chosen, space, *recipe.noise)


def read_masks(infos: Sequence[Any], key: str, size: int) -> Array:
    """A row of bools for each info. As in Gymnasium, a MultiDiscrete's mask may be a tuple of its parts'."""
    masks = np.empty((len(infos), size), np.bool_)
    for row, info in zip(masks, infos, strict=True):
        if key not in info:
            raise ValueError(f"an info has no {key!r}, only {list(info)}. Reset and step must both give it.")
        given = info[key]
        mask = numbers(np.hstack(given) if type(given) is tuple else given, f"info[{key!r}]")
        if mask.size != size:
            raise ValueError(f"info[{key!r}] must have {size} items, not {mask.size}.")
        row[...] = mask.ravel()
        if not row.any():
            raise ValueError(f"info[{key!r}] allows no action.")
    return masks


class _Epsilon:
    """Takes a uniform action with that probability. A masked action is never one."""

    def __init__(self, inner: Sampler, space: spaces.Space[Any], epsilon: float, *, masked: bool) -> None:
        self.extras: Shapes = {}
        self.anything = inner.anything
        self._inner, self._epsilon, self._masked = inner, epsilon, masked
        self._coins = Draws(np.random.Generator.random, (1,) * len(space.shape or ()))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            self._choices: Sampler | None = sampler("categorical", space)
            self._size = self._choices.anything()[0].size
        elif isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded():
            self._choices, self._box = None, space
            self._shares = Draws(np.random.Generator.random, space.shape)
        else:
            raise ValueError(f"with_epsilon needs discrete actions or a bounded Box of floats, not {space}.")

    def check(self, outputs: list[Any], count: int) -> tuple[Any, Any]:
        parameters = self._inner.check(outputs, count)
        if self._choices is None:
            return parameters, None
        logits = np.zeros((count, self._size))
        if self._masked:
            logits[numbers(outputs[0], "logits") == -np.inf] = -np.inf
        return parameters, self._choices.check([logits], count)

    def mode(self, parameters: tuple[Any, Any]) -> Any:
        return self._inner.mode(parameters[0])

    def sample(self, parameters: tuple[Any, Any], memories: Sequence[Memory]) -> tuple[Array, Extras]:
        actions, _ = self._inner.sample(parameters[0], memories)
        if self._choices:
            uniform, _ = self._choices.sample(parameters[1], memories)
        else:
            shares = self._shares.draw(memories)
            uniform = ((1 - shares) * self._box.low + shares * self._box.high).astype(actions.dtype)
        return np.where(self._coins.draw(memories) < self._epsilon, uniform, actions), {}


class _Noisy:
    """Adds an Ornstein-Uhlenbeck process, which at a `theta` of 1 is Gaussian noise, and clips."""

    def __init__(
        self, inner: Sampler, space: Any, std: Sequence[float], mean: Sequence[float], theta: float
    ) -> None:
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            raise ValueError(f"with_noise needs a Box of floats as the action space, not {space}.")
        if {len(std), len(mean)} - {1, math.prod(space.shape)}:
            raise ValueError(f"its noise's std and mean must be numbers, or have the shape {space.shape}.")
        self.check, self.mode, self.anything = inner.check, inner.mode, inner.anything
        self.extras: Shapes = {}
        self._inner, self._space, self._theta = inner, space, theta
        self._std, self._mean = np.resize(std, space.shape), np.resize(mean, space.shape)
        self._draws = Draws(np.random.Generator.standard_normal, space.shape)

    def sample(self, parameters: Any, memories: Sequence[Memory]) -> tuple[Array, Extras]:
        actions, _ = self._inner.sample(parameters, memories)
        noise = self._theta * self._mean + self._std * self._draws.draw(memories)
        if self._theta != 1:
            for row, memory in enumerate(memories):
                noise[row] += (1 - self._theta) * memory.noise
                memory.remember_noise(noise[row, ...].copy())
        return np.clip((actions + noise).astype(actions.dtype), self._space.low, self._space.high), {}
