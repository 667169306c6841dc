"""`farm bench`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import click
import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

import farm_client
from farm.cli import trial_farm
from farm_client import FarmError, FarmFull, Policy, RemoteEnv, RemoteVectorEnv
from farm_client.protocol import batches, values
from farm_client.protocol.text import printable

_ROW = "{:<52}{:>12}{:>10}{:>10}{:>10}{:>12}"
_SKIPPED_ROW = "{:<52}{:>12}"
_DRAWN = 101  # random actions are drawn ahead and played in a cycle, so that drawing them is not timed
_NAME = "random actions"
_ROLLOUT_STEPS, _ROLLOUT_SECONDS, _ROLLOUT_BYTES = 128, 5.0, 32 << 20  # a rollout stays within all three

Stepper = tuple[Callable[[], object], int]  # one call, and how many env steps it makes


@dataclass(frozen=True)
class _Result:
    rate: float
    milliseconds: Any  # the 50th, 90th and 99th percentile of a call
    bytes_per_step: float | None
    observations: gymnasium.Space[Any]  # of one env


@click.command()
@click.argument("env")
@click.argument("address", required=False)
@trial_farm.import_option
@trial_farm.runtime_option
@click.option(
    "--envs", default=16, type=click.IntRange(min=2), metavar="N", show_default=True, help="Envs in a vector."
)
@click.option(
    "--seconds",
    default=1.0,
    type=click.FloatRange(0.01, 3600),
    metavar="SECONDS",
    show_default=True,
    help="The time to measure each row.",
)
def bench(
    env: str,
    address: str | None,
    imports: tuple[str, ...],
    runtimes: tuple[str, ...],
    envs: int,
    seconds: float,
) -> None:
    """Measure an env here and on a farm, and name the best settings.

    It tries steps in lockstep and first-ready, the env's own vector implementation, and rollouts.
    All play random actions, so the time that your policy takes is not in the figures.

    Without ADDRESS it starts an embedded farm. Exits with 0 once measured, 1 if the env cannot be
    played, and 2 for a usage error.

    \b
    Example:
      farm bench ALE/Pong-v5 farm://TOKEN@box:20099 --envs 32
    """
    with trial_farm.farm_and_twin(env, address, imports, runtimes) as (address, make_local):
        one = _measure(functools.partial(farm_client.make, env, address), seconds)
        click.echo(_ROW.format("", "steps/s", "p50 ms", "p90 ms", "p99 ms", "bytes/step"))
        if make_local:
            _show("local, one env", _measure(make_local, seconds))
            vector = functools.partial(gymnasium.vector.SyncVectorEnv, [make_local] * envs)
            _show(f"local, SyncVectorEnv of {envs}", _measure(vector, seconds))
        _show("farm, one env", one)
        plain: dict[str, _Result] = {}
        native: dict[str, _Result] = {}
        lockstep: dict[str, Callable[[], Any]] = {}
        for settings in _candidates(envs):
            text = ", ".join(f"{name}={value!r}" for name, value in {"num_envs": envs, **settings}.items())
            make = functools.partial(farm_client.make_vec, env, envs, address, acquire_timeout=0, **settings)
            try:
                result = _measure(make, seconds)
            except FarmError as error:
                why = "no room" if isinstance(error, FarmFull) else "not for this env"
                click.echo(_SKIPPED_ROW.format(f"farm, {text}", why))
                continue
            _show(f"farm, {text}", result)
            (native if "native" in settings else plain)[text] = result
            if not settings.keys() & {"native", "batch_size"}:
                lockstep[text] = make
        rollouts = _try_rollouts(lockstep, plain, seconds)
    _name_best(env, plain, native, rollouts)


def _try_rollouts(
    makers: dict[str, Callable[[], Any]], stepped: dict[str, _Result], seconds: float
) -> dict[str, _Result]:
    results = {}
    for text, make in makers.items():
        try:
            results[text] = _measure(make, seconds, functools.partial(_rollouts, stepped=stepped[text]))
        except FarmFull:
            click.echo(_SKIPPED_ROW.format(f"rollout, {text}", "no room"))
        except (FarmError, ValueError) as error:  # no other setting would mend that
            click.echo(printable(f"Rollouts were not measured. {error}"))
            break
        else:
            _show(f"rollout, {text}", results[text])
    return results


def _name_best(
    env: str, plain: dict[str, _Result], native: dict[str, _Result], rollouts: dict[str, _Result]
) -> None:
    """Apart, since a rollout needs a `Policy`, and an env's own vector need not give the same results."""
    click.echo()
    if plain:
        best, result = _fastest(plain)
        click.echo(f"Best with exact results: make_vec({env!r}, {best})")
        packs = "envs_per_worker" in best
        if rollouts:
            best, rolled = _fastest(rollouts)
            click.echo(
                f"Best with the policy on the farm, at {rolled.rate / result.rate:.2f}x that speed: "
                f"make_vec({env!r}, {best}).rollout(policy, steps)"
            )
        if packs or "envs_per_worker" in best:
            click.echo("Pack envs into one worker only if they share no global state.")
    if native:
        best, own = _fastest(native)
        ratio = f", at {own.rate / result.rate:.2f}x that speed" if plain else ""
        click.echo(f"Best with the env's own vector implementation{ratio}: make_vec({env!r}, {best})")
        if plain and own.observations != result.observations:
            click.echo(printable(f"Its observations differ: {own.observations}, not {result.observations}."))


