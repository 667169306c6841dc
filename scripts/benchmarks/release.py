"""This checkout against the first release. Each runs its own client and farm, in processes of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Contestant, Runner

ROOT = Path(__file__).parents[2]
COMMIT = "d46ac58"
AT_LEAST, TARGETS = 0.9, {"HalfCheetah x16, lockstep": 1.0}


def one(name: str, address: str) -> Contestant:
    return contestants.single(partial(farm_client.make, contestants.NAMES[name], address))


def vector(name: str, count: int, address: str, **options: object) -> Contestant:
    stepping = contestants.first_ready if "batch_size" in options else contestants.lockstep
    return stepping(partial(farm_client.make_vec, contestants.NAMES[name], count, address, **options))


def for_sb3(name: str, address: str) -> Contestant:
    return contestants.vec_env(partial(farm_client.sb3.make_vec_env, contestants.NAMES[name], 16, address, 0))


WORK = {
    **{f"One {name}": partial(one, name) for name in ("CartPole", "HalfCheetah", "Pong")},
    **{
        f"{name} x{count}, lockstep": partial(vector, name, count)
        for name, count in (("CartPole", 64), ("HalfCheetah", 16), ("Pong", 16))
    },
    **{
        f"{name} x{count}, first-ready {count // 2}": partial(vector, name, count, batch_size=count // 2)
        for name, count in (("CartPole", 256), ("Humanoid", 32), ("Pong", 16))
    },
    "Native CartPole x8192, lockstep": partial(vector, "CartPole", 8192, native=True),
    "Native CartPole x8192, first-ready 4096": partial(
        vector, "CartPole", 8192, native=True, batch_size=4096
    ),
    "CartPole x10, a worker each": partial(vector, "CartPole", 10, envs_per_worker=1),
    **{f"{name} x16, SB3 `VecEnv`": partial(for_sb3, name) for name in ("CartPole", "HalfCheetah")},
    **{
        f'{name} x{count}, `on_crash="{mode}"`': partial(vector, name, count, on_crash=mode)
        for name, count, mode in (("CartPole", 64, "replay"), ("Pong", 16, "truncate"))
    },
}


@contextlib.contextmanager
def running_in(tree: Path, work: str) -> Iterator[Runner]:
    """Starts this module with `tree` first on its path, and has it run for as long as each line says."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(ROOT / "scripts")])}
    command = [sys.executable, "-m", __name__, work]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=environment, cwd=tree, **pipes) as process:
        assert Path(process.stdout.readline().strip()).is_relative_to(tree), "it runs another version"

        def run(seconds: float) -> float:
            print(seconds, file=process.stdin)
            return float(process.stdout.readline())

        yield run


def run(bench: Bench) -> None:
    sys.path.append(str(ROOT / "tests"))
    from compatibility import releases

    with tempfile.TemporaryDirectory() as folder:
        releases.unpack(COMMIT, folder)
        for work in WORK:
            trees = {"this checkout": ROOT, f"release {COMMIT}": Path(folder)}
            rates = bench.race({name: running_in(tree, work) for name, tree in trees.items()})
            bench.ratio(work, rates, *rates, TARGETS.get(work, AT_LEAST))


if __name__ == "__main__":
    with farm.local(workers=16) as local, WORK[sys.argv[1]](local.address) as runner:
        print(farm_client.__file__, flush=True)
        for line in sys.stdin:
            print(runner(float(line)), flush=True)
