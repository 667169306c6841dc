"""The `farm` command. Learners run some of it on Windows, so only `serve` may load what is Unix-only."""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import Any

import click

# Each command's module, which loads only when the command is asked for.
_HOMES = {
    "serve": "serve",
    "status": "status",
    "ping": "control",
    "logs": "control",
    "check": "check",
    "bench": "bench",
    "release": "control",
    "renew": "control",
    "drain": "control",
    "stop": "control",
    "token": "token",
    "ray": "ray",
}


class _Mistake(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def _one_line() -> Iterator[None]:
    """Click would put a usage block above the line that matters."""
    try:
        yield
    except click.UsageError as error:
        if type(error).__name__ == "NoArgsIsHelpError":  # since click 8.2, a bare group's help
            raise
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise _Mistake(" ".join(error.format_message().split()) + hint) from None


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        command: click.Command = getattr(importlib.import_module(f"farm.cli.{_HOMES[cmd_name]}"), cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line():
            return super().invoke(ctx)


@click.group("farm", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="envfarm")
def main() -> None:
    """Serve Gymnasium envs on one box and use them from another.

    An ADDRESS is the URL that `farm serve` printed, or host, host:port or [IPv6]:port. For a fleet,
    give several with commas between them, or @FILE for a file with one address a line. The token comes
    from the URL, from FARM_TOKEN, or, for a farm on this machine, from the default state directory.

    Every command exits with 0 on success, 1 on failure and 2 for a usage error.

    \b
    Example:
      farm serve --port 20099
      farm status farm://TOKEN@box:20099
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe cannot encode every env's name
        sys.stdout.reconfigure(errors="backslashreplace")
