"""What `farm check` and `farm bench` share: a farm to try, and the same env in this process."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
import gymnasium

import farm
from farm.cli import serve
from farm.daemon.settings import CannotServe
from farm.worker.config import Config
from farm_client import FarmError, UnknownEnv
from farm_client.protocol.messages import Recipe
from farm_client.protocol.text import printable

MakeLocal = Callable[[], gymnasium.Env[Any, Any]]

import_option = click.option(
    "--import", "imports", multiple=True, metavar="MODULE", help="A module that registers ENV. Repeatable."
)
runtime_option = click.option(
    "--runtime",
    "runtimes",
    multiple=True,
    metavar="NAME=COMMAND",
    help="The Python here for an ENV that ends in @NAME, as in `farm serve`.",
)


@contextlib.contextmanager
def farm_and_twin(
    env: str,
    address: str | None,
    imports: tuple[str, ...],
    runtimes: tuple[str, ...],
    envs: dict[str, str | None] | None = None,
    kwargs: dict[str, Any] | None = None,
) -> Iterator[tuple[str, MakeLocal | None]]:
    """The farm's address, and how to make the env here: None if it is not installed here.

    `envs` is as the farm's `--env` flags.
    """
    try:  # here, so that the other commands run on Windows
        from farm.worker.envs import building
        from farm.worker.process.helpers import Fatal
    except ImportError as error:
        raise click.ClickException(
            f"This command does not run on Windows ({error}). Run it on the box."
        ) from None
    sys.path.append(os.getcwd())
    try:  # a runtime that only the farm has is not needed here
        here = serve.listed_runtimes(runtimes, imports if runtimes or not address else ())
    except CannotServe as error:
        raise click.UsageError(printable(str(error))) from None
    config = Config(allow_code=True, envs=envs or {}, runtimes=here)
    recipe, is_elsewhere = Recipe(env, kwargs=kwargs or {}), "@" in (config.envs.get(env) or env) and not here
    make_local: MakeLocal | None = None
    try:
        for module in imports:
            if "@" not in module:
                importlib.import_module(module)
        with contextlib.suppress(UnknownEnv, gymnasium.error.DependencyNotInstalled):
            if not is_elsewhere:
                building.build(config, recipe).close()
                make_local = lambda: building.build(config, recipe)  # noqa: E731
    except (Exception, Fatal) as error:
        raise click.ClickException(printable(f"{env} cannot be built here: {error!r}")) from None
    try:
        with contextlib.ExitStack() as stack:
            if address is None:
                address = stack.enter_context(farm.local(imports=imports, runtimes=runtimes)).address
            yield address, make_local
    except (FarmError, ValueError) as error:
        raise click.ClickException(str(error)) from None
