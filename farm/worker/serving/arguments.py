"""The arguments of each request, as msgspec checks them. Items past the last field are ignored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from farm_client.protocol import columns
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.messages import Build, Seconds, Surroundings, Unfinished
from farm_client.protocol.policies import Digest
from farm_client.protocol.replies import decode_actions
from farm_client.protocol.rollouts import RolloutRequest
from farm_client.protocol.text import printable
from farm_client.protocol.values import Message, decode

T = TypeVar("T")
Indices = list[int] | None  # None means all of the worker's envs


class _Tuple(Struct, array_like=True, frozen=True):
    pass


class SetUp(_Tuple, frozen=True):
    code: Digest | None
    surroundings: Surroundings | None


class Prepare(_Tuple, frozen=True):
    env: str | None


class BuildEnvs(_Tuple, frozen=True):
    build: Build


class Describe(_Tuple, frozen=True):
    pass


class Reset(Struct, frozen=True):
    seed: Any  # the env judges it, and raises what it would raise locally
    options: Any


class ResetBatch(_Tuple, frozen=True):
    seeds: list[Any]
    options: Any  # one for all, or a list with one for each
    mask: Any


class StepBatch(_Tuple, frozen=True):
    actions: Any
    indices: Any  # an array, or None for all


class Attribute(_Tuple, frozen=True):
    name: str
    indices: Indices = None


class Call(_Tuple, frozen=True):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    indices: Indices = None


class Apply(_Tuple, frozen=True):
    code: bytes  # a pickle of the function and its arguments
    python: str
    each: list[bytes | None]  # for each of the worker's envs, perhaps a pickle of one more argument
    indices: Indices = None


class Set(_Tuple, frozen=True):
    name: str
    values: list[Any]  # one for each of the worker's envs, chosen or not
    force: Any  # any truth value, as in Gymnasium
    indices: Indices = None


class AskSpace(_Tuple, frozen=True):
    number: int
    method: Literal["sample", "contains"]
    args: tuple[Any, ...]


class Restore(_Tuple, frozen=True):
    checkpoints: dict[int, bytes]


class Replay(_Tuple, frozen=True):
    starts: dict[int, int]  # by index: the number of the first call after the env's checkpoint
    calls: list[tuple[int, int, bytes, bytes]]  # number, op, tree, blob


class Play(_Tuple, frozen=True):
    records: list[bytes]


class Lose(_Tuple, frozen=True):
    lost: dict[int, tuple[dict[str, Any], tuple[Any, bool] | None]]  # by index: what `Hosted.lose` takes
    cause: str
    used: bool  # the holder had reset or called them


class Continue(_Tuple, frozen=True):
    op: int  # of the call's first request
    rollout: RolloutRequest | None
    unfinished: Unfinished
    most_steps: int


class TakeSnapshot(_Tuple, frozen=True):
    keep: Seconds | None
    key: str  # random, and a secret


class KeepSnapshots(_Tuple, frozen=True):
    ids: list[str]


class Resume(_Tuple, frozen=True):
    describe: bool
    snapshot: bool  # take one at once, for a replay to start from


def reader(kind: type[T]) -> Callable[[Message], T]:
    return lambda message: _checked(decode(message), kind)


def read_step_batch(message: Message) -> Any:
    """The actions and the indices. The flat form, which is the usual one, has no other way to be read."""
    request = decode_actions(message)
    if message[0][:2] == columns.MARK:
        return request
    return msgspec.structs.astuple(_checked(request, StepBatch))


def _checked(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except Exception as error:  # msgspec takes an array or a range for a mapping, and lets its errors through
        raise ProtocolError(
            f"A request's arguments are malformed ({kind.__name__}): {printable(str(error))}. "
            "docs/internals/protocol.md has each request's form."
        ) from None
