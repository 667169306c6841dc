"""What an evaluation needs of one env: seeding all of it, its wrappers' statistics, and its frames."""

from __future__ import annotations

import contextlib
import ctypes
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.wrappers import RecordVideo, TimeLimit

from farm.worker.envs import checkpoint, known_envs
from farm.worker.envs.kinds.interface import Env, Simulator
from farm_client.protocol.episodes import Facts
from farm_client.protocol.spaces import walk
from farm_client.protocol.values import copy_of

_STATISTICS = {"RecordEpisodeStatistics", "Monitor"}  # by name: Gymnasium's, Stable-Baselines3's and ours
_CURRENT_CONTEXT = {
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
    "libEGL.so.1": "eglGetCurrentContext",
    "libGLX.so.0": "glXGetCurrentContext",
}


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        torch.manual_seed(seed % 2**63)


def seed(simulator: Simulator, value: int, *, with_globals: bool) -> None:
    """Before a reset, which may ignore its seed."""
    env = simulator.env
    simulator.seed_elsewhere(value)
    if with_globals:
        seed_globals(value)
    generator: Any = env.unwrapped.np_random
    if isinstance(generator, np.random.Generator):  # in place, since the env may hold an alias
        type(bits := generator.bit_generator).__init__(bits, value)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(value % 2**32)
    layers = env, env.unwrapped
    spaces = walk(*(one.action_space for one in layers), *(one.observation_space for one in layers))
    for number, space in enumerate(spaces, 1):
        if vars(space).get("_np_random") is None:
            vars(space)["_np_random"] = np.random.default_rng([value, number])
    for wrapper in known_envs.wrappers(env):
        if "was_real_done" in vars(wrapper):  # or Atari's EpisodicLifeEnv would go on with the old game
            vars(wrapper)["was_real_done"] = True


def facts(env: Env, has_opengl: bool) -> Facts:
    wrappers, spec = [*known_envs.wrappers(env)], getattr(env.unwrapped, "spec", None)
    limited = any(isinstance(one, TimeLimit) for one in wrappers) or getattr(spec, "max_episode_steps", None)
    key = (counter := _statistics(env)) and vars(counter).get("_stats_key", "episode")
    return Facts(bool(limited), key, any(isinstance(one, RecordVideo) for one in wrappers), has_opengl)


def has_opengl() -> bool:
    for library, function in _CURRENT_CONTEXT.items():
        with contextlib.suppress(OSError, AttributeError):
            if ctypes.CFUNCTYPE(ctypes.c_void_p)((function, ctypes.CDLL(library, os.RTLD_NOLOAD)))():
                return True
    return False


def totals(env: Env) -> tuple[Any, int] | None:
    """The return and length that the statistics wrapper has counted since its reset, if any."""
    own = getattr(_statistics(env), "__dict__", {})
    rewards = own.get("rewards", own.get("_rewards", ()))
    length = int(own.get("episode_lengths", len(rewards)))
    return (own.get("episode_returns", sum(rewards)), length) if length else None


def _statistics(env: Env) -> Any:
    wrappers = known_envs.wrappers(env)
    return next(
        (one for one in wrappers if _STATISTICS & {kind.__name__ for kind in type(one).__mro__}), None
    )


def remember(env: Env, *, with_globals: bool) -> Callable[[], None]:
    """For an env that cannot be forked. Gives what puts back its generators and its wrappers' numbers."""
    state = checkpoint.take(env, (), with_globals=with_globals)
    state.pop("videos", None)
    if "generator" in state:
        state["generator"] = copy_of(state["generator"])
    saved = [(own, name, value, copy_of(value)) for own, name, value in _numbers(env)]

    def put_back() -> None:
        checkpoint.restore(env, state)
        for own, name, value, contents in saved:
            own[name] = value
            if isinstance(value, np.ndarray) and value.flags.writeable:
                value[...] = contents

    return put_back


def _numbers(env: Env) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Those of its wrappers, and of the objects of nothing but numbers that they hold: a running mean."""

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float | np.number | np.ndarray) and type(value) is not bool

    for wrapper in known_envs.wrappers(env):
        held = [getattr(value, "__dict__", {}) for value in vars(wrapper).values()]
        helpers = [own for own in held if type(own) is dict and all(map(is_number, own.values()))]
        for own in () if isinstance(wrapper, RecordVideo) else (vars(wrapper), *helpers):
            yield from ((own, name, value) for name, value in own.items() if is_number(value))


def frame(env: Env, observation: Any) -> np.ndarray[Any, Any]:
    """What the env draws, or else its observation's first image."""
    core: Any = env.unwrapped
    drawable = "rgb_array" in core.metadata.get("render_modes", ())
    if (image := None if drawable or env.render_mode == "rgb_array" else _image_in(observation)) is not None:
        return image
    try:
        with _drawing_images(core):
            image = _image_in(env.render())
    except Exception:
        if (image := _image_in(observation)) is None:
            raise
    if image is None and (image := _image_in(observation)) is None:
        raise ValueError("render() gives no RGB image. Try render_mode='rgb_array'")
    return image


@contextlib.contextmanager
def _drawing_images(core: Any) -> Iterator[None]:
    def set_mode(mode: str | None) -> None:
        if core.render_mode != mode:
            core.render_mode = mode
            with contextlib.suppress(AttributeError):  # it may only adapt the real env
                core.set_wrapper_attr("render_mode", mode, force=False)

    before = core.render_mode
    set_mode("rgb_array")
    try:
        yield
    finally:
        set_mode(before)


def _image_in(value: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(value, dict | tuple | list):
        images = map(_image_in, value.values() if isinstance(value, dict) else value)
        return next((image for image in images if image is not None), None)
    with contextlib.suppress(TypeError, ValueError):
        if (array := np.asarray(value)).dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (3, 4):
            return array[..., :3].copy()
    return None
