"""What it costs to watch an env for state outside its process."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import farm
import farm_client
from benchmarks.harness import Bench, Runner, timed

PACKED = 16


@contextlib.contextmanager
def stepped(env_id: str, kwargs: dict[str, Any], *preload: str) -> Iterator[Runner]:
    """Packed, so that the envs' own time is most of a step's."""
    with (
        farm.local(1, imports=["benchmarks.light_env"], preload=list(preload)) as local,
        farm_client.make_vec(env_id, PACKED, local.address, envs_per_worker=PACKED, **kwargs) as envs,
    ):
        envs.reset(seed=0)
        actions = envs.action_space.sample()
        yield timed(lambda: envs.step(actions), PACKED)


def run(bench: Bench) -> None:
    with tempfile.NamedTemporaryFile() as log:
        for work, env_id, kwargs in [
            ("A light custom env", "Light-v0", {}),
            ("One that reopens a log at each step", "LoggingLight-v0", {"log": log.name}),
        ]:
            rates = bench.race(
                {
                    "watched": stepped(env_id, kwargs),
                    "no watching": stepped(env_id, kwargs, "benchmarks.unwatched"),
                }
            )
            bench.ratio(f"{work}, x{PACKED} in one worker", rates, "watched", "no watching", at_least=0.95)
