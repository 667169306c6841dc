"""Well-formed inputs of every kind, for the fuzzer to start from."""

import json
from collections import OrderedDict, deque, namedtuple

import msgspec
import numpy as np
import serpent
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from farm.worker.guest import simulator, wire
from farm.worker.serving.flat_replies import BatchWriter, with_digests
from farm_client.protocol import flat, pyro
from farm_client.protocol.errors import Failure
from farm_client.protocol.frames import FrameWriter
from farm_client.protocol.messages import (
    Build,
    Description,
    Hello,
    Notes,
    Op,
    Recipe,
    WrapperRecipe,
    fields,
)
from farm_client.protocol.policies import PolicyRecipe
from farm_client.protocol.records import Named
from farm_client.protocol.replies import encode_action, encode_reply
from farm_client.protocol.rollouts import Choices, Outcomes, Played, RolloutRequest
from farm_client.protocol.spaces import CustomSpace
from farm_client.protocol.values import Message, Opaque, encode

_BOX = spaces.Box(-1, np.inf, (2, 2))
_SNAPSHOT = "r" + "0" * 48
_DIGEST = "0" * 64
_GENERATORS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)

NESTED = spaces.Dict(a=spaces.Box(0, 1, (3,)), b=spaces.Tuple([spaces.Discrete(2)]))
SPACES = [
    _BOX,
    spaces.Box(0, 255, (), np.uint8),
    spaces.Discrete(3, start=-1, seed=0),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.MultiBinary((2, 3)),
    spaces.Text(5, charset="abc"),
    spaces.Dict(z=_BOX, a=spaces.MultiBinary(2)),
    spaces.Tuple([spaces.Discrete(2), spaces.Text(2, charset="a")]),
    spaces.OneOf([spaces.Discrete(2), _BOX]),
    spaces.Sequence(spaces.MultiBinary(2), stack=True, seed=0),
    spaces.Sequence(spaces.Sequence(spaces.Discrete(2))),
    spaces.Graph(_BOX, spaces.Discrete(2)),
    CustomSpace("Mission", (1,), "<f4", ["go"]),
]
VALUES = [
    (None, True, -1, 0.5, "text", "\ud800\n", b"bytes", 1 << 80, 1j, bytearray(b"ab"), range(3)),
    {"a": [1, {2: 3}], "b": OrderedDict(c={1, 2}, d=frozenset([3])), "e": deque([1], 2)},
    [np.float64(1), np.int64(2), np.float32(3), np.bool_(True), np.str_("a"), np.bytes_(b"b")],
    np.datetime64("2020-01-01"),
    Named(("Stop", "Move"), {"speed": 0}),
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.zeros((0, 3)),
    np.array(["ab", "c"]),
    np.array([None, "a"], object),
    np.zeros(2, [("a", "<f4", (2,)), ("b", [("c", "u1")])]),
    namedtuple("Point", "x y")(1, 2),
    spaces.GraphInstance(np.zeros(1), None, None),
    Opaque("Lock", "<lock>"),
    EnvSpec("A-v0", "a:B", kwargs={"c": 1}, additional_wrappers=(WrapperSpec("W", "a:W", {}),)),
    *(np.random.Generator(kind(0)) for kind in _GENERATORS),
    fields(Hello("0" * 40, "holder", False, 1.0, "auto")),
    fields(Recipe("A-v0", kwargs={"a": 1}, wrappers=[WrapperRecipe("a:W", (1,))])),
    fields(Build([b"recipe"])),
    fields(Build([b"recipe"], track=True, journal_bytes=1 << 20)),
    (7200.0,),  # SNAPSHOT
    (True, False),  # RESUME
    (_DIGEST, {"directory": "/", "path": ["a"], "environment": {"A": "b"}}),  # SET_UP
    (b"pickle", "3.12", [None, b"pickle"], [0]),  # APPLY
    ([b"record"],),  # PLAY
    fields(RolloutRequest(1, [3, 0], [0, 0], [PolicyRecipe("A", "onnx", _DIGEST, _DIGEST)], {_DIGEST: b"a"})),
    fields(Description(_BOX, spaces.Discrete(2), {}, None, {"id": "A-v0"}, [b"recipe"], True)),
]
ADDRESSES = [
    "box", "box:1", "[::1]:20099", "::ffff:127.0.0.1", "farm://a%40b@box.example:2/", "a, b c",
    f"farms://t@box?pin={'ab' * 32}&ca=ca.pem&cert=c&key=k", "box 4 # remark\nfarm://t@[::1]:3\n",
]  # fmt: skip


