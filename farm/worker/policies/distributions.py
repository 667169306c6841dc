"""From a policy's leading outputs to actions.

Each kind has two stages. `check` raises ValueError at whatever is wrong with the outputs, and only `sample`
draws, so that a refusal leaves the generators as they were. These run at every step on a few numbers, where
each call of numpy costs a microsecond.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from farm.worker.policies.policy_state import Array, Memory
from farm_client.protocol import batches
from farm_client.protocol.policies import MASKABLE, Distribution
from farm_client.protocol.values import copy_of, with_arrays

_LOG_STD_BOUND = 80.0  # a little further, the samples would overflow float32

Extras = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]


class Sampler(Protocol):
    extras: Shapes  # of one env's row in each array that `sample` gives beside the actions

    def check(self, outputs: list[Any], count: int) -> Any:
        """The parameters for `sample`."""

    def sample(self, parameters: Any, memories: Sequence[Memory]) -> tuple[Any, Extras]:
        """The actions, and such extras as their log-probabilities."""

    def mode(self, parameters: Any) -> Any:
        """The likeliest actions."""

    def anything(self) -> list[Any]:
        """Outputs for one env that pass the check, and are always the same."""


def sampler(distribution: Distribution, space: spaces.Space[Any]) -> Sampler:
    if distribution is None:
        return _Given(space)
    if distribution in MASKABLE:
        needs = "Discrete, MultiDiscrete or MultiBinary"
        if isinstance(space, spaces.MultiBinary):
            space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            choices: Sampler = (
                _Categorical(int(space.n), int(space.start), space.dtype)
                if isinstance(space, spaces.Discrete)
                else _MultiCategorical(space)
            )
            return Deterministic(choices) if distribution == "greedy" else choices
    else:
        squashed = distribution == "squashed_normal"
        needs = "a bounded Box of floats" if squashed else "a Box of floats"
        if isinstance(space, spaces.Box) and space.dtype.kind == "f" and (space.is_bounded() or not squashed):
            return (_Squashed if squashed else _Normal if distribution == "normal" else _Clipped)(space)
    raise ValueError(f"a {distribution} distribution needs {needs} as the action space, not {space}.")


def numbers(value: Any, what: str) -> Array:
    array = value if type(value) is np.ndarray else np.asarray(with_arrays(value))
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} must be an array of numbers, not of {array.dtype}.")
    return array


def shaped(value: Any, shape: tuple[int, ...], what: str) -> Array:
    array = numbers(value, what)
    if array.shape != shape:
        raise ValueError(f"{what} must have the shape {shape}, not {array.shape}.")
    return array


def _check_finite(array: Array, what: str) -> None:
    if np.count_nonzero(np.isfinite(array)) != array.size:
        raise ValueError(f"there is NaN or infinity in {what}.")


class Deterministic:
    """Takes a distribution's mode in place of a sample."""

    def __init__(self, inner: Sampler) -> None:
        self.extras: Shapes = {}
        self.check, self.mode, self.anything = inner.check, inner.mode, inner.anything

    def sample(self, parameters: Any, memories: Sequence[Memory]) -> tuple[Any, Extras]:
        return self.mode(parameters), {}


