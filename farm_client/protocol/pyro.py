"""The envelope of a Pyro5 message, checked before anything reads its payload.

Pyro5 would inflate a compressed payload without bound and decode it with whichever serializer the
peer names, marshal included. Both ends therefore vet the header here first.
"""

import json
import struct
from typing import Any, NamedTuple

from farm_client.protocol import VERSION, limits
from farm_client.protocol.errors import NotAllowed, ProtocolError

HEADER = struct.Struct("!4sHBBHHII16sHH")
CONNECT, CONNECT_OK, CONNECT_FAIL, INVOKE, RESULT, PING = range(1, 7)
SERPENT, JSON, MSGPACK = 1, 3, 4
EXCEPTION, BATCH = 1, 8
NOT_PLAIN = "Only plain data is accepted: numbers, strings, lists and dicts."

GRANTING = ("lease", "connect", "expire", "replace")  # they lead to a stream, so the caller names its version

_VERSION, _MAGIC = 502, 0x4DC5
_CORRELATION_ID = 64


class Envelope(NamedTuple):
    kind: int
    serializer: int
    flags: int
    number: int
    annotations_size: int
    size: int  # annotations included


def pack(kind: int, payload: bytes, serializer: int = JSON, number: int = 0, flags: int = 0) -> bytes:
    header = HEADER.pack(b"PYRO", _VERSION, kind, serializer, flags, number, len(payload), 0, b"", 0, _MAGIC)
    return header + payload


def unpack(header: bytes) -> Envelope:
    if len(header) != HEADER.size:
        raise ProtocolError("The peer does not speak Pyro5.")
    tag, version, kind, serializer, flags, number, size, annotations, _, _, magic = HEADER.unpack(header)
    if (tag, version, magic) != (b"PYRO", _VERSION, _MAGIC):
        raise ProtocolError("The peer does not speak Pyro5.")
    return Envelope(kind, serializer, flags, number, annotations, size + annotations)


def check(envelope: Envelope, limit: int) -> None:
    limits.check("The size of a Pyro5 message in bytes", envelope.size, limit, "Use farm_client for bulk.")
    if envelope.serializer == SERPENT:
        limits.check("A serpent message's size in bytes", envelope.size, limits.SERPENT_BYTES, "Use json.")
    if envelope.flags & ~(EXCEPTION | BATCH | _CORRELATION_ID):
        raise NotAllowed("Compressed, oneway and blob messages are refused. Send plain Pyro5 calls.")
    if envelope.kind != PING and envelope.serializer not in (SERPENT, JSON, MSGPACK):
        raise NotAllowed("This serializer is refused. Use serpent, json or msgpack.")


def version_in(greeting: Any) -> object:
    """The farm's protocol, from its answer to a handshake. A farm of protocol 1 did not say."""
    said = greeting.get("handshake") if isinstance(greeting, dict) else None
    return said.get("protocol") if isinstance(said, dict) else 1


def mismatch(client: object = VERSION, farm: object = VERSION) -> str:
    return (
        f"The client speaks protocol {client!r:.20} and the farm {farm!r:.20}. "
        "Upgrade so that both have the same version of envfarm."
    )


def read_reply(asked: int, envelope: Envelope, payload: bytes) -> tuple[Any, str | None]:
    """For a client: the result of a message of the kind `asked`, or else the text of the farm's refusal."""
    try:
        reply = json.loads(payload[envelope.annotations_size :])
        if envelope.kind == CONNECT_FAIL:
            return None, str(reply)
        if envelope.kind == (CONNECT_OK if asked == CONNECT else RESULT):
            return (None, str(reply["args"][0])) if envelope.flags & EXCEPTION else (reply, None)
    except RecursionError:
        raise limits.far_too_deep() from None
    except (ValueError, LookupError, TypeError):
        pass
    raise ProtocolError("A Pyro5 reply is malformed.")
