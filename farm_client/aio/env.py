"""One env on a farm, with coroutines for methods."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from farm_client import env as blocking
from farm_client import pickling
from farm_client import snapshot as snapshots
from farm_client.aio import opening
from farm_client.aio.driver import Driver
from farm_client.aio.procedures import check_loop_watches_sockets, detached, in_thread, run
from farm_client.aio.snapshot import Snapshot
from farm_client.building import recipes
from farm_client.building.opening import surrounded
from farm_client.building.py_modules import PyModules
from farm_client.building.recipes import EnvLike, WrapperLike
from farm_client.core import copying
from farm_client.core.calls import Call
from farm_client.core.fleet import Fleet
from farm_client.core.lease import Lease
from farm_client.core.options import JOURNAL_BYTES, CrashOn, Folder, OnCrash, Options, positive
from farm_client.env_base import SingleEnv, plan_env
from farm_client.farms import fetching, output
from farm_client.farms.address import Addresses
from farm_client.farms.listing import AddressListing
from farm_client.protocol.compression import Compress
from farm_client.protocol.errors import Closed, EnvCrashed, EnvError, FarmError
from farm_client.protocol.messages import Op
from farm_client.protocol.replies import encode_action
from farm_client.protocol.spaces import EXAMPLES, CustomSpace, custom_spaces
from farm_client.protocol.values import Message, encode
from farm_client.spec import remote_spec

_NO_WINDOW = "A window would block the event loop. Use render_mode='rgb_array', and `await env.render()`."


class _Samples:
    """`sample()` cannot wait for the farm, so a step asks ahead for each custom space that was sampled."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._wanted: dict[int, Any] = {}  # by the space's number, the generator to draw with
        self._asked: dict[int, tuple[Any, Call]] = {}
        self._extra = Counter[int]()  # samples beyond the first between two steps
        description = lease.description
        for number, space in enumerate(
            custom_spaces(description.observation_space, description.action_space)
        ):
            if isinstance(space, CustomSpace):
                space.bind(functools.partial(self._answer, number))

    def ask_ahead(self) -> list[Call]:
        calls = []
        while self._wanted:
            number, generator = self._wanted.popitem()
            calls.append(Call(self._lease, Op.SPACE, encode((number, "sample", (generator, {})))))
            self._asked[number] = generator, calls[-1]
            self._lease.submit(calls[-1])
        return calls

    def _answer(self, number: int, method: str, *args: Any) -> Any:
        if method == "sample":
            (generator, given), (then, call) = args, self._asked.pop(number, (None, None))
            if given:
                raise FarmError(
                    f"This space takes no {min(given)} under asyncio. Sample it with `env.apply`."
                )
            self._extra[number] += (is_extra := self._wanted.get(number) is generator)
            if is_extra and self._extra[number] > EXAMPLES:
                raise FarmError(
                    "Under asyncio a step fetches one sample of this space, and the spare ones are used up. "
                    "Sample it once for each step, or with `env.apply`."
                )
            self._wanted[number] = generator
            if call and call.done and call.results and then is generator:
                sample, self._wanted[number] = call.results[0]
                return sample, self._wanted[number]
        raise Closed  # so the space turns to its examples


