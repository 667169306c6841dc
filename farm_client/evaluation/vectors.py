"""An evaluation on the user's own vector env, which is put back as it was."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from farm_client.core import copying
from farm_client.core.journal import Saved
from farm_client.evaluation import playing, tasks
from farm_client.evaluation.choosing import ActionRequest, Chooser
from farm_client.evaluation.playing import Player, Routine
from farm_client.evaluation.progress import Job, Progress, logger
from farm_client.policy import Packed
from farm_client.protocol.errors import (
    CannotSnapshot,
    EnvCrashed,
    FarmError,
    FarmFull,
    FarmUnavailable,
    LimitExceeded,
    SnapshotLost,
)
from farm_client.protocol.messages import Recipe, parse
from farm_client.protocol.values import loads
from farm_client.snapshot import Snapshot
from farm_client.transport import procedures
from farm_client.vector import RemoteVectorEnv

_RESTART_SECONDS = 10.0  # how long the result waits for a daemon that is down


def tasks_of(envs: RemoteVectorEnv) -> tuple[list[str], dict[str, Any]]:
    """Each env's task, and each task's identity for a log. Envs that were made alike are one task."""
    if envs._shards[0].native:
        raise ValueError(
            "evaluate resets each env by itself, which a native vector cannot. Leave native off."
        )
    names: dict[bytes, str] = {}
    identities: dict[str, Any] = {}
    for shard in envs._shards:
        for index, data in enumerate(shard.lease.build.recipes, shard.span.start):
            if data not in names:
                recipe = parse(loads(data), Recipe)
                label = recipe.env or shard.lease.grant.env
                names[data] = name = f"{label} (env {index})" if label in identities else label
                arguments = recipe.kwargs, [(one.name, one.args, one.kwargs) for one in recipe.wrappers]
                identities[name] = {"env": label, "arguments": tasks.digest(arguments)}
    return [names[data] for shard in envs._shards for data in shard.lease.build.recipes], identities


def run(
    envs: RemoteVectorEnv, policy: Packed | Chooser, progress: Progress, jobs: Sequence[Job], batch_size: int
) -> None:
    """Job k goes to env k modulo their number, so that no env's share depends on its speed."""
    driver = envs._driver
    players = [Player(driver, lease, policy, progress) for lease in driver.leases]
    places = [(player, queue) for player in players for queue in player.queues]
    for job in jobs:
        player, queue = places[job.id % envs.num_envs]
        if not queue:
            progress.keep_versions(job.task, player.lease)
        queue.append(job)

    def choose(requests: list[ActionRequest]) -> None:
        if batch_size >= envs.num_envs:
            requests.sort(key=lambda request: request.env)
        for at in range(0, len(requests), batch_size):
            requests[0].policy.choose(requests[at : at + batch_size])

    envs._drop_pending()  # steps that nobody has collected are dropped, as by a reset
    playing.run(driver, [player.prepare(remember=True) for player in players])
    has_opengl = any(facts.has_opengl for player in players for facts in player.facts.values())
    with (None if has_opengl else _snapshot(envs)) or contextlib.nullcontext() as snapshot:
        parts = snapshot._parts if snapshot else [None] * len(players)
        try:
            enough = batch_size if batch_size < envs.num_envs else math.inf
            playing.run(driver, map(_play, players, parts), choose, enough)
            _put_back(envs, players, snapshot)
        except BaseException as error:
            for player in players:
                player.give_up(None)
            if not isinstance(error, FarmUnavailable):
                with contextlib.suppress(FarmError):
                    _put_back(envs, players, snapshot)
            raise


def _snapshot(envs: RemoteVectorEnv) -> Snapshot | None:
    """Only a fork. To restore a history would repeat the whole training, and might come out differently."""
    try:
        snapshot = envs.snapshot()
    except (CannotSnapshot, LimitExceeded):
        return None
    if not any(part.history for part in snapshot._parts):
        return snapshot
    snapshot.close()
    return None


def _play(player: Player, saved: Saved | None) -> Routine[None]:
    while True:
        try:
            return (yield from player.play())
        except EnvCrashed as error:
            if not player.lease.options.recovers:
                raise
            player.give_up(error)
        if saved:  # or the new envs would lack what training has taught their wrappers
            with contextlib.suppress(SnapshotLost, FarmFull):
                yield from player.restore(saved)
                yield from player.take_over()


def _put_back(envs: RemoteVectorEnv, players: list[Player], snapshot: Snapshot | None) -> None:
    try:
        playing.run(envs._driver, [player.tidy() for player in players])
    finally:
        if snapshot:
            _restore(envs, players, snapshot)


def _restore(envs: RemoteVectorEnv, players: list[Player], snapshot: Snapshot) -> None:
    """The result must not be lost for this. A daemon may be down or draining, or a snapshot outdated."""
    first = players[0].lease
    seconds = min(first.options.acquire_timeout, _RESTART_SECONDS)
    try:
        procedures.run(copying.check_all_there(first.fleet.listing, snapshot._parts, seconds))
        envs.restore(snapshot)
    except (SnapshotLost, FarmFull, FarmUnavailable) as error:
        logger.warning("The vector could not be restored after its evaluation, so reset it. %s", error)
    else:
        playing.run(envs._driver, [player.take_over() for player in players])
