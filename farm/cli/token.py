"""`farm token`. It works on the state directory, so it needs no daemon."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from farm.daemon import tokens
from farm.daemon.state_dir import StateDir
from farm_client.farms.address import default_state_dir
from farm_client.protocol import limits

_state_dir = click.option(
    "--state-dir",
    "state",
    type=Path,
    metavar="DIR",
    envvar="FARM_STATE_DIR",
    show_envvar=True,
    show_default="~/.local/state/envfarm",
    callback=lambda context, option, path: StateDir(path or default_state_dir()),
    help="The farm's state directory.",
)
_quota = click.option(
    "--max-workers",
    type=click.IntRange(1, limits.ENVS),
    metavar="N",
    help="Its quota: the most workers and snapshots that it may hold together.",
)


def _name(context: click.Context, argument: click.Parameter, text: str) -> str:
    if not tokens.NAME.fullmatch(text):  # not repeated, since it may be a token that was pasted by mistake
        raise click.BadParameter("Use up to 40 letters, digits, - and _, starting with a letter or a digit.")
    return text


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except tokens.TokenError as error:
        raise click.ClickException(str(error)) from None


@click.group()
def token() -> None:
    """Manage named tokens, to share a farm among teams.

    A named token reaches only its own leases, and cannot stop, drain or renew the farm. Run these commands
    on the farm's box, as the farm's user. A running farm needs no restart. Each exits with 0 on success, 1
    on failure and 2 for a usage error.

    \b
    Example:
      farm token add vision --max-workers 16
    """


@token.command()
@click.argument("name", callback=_name)
@_quota
@click.option("--allow-code", is_flag=True, help="Let it run its own code, if the farm allows that too.")
@_state_dir
def add(name: str, max_workers: int | None, allow_code: bool, state: StateDir) -> None:
    """Make a named token, and print it.

    Only its hash is stored, so it cannot be shown again. Exits with 0 if it was added, 1 if the name is
    taken or it could not be stored, and 2 for a usage error.

    \b
    Example:
      farm token add ci --max-workers 4 --allow-code
    """
    with _reporting():
        click.echo(tokens.add(state.path, name, max_workers, allow_code))
    if not state.wake_daemon():  # --state-dir may be mistyped
        click.echo(f"No farm runs in {state.path} now. The token will work once one does.", err=True)


@token.command("set")
@click.argument("name", callback=_name)
@_quota
@click.option("--no-quota", is_flag=True, help="Take its quota away.")
@_state_dir
def set_(name: str, max_workers: int | None, no_quota: bool, state: StateDir) -> None:
    """Change a named token's quota.

    The token and its leases stay. If it holds more than the new quota, it gets nothing more until it is
    back under. Exits with 0 if it was changed, 1 if there is no such token or the change could not be
    stored, and 2 for a usage error.

    \b
    Example:
      farm token set ci --max-workers 8
    """
    if (max_workers is not None) == no_quota:
        raise click.UsageError("Give either --max-workers or --no-quota.")
    with _reporting():
        tokens.set_quota(state.path, name, max_workers)
    state.wake_daemon()
    click.echo(f"{name} now has {f'a quota of {max_workers}' if max_workers else 'no quota'}.")


@token.command("list")
@_state_dir
def list_(state: StateDir) -> None:
    """List the named tokens, with their quotas.

    `farm status` shows what each one holds. Exits with 0 on success, 1 if they could not be read, and 2
    for a usage error.

    \b
    Example:
      farm token list
    """
    with _reporting():
        found = tokens.listed(state.path)
    rows = [(one.name, str(one.max_workers or "-"), "yes" if one.allow_code else "no") for one in found]
    if not rows:
        click.echo(f"There are no named tokens in {state.path}.", err=True)
        return
    width = max(len("NAME"), *(len(one.name) for one in found))
    for name, quota, code in [("NAME", "QUOTA", "CODE"), *rows]:
        click.echo(f"{name:{width}}  {quota:>5}  {code}")


@token.command()
@click.argument("name", callback=_name)
@_state_dir
def remove(name: str, state: StateDir) -> None:
    """Remove a named token, and end its leases and snapshots.

    If no daemon runs, they end when the next one starts. Exits with 0 if it was removed, 1 if there is no
    such token or the change could not be stored, and 2 for a usage error.

    \b
    Example:
      farm token remove ci
    """
    with _reporting():
        tokens.remove(state.path, name)
    if state.wake_daemon():
        click.echo(f"Removed {name}, which ends its leases.")
    else:
        click.echo(f"Removed {name}. No daemon runs now, so its leases end when the next one starts.")
