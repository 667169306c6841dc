"""Collecting steps with a policy in the loop, on a near and a distant farm, and a whole run of PPO."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import farm
import farm_client
from benchmarks import contestants
from benchmarks import policy_contestants as ways
from benchmarks.harness import Bench, Contestant, Runner
from benchmarks.policy_contestants import ENVS, STEPS, Agent
from benchmarks.round_trip import delayed, relay
from farm_client.policy import check_rollout

CHEETAH, CARTPOLE = contestants.NAMES["HalfCheetah"], contestants.NAMES["CartPole"]
ADDED_MS = (1, 5, 20)
PPO_STEPS = 8 * ENVS * STEPS

ROLLOUTS, TWO = "`rollout`", "two rollouts in flight"
BARE = "every core stepping bare envs, no policy"
ASYNC = "`AsyncVectorEnv`, torch policy"
ENVPOOL, ENVPOOL_ONNX = "EnvPool, torch policy", "EnvPool, the same ONNX model"
STEP, STEP_ONNX = "the farm's `step`, torch policy", "the farm's `step`, the same ONNX model"
NEAR = "the same on loopback"


def run(bench: Bench) -> None:
    agent = Agent(CHEETAH)
    with farm.local(workers=32) as local, relay(local.address) as (behind_relay, delay):
        near, far = (partial(farm_client.make_vec, CHEETAH, ENVS, to) for to in (local.address, behind_relay))
        collect_cheetahs(bench, agent, near, far, delay)
        check_policy(bench, agent, near)
        collect_cartpoles(bench, partial(farm_client.make_vec, CARTPOLE, ENVS, local.address))
        learn(bench, agent, near, far, delay)
    bench.figure("The first `Policy.from_torch` in a process", agent.export_seconds, "s")


def collect_cheetahs(bench: Bench, agent: Agent, near: ways.Make, far: ways.Make, delay: Any) -> None:
    """In one race, so that the plot's rates can be compared with each other."""
    cpu: dict[str, list[float]] = {ROLLOUTS: [], STEP: []}
    on_farm = {
        TWO: partial(ways.two_in_flight, agent=agent),
        ROLLOUTS: partial(ways.rollouts, agent=agent),
        STEP: partial(ways.stepping, act=agent.in_torch),
    }
    racers = {
        ASYNC: ways.stepping(partial(ways.async_vector, CHEETAH), agent.in_torch),
        ENVPOOL: ways.stepping(partial(ways.envpool_vector, CHEETAH), agent.in_torch),
        ENVPOOL_ONNX: ways.stepping(partial(ways.envpool_vector, CHEETAH), agent.in_onnx),
        BARE: contestants.bare_cores(CHEETAH, ENVS),
        ROLLOUTS: noting_cpu(on_farm[ROLLOUTS](near), cpu[ROLLOUTS]),
        TWO: on_farm[TWO](near),
        STEP: noting_cpu(on_farm[STEP](near), cpu[STEP]),
        STEP_ONNX: ways.stepping(near, agent.in_onnx),
    }
    with contextlib.ExitStack() as stack:
        for name, way in on_farm.items():
            runner = stack.enter_context(way(far))
            racers |= {f"{name} {ms}": delayed(runner, delay, ms) for ms in ADDED_MS}
        rates = bench.race(racers)

    work = f"HalfCheetah x{ENVS}"
    for rival, target in ((ASYNC, 5), (ENVPOOL, 1.2), (ENVPOOL_ONNX, None), (STEP_ONNX, None), (BARE, 0.8)):
        bench.ratio(f"{work}, {ROLLOUTS}", rates, ROLLOUTS, rival, target)
    bench.ratio(f"{work}, {STEP_ONNX}", rates, STEP_ONNX, STEP)
    bench.ratio(f"{work}, {STEP}", rates, STEP, ENVPOOL)
    for name, ms, target in ((ROLLOUTS, 1, 0.9), (ROLLOUTS, 20, None), (TWO, 20, 0.85), (STEP, 20, None)):
        pair = {"far": rates[f"{name} {ms}"], NEAR: rates[name]}
        bench.ratio(f"{work}, {name}, {ms} ms round trip", pair, "far", NEAR, target)
    raced = {name: own[-bench.rounds :] for name, own in cpu.items()}  # without the warm-up
    bench.cost(f"{work}, {ROLLOUTS}: the trainer's CPU for each env step", raced, ROLLOUTS, STEP, "µs", 0.2)

    medians = {name: statistics.median(own) for name, own in rates.items()}
    for name, label in ((TWO, TWO), (ROLLOUTS, "rollout"), (STEP, "step, torch policy")):
        away = {ms: medians[f"{name} {ms}"] for ms in ADDED_MS}
        bench.curves[f"farm: {label}"] = {0: medians[name]} | away
    for name, label in ((BARE, "bare envs, no policy"), (ENVPOOL, ENVPOOL), (ASYNC, ASYNC.replace("`", ""))):
        bench.curves[f"local: {label}"] = {0: medians[name]}


