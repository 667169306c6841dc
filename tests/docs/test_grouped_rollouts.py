import random
import re
import subprocess
import sys

import pytest

from harness import ROOT, clean_environment


@pytest.mark.slow
def test_each_group_shares_its_secret_and_its_rollouts_differ(tmp_path):
    command = [sys.executable, ROOT / "examples/grouped_rollouts.py", "--problems", "3", "--at-once", "2"]
    done = subprocess.run(command, env=clean_environment(), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    groups = re.findall(r"problem (\d), from '\w+ 50' to \['correct: (\d+)'\]: advantages (.*)", done.stdout)
    secrets = {problem: random.Random(problem).randint(1, 100) for problem in range(3)}
    assert {int(problem): int(secret) for problem, secret, _ in groups} == {
        problem: secret for problem, secret in secrets.items() if secret != 50
    }
    for *_, text in groups:
        advantages = [float(word) for word in text.split()]
        assert len(advantages) == 8 and len(set(advantages)) > 1 and abs(sum(advantages)) < 0.005
