"""One env on a farm, as a `gymnasium.Env`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, SupportsFloat, TypeVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from farm_client import pickling
from farm_client.building import opening, recipes
from farm_client.building.py_modules import PyModules
from farm_client.building.recipes import EnvLike, WrapperLike
from farm_client.core import starting
from farm_client.core.calls import Call
from farm_client.core.fleet import Fleet
from farm_client.core.options import JOURNAL_BYTES, CrashOn, Folder, OnCrash, Options
from farm_client.env_base import ReadValues, SingleEnv, contents, plain_seed, plan_env
from farm_client.farms import fetching, output
from farm_client.farms.address import Addresses, without_tokens
from farm_client.farms.listing import AddressListing
from farm_client.protocol.compression import Compress
from farm_client.protocol.errors import EnvError, FarmError, LeaseLost, NotAllowed, ProtocolError
from farm_client.protocol.messages import SPACES, Op
from farm_client.protocol.replies import encode_action
from farm_client.protocol.spaces import custom_spaces
from farm_client.protocol.values import Message, encode
from farm_client.snapshot import Copyable, set_generators
from farm_client.spec import ENTRY_POINT, remote_spec, without_token
from farm_client.support.screen import Screen
from farm_client.transport.driver import Driver
from farm_client.transport.procedures import run

T = TypeVar("T")
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
Reset = tuple[Any, dict[str, Any]]

# What `get_wrapper_attr` and its kin find on the client. Every other name is the remote env's.
_OURS = frozenset({
    "observation_space", "action_space", "metadata", "render_mode", "spec", "unwrapped", "lease_id",
    "reset", "step", "render", "close", "call", "reset_async", "step_async", "step_many",
})  # fmt: skip
_SETTINGS = frozenset({*SPACES, "metadata", "render_mode"})  # the env has these too
_OF_ATTRIBUTES = frozenset({Op.GET, Op.SET, Op.HAS})


class Pending(Generic[T]):
    """A reset or step that has been started. `reset_async` and `step_async` return it.

    Attributes:
        result: Call `result()` to wait for what `reset` or `step` would have returned. Results may be
            collected in any order.
    """

    def __init__(self, collect: Callable[[], T]) -> None:
        self.result = collect


class RemoteEnv(SingleEnv, Copyable, gymnasium.Env[Any, Any]):
    """A `gymnasium.Env` that runs on a farm. `make` and `attach` return it, and any thread may use it.

    Public attributes that are not listed here are read and assigned on the remote env.

    Attributes:
        observation_space: The remote env's observation space. It is updated if the env changes it.
        action_space: The remote env's action space. It is updated if the env changes it.
        metadata: The remote env's metadata.
        render_mode: The render mode that the env was made with.
    """

    # The contents of each attribute that the user has created here, as it was sent to the env. An instance
    # gets its own only with the first, so that `deepcopy` copies it along with those attributes.
    _created: Mapping[str, bytes | None] = {}

    def __init__(
        self,
        driver: Driver,
        arguments: dict[str, Any],
        *,
        human: bool = False,
        names: list[str] | None = None,
    ) -> None:
        self._driver, self._read = driver, ReadValues()
        super().__init__(driver.leases[0], arguments, human=human)
        description = self._description
        self._spec: EnvSpec | None = remote_spec(description.spec, arguments) if description.spec else None
        self._screen = Screen(self._frame, self.metadata) if human else None
        self._unreported: FarmError | None = None  # what a probe ran into, for the next call to raise
        # The names are kept for when the farm can no longer be asked.
        self._remote_names: list[str] = names or self._probe(Op.HAS, "*") or []

    @property
    def bytes_moved(self) -> int:
        """The bytes sent and received on the present connection to the worker."""
        return self._driver.bytes_moved

    @property
    def spec(self) -> EnvSpec | None:
        """The remote env's spec, or None. Its `make` gives another remote env. It holds no token."""
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        # `gymnasium.make` sets one that has the caller's token and none of the remote env's fields.
        if not (spec and spec.entry_point == ENTRY_POINT and self._spec):
            self._spec = without_token(spec)

    @property
    def simulator_spec(self) -> EnvSpec | None:
        """The spec that the env has on the farm, or None. `gymnasium.make` builds a local env from it."""
        spec: EnvSpec | None = self._ask(Op.GET, "spec")[-1]
        if spec and not spec.entry_point:  # it was a class or a function, and those stay on the farm
            spec.entry_point = getattr(gymnasium.registry.get(spec.id), "entry_point", None)
        return spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        """Starts an episode, and returns `(observation, info)`."""
        result = self.reset_async(seed=seed, options=options).result()
        for name in filter(self._is_taken_over, vars(self).copy()):
            delattr(self, name)  # ours would hide the env's
        return result

    def step(self, action: Any) -> Step:
        """Takes one step, and returns `(observation, reward, terminated, truncated, info)`."""
        step: Step = self._collect(self._start(Op.STEP, encode_action(action)))
        return step

    def reset_async(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> Pending[Reset]:
        """Starts a reset without waiting for it, and returns a `Pending`."""
        super().reset(seed=plain_seed(seed))  # Gymnasium's checker looks at our own generator
        call = self._start(Op.RESET, self._begin_episode(seed, options))
        return Pending(functools.partial(self._collect, call))

    def step_async(self, action: Any) -> Pending[Step]:
        """Starts a step without waiting for it, and returns a `Pending`."""
        return Pending(functools.partial(self._collect, self._start(Op.STEP, encode_action(action))))

    def step_many(self, actions: Iterable[Any]) -> list[Step]:
        """Takes a step for each action, all in one round trip, and returns a list of their results.

        It stops early if the episode ends. If a step raises, the error's `steps` has the results before it.
        """
        actions = list(actions)
        call = self._start(Op.STEP_MANY, encode(actions, "actions"))
        try:
            steps = self._results(call)
        except FarmError as error:
            error.keep_steps(call.results or [])
            raise
        if self._screen and steps:
            self._screen.show()
        return steps

    def render(self) -> Any:
        """Returns the env's frame. With `render_mode="human"` it returns None, and a window shows it."""
        return None if self._screen else self._frame()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the remote env or of one of its wrappers, and returns a copy of its result."""
        return self._ask(Op.CALL, name, args, kwargs)[1]

    def apply(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Runs `function(env, *args)` on the farm, with the real env, and returns a copy of its result.

        The farm needs `--allow-code`.
        """
        return self._ask(Op.APPLY, *pickling.application(function, args), [None])[1]

    def restart(self) -> None:
        """Closes the remote env, and builds a new one in a new process. Reset it next.

        It keeps only the attributes that you have set.
        """
        self._unreported = None
        self._driver.submit([call := Call.restart(self._lease, [0])])
        self._results(call)

    def fetch(self) -> None:
        """Brings the files that the env has written to `fetch_to` now. `close` does that too."""
        fetching.fetch(self._driver.leases)

    def logs(self) -> str:
        """Returns what the env has printed, including on workers that have since been replaced."""
        return output.logs(self._driver.leases)

    def has_wrapper_attr(self, name: str) -> bool:
        """Returns whether the remote env or one of its wrappers has the attribute."""
        return name in _OURS or bool(self._ask(Op.HAS, name)[1])

    def get_wrapper_attr(self, name: str) -> Any:
        """Returns a copy of the remote attribute. For a method, that is a function that calls it."""
        if name in _OURS:
            return getattr(self, name)
        *_, is_method, value = self._ask(Op.GET, name)
        return functools.partial(self.call, name) if is_method else value

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Sets the attribute on the remote wrapper or env that has it, and returns whether it was set.

        With `force=False`, an attribute that none of them has is not created.
        """
        if name in _OURS:
            setattr(self, name, value)
            return True
        self._read.forget(name.removeprefix("unwrapped."))
        was_set = bool(self._ask(Op.SET, name, [value], force)[1])
        if name in self._created:
            vars(self).pop(name, None)
        return was_set

    def close(self) -> None:
        """Closes the env and frees its worker. It never raises, and a second call does nothing."""
        self._driver.close()
        screen, self._screen = self._screen, None
        if screen:
            screen.close()

    def __getattr__(self, name: str) -> Any:
        """A public attribute that the client lacks is the remote env's, as in `env.unwrapped.gravity`."""
        if not self._is_remote(name):
            raise AttributeError(f"Neither this client nor its remote env has an attribute {name!r}.")
        self._check_unambiguous(name)
        try:
            value = self.get_wrapper_attr(name)
        except (EnvError, LeaseLost) as error:
            if isinstance(error, EnvError) and error.type_name != "Untravelable":
                raise
            raise AttributeError(f"{name!r} cannot be read. {error}") from None  # so that `hasattr` answers
        if isinstance(value, np.ndarray):
            value.flags.writeable = False  # an edit of this copy would never reach the env
        return self._read.add(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        created = name in self._created and name in vars(self)
        if not created and self._is_remote(name):
            self._check_unambiguous(name)
            self.set_wrapper_attr(name, value)
            self.__dict__.pop(name, None)
            if name == "np_random":  # the client has its own as well
                super().__setattr__(name, value)
            return
        known = name in vars(self)
        if known and name == "action_space" and custom_spaces(value) and value != self.action_space:
            raise TypeError(
                "An action space of a custom class cannot be sent to the env. Set it with `env.apply`, or "
                "on a `gymnasium.Wrapper` around the env if only your own code needs it."
            )
        super().__setattr__(name, value)
        if name in _SETTINGS:
            if known:
                self._pass_on_setting(name, value)
        elif not (name.startswith("_") or name in _OURS) and (sent := self._pass_on(name, value)):
            self._created = {**self._created, name: sent}  # it stays here too, as the user's own object

    def _pass_on(self, name: str, value: Any) -> bytes | None:
        """For an env that looks for it. Returns the value's contents if they have arrived."""
        sent = contents(value)
        return sent if sent and self._probe(Op.SET, f"unwrapped.{name}", [value], True) else None

    def _pass_on_setting(self, name: str, value: Any) -> None:
        if name == "render_mode":
            self._human, value = value == "human", "rgb_array" if value == "human" else value
            if self._screen:
                self._screen.close()
            self._screen = Screen(self._frame, self.metadata) if self._human else None
        elif name in SPACES and custom_spaces(value):
            return  # the env would get a mere stand-in
        elif name in SPACES and f"unwrapped.{name}" in self._remote_names:
            self._probe(Op.SET, name, [value], True)  # it is a wrapper's
            return
        self._pass_on(name, value)

    def _check_unambiguous(self, name: str) -> None:
        """`env.unwrapped` is `env` itself, so we cannot tell which of the two the user has written."""
        if (inner := f"unwrapped.{name}") in self._remote_names:
            raise FarmError(
                f"Both the remote env and one of its wrappers have {name!r}. Use get_wrapper_attr or "
                f"set_wrapper_attr, with {inner!r} for the env's and {name!r} for the wrapper's."
            )

    def _is_taken_over(self, name: str) -> bool:
        """Whether the env has a value of its own under a name that the user has assigned here."""
        if name not in self._created:
            return self._is_remote(name)
        return bool(self._probe(Op.HAS, name)) and contents(self._probe(Op.GET, name)) != self._created[name]

    def _is_remote(self, name: str) -> bool:
        ours = name.startswith("_") or name in _OURS
        return not ours and (name in self._remote_names or bool(self._probe(Op.HAS, name)))

    def _probe(self, op: int, *args: Any) -> Any:
        """It never raises, so that `hasattr` and the client's own attributes stay harmless."""
        try:
            return self._ask(op, *args)[-1]
        except FarmError as error:
            self._unreported = None if isinstance(error, NotAllowed | EnvError | ProtocolError) else error

    def __getstate__(self) -> None:
        raise TypeError(
            "A remote env cannot be pickled. Pass on a snapshot to `resume`, or its lease_id to `attach` to."
        )

    def _inner(self) -> Driver:
        return self._driver

    def _client_state(self) -> dict[str, Any]:
        own = {"names": self._remote_names, "generator": (self._np_random, self._np_random_seed)}
        return super()._client_state() | own

    def _rewind(self, state: dict[str, Any]) -> None:
        super()._rewind(state)
        self._unreported = None
        self._np_random, self._np_random_seed = state["generator"]
        opening.bind_spaces(self._driver)

    @classmethod
    def _copy_around(cls, inner: Driver, state: dict[str, Any]) -> RemoteEnv:
        arguments = {"env": inner.leases[0].grant.env} | state["arguments"]
        env = cls(inner, arguments, human=state["human"], names=state["names"])
        env._np_random, env._np_random_seed = state["generator"]
        set_generators(state["generators"], env.observation_space, env.action_space)
        return env

    def _start(self, op: int, message: Message) -> Call:
        if error := self._unreported:
            self._unreported = None
            raise error
        if self._read and op not in _OF_ATTRIBUTES:
            self._read.check()
        return self._driver.start(op, message)

    def _ask(self, op: int, *args: Any) -> Any:
        return self._only(self._start(op, encode(args, "arguments")))

    def _only(self, call: Call) -> Any:
        return self._sole(self._results(call))

    def _results(self, call: Call) -> list[Any]:
        try:
            return self._driver.results(call)
        finally:
            if self._description is not self._lease.description:
                self._follow_spaces()
                opening.bind_spaces(self._driver)

    def _frame(self) -> Any:
        try:
            return self._drawn(self.call("render"))
        except EnvError as error:
            return self._frame_after(error)

    def _collect(self, call: Call) -> Any:
        result = self._only(call)
        if self._screen:
            self._screen.show()
        return result


def make(
    env: EnvLike = None,
    address: Addresses = None,
    *,
    token: str | None = None,
    wrappers: Iterable[WrapperLike] = (),
    call_timeout: float | None = None,
    acquire_timeout: float = 60,
    on_crash: OnCrash = "raise",
    crash_on: CrashOn = None,
    compress: Compress = "auto",
    journal_bytes: int = JOURNAL_BYTES,
    py_modules: PyModules = None,
    forward_output: bool = False,
    fetch_to: Folder = None,
    env_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> RemoteEnv:
    """Makes an env on a farm, and returns it as a `RemoteEnv`.

    `env` is an id, a function that builds the env (which needs `--allow-code`), or None if the farm serves
    just one env. `address` and `token` default to `FARM_ADDRESS` and `FARM_TOKEN`. `wrappers` are applied on
    the farm.

    `call_timeout` limits each call, and `acquire_timeout` the wait for a free worker, in seconds. `on_crash`
    says what follows a worker's death: "raise" an error, "truncate" the episode, or "replay" it.
    `crash_on` lists exceptions of the env's, as classes or dotted names, that count as such a death.
    `journal_bytes` limits the record of calls that the client keeps for "replay". `compress` says whether
    large arrays, such as images, are compressed; "auto" does if they shrink well.

    `py_modules` lists your own packages to send to the farm, and `forward_output` shows the env's prints
    here. With `fetch_to` the env runs in a folder of its own, and what it writes there comes to this one.
    `kwargs` go to the env's constructor. If the env takes an argument that `make` also has, pass it in
    `env_kwargs`. See docs/guide/envs.md.
    """
    options = Options.from_arguments(locals())
    plan = plan_env(env, address, token, wrappers, options, py_modules, env_kwargs, kwargs)
    driver = opening.open_leases(plan.fleet, recipes.label(env), [plan.build], plan.options)
    return RemoteEnv(driver, plan.arguments, human=plan.human)


def attach(
    lease_id: str,
    address: Addresses = None,
    *,
    token: str | None = None,
    call_timeout: float | None = None,
    acquire_timeout: float = 60,
    compress: Compress = "auto",
) -> RemoteEnv:
    """Takes over a running env by its `lease_id`, in mid-episode too, and returns a `RemoteEnv`.

    The client that had it gets `LeaseLost`. The other arguments are as for `make`.
    """
    options = Options(call_timeout, acquire_timeout, compress=compress)
    lease = run(starting.attach(Fleet(AddressListing(address, token)), lease_id, options))
    return RemoteEnv(
        opening.driver_for([lease]), {"env": lease.grant.env, "address": without_tokens(address)}
    )
