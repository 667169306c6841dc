"""A farm and its peers on all the cores of the machine, each at the best of a few ordinary settings.

Each contestant first tries its settings, and races in 5 rounds with its fastest. Where torch finds a GPU, all
rows run again with a policy, which rollouts run on the workers' cores and all others on the GPU.
BENCH_DEVICE=cpu gives those rows without one. On two cores PufferLib's rows tell nothing: its workers and its
trainer all spin, so it gets one worker.
"""

import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium
import psutil
import torch

import farm
import farm_client
from benchmarks import contestants, light_env, many_cores_envs
from benchmarks import many_cores_contestants as ways
from benchmarks.contestants import CORES
from benchmarks.harness import Bench, Contestant

DEVICE = os.environ.get("BENCH_DEVICE") or ("cuda" if torch.cuda.is_available() else None)
MANY, FEW = 16, 4  # cores: the targets hold from the first, and below the second PufferLib has no room

LOCKSTEP, FIRST_READY, ROLLOUTS = "lockstep", "first-ready", "rollouts"
BARE, ASYNC = "every core stepping bare envs", "`AsyncVectorEnv`"
PUFFER, PUFFER_POOL = "PufferLib, lockstep", "PufferLib, first-ready"
ENVPOOL, ENVPOOL_ASYNC = "EnvPool, lockstep", "EnvPool, first-ready"
RIVALS = {
    LOCKSTEP: (ASYNC, PUFFER, ENVPOOL),
    FIRST_READY: (BARE, ASYNC, PUFFER_POOL, ENVPOOL_ASYNC),
    ROLLOUTS: (BARE,),
}

Settings = dict[str, Callable[[], Contestant]]  # by description


@dataclass(frozen=True)
class Work:
    name: str
    env: str | Callable[[], gymnasium.Env]
    per_core: int  # envs. It is even, since some settings have two workers a core
    rollout_steps: int
    envpool_id: str | None = None  # EnvPool runs only the envs that it ships
    share_of_bare: float | None = 0.85  # the target for first-ready stepping

    @property
    def make(self) -> Callable[[], gymnasium.Env]:
        return partial(gymnasium.make, self.env) if isinstance(self.env, str) else self.env


WORK = (
    Work("Humanoid", "Humanoid-v5", 16, 16, "Humanoid-v5"),
    Work("Pong at 84x84x4", many_cores_envs.pong, 8, 16, "Pong-v5"),
    Work("Two cameras", many_cores_envs.Cameras, 2, 8),
    Work("Light custom env", light_env.Light, 128, 64, share_of_bare=None),
)


def run(bench: Bench) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each process of a contestant takes a few
    torch.set_num_threads(1)
    for work in WORK:
        with work.make() as env:
            agents = [ways.NoPolicy(env), *([ways.WithPolicy(env, DEVICE)] if DEVICE else [])]
        with farm.local(workers=6 * CORES) as local:  # three vectors, of up to two workers a core
            for agent in agents:
                race(bench, work, agent, local.address)


