"""What an env carries from one episode into the next: saving it, restoring it, and a digest to check by."""

from __future__ import annotations

import contextlib
import random
import struct
from collections.abc import Iterable
from typing import Any
from zlib import crc32

import gymnasium
import numpy as np

from farm.worker.envs import known_envs, videos
from farm_client.protocol.errors import Untravelable
from farm_client.protocol.values import dumps, travels, with_arrays

Env = gymnasium.Env[Any, Any]
_OUTCOME = struct.Struct("<d??").pack


def take(env: Env, attributes: Iterable[str], *, with_globals: bool) -> dict[str, Any]:
    """Only valid just before a reset, or before the first call."""
    core: Any = env.unwrapped
    values = attribute_values(env, attributes)
    state: dict[str, Any] = {"attributes": values}
    if values:  # a fresh env may lack one until its first reset, and must not get it on another layer
        state["depths"] = {name: _depth_of(env, name) for name in values if "." not in name}
    if isinstance(generator := core.np_random, np.random.Generator):
        state["generator"] = generator, getattr(core, "_np_random_seed", None)
    if type(core).__module__.startswith("ale_py."):
        state["ale"] = core.clone_state(include_rng=True).serialize()
    if guest := vars(core).get("_farm_link"):  # the generators in its runtime
        state["guest"] = guest.ask("save"), core._np_random
    if counts := videos.counts(env):
        state["videos"] = counts
    if with_globals:
        version, words, gauss = random.getstate()
        state["globals"] = np.random.get_state(), (version, np.fromiter(words, np.uint32, len(words)), gauss)
    return state


def restore(env: Env, state: dict[str, Any]) -> None:
    core: Any = env.unwrapped
    for name, value in state["attributes"].items():
        try:
            set_attribute(_layer(env, state.get("depths", {}).get(name, 0)), name, value, force=True)
        except AttributeError:
            if "." not in name:  # else its owner is made by each reset, and the value would go with it
                raise
    if "guest" in state:
        saved, vars(core)["_np_random"] = state["guest"]
        vars(core)["_farm_link"].ask("load", *saved)
    if "generator" in state:
        generator, seed = state["generator"]
        own: Any = getattr(core.np_random, "bit_generator", None)
        if type(own) is type(generator.bit_generator):
            own.state = generator.bit_generator.state  # the env may hold an alias
        else:
            core.np_random = generator
        core._np_random_seed = seed
    if "ale" in state:
        core.restore_state(type(core.clone_state())(state["ale"]))
    if "videos" in state:
        videos.set_counts(env, state["videos"])
    if "globals" in state:
        numpy_state, (version, words, gauss) = state["globals"]
        if not 0 <= numpy_state[2] <= len(numpy_state[1]):  # numpy would use it as an index unchecked
            raise ValueError("The checkpoint's generator state is malformed.")
        np.random.set_state(numpy_state)
        random.setstate((version, tuple(words.tolist()), gauss))


def attribute_values(env: Env, names: Iterable[str]) -> dict[str, Any]:
    """Those that can be read, and can travel."""
    values = {}
    for name in names:
        with contextlib.suppress(AttributeError):
            if travels(value := get_attribute(env, name)):
                values[name] = value
    return values


def _depth_of(env: Env, name: str) -> int:
    """How many wrappers lie around the layer that has the attribute."""
    depth = 0
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, name):
        env, depth = env.env, depth + 1
    return depth


def _layer(env: Env, depth: int) -> Env:
    while isinstance(env, gymnasium.Wrapper) and depth > 0:
        env, depth = env.env, depth - 1
    return env


def get_attribute(env: Env, name: str) -> Any:
    first, *rest = name.split(".")
    value = env.get_wrapper_attr(first)
    for part in rest:
        value = getattr(value, part)
    return value


def set_attribute(env: Env, name: str, value: Any, *, force: bool) -> bool:
    owner, _, last = name.rpartition(".")
    if owner == "unwrapped" and last not in vars(env.unwrapped):  # it may only adapt the real env
        return env.unwrapped.set_wrapper_attr(last, value, force=True) is not False
    if owner:
        setattr(get_attribute(env, owner), last, value)
        return True
    return env.set_wrapper_attr(name, value, force=force) is not False


def after_step(digest: int, step: tuple[Any, ...]) -> int:
    observation, reward, terminated, truncated, _ = step
    try:
        if type(observation) is np.ndarray and observation.dtype.kind != "O":
            return crc32(_OUTCOME(reward, terminated, truncated), crc32(observation.tobytes(), digest))
    except (struct.error, TypeError, ValueError):
        pass  # a reward that is no number
    return crc32(_dumps(step[:4]), digest)


def after_tool(digest: int, outcome: Any) -> int:
    return crc32(_dumps(outcome), digest)


def after_reset(digest: int, observation: Any, env: Env) -> int:
    generator = getattr(env.unwrapped, "_np_random", None)
    return crc32(
        _dumps((observation, generator if isinstance(generator, np.random.Generator) else None)), digest
    )


def _dumps(shown: Any) -> bytes:
    try:
        return dumps(shown)
    except Untravelable:
        return dumps(with_arrays(shown))


class Carryover:
    """It lives as long as the env, which under --reuse is longer than a lease."""

    def __init__(self, env: Env) -> None:
        self.exact = known_envs.is_forgetful(env)  # a checkpoint holds all of it
        self.inexact_cause = ""  # what a holder did to end that
        self.assigned: list[str] = []  # attributes that a holder has set, latest last
        self.reached = False  # a holder has called or set a dotted name, which may lead to a module
        self._env = env

    def note_call(self, name: str) -> None:
        if name.removeprefix("unwrapped.") not in known_envs.READERS:
            self._note_change(name)
            self.mark_inexact(f"the call of {name!r}")

    def note_assignment(self, name: str) -> None:
        self._note_change(name)
        self.assigned = [other for other in self.assigned if other != name] + [name]

    def check_assignments(self) -> None:
        """Before each checkpoint, since the env may have put anything under those names by then."""
        if self.exact:
            held = attribute_values(self._env, self.assigned)
            for name in self.assigned:
                if name not in held:
                    self.mark_inexact(f"the assignment to {name!r}")

    def _note_change(self, name: str) -> None:
        self.reached = self.reached or "." in name

    def mark_inexact(self, cause: str) -> None:
        if self.exact:
            self.exact, self.inexact_cause = False, cause