def replies() -> list[Message]:
    steps = [
        (np.zeros(4, np.float32), 1.0, False, False, {}),
        (np.zeros((2, 2), np.uint8), np.float32(1), np.True_, False, {"lives": 3, "x": np.float64(1)}),
        (OrderedDict(a=(np.ones(2), 1), b={0: [np.ones((2, 3)).T]}), 0, False, True, {"c": {"d": None}}),
    ]
    failures = [
        Failure("NotAllowed", "no"),
        Failure("EnvError", "bad", 0, "Mine", "builtins.UnicodeDecodeError", "Traceback\n  here"),
    ]
    notes = Notes(
        failures,
        ["mind"],
        [1, None],
        {0: b"a"},
        {1: (0, b"b")},
        snapshots={_SNAPSHOT: [0]},
        episodes={0: b"c"},
    )
    seen = {"a": np.ones((2, 3), np.float32, "F"), "b": (np.ones(2, int),)}
    batch = seen, None, np.ones(2), np.ones((2, 2), bool), [(None, {"a": np.ones(2)})]
    writer, info = BatchWriter(NESTED, 2), {"lives": 3, "won": np.True_, "more": {"at": np.ones(2)}}
    each = [({"a": np.ones(3), "b": (1,)}, 1.0, False, True, info)] * 2
    messages = [
        *map(flat.encode, steps),
        *(with_digests(flat.encode(step), [1 << 31]) for step in steps),
        encode_reply(steps),
        encode_reply([(_SNAPSHOT, [0, 1])]),
        encode_reply([], notes),
        writer.from_batch(batch),
        with_digests(writer.from_steps(each), [1, 2]),
        encode_reply([writer.from_steps(each)], notes),
        encode_reply([writer.from_batch((*batch[:4], [(None, {"text": ["a", "b"]})]))]),
        encode_action(np.ones(2)),
    ]
    return [Message(tree, b"".join(blob) if type(blob) is list else blob) for tree, blob in messages]


def rollouts() -> list[list[object]]:
    """Replies for two CartPoles and three steps: whole, with one env a step behind, and empty."""

    def played(indices: list[int], steps: int) -> list[object]:
        rows = len(indices) * steps
        seen, flags = np.ones((rows, 4), np.float32), np.zeros((2, rows), bool)
        tables = [(None, {"a": np.ones(rows)}), (np.array([1]), {"final_info": {"b": ["text"]}})]
        last = seen[:2], np.array([0, 1]), np.ones(2), flags[:, :2], []
        extras = {"log_prob": np.ones(rows, np.float32)}
        choices = Choices(indices, steps, seen, np.ones(rows, int), extras, "policy")
        return [fields(Played([choices], [Outcomes(indices, steps, np.ones(rows), flags, tables)])), last]

    return [played([0, 1], 3), played([1], 2), [fields(Played())]]


def streams() -> list[bytes]:
    """What a FrameWriter sends, plain and compressed."""
    messages = [encode(VALUES[0]), encode(np.zeros(5000, np.uint8)), encode(np.ones(4100, np.uint8))]
    compressing = FrameWriter(compress=True)
    return [
        b"".join(writer.write(Op.REPLY, 1, message) for message in chosen)
        for writer, chosen in [(FrameWriter(), messages[:1] * 2), (compressing, messages)]
    ]


def guest_messages() -> list[bytes]:
    """Whole ones after a banner, and their insides alone, which stay readable when their length changes."""
    messages = [wire.dumps(one, simulator.convert) for one in (*VALUES, *SPACES)]
    insides = []
    for lengths, _, rest in (one[len(wire.MARK) : -len(wire.MARK)].partition(b"\n") for one in messages):
        split = int(lengths.split()[0])
        insides.append(rest[:split] + b"\n" + rest[split:])
    return [b"A banner\n" + messages[0], *insides]


def pyro_messages() -> list[bytes]:
    hello = {"handshake": "token", "object": "farm"}
    call = ["farm", "step", ["id", [0.5, 1, None, float("nan")]], {"a": {"__class__": "x"}}]
    writers = {
        pyro.SERPENT: serpent.dumps,
        pyro.JSON: lambda data: json.dumps(data).encode(),
        pyro.MSGPACK: msgspec.msgpack.encode,
    }
    return [
        *(pyro.pack(pyro.CONNECT, write(hello), serializer) for serializer, write in writers.items()),
        *(pyro.pack(pyro.INVOKE, write(call), serializer) for serializer, write in writers.items()),
        pyro.pack(pyro.PING, b"ping"),
        pyro.pack(pyro.CONNECT_FAIL, b'"AuthError: no"'),
        pyro.pack(pyro.RESULT, b'{"args": ["FarmFull: wait"]}', flags=pyro.EXCEPTION),
        pyro.pack(pyro.RESULT, b'{"lease": "a", "env": "b", "worker": "c", "call_timeout": 1}'),
    ]


_EPISODE = {"id": 0, "task": "a", "seed": 4, "reward": 1.5, "length": 7, "success": True, "end": "terminated"}
_OTHERS = (
    {"reward": "nan", "end": "failed", "error": "why"},
    {"seed": 5, "info": {"a": [1]}, "video": "a.mp4"},
)
_HEADER = {"format": "envfarm evaluation", "version": 1, "settings": {"seeds": [4]}}
LOGS = [
    "".join(f"{json.dumps(line)}\n" for line in (_HEADER, own, *(own | other for other in _OTHERS))).encode()
    for own in (_EPISODE, _EPISODE | {"reward": [1.0, 2.0], "versions": {"mujoco": "3.3"}})
]
