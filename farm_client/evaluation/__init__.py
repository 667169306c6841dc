"""`evaluate`: exactly one episode for each task and seed, however many envs share the work."""

from __future__ import annotations

import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from farm_client.core.options import positive
from farm_client.evaluation import tasks, vectors, videos
from farm_client.evaluation.choosing import Chooser
from farm_client.evaluation.pool import Pool
from farm_client.evaluation.progress import Progress, Settings, reported_success
from farm_client.evaluation.results import Episode, Evaluation
from farm_client.evaluation.tasks import Plan, Task
from farm_client.farms.address import Addresses
from farm_client.policy import Policy
from farm_client.protocol import limits
from farm_client.vector import RemoteVectorEnv

__all__ = ["Episode", "Evaluation", "Task", "evaluate"]

_MOST_EPISODES, _MOST_ENVS = 1 << 22, 4096


def evaluate(
    envs: Any,
    policy: Any,
    seeds: Iterable[int] = range(100),
    address: Addresses = None,
    num_envs: int | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    deterministic: bool = False,
    chunk: int | None = None,
    video_dir: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    *,
    success: Callable[[dict[Any, Any]], Any] | None = None,
    fresh: bool = True,
    token: str | None = None,
) -> Evaluation:
    """Plays exactly one episode for each task and seed, and returns an `Evaluation`.

    `envs` is a dict of tasks by name, each a `Task`, an id or a factory. `num_envs` envs at `address` work
    through them, and each episode gets a fresh env unless `fresh` is False. Or else `envs` is a vector env,
    whose env k plays every `num_envs`-th seed from the k-th on.

    A `Policy` runs on the farm, and with `deterministic` takes its distribution's mode. A function of the
    observations, or an object with `act(observations, episodes)`, runs here on batches of up to `batch_size`
    rows. With `chunk` it returns that many actions for each row. A dict gives each task its own policy.

    `max_steps` cuts episodes, and `success(info)` judges each step. Videos go to `video_dir`. With `log`, a
    second call plays only what the first has not finished. See docs/guide/evaluation.md.
    """
    given = {"num_envs": num_envs, "batch_size": batch_size, "max_steps": max_steps, "chunk": chunk}
    num_envs, batch_size, max_steps, chunk = (
        None if value is None else positive(name, value) for name, value in given.items()
    )
    limits.check("num_envs", num_envs or 0, _MOST_ENVS, "Evaluate with fewer.")
    if not (success is None or callable(success)):
        raise TypeError(f"success must be a function of a step's info, not a {type(success).__name__}.")
    if video_dir is not None:
        videos.encoder()
    folder = None if video_dir is None else Path(video_dir).absolute()
    vector = envs if isinstance(envs, RemoteVectorEnv) else None
    settings = Settings(max_steps, success or reported_success, folder, log, bool(fresh) and not vector)
    if vector:
        if (address, num_envs, token) != (None, None, None) or isinstance(policy, Mapping):
            raise ValueError(
                "address, token, num_envs and a dict of policies are for tasks, not a vector env."
            )
        each, described = vectors.tasks_of(vector)
        names, wanted = [*described], _checked(seeds, 1)
        episodes = [*zip(itertools.cycle(each), wanted)]
    else:
        by_name = tasks.named(envs)
        names, wanted = [*by_name], _checked(seeds, len(by_name))
        plans = {name: Plan(task, wanted, address, token) for name, task in by_name.items()}
        episodes = [*itertools.product(names, wanted)]
    policies, progress = _policies(policy, names, bool(deterministic), chunk), Progress(settings, episodes)

    def identity() -> dict[str, Any]:
        own = described.items() if vector else [(name, plan.identity()) for name, plan in plans.items()]
        return {
            "tasks": [{"name": name, **rest} for name, rest in own],
            "seeds": wanted,
            "vector": vector and vector.num_envs,
            "max_steps": max_steps,
            "deterministic": bool(deterministic),
            "chunk": chunk,
            "fresh": bool(fresh),
            "success": success and tasks.digest(success),
            "policy": [*map(_identity_of, policies.values())],
        }

    with progress.jobs(identity) as jobs:
        if not vector:
            Pool(plans, policies, progress).run(jobs, num_envs, batch_size)
        elif jobs:
            vectors.run(vector, policies[names[0]], progress, jobs, batch_size or vector.num_envs)
    for one in policies.values():
        if isinstance(one, Chooser):
            one.tell_of_ends(all_over=True)
    return progress.result()


def _checked(seeds: Any, tasks: int) -> list[int]:
    most = _MOST_EPISODES // tasks
    wanted = [*itertools.islice(seeds, most + 1)] if isinstance(seeds, Iterable) else [None]
    limits.check("The number of seeds, as far as they were read,", len(wanted), most, "Evaluate in parts.")
    if not all(isinstance(seed, numbers.Integral) and int(seed) >= 0 for seed in wanted):
        raise ValueError("seeds must list whole numbers from 0 up, as range(100) does.")
    return [*map(int, wanted)]  # type: ignore[arg-type]


def _policies(given: Any, names: list[str], deterministic: bool, chunk: int | None) -> dict[str, Any]:
    """For each task. A `Policy` is packed once, so that all episodes have one version of it."""
    each = {str(name): one for name, one in given.items()} if isinstance(given, Mapping) else None
    if each is not None and (missing := [name for name in names if name not in each]):
        raise ValueError(f"The dict of policies has none for the tasks {missing}.")
    each = {name: given if each is None else each[name] for name in names}
    distinct = {id(one): one for one in each.values()}
    if chunk and any(isinstance(one, Policy) for one in distinct.values()):
        raise ValueError("chunk is for a policy at the trainer. A Policy on the farm needs no round trips.")
    if deterministic and not all(isinstance(one, Policy) for one in distinct.values()):
        raise ValueError(
            "deterministic is for a Policy on the farm, whose distribution envfarm samples. A policy at the "
            "trainer returns the actions itself, so have it return its mode, and leave deterministic out."
        )
    ready = {
        key: one.pack(deterministic) if isinstance(one, Policy) else Chooser(one, chunk)
        for key, one in distinct.items()
    }
    return {name: ready[id(one)] for name, one in each.items()}


def _identity_of(policy: Any) -> str | None:
    """Of a model on the farm. Another policy has no identity that outlasts its process."""
    if not (model := getattr(policy, "model", None)):
        return None
    recipe, _ = policy
    choice = recipe.distribution, recipe.mask, recipe.epsilon, recipe.noise
    return tasks.digest((model.feed(), model.initial_state, None if model.check else model.digest, choice))