class _Given:
    """The output is the action."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.extras: Shapes = {}
        self._space = space

    def check(self, outputs: list[Any], count: int) -> Any:
        given = outputs[0] if type(outputs[0]) is np.ndarray else with_arrays(outputs[0])
        return _fitted(self._space, batches.checked(self._space, given, count), "actions")

    def sample(self, parameters: Any, memories: Sequence[Memory]) -> tuple[Any, Extras]:
        return parameters, {}

    def mode(self, parameters: Any) -> Any:
        return parameters

    def anything(self) -> list[Any]:
        space = copy.deepcopy(self._space)
        space.seed(0)
        try:
            return [batches.stack(space, [space.sample()])]
        except NotImplementedError:  # the env declares no space
            return [(None,)]


def _fitted(space: Any, batch: Any, path: str) -> Any:
    """A copy in the space's dtypes."""
    if batches.form(space) is None:
        if isinstance(space, spaces.Dict):
            return {key: _fitted(member, batch[key], f"{path}[{key!r}]") for key, member in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(_fitted(member, batch[i], f"{path}[{i}]") for i, member in enumerate(space))
        return tuple(map(copy_of, batch))
    given = numbers(batch, path)
    if given.dtype.kind == "f":
        _check_finite(given, path)
    actions = given.astype(space.dtype)
    if actions.dtype.kind != "f" and given.dtype != actions.dtype and np.count_nonzero(actions != given):
        raise ValueError(f"{path} must be whole numbers that fit {space}. Is a distribution missing?")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        stop = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if np.count_nonzero((actions < space.start) | (actions >= stop)):
            raise ValueError(f"{path} must lie in {space}.")
    return actions


class Draws:
    """Draws a row from each env's generator, into an array that the next draw overwrites."""

    def __init__(self, method: Callable[..., Any], shape: tuple[int, ...]) -> None:
        self._method, self._shape = method, shape
        self._rows: list[Array] = []

    def draw(self, memories: Sequence[Memory]) -> Array:
        if len(self._rows) != (count := len(memories)):
            self._array = np.empty((count, *self._shape))
            self._rows = list(self._array.reshape(count, -1))
        method = self._method
        for memory, row in zip(memories, self._rows, strict=True):
            method(memory.generator, out=row)
        return self._array


class _Categorical:
    def __init__(self, size: int, start: int, dtype: Any) -> None:
        self.extras: Shapes = {"log_prob": ()}
        self.size, self._start, self._dtype = size, start, dtype
        self._noise = Draws(np.random.Generator.standard_exponential, (size,))

    def check(self, outputs: list[Any], count: int) -> tuple[Array, Array]:
        logits = shaped(outputs[0], (count, self.size), "logits").astype(np.float64)
        with np.errstate(invalid="ignore"):  # NaN gets our error, and needs no warning before it
            log_totals = np.logaddexp.reduce(logits, 1)
        # A logit of -inf masks its action, and shows here only if it leaves none.
        _check_finite(log_totals, "logits")
        return logits, log_totals

    def sample(self, parameters: tuple[Array, Array], memories: Sequence[Memory]) -> tuple[Array, Extras]:
        logits, log_totals = parameters
        # The Gumbel-max trick: minus the log of an exponential variate is a Gumbel variate.
        chosen = (logits - np.log(self._noise.draw(memories))).argmax(1)
        log_probs = logits.take(np.arange(0, logits.size, self.size) + chosen) - log_totals
        actions = chosen + self._start if self._start else chosen
        return actions.astype(self._dtype, copy=False), {"log_prob": log_probs.astype(np.float32)}

    def mode(self, parameters: tuple[Array, Array]) -> Any:
        return (parameters[0].argmax(1) + self._start).astype(self._dtype)

    def anything(self) -> list[Any]:
        return [np.zeros((1, self.size))]


class _MultiCategorical:
    """The logits of a MultiDiscrete's choices lie side by side."""

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self.extras: Shapes = {"log_prob": ()}
        sizes, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        self._choices = [_Categorical(*pair, space.dtype) for pair in zip(sizes, starts, strict=True)]
        self._ends, self._shape = list(itertools.accumulate(sizes)), space.shape

    def check(self, outputs: list[Any], count: int) -> list[tuple[Array, Array]]:
        logits = shaped(outputs[0], (count, self._ends[-1]), "logits")
        return [
            choice.check([logits[:, end - choice.size : end]], count)
            for choice, end in zip(self._choices, self._ends, strict=True)
        ]

    def sample(self, parameters: list[Any], memories: Sequence[Memory]) -> tuple[Array, Extras]:
        samples = [
            choice.sample(own, memories) for choice, own in zip(self._choices, parameters, strict=True)
        ]
        actions, extras = zip(*samples, strict=True)
        log_probs = functools.reduce(np.add, [one["log_prob"] for one in extras])
        return np.array(actions).T.copy().reshape(-1, *self._shape), {"log_prob": log_probs}

    def mode(self, parameters: list[Any]) -> Array:
        modes = [choice.mode(own) for choice, own in zip(self._choices, parameters, strict=True)]
        return np.stack(modes, 1).reshape(-1, *self._shape)

    def anything(self) -> list[Any]:
        return [np.zeros((1, self._ends[-1]))]


class _Normal:
    """Independent in each dimension. Samples are not clipped, so that `log_prob` is theirs."""

    def __init__(self, space: spaces.Box) -> None:
        self.extras: Shapes = {"log_prob": ()}
        self._shape, self._dtype, self._low, self._high = space.shape, space.dtype, space.low, space.high
        self._noise = Draws(np.random.Generator.standard_normal, space.shape)
        self._axes = tuple(range(1, 1 + len(space.shape)))
        self._last_log_std: Any = None

    def check(self, outputs: list[Any], count: int) -> tuple[Array, Array, Array]:
        shape = (count, *self._shape)
        mean, log_std = shaped(outputs[0], shape, "mean"), numbers(outputs[1], "log_std")
        _check_finite(mean, "mean")
        # In most policies it is a parameter, and the same at every step.
        if (key := (count, log_std.shape, log_std.dtype, log_std.tobytes())) != self._last_log_std:
            self._spread, self._last_log_std = self._spread_of(log_std, shape), key
        return mean, *self._spread

    def sample(
        self, parameters: tuple[Array, Array, Array], memories: Sequence[Memory]
    ) -> tuple[Array, Extras]:
        mean, std, log_peaks = parameters
        noise = self._noise.draw(memories)
        log_probs = log_peaks - 0.5 * np.add.reduce(noise * noise, self._axes)
        return self._finish(std * noise + mean.astype(np.float64), log_probs)

    def mode(self, parameters: tuple[Array, Array, Array]) -> Array:
        return self._finish(parameters[0].astype(np.float64), parameters[2])[0]

    def anything(self) -> list[Any]:
        return [np.zeros((1, *self._shape)), np.zeros(())]

    def _finish(self, samples: Array, log_probs: Array) -> tuple[Array, Extras]:
        return samples.astype(self._dtype), {"log_prob": log_probs.astype(np.float32)}

    def _spread_of(self, given: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The standard deviations, and each row's log-density at its mean."""
        if given.shape not in (self._shape, shape, (1, *self._shape), (), (1,)):
            raise ValueError(f"log_std must have the shape {shape} or {self._shape}, not {given.shape}.")
        log_std = np.empty(shape)
        log_std[...] = given
        if np.count_nonzero(log_std < _LOG_STD_BOUND) != log_std.size:
            raise ValueError(f"there is NaN in log_std, or a number above {_LOG_STD_BOUND:g}.")
        return np.exp(log_std), np.add.reduce(-0.5 * math.log(2 * math.pi) - log_std, self._axes)


class _Clipped(_Normal):
    """The env gets the sample within its bounds. `log_prob` is that of the sample itself."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.extras["unclipped"] = space.shape

    def _finish(self, samples: Array, log_probs: Array) -> tuple[Array, Extras]:
        unclipped, extras = super()._finish(samples, log_probs)
        return np.minimum(np.maximum(unclipped, self._low), self._high), extras | {"unclipped": unclipped}


class _Squashed(_Normal):
    """The sample goes through tanh, and is stretched to the bounds. `log_prob` is that of the action."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self._half = (space.high.astype(np.float64) - space.low) / 2
        self._log_stretch = np.log(self._half[self._half > 0]).sum()

    def _finish(self, samples: Array, log_probs: Array) -> tuple[Array, Extras]:
        # log(1 - tanh(x)^2), in a form that stays finite where tanh has rounded to 1.
        log_slopes = 2 * (math.log(2) - np.logaddexp(samples, -samples))
        log_probs = log_probs - np.add.reduce(log_slopes, self._axes) - self._log_stretch
        actions = np.minimum(self._low + (np.tanh(samples) + 1) * self._half, self._high)
        return super()._finish(actions, log_probs)
