import re
import subprocess
import sys

import pytest

from harness import ROOT, clean_environment

pytestmark = pytest.mark.slow


def train(folder, *arguments):
    pytest.importorskip("matplotlib")
    command = [sys.executable, ROOT / "examples" / "actor_critic.py", *arguments]
    output = subprocess.check_output(command, cwd=folder, env=clean_environment(), text=True)
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    return float(re.search(r"mean return (\d+\.\d)", output)[1])


@pytest.mark.timeout(600)  # it usually takes an eighth of the steps that it may
def test_it_solves_cartpole_on_an_embedded_farm(tmp_path):
    assert train(tmp_path) >= 475


def test_it_runs_on_the_farm_that_it_is_given(tmp_path, serve):
    box = serve()
    assert train(tmp_path, "--steps", "2000", box.address) > 0
    assert "acquired" in box.log
