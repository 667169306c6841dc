"""The `farm` command."""

from __future__ import annotations

import click

from farm.cli import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="envfarm")
def main() -> None:
    """Serve Gymnasium envs on one box and use them from another."""


main.add_command(serve.serve)
