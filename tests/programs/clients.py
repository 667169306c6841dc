"""Each kind of remote env. A method that takes an `env` works on the remote one and on its twin alike.

A program gets only the operations whose methods its client has.
"""

import asyncio
import functools
import threading
from functools import partial

from gymnasium.error import NoAsyncCallError

import farm_client
from programs import simulators, twins

ENVS = {
    "walk": ("Wander-v0", {}),
    "remembering": ("Wander-v0", {"remembers": True}),
    "wide": ("Wander-v0", {"width": 2000}),
    "filed": ("Filed-v0", {}),
    "helped": ("Helped-v0", {}),
    "nested": ("NestedWander-v0", {}),
    "logged": ("Logged-v0", {}),
    "guest": ("programs.simulators:Wander-v0@same", {}),
    "cartpole": ("CartPole-v1", {}),
    "masked": ("Explored-v0", {}),
    "steered": ("Explored-v0", {"steered": True}),
}


class Client:
    def __init__(self, setting):
        self.setting, (self.id, self.kwargs) = setting, ENVS[setting.env]
        self.local_env = partial(twins.LocalEnv, self.id.removesuffix("@same"), **self.kwargs)

    def reset(self, env, seed):
        return env.reset(seed=seed)

    def actions(self, random):
        return self.as_actions(random.integers(2, size=self.setting.envs))

    def as_actions(self, pushes):
        return simulators.nested_actions(pushes) if self.setting.env == "nested" else pushes

    def step(self, env, actions):
        return env.step(actions)

    def finish_step(self, env):
        """After Ctrl-C: the step's result, if it can still be had."""

    def needs_reset(self, step):
        return False

    def resume(self, snapshot, address):
        return farm_client.resume(snapshot, address)

    def close_snapshot(self, snapshot):
        snapshot.close()


class Single(Client):
    def make(self, address, **options):
        return farm_client.make(self.id, address, **self.kwargs, **options)

    def make_twin(self):
        return self.local_env()

    def parts(self, twin):
        return [twin]

    def actions(self, random):
        return self.as_actions(int(random.integers(2)))

    def needs_reset(self, step):
        return step[2] or step[3]

    def state(self, env):
        return env.get_wrapper_attr("state")

    def assign(self, env, name, value):
        env.set_wrapper_attr(name, value)


class Tools(Single):
    def make(self, address, **options):
        return farm_client.make(simulators.Tools, address, **self.kwargs, **options)

    def step(self, env, actions):
        return env.call("move", actions)


class Asyncio(Single):
    def make(self, address, **options):
        return OnLoop(on_loop(farm_client.aio.make(self.id, address, **self.kwargs, **options)))

    def resume(self, snapshot, address):
        return OnLoop(on_loop(farm_client.aio.resume(snapshot, address)))

    def close_snapshot(self, snapshot):
        on_loop(snapshot.aclose()) if hasattr(snapshot, "aclose") else snapshot.close()


class Vector(Client):
    def make(self, address, **options):
        options |= {"envs_per_worker": self.setting.envs_per_worker, "autoreset_mode": self.setting.autoreset}
        return farm_client.make_vec(self.id, self.setting.envs, address, **self.kwargs, **options)

    def make_twin(self):
        return twins.LocalVector([self.local_env] * self.setting.envs, autoreset_mode=self.setting.autoreset)

    def parts(self, twin):
        return twin.envs

    def finish_step(self, env):
        try:
            return env.step_wait()
        except NoAsyncCallError:
            return None

    def state(self, env):
        return env.get_attr("state")

    def assign(self, env, name, value):
        env.set_attr(name, value)


class StableBaselines(Client):
    def make(self, address, **options):
        options |= {"envs_per_worker": self.setting.envs_per_worker, "env_kwargs": self.kwargs}
        return farm_client.sb3.make_vec_env(self.id, self.setting.envs, address, **options)

    def make_twin(self):
        from stable_baselines3.common.env_util import make_vec_env

        return make_vec_env(self.local_env, self.setting.envs)

    def parts(self, twin):
        return [monitor.env for monitor in twin.envs]

    def reset(self, env, seed):
        if seed is not None:
            env.seed(seed)
        return env.reset()

    def step(self, env, actions):
        return self._timeless(env.step(actions))

    def finish_step(self, env):
        try:
            return self._timeless(env.step_wait())
        except RuntimeError as error:
            if isinstance(error, farm_client.FarmError):
                raise

    def state(self, env):
        return env.env_method("get_wrapper_attr", "state") if hasattr(env, "envs") else env.get_attr("state")

    def _timeless(self, step):
        for info in step[3]:
            info.get("episode", {}).pop("t", None)
        return step


class PettingZoo(Client):
    def make(self, address, **options):
        return farm_client.pettingzoo.parallel_env(simulators.make_game, address, **options)

    def make_twin(self):
        return simulators.make_game()

    def parts(self, twin):
        return []

    def reset(self, env, seed):
        return env.reset(seed=seed or 0)  # a game has no `np_random` for a new worker to take over

    def actions(self, random):
        return {agent: int(random.integers(2)) for agent in ("left", "right")}

    def needs_reset(self, step):
        return step[2]["left"] or step[3]["left"]

    def state(self, env):
        return env.position


CLIENTS = {
    "single": Single, "asyncio": Asyncio, "vector": Vector, "sb3": StableBaselines, "pettingzoo": PettingZoo,
    "tools": Tools,
}  # fmt: skip


class OnLoop:
    """An asyncio env whose methods block."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return lambda *args, **kwargs: on_loop(getattr(self._env, name)(*args, **kwargs))

    def fork(self, count):
        return [*map(OnLoop, on_loop(self._env.fork(count)))]


@functools.cache
def loop():
    made = asyncio.new_event_loop()
    threading.Thread(target=made.run_forever, daemon=True).start()
    return made


def on_loop(coroutine):
    """Ctrl-C cancels the coroutine, unless it has finished."""
    future = asyncio.run_coroutine_threadsafe(_task_of(coroutine), loop())
    task = future.result()
    done = threading.Lock()
    done.acquire()
    loop().call_soon_threadsafe(task.add_done_callback, lambda _: done.release())
    try:
        wait_for_loop(done)
    except KeyboardInterrupt:
        loop().call_soon_threadsafe(task.cancel)
        asyncio.run_coroutine_threadsafe(asyncio.wait([task]), loop()).result()
        if task.cancelled():
            raise
    return task.result()


async def _task_of(coroutine):
    return asyncio.ensure_future(coroutine)


def wait_for_loop(done):
    """Ctrl-C may land here, as it may in the client's own code."""
    done.acquire()
