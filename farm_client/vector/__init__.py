"""Many envs on a farm or a fleet, as a `gymnasium.vector.VectorEnv`."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from farm_client.building import opening, recipes
from farm_client.building.py_modules import PyModules
from farm_client.building.recipes import EnvLike
from farm_client.core.options import JOURNAL_BYTES, CrashOn, Folder, OnCrash, Options, positive
from farm_client.farms import fetching, output
from farm_client.farms.address import Addresses
from farm_client.policy import Policy, check_rollout
from farm_client.protocol.compression import Compress
from farm_client.protocol.infos import Array
from farm_client.protocol.transitions import Steps
from farm_client.rollout import Rollout
from farm_client.snapshot import Copyable, generators_of, set_generators
from farm_client.spec import without_token
from farm_client.transport.driver import Driver
from farm_client.vector import packing
from farm_client.vector.first_ready import FirstReady
from farm_client.vector.lockstep import Lockstep, ResetOptions
from farm_client.vector.lockstep import Seed as Seed
from farm_client.vector.rollouts import Packed, PendingRollout, Rollouts
from farm_client.vector.selection import Selection as Selection
from farm_client.vector.shard import Shard


class RemoteVectorEnv(Copyable, VectorEnv[Any, Any, Any]):
    """A `gymnasium.vector.VectorEnv` whose envs run on a farm. `make_vec` returns it.

    `step` waits for all envs. `send` and `recv` give the results of those that finish first, and `rollout`
    has the farm choose the actions. It is also a context manager.

    Attributes:
        num_envs: How many envs it has.
        batch_size: How many results `recv` returns by default.
        autoreset_mode: When an env whose episode has ended is reset, as a `gymnasium.vector.AutoresetMode`.
        single_observation_space: The observation space of one env.
        single_action_space: The action space of one env.
        observation_space: The space of a batch of `num_envs` observations.
        action_space: The space of a batch of `num_envs` actions.
        metadata: The first env's metadata, with `"autoreset_mode"` added.
        render_mode: The first env's render mode.
        spec_id: The registered id of the first env, or None.
    """

    def __init__(self, driver: Driver, shards: list[Shard], mode: AutoresetMode, batch_size: int) -> None:
        description = shards[0].lease.as_built
        self.num_envs = shards[-1].span.stop
        self.batch_size = batch_size
        own = description.metadata.get("autoreset_mode") if shards[0].native else None
        self.autoreset_mode = AutoresetMode(own or mode)
        self.single_observation_space = description.observation_space
        self.single_action_space = description.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = description.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = description.render_mode
        self.spec_id: str | None = description.spec and description.spec["id"]
        self._driver, self._shards = driver, shards
        self._ids = np.arange(self.num_envs)
        self._spec: EnvSpec | None = None
        self._everyone = Selection(driver, None)
        self._first_ready = FirstReady(driver, shards)
        self._lockstep = Lockstep(driver, shards, self._first_ready)
        self._rollouts = Rollouts(driver, shards)

    @property
    def bytes_moved(self) -> int:
        """The bytes sent and received on the connections to workers that are open now."""
        return self._driver.bytes_moved

    @property
    def spec(self) -> EnvSpec | None:
        """The spec that `gymnasium.make_vec` has set, without the token, or None."""
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = without_token(spec)

    @property
    def np_random_seed(self) -> Any:
        """A tuple with each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A tuple with a copy of each env's random generator."""
        return self.get_attr("np_random")

    def reset(
        self,
        *,
        seed: Seed = None,
        options: ResetOptions = None,
        mask: Array | None = None,
        list_infos: bool = False,
    ) -> tuple[Any, Any]:
        """Resets the envs, and returns `(observations, infos)` with a row for every env.

        An integer `seed` gives env i the seed `seed + i`. `seed` and `options` may also be lists with an item
        for each env. `mask`, an array of bools, resets only some envs, as `options["reset_mask"]` does. With
        `list_infos` the infos come as a list of each env's own dict.
        """
        return self._lockstep.reset(seed, options, mask, list_infos)

    def reset_async(self, seed: Seed = None, options: ResetOptions = None) -> None:
        """Starts a reset without waiting for it. `reset_wait` returns the result."""
        self._lockstep.reset_async(seed, options)

    def reset_wait(self, timeout: float | None = None, *, list_infos: bool = False) -> tuple[Any, Any]:
        """Returns the result of `reset_async`. `timeout` is as for `step_wait`."""
        return self._lockstep.reset_wait(timeout, list_infos)

    def step(self, actions: Any) -> Steps:
        """Steps every env, and returns `(observations, rewards, terminated, truncated, infos)`."""
        return self._lockstep.finish_step(self._lockstep.start_step(actions), False)

    def step_async(self, actions: Any) -> None:
        """Starts a step of every env without waiting for it. `step_wait` returns the result."""
        self._lockstep.step_async(actions)

    def step_wait(self, timeout: float | None = None, *, list_infos: bool = False) -> Steps:
        """Returns the result of `step_async`, or of a `step` that Ctrl-C or a `FarmError` cut short.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`. The step goes on, so call it again.
        """
        return self._lockstep.step_wait(timeout, list_infos)

    def async_reset(self, *, seed: Seed = None, options: ResetOptions = None) -> None:
        """Starts a reset of all envs, whose results `recv` returns. Uncollected steps are dropped."""
        if isinstance(options, dict) and "reset_mask" in options:
            raise ValueError("async_reset resets every env. Use reset for a reset_mask.")
        self._lockstep.drop_pending(self._lockstep.reset_calls(seed, options, None))

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Starts a step of the envs whose indices are in `env_id`, or of all. `recv` returns the results."""
        self._lockstep.check_none_pending("send")
        self._first_ready.send(actions, self._ids if env_id is None else np.asarray(env_id))

    def poll(self, timeout: float = 0, count: int | None = None) -> bool:
        """Waits up to `timeout` seconds, and returns whether `recv(count)` would return or raise at once."""
        return self._first_ready.wait(self._rows(count), time.monotonic() + timeout)

    def recv(self, count: int | None = None, *, list_infos: bool = False) -> Steps:
        """Returns the results of the first `count` envs to finish, in the form that `step` does.

        `count` is `batch_size` by default. `infos["env_id"]` has each row's env index.
        """
        return self._first_ready.recv(self._rows(count), list_infos)

    def rollout(self, policy: Policy | Sequence[Policy], steps: int) -> Rollout:
        """Has the farm run `policy` for `steps` steps of every env, and returns a `Rollout`.

        A list gives each env its own policy. See docs/guide/rollouts.md.
        """
        return self._start_rollout(*self._plan_rollout(policy, steps)).result()

    def rollout_async(self, policy: Policy | Sequence[Policy], steps: int) -> PendingRollout:
        """Starts a rollout with the policy's present weights, and returns a `PendingRollout`.

        Rollouts and other calls run in the order in which they were made.
        """
        return self._start_rollout(*self._plan_rollout(policy, steps), background=True)

    def render(self) -> tuple[Any, ...]:
        """Returns a tuple with each env's frame."""
        frames = self.call("render")
        return tuple(itertools.chain(*frames)) if self._shards[0].native else frames

    def select(self, indices: Sequence[int] | None = None) -> Selection:
        """Returns a `Selection`, for the methods and attributes of the envs at `indices`, or of all."""
        return self._everyone if indices is None else Selection(self._driver, indices)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls the method `name` of each env, or reads it if it is no method. Returns a tuple."""
        return tuple(self._everyone.call(name, *args, **kwargs))

    def apply(
        self, function: Callable[..., Any], /, *args: Any, each: Sequence[Any] | None = None
    ) -> tuple[Any, ...]:
        """Runs `function(env, *args)` on the farm for each env, and returns a tuple of the results.

        `each` has an item for each env, which is passed as one more argument. The farm needs `--allow-code`.
        """
        return tuple(self._everyone.apply(function, *args, each=each))

    def restart(self) -> None:
        """Closes the envs, and builds new ones in new processes. Reset them next."""
        self._drop_pending()
        self._everyone.restart()

    def fetch(self) -> None:
        """Brings the files that the envs have written to `fetch_to` now. `close` does that too."""
        fetching.fetch(self._driver.leases)

    def logs(self) -> str:
        """Returns what the envs have printed, with the env's index before each line."""
        return output.logs(self._driver.leases)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns a tuple with a copy of each env's attribute. A method is called, as in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of every env. A list or a tuple gives each env its own value."""
        self._everyone.set_attr(name, packing.per_env("values", values, len(self._everyone.indices)))

    def __setattr__(self, name: str, value: Any) -> None:
        """A native vector's attribute is assigned on the farm, as in `envs.unwrapped.gravity = 3`."""
        built = name[0] != "_" and "_everyone" in vars(self)
        ours = not built or not self._shards[0].native or name in dir(self)
        if ours or self.closed or not all(self._everyone.has_attr(name)):
            super().__setattr__(name, value)
        else:
            self._everyone.set_attr(name, [value] * len(self._everyone.indices))

    def close_extras(self, **kwargs: Any) -> None:
        """Closes the envs and frees their workers. Do not call it yourself: `close` does."""
        self._driver.close()

    def __del__(self) -> None:
        """Older Gymnasiums close here, where no thread may be started. The grace time frees the envs."""

    def __enter__(self) -> RemoteVectorEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> None:
        raise TypeError("A remote vector env cannot be pickled. Pass on a snapshot to `resume`.")

    def _inner(self) -> Driver:
        return self._driver

    def _form(self) -> str:
        sizes = [len(shard.ids) for shard in self._shards]
        kind = f"{'native ' * self._shards[0].native}{self.autoreset_mode.name}"
        spaces = crc32(f"{self.single_observation_space} {self.single_action_space}".encode())
        env = self._shards[0].lease.grant.env
        return f"a {kind} vector of {env} with {sizes} envs a worker (spaces {spaces:x})"

    def _check_at_rest(self) -> None:
        if (self._lockstep.is_under_way or self._first_ready.out) and not self.closed:
            raise ValueError("Steps are under way. Collect them with step_wait or recv before a snapshot.")

    def _client_state(self) -> dict[str, Any]:
        return {
            "native": self._shards[0].native,
            "sizes": [len(shard.ids) for shard in self._shards],
            "mode": self.autoreset_mode.value,
            "batch_size": self.batch_size,
            "generators": generators_of(*self._spaces()),
        }

    def _rewind(self, state: dict[str, Any]) -> None:
        self._drop_pending()

    @classmethod
    def _copy_around(cls, inner: Driver, state: dict[str, Any]) -> RemoteVectorEnv:
        shards = [Shard(*pair, state["native"]) for pair in zip(inner.leases, state["sizes"], strict=True)]
        envs = cls(inner, shards, AutoresetMode(state["mode"]), state["batch_size"])
        set_generators(state["generators"], *envs._spaces())
        return envs

    def _spaces(self) -> tuple[Any, ...]:
        return (
            self.single_observation_space,
            self.single_action_space,
            self.observation_space,
            self.action_space,
        )

    def _plan_rollout(self, policy: Any, steps: int) -> tuple[list[Packed], list[int]]:
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError(
                "A rollout needs envs that reset themselves. Use AutoresetMode.NEXT_STEP or SAME_STEP."
            )
        counts = [positive("steps", steps)] * self.num_envs
        each = packing.per_env("policy", policy, self.num_envs)
        for one in each:
            if not isinstance(one, Policy):
                raise TypeError(
                    f"A rollout needs a Policy, not a {type(one).__name__}. Write Policy(function)."
                )
        packed = {one: one.pack() for one in dict.fromkeys(each)}
        return [packed[one] for one in each], counts

    def _start_rollout(
        self, policies: list[Packed], steps: list[int], *, background: bool = False
    ) -> PendingRollout:
        if self._shards[0].native:
            raise ValueError("A policy on the farm steps each env by itself. Leave native off.")
        self._first_ready.check_none_out()
        calls = self._rollouts.start(policies, steps)
        if background:
            self._driver.finish_in_background(list(calls.values()))
        check = functools.partial(check_rollout, policies)
        return PendingRollout(self._driver, calls, self.num_envs, max(steps), check)

    def _rows(self, count: int | None) -> int:
        return self.batch_size if count is None else positive("count", count)

    def _drop_pending(self) -> None:
        self._lockstep.drop_pending(())


