"""`farm check`."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import logging
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
import gymnasium
import numpy as np

import farm_client
from farm.cli import farms, serve, trial_farm
from farm.daemon.pool.records import SHORT
from farm.daemon.settings import CannotServe
from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds.agent_envs import Unspecified
from farm.worker.envs.stand_ins import with_stand_ins
from farm_client import CannotSnapshot, FarmError, LimitExceeded
from farm_client.farms.connection import Connection
from farm_client.protocol.records import as_dict
from farm_client.protocol.text import printable
from farm_client.protocol.values import Opaque, dumps, loads, travels

_STEP = ("observation", "reward", "terminated", "truncated", "info")
_STEPS_BEFORE_FAULT = 5
_REPLACE_SECONDS = 60.0
_SAMPLER = "sample_random_action"  # GEM's name for it


def _json_object(context: click.Context, option: click.Parameter, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise click.BadParameter("""Write a JSON object, such as '{"size": 8, "name": "maze"}'.""")


@click.command()
@click.argument("env")
@click.argument("address", required=False)
@trial_farm.import_option
@trial_farm.runtime_option
@click.option(
    "--env", "listed", metavar="NAME=module:callable", help="What ENV stands for, as in `farm serve`."
)
@click.option(
    "--kwargs", default="{}", callback=_json_object, metavar="JSON", help="The arguments of its constructor."
)
@click.option(
    "--episodes",
    default=3,
    type=click.IntRange(min=1),
    metavar="N",
    show_default=True,
    help="Episodes to play.",
)
@click.option(
    "--steps",
    default=1000,
    type=click.IntRange(min=1),
    metavar="N",
    show_default=True,
    help="The most steps in each.",
)
def check(
    env: str,
    address: str | None,
    imports: tuple[str, ...],
    runtimes: tuple[str, ...],
    listed: str | None,
    kwargs: dict[str, Any],
    episodes: int,
    steps: int,
) -> None:
    """Test that an env plays the same on a farm as here.

    It plays seeded episodes in both places, lists the values that arrive as another type, and reports
    the first difference. Then it has the farm replace the env's worker three times: in mid-episode (a
    replay), by a restored snapshot (a copy), and at a reset (a recycle). ENV is an id, or reads
    NAME=module:callable. Without ADDRESS it starts an embedded farm.
    Exits with 0 if the results agree bit for bit, apart from the listed types, 1 if something differs
    or the env cannot be played, and 2 for a usage error.

    \b
    Example:
      farm check HalfCheetah-v5 farm://TOKEN@box:20099
    """
    try:
        envs = dict([serve.listed_env(listed or env)]) if listed or "=" in env else {}
    except CannotServe as error:
        raise click.UsageError(printable(str(error))) from None
    env = env.partition("=")[0]
    target = None if address else envs.get(env)  # as a listed env, it would have to build with no arguments
    with (
        trial_farm.farm_and_twin(env, address, imports, runtimes, envs, kwargs) as (address, make_local),
        farm_client.make(
            pkgutil.resolve_name(target) if target and "@" not in target else target or env,
            address,
            on_crash="replay",
            env_kwargs=kwargs,
        ) as remote,
    ):
        if make_local is None and "@" in (envs.get(env) or env):
            click.echo(f"With no --runtime here, {env} is compared with a second env on the farm.")
            make_local = functools.partial(farm_client.make, env, address, env_kwargs=kwargs)
        if make_local is None:
            raise click.ClickException(
                f"{env} is not installed here, so there is nothing to compare it with. "
                f"Name its code with --import MODULE, or with --env {env}=module:callable as on the farm."
            )
        with make_local() as local:
            twins = _Twins(env, local, remote, steps)
            try:
                played = sum(twins.play(seed) for seed in range(episodes))
            finally:
                for path, conversion in twins.comparison.conversions.items():
                    click.echo(printable(f"Converted: {path}: {conversion}."))
            click.echo(f"{env} is the same here and on the farm: {played} steps in {episodes} episodes.")
            with _without_recovery_warnings():
                click.echo(_try_replay(twins, address, remote.lease_id))
                click.echo(_try_copy(twins, remote))
                click.echo(_try_recycle(twins, address, remote.lease_id))


class _Twins:
    def __init__(
        self, env: str, local: gymnasium.Env[Any, Any], remote: gymnasium.Env[Any, Any], steps: int
    ) -> None:
        self.comparison = Comparison()
        self._env, self._local, self._remote, self._steps = env, local, remote, steps
        self._actions = copy.deepcopy(local.action_space)
        self._actions.seed(0)
        self._recorded: list[tuple[int, Any, Any]] | None = None  # steps: the number, action and local result

    def play(
        self, seed: int | None, context: str = "", remedy: str = "", fault: Callable[[], None] | None = None
    ) -> int:
        """One episode, early in which `fault` strikes. Returns its length, or raises at a difference."""
        compare = functools.partial(self._compare, context, remedy)
        start = "no seed" if seed is None else f"seed {seed}"
        theirs: Any = self._remote.reset(seed=seed)
        compare(f"the reset with {start}", ("observation", "info"), self._local.reset(seed=seed), theirs)
        for step in range(1, self._steps + 1):
            action = self._next_action()
            theirs, ours = self._remote.step(action), self._local.step(action)
            compare(f"step {step}" if seed is None else f"step {step} after {start}", _STEP, ours, theirs)
            if self._recorded is not None:
                self._recorded.append(copy.deepcopy((step, action, ours)))
            last = ours[2] or ours[3] or step == self._steps
            if fault and (last or step == _STEPS_BEFORE_FAULT):
                fault()
                fault = None
            if last:
                break
        return step

    def record(self) -> None:
        self._recorded = []

    def repeat(self, context: str, remedy: str) -> None:
        """Has the farm take the steps since `record` once more."""
        recorded, self._recorded = self._recorded or [], None
        for step, action, ours in recorded:
            if isinstance(self._actions, Unspecified):
                self._remote.get_wrapper_attr(_SAMPLER)()
            self._compare(context, remedy, f"step {step}", _STEP, ours, self._remote.step(action))

    def _compare(
        self, context: str, remedy: str, where: str, paths: tuple[str, ...], ours: Any, theirs: Any
    ) -> None:
        if difference := self.comparison.first(paths, ours, theirs):
            raise click.ClickException(
                printable(f"{self._env} differs{context} at {where}: {difference}") + remedy
            )

    def _next_action(self) -> Any:
        if not isinstance(self._actions, Unspecified):
            return self._actions.sample()
        try:
            action = awaited(self._local.get_wrapper_attr(_SAMPLER)())
        except (AttributeError, NotImplementedError):
            raise click.ClickException(
                f"{self._env} has no action_space to draw actions from. Give it one, or a {_SAMPLER} method."
            ) from None
        self._remote.get_wrapper_attr(_SAMPLER)()  # there too, since it may draw from the env's generator
        return action


def _try_replay(twins: _Twins, address: str, lease: str) -> str:
    def stop_worker() -> None:  # not a kill, which the farm's monitoring would count as a crash
        farm, worker = _locate(address, lease)
        farm.call("replace", 2 * _REPLACE_SECONDS, id=lease, worker=worker, timeout=_REPLACE_SECONDS)

    remedy = '. It depends on more than its seed and its actions, so on_crash="replay" cannot rebuild it.'
    twins.play(0, " after a replay", remedy, stop_worker)
    twins.play(None, " after a replay", remedy)  # unseeded, so that its generator must have come along
    return "It is the same after a replay."


def _try_copy(twins: _Twins, remote: farm_client.RemoteEnv) -> str:
    """A restore needs no second worker, and shows what the original has changed outside its process."""
    taken: list[farm_client.Snapshot | FarmError] = []

    def take() -> None:
        try:
            taken.append(stack.enter_context(remote.snapshot()))
        except (CannotSnapshot, LimitExceeded) as error:
            taken.append(error)
        else:
            twins.record()

    with contextlib.ExitStack() as stack:
        twins.play(0, " after a snapshot", fault=take)
        if isinstance(snapshot := taken[0], FarmError):
            return f"A copy was not tried: {snapshot}"
        remote.restore(snapshot)
        twins.repeat(" in a copy", ". It has state outside its process, which its snapshots and forks share.")
    return "It is the same in a copy."


def _try_recycle(twins: _Twins, address: str, lease: str) -> str:
    farm, worker = _locate(address, lease)
    farm.call("recycle", id=lease)
    remedy = ". It keeps state across episodes, which --recycle-*, `farm renew` and `farm drain` lose."
    for _ in range(2):
        twins.play(None, " after a recycle", remedy)
    if _locate(address, lease)[1] == worker:
        return f"A recycle was not tried: farm {farm.name} had no other worker for it."
    return "It is the same after a recycle."


def _locate(address: str, lease: str) -> tuple[Connection, str]:
    """The lease's farm and worker. By its short id, since the whole one is not for other farms' eyes."""
    found = farms.find(address)
    for farm, status in zip(found, farms.ask(found, lambda farm: farm.call("status")), strict=True):
        for worker in () if isinstance(status, FarmError) else status["workers"]:
            if worker["lease"] == lease[:SHORT] and worker["state"] in ("starting", "held"):
                return farm, worker["name"]
    raise click.ClickException("The check's own worker has gone. See `farm status`, and try again.")


@contextlib.contextmanager
def _without_recovery_warnings() -> Iterator[None]:
    """We cause these faults ourselves, and the comparison shows what they cost."""
    log = logging.getLogger("farm_client")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        log.setLevel(level)


class Comparison:
    """Of local values with those that came from a farm, allowing for the documented conversions."""

    def __init__(self) -> None:
        self.conversions: dict[str, str] = {}  # by path, the first that was seen there

    def first(self, paths: Iterable[str], local: Iterable[Any], remote: Iterable[Any]) -> str | None:
        """The first difference, in words."""
        found = (self._difference(*each) for each in zip(paths, local, remote, strict=True))
        return next(filter(None, found), None)

    def _difference(self, path: str, local: Any, remote: Any) -> str | None:
        here, there = type(local).__name__, type(remote).__name__
        if here != there:
            converted = _converted(local, remote)
            if type(converted).__name__ != there:
                return f"{path} has the type {here} here and {there} on the farm"
            if isinstance(remote, Opaque):  # its repr may hold an address
                self._note(path, f"{here} arrives as Opaque, and is not compared")
                return None
            self._note(path, f"{here} arrives as {there}")
            local = local if isinstance(local, dict | list | tuple) else converted
        if isinstance(local, dict):
            if len(local) != len(remote) or self.first([f"a key of {path}"] * len(local), local, remote):
                return f"{path} has the keys {list(local)} here and {list(remote)} on the farm"
            return self.first([f"{path}[{key!r}]" for key in local], local.values(), remote.values())
        if isinstance(local, list | tuple) and len(local) == len(remote):
            return self.first([f"{path}[{index}]" for index in range(len(local))], local, remote)
        if isinstance(local, np.ndarray) and not local.flags.c_contiguous:
            self._note(path, "a strided or Fortran-ordered array arrives as a C-ordered copy")
        if _is_same(local, remote):
            return None
        if isinstance(local, np.ndarray):
            if (local.dtype, local.shape) != (remote.dtype, remote.shape):
                return (
                    f"{path} is {local.dtype}{local.shape} here and {remote.dtype}{remote.shape} on the farm"
                )
            for index in np.ndindex(local.shape):
                if found := self._difference(f"{path}{list(index)}", local[index], remote[index]):
                    return found
        return f"{path} is {local!r} here and {remote!r} on the farm"

    def _note(self, path: str, conversion: str) -> None:
        self.conversions.setdefault(re.sub(r"\[\d+\]", "[...]", path), conversion)


def _converted(local: Any, remote: Any) -> Any:
    """What `local` would arrive as."""
    if type(remote) is np.ndarray and hasattr(local, "__array__") and not travels(local):
        return np.asarray(local)
    if (fields := as_dict(local)) is not local:
        return fields  # each is then compared, and converted, in its turn
    return loads(dumps(with_stand_ins(local, "", lambda path, stand_in: None)))


def _is_same(local: Any, remote: Any) -> bool:
    if isinstance(local, set | frozenset):
        return bool(local == remote)
    return travels(local) and dumps(local) == dumps(remote)