def race(bench: Bench, work: Work, agent: ways.Agent, address: str) -> None:
    """One round for every three of the other suites', since there are so many contestants."""
    title = f"{work.name} on {CORES} cores, {agent.label}"
    # The peers come first, since they fork this process, and with it any stream that is open.
    entries = python_peers(work, agent) | envpool(work, agent) | on_farm(work, agent, address)
    best = {name: fastest(bench, f"{title}, {name}", settings) for name, settings in entries.items()}
    best[BARE] = contestants.bare_cores(work.env, CORES * work.per_core)
    rates = Bench(max(bench.rounds // 3, 1), bench.seconds).race(best)

    for mode, rivals in RIVALS.items():
        for rival in filter(rates.__contains__, rivals):
            target = None
            if CORES >= MANY and mode == FIRST_READY and isinstance(agent, ways.NoPolicy):
                target = {BARE: work.share_of_bare, ASYNC: 1, PUFFER_POOL: 1}.get(rival)
            label = f"{rival} (tells nothing here)" if CORES < FEW and "PufferLib" in rival else rival
            bench.ratio(f"{title}, {mode}", {mode: rates[mode], label: rates[rival]}, mode, label, target)


def fastest(bench: Bench, title: str, settings: Settings) -> Contestant:
    """Tries one at a time, so that a large machine need not hold the processes of all."""
    rates = dict.fromkeys(settings, 0.0)
    for description in settings if len(settings) > 1 else ():
        with settings[description]() as runner:
            rates[description] = max(runner(bench.seconds) for _ in range(2))
    best = max(rates, key=rates.__getitem__)
    print(f"  {title}: {best}", flush=True)
    return settings[best]()


def on_farm(work: Work, agent: ways.Agent, address: str) -> dict[str, Settings]:
    count = CORES * work.per_core

    def make(workers: int, batch: int | None = None) -> ways.Make:
        packing = {"envs_per_worker": count // workers, "batch_size": batch}
        return partial(farm_client.make_vec, work.env, count, address, acquire_timeout=600, **packing)

    return {
        LOCKSTEP: {f"{CORES} workers": partial(ways.lockstep, make(CORES), agent, count)},
        FIRST_READY: {
            f"{workers} workers, batches of {batch}": partial(
                ways.first_ready, make(workers, batch), agent, batch
            )
            for workers in (CORES, 2 * CORES)
            for batch in batches(workers, count // workers)
        },
        ROLLOUTS: {f"{CORES} workers": partial(ways.rollouts, make(CORES), agent, count, work.rollout_steps)},
    }


def python_peers(work: Work, agent: ways.Agent) -> dict[str, Settings]:
    peers: dict[str, Settings] = {ASYNC: {}, PUFFER: {}, PUFFER_POOL: {}}
    for count in (CORES, 4 * CORES):  # it has a process for each env
        make = partial(gymnasium.vector.AsyncVectorEnv, [work.make] * count, copy=False)
        peers[ASYNC][f"{count} envs"] = partial(ways.lockstep, make, agent, count)

    # PufferLib's workers and its trainer all spin, so each needs a core. It advises physical ones.
    physical = min(psutil.cpu_count(logical=False) or CORES, CORES)
    for cores in sorted({physical, CORES}):
        workers = max(cores - 1, 1)
        count = workers * work.per_core
        make = partial(ways.Puffer, work.make, count, num_workers=workers)
        peers[PUFFER][f"{workers} workers"] = partial(ways.lockstep, make, agent, count)
        for batch in batches(workers, work.per_core):
            pool = partial(make, batch_size=batch, zero_copy=False, sync_traj=False)
            description = f"{workers} workers, batches of {batch}"
            peers[PUFFER_POOL][description] = partial(ways.first_ready, pool, agent, batch)
        if even := workers // 2 * 2:  # by default a batch is a fixed block of workers, which saves a copy
            half = even // 2 * work.per_core
            pool = partial(ways.Puffer, work.make, 2 * half, num_workers=even, batch_size=half)
            peers[PUFFER_POOL][f"{even} workers, two blocks"] = partial(ways.first_ready, pool, agent, half)
    return peers


def envpool(work: Work, agent: ways.Agent) -> dict[str, Settings]:
    if not work.envpool_id:
        return {}
    import envpool

    count = CORES * work.per_core
    make = partial(envpool.make_gymnasium, work.envpool_id, num_envs=count, num_threads=CORES)
    return {
        ENVPOOL: {f"{CORES} threads": partial(ways.lockstep, make, agent, count)},
        ENVPOOL_ASYNC: {
            f"batches of {batch}": partial(ways.first_ready, partial(make, batch_size=batch), agent, batch)
            for batch in (count // 2, count // 4)
        },
    }


def batches(workers: int, envs_each: int) -> list[int]:
    """The envs of half of the workers, and of an eighth."""
    return sorted({max(workers // share, 1) * envs_each for share in (2, 8)})
