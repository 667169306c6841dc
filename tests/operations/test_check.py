"""`farm check`: conversions, and its trials of a replay and a recycle."""

import gymnasium
import pytest
from click.testing import CliRunner

import farm_client
from farm.cli import main
from harness import play_alike, run_farm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*Opaque")]


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "daemon_sims")


def check(env, box):
    return CliRunner().invoke(main, ["check", env, box.address, "--import", "daemon_sims"])


def test_conversions_are_listed_and_replay_and_recycle_disturb_no_other_lease(box):
    with farm_client.make("CartPole-v1", box.address) as other:
        pid = box.pid_of(other)
        result = check("Converted-v0", box)
        play_alike(other, gymnasium.make("CartPole-v1"), 40)
        assert box.pid_of(other) == pid
    assert result.exit_code == 0, result.output
    for words in (
        "info['phase']: Phase arrives as int",
        "info['counts']: defaultdict arrives as dict",
        "info['thing']: object arrives as Opaque",
        "info['grid']: a strided or Fortran-ordered array",
        "30 steps in 3 episodes",
        "the same after a replay",
        "the same in a copy",
        "the same after a recycle",
    ):
        assert result.output.count(words) == 1, result.output
    assert not box.status()["crashes"]


def test_a_difference_behind_a_conversion_is_found(box):
    result = check("ConvertedAndWrong-v0", box)
    assert result.exit_code == 1 and "step 1 after seed 0: info['thing'][1] is" in result.output


def test_state_that_a_recycle_loses_is_reported(box):
    result = check("Walk-v0", box)
    assert result.exit_code == 1 and "the same after a replay" in result.output
    assert "differs after a recycle" in result.output


SIZED = """
import ctypes, gymnasium, os, sims
def sized(length):
    return sims.Walk(length, remember=False)
class Counting(sims.Walk):
    '''Keeps a count in a file, through native code.'''
    def __init__(self):
        super().__init__(remember=False)
        self.name = f"count{os.getpid()}".encode()
    def step(self, action):
        _, *rest = super().step(action)
        made = ctypes.CDLL(None).mkdir(self.name + b"-%d-%d" % (self.resets, self.time), 0o700)
        return self.observe() + made, *rest
"""


@pytest.mark.parametrize("names", [["C", "--env", "C=chk:sized"], ["C=chk:sized"]])
def test_a_listed_env_that_needs_arguments_can_be_checked(tmp_path, names):
    (tmp_path / "chk.py").write_text(SIZED)
    result = run_farm("check", *names, "--kwargs", '{"length": 7}', cwd=tmp_path)
    assert result.returncode == 0 and "21 steps in 3 episodes" in result.stdout, result.stderr


def test_a_copy_that_differs_is_reported(tmp_path):
    (tmp_path / "chk.py").write_text(SIZED)
    result = run_farm("check", "C=chk:Counting", cwd=tmp_path)
    assert result.returncode == 1 and "differs in a copy at step 6" in result.stderr
