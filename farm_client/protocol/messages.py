"""The vocabulary of a stream, and the records that the daemon hands to clients."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from gymnasium.envs.registration import parse_env_id
from gymnasium.spaces import Space
from msgspec import Struct

from farm_client.protocol.errors import Failure, ProtocolError
from farm_client.protocol.text import printable

T = TypeVar("T")
Autoreset = Literal["NextStep", "SameStep", "Disabled"]
# The envs for which a call goes on with CONTINUE: the steps that each has taken, and a checkpoint if it is
# suspended before a reset, to move to another worker.
Unfinished = dict[int, tuple[int, bytes | None]]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class Op:
    """What a frame asks for. Plain ints, since an enum is slow to compare and to pack."""

    HELLO = 1
    REPLY = 2
    GOODBYE = 3  # from the worker, unasked: the lease has ended, and why
    PREPARE = 4
    BUILD = 5
    DESCRIBE = 6
    CLOSE = 7
    RESET = 8
    STEP = 9
    STEP_MANY = 10
    RESET_BATCH = 11
    STEP_BATCH = 12
    CALL = 13
    GET = 14
    HAS = 15
    SET = 16
    SPACE = 17
    LOAD_CHECKPOINTS = 18
    REPLAY = 19
    LOSE = 20
    CONTINUE = 21
    WORKING = 22  # from the worker, before a reply: the call's deadline starts anew
    SNAPSHOT = 23
    RESUME = 24
    SET_UP = 25
    APPLY = 26
    ROLLOUT = 27
    PLAY = 29  # only in a journal: the steps of a ROLLOUT
    KEEP_SNAPSHOTS = 30
    DROP = 31
    EVALUATE = 40
    BEGIN = 41
    ADVANCE = 42
    SETTLE = 43


STEPS = frozenset({Op.STEP, Op.STEP_MANY, Op.STEP_BATCH, Op.ROLLOUT, Op.CONTINUE, Op.ADVANCE})
RESETS = frozenset({Op.RESET, Op.RESET_BATCH, Op.BEGIN})
BATCHES = frozenset({Op.RESET_BATCH, Op.STEP_BATCH, Op.ROLLOUT, Op.BEGIN, Op.ADVANCE})
# The requests that change an env.
CHANGES = STEPS | RESETS | {Op.CALL, Op.SET, Op.APPLY, Op.PLAY, Op.EVALUATE, Op.SETTLE}
JOURNALLED = CHANGES - {Op.ROLLOUT, Op.CONTINUE}  # the reply to those two may carry an entry for them
JOURNAL_BYTES = 256 << 20
JOURNAL_ENTRY_BYTES = 350  # what a client's journal spends on an entry beside its payload
SPACES = ("observation_space", "action_space")


def parse(value: Any, kind: type[T]) -> T:
    """Checks what a peer sent. Unknown fields are ignored."""
    try:
        return msgspec.convert(value, kind)
    except Exception as error:  # msgspec takes an array or a range for a mapping, and lets its errors through
        raise ProtocolError(f"The peer sent a malformed {kind.__name__}: {printable(str(error))}") from None


def fields(record: Struct) -> dict[str, Any]:
    """The reverse of `parse`. Fields that may hold any value are left as they are."""
    return {
        name: [fields(item) for item in value]
        if isinstance(value, list) and value and isinstance(value[0], Struct)
        else value
        for name, value in zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True)
    }


SNAPSHOT_NAME_LENGTH = 25  # the start of its id, which is no secret
_SAME_CALL = 17  # characters that the ids of one SNAPSHOT call share: "s", the lease's 8 and the key's 8
_WORKERS_IN_A_MOVE = 4  # more is rare, and a client that repeats its key must not pass its quota freely


def snapshot_id(lease: str, worker: str, key: str) -> str:
    """Of the one that SNAPSHOT takes. So a holder can close it even if the reply never comes."""
    shared, own = (hashlib.sha256(text.encode()).hexdigest() for text in (key, f"{worker} {key}"))
    return f"s{lease[:8]}{shared[:8]}{own[:32]}"


def count_snapshots(ids: Iterable[str]) -> int:
    """For a quota. A lease in mid-move has a few workers, whose snapshots for one key count as one."""
    return sum(-(-count // _WORKERS_IN_A_MOVE) for count in Counter(one[:_SAME_CALL] for one in ids).values())


class Hello(Struct, frozen=True):
    lease: str
    holder: str  # random; tells a reconnection from a takeover
    resume: bool
    timeout: float
    compress: bool | Literal["auto"]
    set_up: str = ""  # stands for what its SET_UP will ask. A process is only ever set up in one way
    recipes: int = 0  # a checksum of those that its BUILD will have, if it has any

    def __repr__(self) -> str:  # debuggers and crash reporters show locals, and the whole id is a secret
        return f"Hello({self.lease[:8]!r}...)"


class Surroundings(Struct, frozen=True):
    """Those of a trainer, for the workers of its embedded farm."""

    directory: str
    path: list[str]
    environment: dict[str, str]

    def __repr__(self) -> str:  # an environment holds secrets
        return f"Surroundings({self.directory!r})"


class WrapperRecipe(Struct, frozen=True):
    """By name where the farm allows that, else as code."""

    name: str | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    code: bytes | None = None


class Recipe(Struct, frozen=True):
    """How to build one env."""

    env: str | None = None
    factory: bytes | None = None
    kwargs: dict[str, Any] = {}
    code_kwargs: bytes | None = None  # those that cannot travel as data
    wrappers: list[WrapperRecipe] = []
    python: str | None = None  # the minor version that made the pickles
    api: str = "gymnasium"  # or "native", whose kwargs hold `num_envs`, `seed` and `first`
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None  # for the global generators, before it is built


class Build(Struct, frozen=True):
    recipes: list[bytes]
    timeout: float = 600.0  # for each constructor
    autoreset: Autoreset = "Disabled"
    track: bool = False  # report checkpoints and digests
    vacant: bool = False  # the envs wait for LOAD_CHECKPOINTS, LOSE or CONTINUE
    journal_bytes: int = JOURNAL_BYTES  # of the holder's journal
    versions: dict[str, str] = {}  # of the simulator, which every further build must have too
    copy: bool = False  # they are rebuilt from another env's history, and must not write where that one does
    anew: bool = False  # no envs will do that --reuse has kept
    crash_on: list[str] = []  # the dotted names of exceptions that end the worker
    fetch: bool = False  # each env runs in a folder of its own, whose files the holder fetches


class Description(Struct, frozen=True):
    observation_space: Any
    action_space: Any
    metadata: dict[Any, Any]
    render_mode: str | None
    spec: dict[str, Any] | None
    recipes: list[bytes]
    exact: bool  # a checkpoint holds all that outlives an episode
    code: str | None = None  # the digest of the upload that the worker uses
    modules: dict[str, int] = {}  # a checksum of each of the user's modules that it has imported from the box
    versions: dict[str, str] = {}  # of the packages that make up the simulator

    def __post_init__(self) -> None:
        for space in (self.observation_space, self.action_space):
            if not isinstance(space, Space):
                raise TypeError(f"An env's spaces must be Gymnasium's, and one is a {type(space).__name__}.")
        if self.spec:
            parse_env_id(self.spec["id"])


class EnvWarning(Struct, frozen=True):
    category: str  # "module:Class"
    base: str  # the builtin class that it derives from
    text: str
    file: str
    line: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    module: str


class Notes(Struct):
    """What a reply says beside its results. Envs go by their index in the worker."""

    failures: list[Failure] = []
    warnings: list[str] = []
    digests: list[int | None] = []
    checkpoints: dict[int, bytes] = {}
    unfinished: Unfinished = {}
    # One env's "observation_space" or "action_space", if the request replaced, changed or seeded it.
    # A part that was not seeded comes with no generator.
    spaces: dict[str, Any] = {}
    snapshots: dict[str, list[int]] = {}  # by id, with its envs: one that was taken just before this request
    # Checkpoints, taken at a reset, of envs that may keep more across episodes than these hold.
    episodes: dict[int, bytes] = {}
    env_warnings: list[EnvWarning] = []  # `warnings` are the farm's own
    entry: tuple[int, list[bytes]] | None = None  # for the journal: an op, and the records that it takes


class Offer(Struct, frozen=True):
    """What a farm has to give."""

    farm: str  # tells that two addresses are one farm
    cores: int
    capacity: int
    room: int
    reason: str = ""  # why `room` leaves out workers that no lease holds


class Output(Struct, frozen=True):
    """A part of what a worker has printed."""

    text: str
    offset: int  # where the next part starts
    ended: bool  # there will be no more for this lease


class Crash(Struct, frozen=True):
    """Why a worker died."""

    worker: str
    env: str
    cause: str
    timed_out: bool = False
    index: int | None = None  # the env that was running, if a call was
    log: str = ""
    time: float = 0.0
    taken_back: bool = False  # it was unused, and others waited


class Grant(Struct, frozen=True):
    """A lease's worker and a ticket for one stream to it, or else how that worker died."""

    lease: str
    env: str
    worker: str
    call_timeout: Seconds
    ticket: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{2})*$")] = ""
    crash: Crash | None = None

    def __repr__(self) -> str:
        return f"Grant({self.lease[:8]!r}..., {self.env!r}, {self.worker!r})"
