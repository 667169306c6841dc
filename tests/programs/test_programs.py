"""A few random programs, and that the harness tells a broken envfarm from a sound one. CI runs more."""

import pytest

from harness import ROOT
from programs.campaign import Campaign
from programs.faults import FAULTS, LONG
from programs.operations import OPERATIONS
from programs.writing import read, series

SLOW = (
    "freeze",
    "outage",
    "restart_daemon",
    "drain",
    "kill_template",
    "'sb3'",
    "'pettingzoo'",
    "onnx",
    f"={LONG}",
)


def is_quick(program):
    return program.setting.farm == "recycling" and not any(text in str(program) for text in SLOW)


def test_random_programs_equal_their_twins():
    programs = list(series(0, 5, is_quick).values())
    with Campaign(lanes=1) as campaign:
        outcomes = dict(campaign.run(programs))
    for number, program in enumerate(programs):
        assert "failure" not in outcomes[number], f"{program}\n{outcomes[number]['text']}"
    assert sum(outcome["counts"]["transitions"] for outcome in outcomes.values()) > 100
    assert any(outcome["faults"] for outcome in outcomes.values())


def test_programs_use_every_word_and_can_be_rerun_from_their_text():
    programs = series(0, 200).values()
    assert all(read(str(program)) == program and program.makes_sense() for program in programs)
    assert {line.name for program in programs for line in program.lines} == {*OPERATIONS, *FAULTS}


BREAKAGES = {
    "Differs": ("RemoteEnv.restore = lambda *_: None", "restore()"),
    "Hangs": ("RemoteEnv.apply = lambda *_: __import__('threading').Event().wait()", "apply()"),
    "LeftBehind": ("Snapshot.close = lambda *_: None", "restore()"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BREAKAGES)
def test_a_broken_checkout_fails_with_the_shortest_program(kind, tmp_path):
    breakage, culprit = BREAKAGES[kind]
    for name in ("farm", "farm_client", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    in_lanes = f"import sys\nif 'programs.lane' in sys.orig_argv: import farm_client; farm_client.{breakage}"
    (tmp_path / "sitecustomize.py").write_text(in_lanes)
    program = read(f"setting(); {culprit}; steps(count=3)")
    with Campaign(lanes=2, patience=8, checkout=tmp_path) as campaign:
        ((_, outcome),) = campaign.run([program])
        assert outcome.get("failure") == kind, outcome
        assert str(campaign.shrink(program, outcome, 100)[0]) == f"setting(); {culprit}"
