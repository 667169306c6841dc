"""What is fuzzed. A target returns if its input was read or refused with a typed error, and else raises."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from gymnasium.spaces import Box, Discrete, Space

from farm.daemon.rpc import gate
from farm.worker.envs.kinds import guests
from farm.worker.guest import wire
from farm.worker.serving import requests
from farm_client.evaluation import log, results
from farm_client.farms import address
from farm_client.protocol import errors, limits, pyro, values
from farm_client.protocol.errors import FarmError
from farm_client.protocol.frames import FrameReader
from farm_client.protocol.messages import Build, Description, Grant, Hello, Offer, Recipe, parse
from farm_client.protocol.replies import Flat, decode_action, decode_reply
from farm_client.protocol.spaces import custom_spaces
from farm_client.protocol.transitions import Joiner
from farm_client.vector.rollouts import PendingRollout
from farm_client.vector.shard import Shard
from fuzzing import seeds, trees

_CARTPOLE = SimpleNamespace(observation_space=Box(-1, 1, (4,)), action_space=Discrete(2))


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    """A parser that hit the memory cap has failed, whatever it then raises."""
    try:
        yield
    except FarmError as error:
        cause: BaseException | None = error
        while cause := cause.__context__:
            if isinstance(cause, MemoryError):
                raise


def frame(data: bytes) -> None:
    whole = _frames(data, len(data))
    assert whole == _frames(data, 7), "the result depends on how the bytes were cut"
    for _, _, tree, blob in whole:
        with typed_errors():
            values.decode(values.Message(tree, blob))


def _frames(data: bytes, piece: int) -> list[tuple[int, int, bytes, bytes]]:
    reader, source, found = FrameReader(), io.BytesIO(data), []
    with typed_errors():
        while source.tell() < len(data):
            if reader.room:
                got = reader.filled(source.readinto(reader.room[:piece]))
            else:
                got = reader.feed(source.read(piece))
            while got:
                found.append((got.op, got.number, got.message.tree, bytes(got.message.blob)))
                got = reader.held and reader.feed(b"")
    return found


def value(data: bytes) -> None:
    with typed_errors():
        decode_action(trees.split(data))
        decoded = values.loads(data)
        for record in (Hello, Build, Recipe, Description):
            with typed_errors():
                parse(decoded, record)
        for request in (requests.ON_GROUP | requests.ON_WORKER).values():
            with typed_errors():
                request.read(trees.split(data))


def space(data: bytes) -> None:
    with typed_errors():
        if isinstance(decoded := values.loads(data), Space):
            for custom in custom_spaces(decoded):
                assert repr(custom).isprintable()


def reply(data: bytes) -> None:
    with typed_errors():
        results, notes = decode_reply(trees.split(data))
        for list_infos in (False, True) if {*map(type, results)} == {Flat} else ():
            with contextlib.suppress(*errors.MALFORMED):  # which a vector reports as the farm's fault
                Joiner(seeds.NESTED).join(results * 2, 4, None, list_infos)
        for failure in notes.failures if notes else ():
            error = failure.to_error("Env")
            assert isinstance(error, FarmError) and str(error).replace("\n", "").isprintable()


def rollout(data: bytes) -> None:
    """As the client puts a worker's reply together."""
    with typed_errors():
        shard = Shard(SimpleNamespace(first=0, as_built=_CARTPOLE), 2)
        call = SimpleNamespace(results=values.loads(data), errors=())
        result = PendingRollout(SimpleNamespace(wait=len), {shard: call}, 2, 3).result()
        assert result.observations.shape == (3, 2, 4) and len(result.infos) == 3


def guest(data: bytes) -> None:
    """As a worker reads its guest: a whole message, and then the same bytes as a tree with a blob."""
    tree, _, blob = data.partition(b"\n")
    for message in (data, b"%b%d %d\n%b%b%b" % (wire.MARK, len(tree), len(blob), tree, blob, wire.MARK)):
        try:
            wire.read(io.BytesIO(message), len, guests.revive)
        except EOFError:
            pass
        except wire.Malformed as error:
            assert not isinstance(error.__cause__, MemoryError)


def envelope(data: bytes) -> None:
    """As the daemon reads a Pyro5 message, and as a client does."""
    with typed_errors():
        header, payload = pyro.unpack(data[: pyro.HEADER.size]), data[pyro.HEADER.size :]
        pyro.check(header, limits.CALL_BYTES)
        with contextlib.suppress(FarmError):  # Python's compiler calls a deep nest a MemoryError
            gate.vet(header, payload)
        result, refusal = pyro.read_reply(pyro.INVOKE, header, payload)
        assert refusal is None or str(errors.from_text(refusal, "farm")).isprintable()
        for record in (Grant, Offer):
            with typed_errors():
                parse(result, record)


def addresses(data: bytes) -> None:
    """A bad address is the caller's own mistake, so its error is a plain ValueError. No name is looked up."""
    with _plain_value_errors():
        for entry in address.entries(data.decode(errors="surrogateescape")):
            parsed = address.parse(entry)
            assert address.parse(parsed.url(with_token=True)) == parsed, "a URL does not read back"
    with _plain_value_errors(), tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        address.read_file(Path(file.name))


def evaluation_log(data: bytes) -> None:
    """What it reads must also make a table."""
    with _plain_value_errors():
        _, episodes, size = log.read(io.BytesIO(data))
        assert data[:size].count(b"\n") == data.count(b"\n") and data[:size][-1:] in (b"", b"\n")
        assert all(map(str.isprintable, str(results.of(episodes)).split("\n"))) or not episodes


@contextlib.contextmanager
def _plain_value_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError or not str(error).isprintable():
            raise


@dataclass(frozen=True)
class Target:
    run: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]
    is_tree: bool = False


TARGETS = {
    "frame": Target(frame, seeds.streams),
    "value": Target(value, lambda: [values.dumps(one) for one in seeds.VALUES], is_tree=True),
    "reply": Target(reply, lambda: [trees.join(*one) for one in seeds.replies()], is_tree=True),
    "rollout": Target(rollout, lambda: [values.dumps(one) for one in seeds.rollouts()], is_tree=True),
    "space": Target(space, lambda: [values.dumps(one) for one in seeds.SPACES], is_tree=True),
    "guest": Target(guest, seeds.guest_messages),
    "envelope": Target(envelope, seeds.pyro_messages),
    "log": Target(evaluation_log, lambda: seeds.LOGS),
    "address": Target(addresses, lambda: [one.encode() for one in seeds.ADDRESSES]),
}
