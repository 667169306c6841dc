"""The commands' help, and the two pages that must keep up with the code."""

import json
import re
import runpy
import shlex

import pytest
from click.testing import CliRunner

import farm_client
from farm.cli import main
from harness import ROOT

GENERATOR = runpy.run_path(str(ROOT / "scripts" / "cli_docs.py"))
COMMANDS = {context.command_path: context.command for context in GENERATOR["commands"]()}


def undocumented(names):
    words = re.findall(r"`([\w ]+)(?:\{\w+\})?`", (ROOT / "docs/reference/monitoring.md").read_text())
    assert names
    return set(names) - set(words)


def test_the_reference_is_what_the_commands_say():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page"](), "run scripts/cli_docs.py"


@pytest.mark.parametrize("path", COMMANDS)
def test_help_gives_the_exit_codes_and_an_example_that_parses(path):
    result = CliRunner().invoke(main, [*path.split()[1:], "--help"])
    assert result.exit_code == 0 and re.search(r"[Ee]xits\s+with\s+0", result.output)
    examples = re.findall(r"\bfarm [^&\n|)]*", result.output.partition("Example:")[2].partition("\n\n")[0])
    assert any(example.startswith(path) for example in examples)
    for example in examples:
        name = max((name for name in COMMANDS if example.startswith(name)), key=len)
        COMMANDS[name].make_context(name, shlex.split(example.removeprefix(name), comments=True))


def test_every_event_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "farm" / "daemon").rglob("*.py"))
    assert not undocumented(re.findall(r'(?:events\.(?:event|warning)|\.log|\._note)\(\s*"([^"]+)"', source))


@pytest.mark.slow
def test_every_field_and_metric_is_documented(serve):
    box = serve("--http", 0, "--import", "watched")
    with farm_client.make("Plain-v0", box.address) as env:
        with pytest.raises(farm_client.EnvCrashed):
            env.call("die", "")
        env.reset()
        (farm,) = json.loads(CliRunner().invoke(main, ["status", box.address, "--json"]).output)["farms"]
    assert not undocumented([*farm, *farm["workers"][0], *farm["crashes"][0]])

    assert not undocumented(re.findall(r"# TYPE (farm_\w+)", box.get("/metrics")[1].decode()))
