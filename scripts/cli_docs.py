"""Writes docs/reference/cli.md from the commands themselves."""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from farm.cli import main

PAGE = Path(__file__).parents[1] / "docs/reference/cli.md"


def commands(context: click.Context | None = None) -> Iterator[click.Context]:
    """`farm` and all below it."""
    context = context or click.Context(main, info_name="farm")
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            yield from commands(click.Context(group.get_command(context, name), context, name))


def page() -> str:
    root, *rest = commands()
    summaries = {one.command_path: one.command.get_short_help_str(200) for one in rest}
    index = [f"| [`{path}`](#{path.replace(' ', '-')}) | {text} |" for path, text in summaries.items()]
    blocks = ["# Commands", "<!-- Written by scripts/cli_docs.py. Edit the commands' help, then run it. -->"]
    blocks += [*_help(root), "\n".join(["| Command | What it does |", "|---|---|", *index])]
    for context in rest:
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        blocks += [f"## {context.command_path}", f"`{usage}`", *_help(context), *_options(context)]
    return "\n\n".join(blocks) + "\n"


def _help(context: click.Context) -> Iterator[str]:
    for paragraph in inspect.cleandoc(context.command.help).split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for lines to keep as they are
            example = paragraph.removeprefix("\b\n").removeprefix("Example:\n")
            yield f"```sh\n{textwrap.dedent(example)}\n```"
        else:
            yield paragraph


def _options(context: click.Context) -> Iterator[str]:
    options = [one for one in context.command.params if isinstance(one, click.Option) and not one.hidden]
    columns = ["Option", "Default", "Meaning"] + ["Variable"] * any(option.envvar for option in options)
    rows = [columns, ["---"] * len(columns)]
    for option in options:
        default = option.show_default if isinstance(option.show_default, str) else option.default
        shown = str(default) if type(default) in (str, int, float) else ""
        variable = f"`{option.envvar}`" if option.envvar else ""
        row = [f"`{option.get_help_record(context)[0]}`", shown, option.help or "", variable]
        rows.append([cell.replace("|", "\\|") for cell in row[: len(columns)]])
    if options:
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
