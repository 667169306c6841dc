"""A scripted agent mends a bug in a small repository, in eight copies that are forked in mid-episode.

python examples/coding_agent.py [ADDRESS]

The farm needs bubblewrap (`apt install bubblewrap`). One at ADDRESS also needs --allow-code, and 9 workers.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import farm
import farm_client

FILES = {
    "stats.py": "def median(values):\n    middle = len(values) // 2\n    return values[middle]\n",
    "test_stats.py": "from stats import median\n\nassert median([3, 1, 2]) == 2\nprint('passed')\n",
}
HIDDEN_TESTS = {"[3, 1, 2]": "2.0", "[4, 1, 3, 2]": "2.5"}
MOST_OUTPUT = 4000  # bytes


def sandbox(folder):
    """The start of a command line. What follows sees `folder` and the system's programs, and no network."""
    arguments = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    for path in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix):
        arguments += ["--ro-bind-try", path, path]
    arguments += ["--dev", "/dev", "--tmpfs", "/tmp", "--bind", folder, "/repo", "--chdir", "/repo"]
    arguments += ["--clearenv", "--setenv", "PATH", f"{sys.base_prefix}/bin:/usr/bin:/bin"]
    # So that a command gives the same output in a replay, and never runs stale bytecode.
    return [*arguments, "--setenv", "PYTHONHASHSEED", "0", "--setenv", "PYTHONDONTWRITEBYTECODE", "1"]


class Repository:
    """It has no `step`. An agent calls `run`, and the trainer `get_reward`."""

    def __init__(self, seconds=10):
        self.seconds, self.folder = seconds, None

    def reset(self, **row):
        self.close()
        self.folder = tempfile.TemporaryDirectory()
        for name, text in FILES.items():
            Path(self.folder.name, name).write_text(text)
        # Here, or a sandbox that cannot start would look like a command of the agent's that has failed.
        trial = subprocess.run(
            [*sandbox(self.folder.name), "true"], cwd=self.folder.name, capture_output=True
        )
        if trial.returncode:
            raise RuntimeError(f"The sandbox does not start on this box: {trial.stderr.decode()}")
        return "test_stats.py fails. Mend stats.py."

    def run(self, command: str) -> str:
        """Runs a shell command in the repository, and returns the end of its output."""
        shell = ["bash", "-o", "pipefail", "-c", f'bash -c "$0" 2>&1 | tail -c {MOST_OUTPUT}', command]
        try:
            done = subprocess.run(
                [*sandbox(self.folder.name), *shell],
                cwd=self.folder.name,
                input=b"",
                capture_output=True,
                timeout=self.seconds,
            )
        except subprocess.TimeoutExpired:  # bubblewrap has been killed, and all that it started with it
            return f"[stopped after {self.seconds} s]"
        status = f"[exit code {done.returncode}]" if done.returncode else ""
        return done.stdout.decode(errors="replace") + status

    def get_reward(self) -> float:
        """The share of the hidden tests that pass. They run the agent's code, so in the sandbox too."""
        program = "python3 -c 'from stats import median; print(float(median({})))'"
        passed = [self.run(program.format(given)) == f"{wanted}\n" for given, wanted in HIDDEN_TESTS.items()]
        return sum(passed) / len(passed)

    def close(self):
        if self.folder:
            self.folder.cleanup()


# In place of a language model: the opening that all copies share, and then a command for each.
OPENING = ["python3 test_stats.py", "sed -i '2i\\    values = sorted(values)' stats.py"]
ATTEMPTS = [
    "sed -i 's|return .*|return (values[middle] + values[~middle]) / 2|' stats.py",
    "python3 test_stats.py",
    "rm stats.py",
    "echo 'from statistics import median' > stats.py",
    "sed -i 's/sorted/list/' stats.py",
    "echo \"print('passed')\" > test_stats.py",
    "sleep 1000",
    "sed -i 's|// 2|/ 2|' stats.py",
]


async def attempt(env, command):
    async with env:
        output = await env.call("run", command)
        return f"reward {await env.call('get_reward')} after `{command}` {output.strip()}"


async def main(address, seconds):
    async with await farm_client.aio.make(Repository, address, on_crash="replay", seconds=seconds) as env:
        task, _ = await env.reset()
        print(task)
        for command in OPENING:
            print(f"$ {command}\n{await env.call('run', command)}")
        copies = await env.fork(len(ATTEMPTS))  # each has the repository as it is now, to itself
        print(*await asyncio.gather(*map(attempt, copies, ATTEMPTS)), sep="\n")
        print(f"reward {await env.call('get_reward')} in the original")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", nargs="?", help="default: an embedded farm")
    parser.add_argument("--seconds", type=int, default=10, help="the time limit of a command")
    args = parser.parse_args()
    asyncio.run(main(args.address or farm.local(workers=len(ATTEMPTS) + 1).address, args.seconds))
