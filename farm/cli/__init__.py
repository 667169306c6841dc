"""The `farm` command."""

from __future__ import annotations

import importlib

import click

# Each command's module, which loads only when the command is asked for.
_HOMES = {
    "serve": "serve",
    "check": "check",
    "bench": "bench",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        command: click.Command = getattr(importlib.import_module(f"farm.cli.{_HOMES[cmd_name]}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="envfarm")
def main() -> None:
    """Serve Gymnasium envs on one box and use them from another."""
