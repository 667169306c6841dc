"""Runs the requests of one lease on its envs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

import gymnasium
import numpy as np

from farm.worker import permissions
from farm.worker.envs import checkpoint
from farm.worker.envs.hosted import Context, Hosted, Parked, Step
from farm.worker.envs.native import NativeEnv
from farm.worker.process import status_block
from farm_client.protocol import batches, infos
from farm_client.protocol.columns import encode_batch, encode_columns, encode_steps
from farm_client.protocol.errors import Failure, LimitExceeded, ProtocolError, Untravelable
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import BATCHES, JOURNALLED, RESETS, STEPS, Op
from farm_client.protocol.replies import decode_action, decode_actions, encode_reply, encode_step
from farm_client.protocol.spaces import custom_spaces
from farm_client.protocol.values import Message, decode, dumps, encode, loads

Parts = list[Any]

_TRANSITIONS = STEPS | RESETS | {Op.CONTINUE}


class Host:
    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], context: Context, status: memoryview[float]
    ) -> None:
        self.envs = [Hosted(env, place, context) for place, env in enumerate(envs)]
        self.context = context
        self._config = context.config
        self._page = status
        self._observation_space, self._action_space = envs[0].observation_space, envs[0].action_space
        self._form = batches.form(self._observation_space)
        self._native = envs[0] if isinstance(envs[0], NativeEnv) else None
        self._steps_in_one = self._native.count if self._native else 1
        status[status_block.ENVS] = len(envs) * self._steps_in_one
        self._with_one_argument: dict[int, Callable[[Any], Parts]] = {
            Op.STEP_MANY: self._step_many,
            Op.RESET: self._reset,
        }
        self._with_arguments: dict[int, Callable[..., Parts]] = {
            Op.RESET_BATCH: self._reset_batch,
            Op.CALL: self._call,
            Op.GET: self._get,
            Op.HAS: self._has,
            Op.SET: self._set,
            Op.SPACE: self._ask_space,
            Op.RESTORE: self._restore,
            Op.REPLAY: self._replay,
            Op.LOSE: self._lose,
            Op.CONTINUE: self._arrive,
        }

    @functools.cached_property
    def _batched_actions(self) -> gymnasium.Space[Any]:
        return batches.in_batch_order(self._action_space)

    def answer(self, op: int, message: Message) -> Outgoing:
        try:
            if op == Op.STEP:
                return self.step(op, decode_action(message))
            if op == Op.STEP_BATCH:
                return self.step(op, *decode_actions(message))
            parts = self._run(op, message)
            if self._native and op in _TRANSITIONS:
                op, parts = Op.STEP_BATCH, [*map(self._native.as_batch, parts)]
        except Exception as error:
            parts = []
            self._fail_all(error)
        return self.reply(op, parts)

    def step(self, op: int, actions: Any, places: Any = None) -> Outgoing:
        """As `answer`, for a step whose actions have been decoded."""
        context = self.context
        try:
            if op == Op.STEP_BATCH:
                steps, places = self._step_batch(actions, places)
                usual = places is None and context.notes is None and self._form
                if usual and (flat := encode_steps(steps, *usual, self._digests() if context.track else ())):
                    return flat
                parts = self._batch(steps, places)
            elif (parts := self._step(actions)) and self._native:
                *columns, info = parts[0]
                if not (info or context.notes or context.track) and (flat := encode_columns(columns)):
                    return flat
                op, parts = Op.STEP_BATCH, [self._native.as_batch(parts[0])]
        except Exception as error:
            parts = []
            self._fail_all(error)
        return self.reply(op, parts)

    def reply(self, op: int, parts: Parts) -> Outgoing:
        context = self.context
        digests = self._digests() if context.track else []
        if parts and context.notes is None:
            if op == Op.STEP and not digests and (flat := encode_step(parts[0])):
                return flat
            if op == Op.STEP_BATCH and (batch := encode_batch(parts[0], digests)):
                return batch
        if digests:
            context.note().digests = digests
        try:
            try:
                reply = encode_reply(parts, context.notes)
            except (Untravelable, LimitExceeded):
                parts = [self._travelling(op, part) for part in parts]
                reply = encode_reply(parts, context.notes)
        except (Untravelable, LimitExceeded) as error:
            self._fail_all(error)
            reply = encode_reply([], context.notes)
        context.notes = None
        return reply

    def _digests(self) -> list[int | None]:
        return [env.digest if env.here else None for env in self.envs]

    def _run(self, op: int, message: Message) -> Parts:
        if op == Op.STEP:
            return self._step(decode_action(message))
        if handler := self._with_one_argument.get(op):
            return handler(decode(message))
        if op == Op.STEP_BATCH:
            return self._batch(*self._step_batch(*decode_actions(message)))
        if op not in self._with_arguments:
            raise ProtocolError(f"This farm does not know request {op}. Upgrade it.")
        return self._with_arguments[op](*decode(message))

    def _travelling(self, op: int, part: Any) -> Any:
        """Only an info may have stand-ins. Anything else that cannot travel is an error."""
        if op in _TRANSITIONS:
            encode(part[0], "observation")
            encode(part[1:-1], "reward or flag")
            return (*part[:-1], self.context.travelling(part[-1]))
        encode(part[-1], "result")
        return part

    def _fail(self, error: Exception, place: int | None) -> None:
        if not isinstance(error, Parked):
            self.context.note().failures.append(Failure.of(error, place))

    def _fail_all(self, error: Exception) -> None:
        self._fail(error, 0 if len(self.envs) == 1 else None)

    def _renew_deadline(self) -> None:
        self._page[status_block.DEADLINE] = monotonic() + self._page[status_block.ALLOWED_SECONDS]

    def _each(self, function: Callable[[Hosted], Any], places: Iterable[int] | None = None) -> Parts:
        """An env that raises does not keep the others from their turn."""
        parts = []
        for env in self.envs if places is None else [self.envs[place] for place in places]:
            if env.here:
                self._page[status_block.PLACE] = env.place
                try:
                    parts.append((env.place, function(env)))
                except Exception as error:
                    self._fail(error, env.place)
        return parts

    # One env

    def _reset(self, request: dict[str, Any]) -> Parts:
        env = self.envs[0]
        return [env.reset(request["seed"], request["options"])[::4]] if env.here else []

    def _step(self, action: Any) -> Parts:
        env = self.envs[0]
        if not env.here:
            return []
        observation, reward, terminated, truncated, info = env.step(action)
        self._page[status_block.STEPS] += self._steps_in_one
        return [(observation, reward, terminated, truncated, info)]

    def _step_many(self, actions: list[Any]) -> Parts:
        steps = []
        for action in actions:
            self._renew_deadline()
            (step,) = self._step(action)
            steps.append(loads(dumps(self._travelling(Op.STEP, step))))  # the env may reuse its buffers
            if step[2] or step[3]:
                break
        return steps

    # Batches

    def _reset_batch(self, seeds: list[int | None], options: Any, mask: Any) -> Parts:
        def reset(env: Hosted) -> Step:
            if mask is None or mask[env.place]:
                self._renew_deadline()
                own = options[env.place] if type(options) is list else copy.deepcopy(options)
                return env.reset(seeds[env.place], own)
            if env.last is None:
                raise gymnasium.error.ResetNeeded(
                    "It has no episode under way, so reset_mask must include it."
                )
            return (*env.last[:4], {})

        return self._batch_of(self._each(reset))

    def _step_batch(self, actions: Any, places: Any) -> tuple[list[Step], Any]:
        status, place_field = self._page, status_block.PLACE
        envs = self.envs if places is None else [self.envs[place] for place in places.tolist()]
        steps: list[Step] = []
        absent: list[Hosted] = []
        for env, action in zip(envs, batches.unstack(self._batched_actions, actions), strict=True):
            if not env.here:
                absent.append(env)
                continue
            status[place_field] = env.place
            try:
                step = env.step(action)
                _, _, terminated, truncated, _ = step
                if terminated or truncated:
                    step = env.end_episode(step)
            except Exception as error:
                self._fail(error, env.place)
                absent.append(env)
            else:
                env.last = step
                steps.append(step)
        status[status_block.STEPS] += len(steps)
        if absent:
            places = np.array([env.place for env in envs if env not in absent], np.int64)
        return steps, places

    def _batch_of(self, placed: list[tuple[int, Step]]) -> Parts:
        places = [place for place, _ in placed]
        whole = places == list(range(len(self.envs)))
        return self._batch([step for _, step in placed], None if whole else np.array(places, np.int64))

    def _batch(self, steps: list[Step], places: Any) -> Parts:
        if not steps or self.context.replaying:
            return []
        observations, rewards, terminated, truncated, info = zip(*steps, strict=True)
        try:
            stacked = batches.stack(self._observation_space, observations)
        except (ValueError, TypeError, LookupError):
            return self._batch_of_those_that_fit(steps, places)
        return [(
            stacked,
            places,
            _rewards(rewards),
            _flags(terminated + truncated).reshape(2, -1),
            infos.tabulate(info),
        )]  # fmt: skip

    def _batch_of_those_that_fit(self, steps: list[Step], places: Any) -> Parts:
        fitting = []
        for place, step in zip(range(len(steps)) if places is None else places.tolist(), steps, strict=True):
            try:
                batches.stack(self._observation_space, [step[0]])
                fitting.append((place, step))
            except (ValueError, TypeError, LookupError) as error:
                self._fail(ValueError(f"Its observation does not fit its observation space: {error}"), place)
        if len(fitting) == len(steps):
            raise ValueError("The envs' observations cannot be stacked into one batch.")
        return self._batch_of(fitting)

    # Attributes. `places` picks envs; None means all.

    def _call(self, name: str, args: Any, kwargs: Any, places: Any = None) -> Parts:
        def call(env: Hosted) -> Any:
            value = checkpoint.get_attribute(env.env, name)
            return value(*copy.deepcopy(args), **copy.deepcopy(kwargs)) if callable(value) else value

        permissions.check_attribute(self._config, name)
        return self._each(call, places)

    def _get(self, name: str, places: Any = None) -> Parts:
        permissions.check_attribute(self._config, name)
        found = self._each(lambda env: checkpoint.get_attribute(env.env, name), places)
        return [(place, callable(value), None if callable(value) else value) for place, value in found]

    def _has(self, name: str, places: Any = None) -> Parts:
        permissions.check_attribute(self._config, name)
        return self._each(lambda env: env.env.has_wrapper_attr(name), places)

    def _set(self, name: str, values: list[Any], force: bool, places: Any = None) -> Parts:
        def assign(env: Hosted) -> bool:
            if was_set := checkpoint.set_attribute(env.env, name, values[env.place], force=force):
                env.attributes.add(name)
            return was_set

        permissions.check_attribute(self._config, name)
        return self._each(assign, places)

    def _ask_space(self, number: int, method: str, args: tuple[Any, ...]) -> Parts:
        space = list(custom_spaces(self._observation_space, self._action_space))[number]
        if method == "contains":
            return [bool(space.contains(*args))]
        twin = copy.deepcopy(space)  # the holder's generator draws, and the env's is left alone
        twin._np_random, kwargs = args
        return [(twin.sample(**kwargs), twin._np_random)]

    # Recovery

    def _restore(self, checkpoints: dict[int, bytes]) -> Parts:
        for place, data in checkpoints.items():
            self._renew_deadline()
            self.envs[place].here = True
            self.envs[place].restore(data)
        return []

    def _replay(self, starts: dict[int, int], calls: list[tuple[int, int, bytes, bytes]]) -> Parts:
        """Runs old requests again, each on the envs whose checkpoints came before it."""
        context = self.context
        context.replaying = True
        try:
            for number, op, tree, blob in calls:
                if op not in JOURNALLED:
                    raise ProtocolError("A journal holds only steps, resets, calls and assignments.")
                for place, start in starts.items():
                    self.envs[place].here = start <= number
                self._renew_deadline()
                try:
                    self._run(op, Message(tree, blob))
                except Exception:  # it raised the first time too, or else the digests will tell
                    continue
        finally:
            context.replaying, context.notes = False, None
            for place in starts:
                self.envs[place].here = True
        return []

    def _lose(self, lost: dict[int, tuple[Any, Any]]) -> Parts:
        for place, (attributes, seen) in lost.items():
            self.envs[place].lose(attributes, seen)
        return []

    def _arrive(self, parked: dict[int, bytes], op: int) -> Parts:
        def arrive(env: Hosted) -> Step:
            self._renew_deadline()
            return env.arrive(parked[env.place])

        for place in parked:
            self.envs[place].here = True
        placed = self._each(arrive, sorted(parked))
        if op in BATCHES:
            return self._batch_of(placed)
        if op == Op.STEP:  # a native vector env's first step after a crash
            return [self.envs[0].as_filler(step) for _, step in placed]
        return [(step[0], step[4]) for _, step in placed]


def _rewards(rewards: Sequence[Any]) -> np.ndarray[Any, Any]:
    try:
        return np.fromiter(rewards, np.float64, len(rewards))
    except (TypeError, ValueError):  # arrays of one element
        return np.array([np.asarray(reward).item() for reward in rewards], np.float64)


def _flags(flags: Sequence[Any]) -> np.ndarray[Any, Any]:
    return np.frombuffer(bytes(map(bool, flags)), np.bool_)
