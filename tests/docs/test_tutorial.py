"""The tutorial's program learns, prints what the page shows, and does not notice the daemon's death."""

import re
import subprocess
import sys

import pytest

from harness import ROOT, clean_environment

PAGE = (ROOT / "docs/guide/tutorial.md").read_text()


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.slow
def test_the_agent_learns_and_the_run_repeats_while_the_daemon_is_killed(serve, tmp_path):
    box = serve(*re.search(r"^farm serve (.*) 2>", PAGE, re.MULTILINE)[1].split())
    (tmp_path / "train.py").write_text(block("python"))
    command = [sys.executable, "train.py"]
    options = {"cwd": tmp_path, "env": clean_environment(FARM_ADDRESS=box.address), "text": True}

    first = subprocess.check_output(command, timeout=100, **options)
    assert re.fullmatch(re.escape(block("text")).replace(r"\.\.\.", ".*"), first, re.DOTALL), first
    assert float(first.split()[-1]) >= 475  # CartPole's own threshold

    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as trainer:
        before = "".join(trainer.stdout.readline() for _ in range(3))
        box.kill()
        assert any(box.state.glob("leases/*.json")), "the run had ended before the kill"
        second = before + trainer.stdout.read()
    assert (trainer.returncode, second) == (0, first)
    box.start()  # so that it takes the workers over, and they end with it