def make_vec(
    env: EnvLike | Sequence[EnvLike] = None,
    num_envs: int | None = None,
    address: Addresses = None,
    *,
    envs_per_worker: int | None = None,
    batch_size: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    native: bool = False,
    token: str | None = None,
    wrappers: Sequence[Any] = (),
    call_timeout: float | None = None,
    acquire_timeout: float = 60,
    on_crash: OnCrash = "raise",
    crash_on: CrashOn = None,
    compress: Compress = "auto",
    journal_bytes: int = JOURNAL_BYTES,
    py_modules: PyModules = None,
    forward_output: bool = False,
    fetch_to: Folder = None,
    env_kwargs: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
    **kwargs: Any,
) -> RemoteVectorEnv:
    """Makes `num_envs` envs on a farm or a fleet, and returns them as one `RemoteVectorEnv`.

    `env`, `env_kwargs` and `wrappers` may each be a list with an item for every env (for `wrappers`, a list
    of lists). `envs_per_worker` is how many envs share a process, and `batch_size` is how many results `recv`
    returns. With `native=True` each worker runs the env's own vector implementation.

    The other arguments are as for `make`. See docs/guide/envs.md.
    """
    options = Options.from_arguments(locals())
    mode = AutoresetMode(autoreset_mode)
    count = packing.count_envs("num_envs", num_envs, env, env_kwargs)
    batch_size = count if batch_size is None else positive("batch_size", batch_size)
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size}, but there are only {count} envs.")
    fleet, options = opening.reach(address, token, options, py_modules)
    if native and (wrappers or isinstance(env, list | tuple) or isinstance(env_kwargs, list | tuple)):
        raise ValueError("native=True takes one env with one set of kwargs, and no wrappers.")
    each = packing.per_env("env", env, count), packing.per_env_wrappers(wrappers, count)
    own_kwargs = packing.per_env("env_kwargs", env_kwargs, count)
    wanted = packing.Wanted(*each, own_kwargs, kwargs, batch_size, envs_per_worker, mode)
    builds, sizes = (packing.native if native else packing.packed)(fleet, wanted, options)
    driver = opening.open_leases(fleet, recipes.label(wanted.envs[0]), builds, options, sizes)
    with opening.closed_on_error(driver):
        packing.check_spaces(driver.leases)
        shards = [Shard(lease, size, native) for lease, size in zip(driver.leases, sizes, strict=True)]
        return RemoteVectorEnv(driver, shards, mode, batch_size)