@contextlib.contextmanager
def noting_cpu(contestant: Contestant, microseconds: list[float]) -> Iterator[Runner]:
    """Adds this process's CPU time for each step to the list, at each run."""
    with contestant as runner:

        def run(seconds: float) -> float:
            cpu, start = time.process_time(), time.perf_counter()
            rate = runner(seconds)
            microseconds.append(1e6 * (time.process_time() - cpu) / (rate * (time.perf_counter() - start)))
            return rate

        yield run


def check_policy(bench: Bench, agent: Agent, make: ways.Make) -> None:
    """A race would lose so small a share in its noise. So the check is timed again after each rollout."""
    whole = "the whole rollout"
    costs: dict[str, list[float]] = {"check": [], whole: []}
    with make() as envs:
        envs.reset(seed=0)
        for _ in range(5 * bench.rounds):
            start = time.perf_counter()
            rollout = envs.rollout(agent.updated(), STEPS)
            middle = time.perf_counter()
            check_rollout([agent.updated().pack()] * ENVS, rollout)  # packing counts against us too
            costs[whole].append(1e3 * (middle - start))
            costs["check"].append(1e3 * (time.perf_counter() - middle))
    work = f"HalfCheetah x{ENVS}, {ROLLOUTS}: checking the policy against its module"
    bench.cost(work, costs, "check", whole, "ms", 0.05)


def collect_cartpoles(bench: Bench, make: ways.Make) -> None:
    agent, envpool = Agent(CARTPOLE), partial(ways.envpool_vector, CARTPOLE)
    rates = bench.race({
        ROLLOUTS: ways.rollouts(make, agent),
        ENVPOOL: ways.stepping(envpool, agent.in_torch),
        ENVPOOL_ONNX: ways.stepping(envpool, agent.in_onnx),
    })  # fmt: skip
    bench.ratio(f"CartPole x{ENVS}, {ROLLOUTS}", rates, ROLLOUTS, ENVPOOL, 1.2)
    bench.ratio(f"CartPole x{ENVS}, {ROLLOUTS}", rates, ROLLOUTS, ENVPOOL_ONNX)


def learn(bench: Bench, agent: Agent, near: ways.Make, far: ways.Make, delay: Any) -> None:
    """One round for every five of the others', since each is a whole run."""
    learning = partial(ways.learning, agent=agent, steps=PPO_STEPS)
    theirs = "the same PPO on `AsyncVectorEnv`"
    with learning(far, on_farm=True) as runner:
        rates = Bench(max(bench.rounds // 5, 1), bench.seconds).race({
            theirs: learning(partial(ways.async_vector, CHEETAH), on_farm=False),
            "loopback": learning(near, on_farm=True),
            "20 ms round trip": delayed(runner, delay, 20),
        })  # fmt: skip
    for where in ("loopback", "20 ms round trip"):
        work = f"PPO for {PPO_STEPS:,} steps of HalfCheetah, {where}"
        bench.ratio(work, rates, where, theirs, steps=PPO_STEPS)
