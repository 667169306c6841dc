"""Simulators in Pythons of their own, against every core stepping them bare in that Python."""

import contextlib
import runpy
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import farm
import farm_client
from benchmarks import contestants
from benchmarks.contestants import CORES
from benchmarks.harness import Bench, Runner
from benchmarks.served import bare_runtime

BARE = "every core stepping it bare in its own Python"
VENVS = Path(__file__).parents[2] / "tests/support/venvs.py"


def run(bench: Bench) -> None:
    venvs = runpy.run_path(str(VENVS))
    safety, robosuite = venvs["SAFETY"].words(), venvs["ROBOSUITE"].words()
    seconds = 5 * bench.seconds  # a step of robosuite's takes 10 ms
    with farm.local(workers=16, runtimes={"safety": safety, "robo": robosuite}) as local:
        make = partial(farm_client.make_vec, address=local.address)
        ours = partial(make, f"safety_gymnasium:{bare_runtime.SAFETY}@safety", 8, batch_size=4)
        # Its resets are slow, and all come after 1,000 steps. So each round must hold a whole episode.
        ways = {"farm": contestants.first_ready(ours), BARE: bare(safety, "safety", 8)}
        rates = Bench(min(bench.rounds, 3), bench.seconds).race(ways, 12 * seconds)
        bench.ratio("safety-gymnasium x8, first-ready 4", rates, "farm", BARE, 0.7)

        ours = partial(make, "robosuite:make@robo", 4, env_kwargs=bare_runtime.LIFT)
        rates = bench.race(
            {"farm": contestants.lockstep(ours), BARE: bare(robosuite, "robosuite", 4)}, seconds
        )
        bench.ratio("robosuite's Lift x4 with no camera, in lockstep", rates, "farm", BARE, 0.85)


@contextlib.contextmanager
def bare(python: list[str], name: str, count: int) -> Iterator[Runner]:
    cores = min(CORES, count)
    command = [*python, bare_runtime.__file__, name, str(count // cores)]
    with contextlib.ExitStack() as stack:
        start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        processes = [stack.enter_context(start()) for _ in range(cores)]

        def run(seconds: float) -> float:
            for process in processes:
                print(seconds, file=process.stdin, flush=True)
            lines = (next(line for line in one.stdout if line.startswith("rate ")) for one in processes)
            return sum(float(line.split()[1]) for line in lines)

        yield run
