"""Encodes a request's results with the notes that it left, in a flat form where one fits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from farm.worker.envs.hosted import digests_of
from farm.worker.envs.kinds.interface import Step
from farm.worker.serving import stacking
from farm.worker.serving.flat import encode_batch, encode_columns, encode_step, encode_steps
from farm.worker.serving.host import Host
from farm_client.protocol.errors import LimitExceeded, Untravelable
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.records import with_dicts
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.values import encode, with_arrays


def step(host: Host, result: Step) -> Outgoing:
    context = host.context
    if host.simulator.batched:
        *columns, info = result
        flat = not (info or context.track or context.notes) and encode_columns(columns)
        return flat or _stacked(host, [host.simulator.as_batch(result)])
    if context.notes:
        return encode_mended(host, [result], travelling_step)
    flat_step = encode_step(result, host.envs[0].digest) if context.track else encode_step(result)
    return flat_step or encode_mended(host, [result], travelling_step)


def steps(host: Host, results: list[Step]) -> Outgoing:
    return encode_mended(host, results, travelling_step)


def reset(host: Host, results: list[Step]) -> Outgoing:
    simulator = host.simulator
    if simulator.batched:
        fillers = [simulator.filler(one[0], one[4], truncated=False) for one in results]
        return _stacked(host, [*map(simulator.as_batch, fillers)])
    return steps(host, [(one[0], one[4]) for one in results])


def batch(host: Host, rows: stacking.Rows) -> Outgoing:
    context = host.context
    results, indices = rows
    if indices is None and context.notes is None and not context.reward_shape and (form := host.form):
        dtype, shape = form
        if flat := encode_steps(results, dtype, shape, digests_of(host.envs) if context.track else ()):
            return flat
    return _stacked(host, stacking.stack(host, rows))


def values(host: Host, results: list[Any]) -> Outgoing:
    return encode_mended(host, results, _travelling_value)


def failure(host: Host, error: Exception) -> Outgoing:
    host.fail(error)
    return values(host, [])


def travelling_step(host: Host, result: tuple[Any, ...]) -> tuple[Any, ...]:
    """For a reset, a step or a batch. Only its info may have stand-ins: the rest travels, or raises."""
    shown = with_arrays(result[:-1])
    encode(shown[0], "observation")
    encode(shown[1:], "reward or flag")
    return (*shown, host.context.travelling(result[-1]))


def _travelling_value(host: Host, result: Any) -> Any:
    value = with_dicts(result[-1])
    encode(value, "result")
    return (*result[:-1], value)


def _stacked(host: Host, batches: list[Any]) -> Outgoing:
    context = host.context
    if batches and context.notes is None:
        flat = encode_batch(batches[0], digests_of(host.envs) if context.track else ())
        if flat:
            return flat
    return encode_mended(host, batches, travelling_step)


def encode_mended(host: Host, results: list[Any], mend: Callable[[Host, Any], Any]) -> Outgoing:
    """If a result cannot travel, `mend` makes it fit or raises an error that names the part."""
    context = host.context
    if context.track:
        context.note().digests[:] = digests_of(host.envs)
    try:
        reply = encode_reply(results, context.notes)
    except (Untravelable, LimitExceeded):
        results = [mend(host, result) for result in results]  # this may leave notes
        reply = encode_reply(results, context.notes)
    context.clear_notes()
    return reply