def _fastest(results: dict[str, _Result]) -> tuple[str, _Result]:
    return max(results.items(), key=lambda item: item[1].rate)


def _candidates(envs: int) -> Iterator[dict[str, Any]]:
    half = envs // 2
    yield from ({}, {"compress": False}, {"batch_size": half})
    for size in sorted({1, max(1, envs // 4), half}):
        yield {"envs_per_worker": size}
    yield {"envs_per_worker": max(1, envs // 4), "batch_size": half}
    for settings in ({}, {"compress": False}, {"batch_size": half}):
        yield {"native": True, **settings}


def _measure(
    make: Callable[[], Any], seconds: float, stepper: Callable[[Any], Stepper] | None = None
) -> _Result:
    with contextlib.closing(make()) as env:
        step, steps = (stepper or _stepper)(env)
        _time(step, seconds / 5)
        before = _traffic(env)
        durations = _time(step, seconds)
        sent = (_traffic(env) - before) / (len(durations) * steps)
        space = env.observation_space if isinstance(env, gymnasium.Env) else env.single_observation_space
    percentiles = np.percentile(durations, [50, 90, 99]) * 1e3
    return _Result(steps * len(durations) / sum(durations), percentiles, sent or None, space)


def _stepper(env: Any) -> Stepper:
    single = isinstance(env, gymnasium.Env)
    count = 1 if single else getattr(env, "batch_size", env.num_envs)
    space = env.action_space if single else batch_space(env.single_action_space, count)
    actions = itertools.cycle([space.sample() for _ in range(_DRAWN)])
    if not single and count < env.num_envs:
        env.async_reset(seed=0)
        return lambda: env.send(next(actions), env.recv()[4]["env_id"]), count
    env.reset(seed=0)
    if single:
        return lambda: any(env.step(next(actions))[2:4]) and env.reset(), count
    return lambda: env.step(next(actions)), count


def _rollouts(envs: RemoteVectorEnv, stepped: _Result) -> Stepper:
    """`stepped` is how the same vector did in lockstep."""
    observations, _ = envs.reset(seed=0)
    in_time = _ROLLOUT_SECONDS * stepped.rate / envs.num_envs
    steps = max(1, int(min(_ROLLOUT_STEPS, in_time, _ROLLOUT_BYTES / len(values.dumps(observations)))))
    for policy in random_policies(envs.single_action_space):
        try:
            envs.rollout(policy, 1)
        except (FarmError, ValueError) as error:
            refusal = error
        else:
            return functools.partial(envs.rollout, policy, steps), steps * envs.num_envs
    raise refusal


def _time(step: Callable[[], object], seconds: float) -> list[float]:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        step()
        marks.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def _traffic(env: object) -> int:
    return env.bytes_moved if isinstance(env, RemoteEnv | RemoteVectorEnv) else 0


def _show(label: str, result: _Result) -> None:
    size = "" if result.bytes_per_step is None else f"{result.bytes_per_step:,.0f}"
    click.echo(_ROW.format(label, f"{result.rate:,.0f}", *(f"{ms:.3f}" for ms in result.milliseconds), size))


def random_policies(space: Space[Any]) -> Iterator[Policy]:
    """One for a farm that allows code, and one for a farm with the onnx extra.

    The state of each is the number of the env's step in its episode, which picks the action.
    """
    drawn = batch_space(space, _DRAWN).sample()

    def play(observations: Any, step: Any) -> Any:
        return batches.take(space, drawn, step % _DRAWN), step + 1

    yield Policy(play, state=np.zeros((), np.int64), name=_NAME)
    if isinstance(drawn, np.ndarray):
        with contextlib.suppress(ImportError):
            yield Policy.from_onnx(_as_onnx(drawn), name=_NAME)


def _as_onnx(drawn: np.ndarray[Any, Any]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    constants = {"drawn": drawn, "count": np.array(_DRAWN, np.int64), "one": np.array(1, np.int64)}
    graph = helper.make_graph(
        [
            helper.make_node("Mod", ["state_in", "count"], ["row"]),
            helper.make_node("Gather", ["drawn", "row"], ["actions"]),
            helper.make_node("Add", ["state_in", "one"], ["state_out"]),
        ],
        _NAME,
        [helper.make_tensor_value_info("state_in", TensorProto.INT64, ["rows"])],
        [helper.make_empty_tensor_value_info(name) for name in ("actions", "state_out")],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())
