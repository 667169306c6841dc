"""`farm check`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import click
import gymnasium
import numpy as np

import farm_client
from farm.cli import trial
from farm_client.protocol.text import printable
from farm_client.protocol.values import dumps, travels

_STEP = ("observation", "reward", "terminated", "truncated", "info")


@click.command()
@click.argument("env")
@click.argument("address", required=False)
@trial.import_option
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
def check(env: str, address: str | None, imports: tuple[str, ...], episodes: int, steps: int) -> None:
    """Test that an env plays the same on a farm as here.

    It plays seeded episodes in both places, and reports the first difference. Without ADDRESS it starts
    an embedded farm. Exits with 0 if all bits and types agree, 1 if they differ or the env cannot be
    played, and 2 for a usage error.

    \b
    Example:
      farm check HalfCheetah-v5 farm://TOKEN@box:20099
    """
    with (
        trial.farm_and_twin(env, address, imports) as (address, make_local),
        farm_client.make(env, address) as remote,
    ):
        if make_local is None:
            raise click.ClickException(
                f"{env} is not installed here, so there is nothing to compare it with."
            )
        compared = 0
        with make_local() as local:
            for where, difference in _play(local, remote, episodes, steps):
                if difference:
                    raise click.ClickException(printable(f"{env} differs at {where}: {difference}"))
                compared += 1
    click.echo(f"{env} is the same here and on the farm: {compared - episodes} steps in {episodes} episodes.")


def _play(
    local: gymnasium.Env[Any, Any], remote: gymnasium.Env[Any, Any], episodes: int, steps: int
) -> Iterator[tuple[str, str | None]]:
    actions = copy.deepcopy(local.action_space)
    actions.seed(0)
    for seed in range(episodes):
        theirs: Any = remote.reset(seed=seed)
        ours: Any = local.reset(seed=seed)
        yield f"the reset with seed {seed}", _first(("observation", "info"), ours, theirs)
        for step in range(1, steps + 1):
            action = actions.sample()
            theirs, ours = remote.step(action), local.step(action)
            yield f"step {step} after seed {seed}", _first(_STEP, ours, theirs)
            if ours[2] or ours[3]:
                break


def _first(paths: Any, local: Any, remote: Any) -> str | None:
    found = (_difference(*each) for each in zip(paths, local, remote, strict=True))
    return next(filter(None, found), None)


def _difference(path: str, local: Any, remote: Any) -> str | None:
    if type(local).__name__ != type(remote).__name__:
        return f"{path} has the type {type(local).__name__} here and {type(remote).__name__} on the farm"
    if isinstance(local, dict):
        if list(local) != list(remote):
            return f"{path} has the keys {list(local)} here and {list(remote)} on the farm"
        return _first([f"{path}[{key!r}]" for key in local], local.values(), remote.values())
    if isinstance(local, list | tuple) and len(local) == len(remote):
        return _first([f"{path}[{index}]" for index in range(len(local))], local, remote)
    if (
        local == remote
        if isinstance(local, set | frozenset)
        else travels(local) and dumps(local) == dumps(remote)
    ):
        return None
    if isinstance(local, np.ndarray):
        if (local.dtype, local.shape) != (remote.dtype, remote.shape):
            return f"{path} is {local.dtype}{local.shape} here and {remote.dtype}{remote.shape} on the farm"
        for index in np.ndindex(local.shape):
            if found := _difference(f"{path}{list(index)}", local[index], remote[index]):
                return found
    return f"{path} is {local!r} here and {remote!r} on the farm"