class RemoteEnv(SingleEnv):
    """One env on a farm, with coroutines for methods. `make`, `resume` and `fork` return it.

    Any task of the event loop that made it may use it. Calls run one at a time, in order.

    Attributes:
        observation_space: The remote env's observation space. It is updated if the env changes it.
        action_space: The remote env's action space. It is updated if the env changes it.
        metadata: The remote env's metadata.
        render_mode: The render mode that the env was made with.
        spec: The remote env's spec, or None. It holds no token.
    """

    def __init__(self, driver: Driver, arguments: dict[str, Any]) -> None:
        self._driver = driver
        super().__init__(driver.lease, arguments)
        self.spec = remote_spec(self._description.spec, arguments) if self._description.spec else None
        self._samples = _Samples(driver.lease)

    async def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> blocking.Reset:
        """Starts an episode, and returns `(observation, info)`."""
        reset: blocking.Reset = await self._request(Op.RESET, self._begin_episode(seed, options))
        return reset

    async def step(self, action: Any) -> blocking.Step:
        """Takes one step, and returns `(observation, reward, terminated, truncated, info)`."""
        message = encode_action(action)
        self._driver.check_loop()
        ahead = self._samples.ask_ahead()
        try:
            step: blocking.Step = await self._request(Op.STEP, message)
        except FarmError as error:  # a crash is reported once, to the first call that meets it
            raise next(
                (e for call in ahead for e in call.errors if isinstance(e, EnvCrashed)), error
            ) from None
        return step

    async def render(self) -> Any:
        """Returns the env's frame."""
        try:
            return self._drawn(await self.call("render"))
        except EnvError as error:
            return self._frame_after(error)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the remote env or of one of its wrappers, and returns a copy of its result."""
        return (await self._ask(Op.CALL, name, args, kwargs))[1]

    async def apply(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Runs `function(env, *args)` on the farm, with the real env, and returns a copy of its result.

        The farm needs `--allow-code`.
        """
        return (await self._ask(Op.APPLY, *pickling.application(function, args), [None]))[1]

    async def has_wrapper_attr(self, name: str) -> bool:
        """Returns whether the remote env or one of its wrappers has the attribute."""
        return bool((await self._ask(Op.HAS, name))[1])

    async def get_wrapper_attr(self, name: str) -> Any:
        """Returns a copy of the remote attribute. For a method, that is a coroutine function."""
        *_, is_method, value = await self._ask(Op.GET, name)
        return functools.partial(self.call, name) if is_method else value

    async def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Sets the attribute on the remote wrapper or env that has it, and returns whether it was set.

        With `force=False`, an attribute that none of them has is not created.
        """
        return bool((await self._ask(Op.SET, name, [value], force))[1])

    async def restart(self) -> None:
        """Closes the remote env, and builds a new one in a new process. Reset it next."""
        await self._results(Call.restart(self._lease, [0]))

    async def fetch(self) -> None:
        """Brings the files that the env has written to `fetch_to` now. `close` does that too."""
        self._driver.check_loop()
        await in_thread(fetching, lambda: fetching.fetch([self._lease]))

    async def logs(self) -> str:
        """Returns what the env has printed, including on workers that have since been replaced."""
        self._driver.check_loop()
        return await run(output.fetch_logs([self._lease]))

    async def snapshot(self, keep: float | None = None, *, portable: bool = False) -> Snapshot:
        """Saves the present state on the farm, in mid-episode too, and returns a `Snapshot`.

        The snapshot lasts until it or this env is closed. With `keep` it lasts for that many seconds, even if
        the env is closed or this process is killed. A `portable` one holds the env's history, so it lasts
        for ever and works on any farm. That needs `on_crash="replay"`.
        """
        call = copying.snapshot_call(self._lease, snapshots.checked_keep(keep), portable)
        try:
            await self._driver.complete(call)
            parts = await run(copying.parts_of([call]))
        except (Exception, asyncio.CancelledError):
            if call.queued:
                detached(self._discard_snapshot(call))
            raise
        layer = snapshots.Layer(blocking.RemoteEnv, self._form(), copy.deepcopy(self._client_state()))
        fleet = self._lease.fleet
        return Snapshot(parts, self._lease.options, [layer], Fleet(fleet.listing, fleet.code))

    async def restore(self, snapshot: snapshots.Snapshot) -> None:
        """Goes back to a snapshot's state, any number of times.

        The snapshot may be of another env that was made with the same arguments.
        """
        (saved,) = snapshots.checked(snapshot)._parts_for([(blocking.RemoteEnv, self._form())], [self._lease])
        await self._driver.complete(call := Call.restore(self._lease, saved))
        if call.errors:
            raise call.errors[0]
        self._rewind(snapshot._layers[0].state)
        self._samples = _Samples(self._lease)

    async def fork(self, count: int = 1) -> list[RemoteEnv]:
        """Returns a list of `count` independent copies in the present state. Close each of them."""
        count, drivers = positive("count", count), list[Driver]()
        async with opening.closed_on_error(drivers), await self.snapshot() as snapshot:
            twins = await _copies(snapshot, self._lease.fleet, count)
            drivers += [twin._driver for twin in twins]
        return twins

    async def close(self) -> None:
        """Closes the env and frees its worker, in mid-step too. A second call does nothing."""
        await self._driver.close()

    async def __aenter__(self) -> RemoteEnv:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __del__(self) -> None:
        self._driver.drop()

    def __getstate__(self) -> None:
        raise TypeError("A remote env cannot be pickled or copied. Use `fork`, or pass on a snapshot.")

    async def _ask(self, op: int, *args: Any) -> Any:
        return await self._request(op, encode(args, "arguments"))

    async def _request(self, op: int, message: Message) -> Any:
        return self._sole(await self._results(Call(self._lease, op, message)))

    async def _results(self, call: Call) -> Any:
        await self._driver.complete(call)
        if self._description is not self._lease.description:
            self._follow_spaces()
            self._samples = _Samples(self._lease)
        if call.errors:
            raise call.errors[0]
        return call.results

    async def _discard_snapshot(self, call: Call) -> None:
        """Nobody waits for it any more, but the worker may still take it."""
        await self._driver.await_abandoned(call)
        await run(copying.discard([call]))


async def make(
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
    """Makes an env on a farm, and returns it as an asyncio `RemoteEnv`.

    The arguments are those of `farm_client.make`. If the farm is full, tasks queue for workers. Their
    `acquire_timeout` starts anew each time that a task of the queue gets one.
    """
    check_loop_watches_sockets()
    options = Options.from_arguments(locals())
    if ((env_kwargs or {}) | kwargs).get("render_mode") == "human":
        raise ValueError(_NO_WINDOW)
    plan = functools.partial(plan_env, env, address, token, wrappers, options, py_modules, env_kwargs, kwargs)
    fleet = opening.on_this_loop(AddressListing(address, token))
    driver, planned = await opening.open_env(fleet, recipes.label(env), plan, acquire_timeout)
    return RemoteEnv(driver, planned.arguments)


async def resume(
    snapshot: snapshots.Snapshot, address: Addresses = None, *, token: str | None = None
) -> RemoteEnv:
    """As `farm_client.resume`, for a single env. The snapshot may come from the blocking client too."""
    check_loop_watches_sockets()
    layers = snapshots.checked(snapshot)._layers
    if [layer.kind for layer in layers] != [blocking.RemoteEnv]:
        raise ValueError(f"The snapshot is of {layers[-1].form}, not of one env. Use farm_client.resume.")
    if layers[0].state["human"]:
        raise ValueError(_NO_WINDOW)
    home = snapshot._reach(address, token)
    (env,) = await _copies(snapshot, opening.on_this_loop(home.listing, home.code), 1)
    snapshot._note_home(home)
    return env


async def _copies(snapshot: snapshots.Snapshot, fleet: Fleet, count: int) -> list[RemoteEnv]:
    (saved,), state = snapshot._open_parts(), snapshot._layers[0].state
    leases = await run(copying.copy(fleet, [saved], surrounded(fleet, snapshot._options), count))
    drivers = await opening.drivers_for(leases)
    twins = [RemoteEnv(driver, {"env": saved.env} | state["arguments"]) for driver in drivers]
    for twin in twins:
        generators = copy.deepcopy(state["generators"])
        snapshots.set_generators(generators, twin.observation_space, twin.action_space)
    return twins
