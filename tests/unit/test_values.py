"""Values, spaces and frames survive the wire with their types and bits."""

import collections
import enum
import io
import threading
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from farm.worker.serving.flat_replies import BatchWriter, with_digests
from farm_client import CustomSpace, FarmError, LimitExceeded
from farm_client.protocol import batches, flat, infos
from farm_client.protocol.flat import Pieces
from farm_client.protocol.frames import FrameReader, FrameWriter
from farm_client.protocol.messages import Notes
from farm_client.protocol.replies import (
    decode_action,
    decode_reply,
    encode_action,
    encode_reply,
)
from farm_client.protocol.transitions import Joiner, columns_of
from farm_client.protocol.values import Message, decode, dumps, encode, loads
from farm_client.vector.shard import ActionSplitter, Shard
from harness import assert_same

dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
scalars = arrays.scalar_dtypes().flatmap(arrays.from_dtype)
keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
leaves = keys | st.floats() | st.complex_numbers() | scalars | arrays.arrays(dtypes, shapes)
values = st.recursive(
    leaves | st.sets(keys) | st.frozensets(keys) | st.binary().map(bytearray),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys | st.tuples(keys), inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=8,
)
small = st.integers(1, 4)
plain_spaces = st.one_of(
    st.builds(spaces.Discrete, small, start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, small | st.tuples(small, small)),
    st.builds(
        spaces.MultiDiscrete, st.lists(small, min_size=1, max_size=3), st.sampled_from([np.int32, np.int64])
    ),
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -2]),
        st.sampled_from([np.inf, 3]),
        st.lists(small, max_size=2).map(tuple),
        st.sampled_from([np.float32, np.float64, np.int16]),
    ),
    st.builds(spaces.Text, small, charset=st.sampled_from(["zay", frozenset("qé1")])),
    st.builds(
        spaces.Graph, st.builds(lambda: spaces.Box(0, 1, (2,))), st.none() | st.builds(spaces.Discrete, small)
    ),
)
any_space = st.recursive(
    plain_spaces,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.lists(inner, min_size=1, max_size=3).map(spaces.OneOf)
        | st.dictionaries(st.text("zab", max_size=2), inner, min_size=1).map(
            lambda d: spaces.Dict(list(d.items()))
        )
        | st.builds(spaces.Sequence, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(values)
def test_generated_values_keep_their_types_and_bits(value):
    assert_same(loads(dumps(value)), value)


@settings(max_examples=60)
@given(any_space)
def test_generated_spaces_are_equal_and_sample_alike(space):
    twin = loads(dumps(space))
    assert twin == space
    assert repr(twin) == repr(space)
    twin.seed(1)
    space.seed(1)
    assert_same(twin.sample(), space.sample())


BIG = np.arange(6000, dtype=">f4").reshape(60, 100)


@pytest.mark.parametrize(
    "value",
    [
        BIG,
        BIG[::2, ::-1],
        (BIG.T, BIG, np.zeros(5000, "M8[s]")),
        np.array([(1, [2.5, 3])], [("a", "u1"), ("b", "<f4", (2,))]),
        np.array([None, {"a": 1}, (2,)], object),
        np.frombuffer(b"\x01\x00\x80\x7f", np.float32)[0],
        [np.str_("a"), np.bytes_(b"b"), np.datetime64("2020-01-01"), np.longdouble(3)],
        collections.deque([1, 2], 5),
        [range(3), -(10**5000), {"\ud800": "\x00\udfff"}],
    ],
    ids=lambda value: type(value).__name__,
)
def test_unusual_values_keep_their_types_and_bits(value):
    assert_same(loads(dumps(value)), value)


def test_subclasses_that_the_peer_may_lack_travel_as_their_base():
    point = collections.namedtuple("Point", "x y")(1, 2)
    action, counts, twin = loads(dumps([enum.IntEnum("Move", "left").left, collections.Counter("aa"), point]))
    assert_same([action, counts], [1, {"a": 2}])
    assert (type(twin).__name__, twin.y) == ("Point", 2)


def test_generators_and_specs_travel():
    generator = np.random.default_rng(3)
    twin, spec = loads(dumps((generator, gymnasium.spec("CartPole-v1"))))
    assert twin.random() == generator.random()
    assert spec == gymnasium.spec("CartPole-v1")


def test_what_cannot_travel_is_named_by_path_and_type():
    with pytest.raises(TypeError, match=r"action\['arm'\]\[1\] has the type lock"):
        encode({"arm": [0, threading.Lock()]}, "action")


def test_a_decoded_array_is_writable_and_shares_nothing():
    message = encode((BIG, np.zeros(2)))
    first, second = decode(message), decode(message)
    for array, other in zip(first, second, strict=True):
        array[...] = 1
        assert not np.shares_memory(array, other)


def test_a_custom_space_that_has_lost_its_env_goes_by_its_examples():
    class Colour(spaces.Space):
        def sample(self):
            return "red"

    space = loads(dumps(spaces.Dict(colour=Colour())))["colour"]
    assert isinstance(space, CustomSpace)
    assert space.sample() == "red"
    assert "blue" in space
    assert 3 not in space
    with pytest.raises(FarmError, match="takes a mask only while its env is open"):
        space.sample(mask=np.zeros(1))


numbers = st.booleans() | st.integers() | st.floats() | scalars


flat_arrays = arrays.arrays(
    st.sampled_from(["?", "u1", ">i2", "f2", "f4", "f8", "c8"]), arrays.array_shapes(min_dims=0, max_side=3)
)
usual_numbers = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    *(arrays.from_dtype(np.dtype(name)) for name in ("?", "i1", "u2", "i4", "i8", "u8", "f8")),
    st.floats(allow_nan=False, width=32).map(np.float32),
]


def trees_of(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.lists(inner, max_size=3).map(tuple)
            | st.dictionaries(keys, inner, max_size=3)
            | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
        ),
        max_leaves=6,
    )


def joined(message):
    tree, blob = message
    return Message(tree, b"".join(blob) if type(blob) is list else blob)


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        return [
            one for item in (value.values() if isinstance(value, dict) else value) for one in arrays_in(item)
        ]
    return [value] if isinstance(value, np.ndarray) else []


@given(trees_of(st.one_of(flat_arrays, flat_arrays.map(np.transpose), *usual_numbers), st.text("aé") | small))
def test_any_tree_of_arrays_and_numbers_is_flat_and_exact(tree):
    step = tree, np.float64(0.5), np.False_, True, {"tree": tree, "none": None}
    (received,), notes = decode_reply(joined(with_digests(flat.encode(step), [2**32 - 1])))
    assert_same((received, notes.digests), (step, [2**32 - 1]))
    for array in arrays_in(received):
        assert array.flags.owndata and array.flags.writeable and array.flags.aligned
    assert encode_action(tree).tree.startswith(flat.MARK) or type(tree) in (int, np.int64)


@given(trees_of(numbers | arrays.arrays(dtypes, shapes) | st.text(max_size=1), keys))
def test_an_action_is_exact_whichever_form_it_takes(action):
    assert_same(decode_action(encode_action(action)), action)


def test_equal_keys_of_another_type_do_not_share_a_layout():
    for key in (1, True, 1.0, np.int64(1), "a", np.str_("a")):
        (received,) = decode_action(encode_action({key: 0.5}))
        assert_same(received, key)


def test_an_action_that_contains_itself_is_refused():
    action = []
    action += action, action
    with pytest.raises(LimitExceeded, match="nesting"):
        encode_action(action)


NESTED = spaces.Dict(
    [("z", spaces.Box(0, 1, (2, 3))), ("a", spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (5000,))]))]
)


def splitter_for(space, *sizes):
    firsts = np.cumsum([0, *sizes]).tolist()
    shards = [
        Shard(types.SimpleNamespace(first=first), size) for first, size in zip(firsts, sizes, strict=False)
    ]
    return ActionSplitter(space, shards), [shard.span for shard in shards]


@pytest.mark.parametrize("sizes", [(5,), (2, 2, 1)])
@pytest.mark.parametrize("space", [NESTED, NESTED["z"]], ids=["nested", "box"])
def test_the_workers_shares_of_actions_are_their_rows(space, sizes):
    splitter, spans = splitter_for(space, *sizes)
    for order, dtype in zip("FFCCFCCC", ["f4"] * 5 + ["f8", "f8", "O"], strict=True):
        actions = batches.stack(space, [space.sample() for _ in range(5)])
        box = (actions["z"] if space is NESTED else actions).astype(dtype, order)
        actions = actions | {"z": box} if space is NESTED else box
        for share, span in zip(splitter.encode(actions), spans, strict=True):
            assert_same(decode(share), (batches.take(space, actions, span), None))


def test_alike_actions_do_not_let_other_ones_pass():
    splitter, _ = splitter_for(spaces.Box(0, 1, (2,)), 1, 1)
    splitter.encode(np.eye(2))
    assert_same(decode(splitter.encode([*np.eye(2)])[1]), ((np.array([0.0, 1.0]),), None))
    with pytest.raises(ValueError, match="must have the shape"):
        splitter.encode(np.ones((4, 1)))


@given(
    st.data(),
    st.sampled_from([NESTED, NESTED["z"], *NESTED["a"]]),
    st.lists(st.integers(1, 3), min_size=1, max_size=2),
    st.sampled_from([None, Notes(warnings=["mind"])]),
)
def test_steps_that_are_packed_directly_join_as_stacked_ones_do(data, space, sizes, notes):
    columns = st.sampled_from([*usual_numbers, arrays.arrays("i2", 2), st.fixed_dictionaries({"x": small})])
    kinds, odd = data.draw(st.dictionaries(st.sampled_from("abc"), columns)), data.draw(st.booleans())
    an_info = st.dictionaries(keys, numbers, max_size=2) if odd else st.fixed_dictionaries(kinds)
    direct, stacked, every_info = [], [], []
    for size in sizes:
        own = [data.draw(an_info) for _ in range(size)]
        every_info += (own := own if odd else [{key: info[key] for key in kinds} for info in own])
        steps = [(space.sample(), row / 7, row == 1, np.bool_(row == 2), own[row]) for row in range(size)]
        seen, rewards, *flags, _ = zip(*steps, strict=True)
        batch = batches.stack(space, seen), None, np.array(rewards), np.array(flags), infos.tabulate(own)
        writer = BatchWriter(space, size)
        result = writer.from_steps(steps)
        assert result or odd
        reply = result if result and not notes else encode_reply([result or writer.from_batch(batch)], notes)
        direct += decode_reply(joined(reply))[0]
        stacked.append(batch)
    join, count = Joiner(space).join, sum(sizes)
    assert_same(result := join(direct, count), join(stacked, count))
    assert_same(listed := join(direct, count, None, True)[4], every_info)
    assert all(array.flags.writeable and array.flags.aligned for array in arrays_in([result, listed]))


def test_an_observation_that_a_cast_would_change_is_not_packed_directly():
    assert BatchWriter(spaces.Discrete(2), 1).from_steps([(0.5, 0.0, False, False, {})]) is None


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.sampled_from([(), (3,), (2, 3), (9, 9)]),
    st.sampled_from("CF"),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_flat_batches_join_as_their_arrays_do(sizes, shape, order, list_infos, random):
    generator, pieces = np.random.default_rng(random.getrandbits(8)), []
    for size in sizes:
        observations = generator.random((size, *shape), np.float32).copy(order)
        info = {
            "a": generator.integers(9, size=size, dtype=random.choice("bbbq")),
            "b": generator.random((size, 2)),
        }
        batch = observations, None, generator.random(size), generator.random((2, size)) < 0.5, [(None, info)]
        pieces += decode_reply(joined(BatchWriter(spaces.Box(0, 1, shape), size).from_batch(batch)))[0]
    join = Joiner(spaces.Box(0, 1, shape)).join
    steps = join(pieces, sum(sizes), None, list_infos)
    assert_same(steps, join([*map(columns_of, pieces)], sum(sizes), None, list_infos))
    assert_same(steps[0], np.concatenate([columns_of(piece)[0] for piece in pieces]))
    assert all(array.flags.writeable and array.flags.aligned for array in steps[:4])


@pytest.mark.parametrize("number", [2**63, 10**400, np.uint32(0x7F800001).view(np.float32)])
def test_a_number_that_packing_would_alter_goes_the_long_way(number):
    step = 0, 0.0, False, False, {"x": number}
    assert BatchWriter(spaces.Discrete(2), 1).from_steps([step]) is None
    assert flat.encode(step) is None


@pytest.mark.parametrize("compress", [False, True])
def test_a_blob_that_is_kept_survives_later_frames(compress):
    writer, reader, kept = FrameWriter(compress), FrameReader(), []
    for number in range(3):
        data = writer.write(2, number, Message(b"", bytes([number]) * 40_000))
        kept.append(np.ndarray(100, np.uint8, reader.feed(data).message.blob, 39_900)[::2])
    assert [set(view) for view in kept] == [{0}, {1}, {2}]


def frames_in(data, chunk):
    """As a wire reads them, from a socket that gives `chunk` bytes at most."""
    reader, source, found = FrameReader(), io.BytesIO(data), []
    while source.tell() < len(data):
        if reader.room:
            frame = reader.filled(source.readinto(reader.room[:chunk]))
        else:
            frame = reader.feed(source.read(min(chunk, reader.wanted)))
        while frame:
            found.append((frame.op, frame.number, *map(bytes, frame.message)))
            frame = reader.held and reader.feed(b"")
    return found


def test_a_frame_that_is_longer_than_its_first_buffer_comes_whole():
    blob = np.arange(3 << 20, dtype=np.uint32).tobytes()
    data = b"".join(FrameWriter().write(2, 1, Message(b"tree", blob)))
    assert frames_in(data * 2, 1 << 20) == [(2, 1, b"tree", blob)] * 2


@settings(max_examples=30)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([False, True, "auto"]),
    st.sampled_from([7, 5000, 1 << 20]),
)
def test_frames_survive_any_chunking_and_compression(random, mode, chunk):
    writer = FrameWriter(mode)
    picture = bytearray(70_000 if chunk > 7 else 4200)
    sent = []
    for number in range(8):
        picture[random.randrange(4000)] = number
        size = random.choice([0, 4096, 4099, len(picture)])
        sent.append((9, number, b"tree", random.randbytes(size) if number == 3 else bytes(picture[:size])))
    written = []
    for op, number, tree, blob in sent:
        cut = random.choice([0, 3, 4096])
        message = Pieces(tree, [blob[:cut], blob[cut:]]) if cut else Message(tree, blob)
        written.append(writer.write(op, number, message))
    received = frames_in(b"".join(written), chunk)
    assert received == sent


KINDS = {
    "int": st.integers(-5, 5),
    "float32": st.floats(width=32).map(np.float32),
    "flag": st.booleans().map(np.bool_),
    "text": st.text(max_size=2),
    "array": arrays.arrays(np.int8, 2),
    "final_obs": arrays.arrays(np.float32, 2),
}
an_info = st.fixed_dictionaries({}, optional=KINDS | {"nested": st.fixed_dictionaries({}, optional=KINDS)})


@given(st.lists(an_info, min_size=1, max_size=5), st.integers(0, 5))
def test_infos_merge_as_gymnasium_merges_them_however_they_are_split(per_env, cut):
    oracle, expected = gymnasium.vector.VectorEnv(), {}
    oracle.num_envs = len(per_env)
    for index, info in enumerate(per_env):
        expected = oracle._add_info(expected, info, index)
    tables = []
    for first, share in ((0, per_env[:cut]), (cut, per_env[cut:])):
        for rows, columns in loads(dumps(infos.tabulate(share))):
            tables.append((first + (np.arange(len(share)) if rows is None else rows), columns))
    assert_same(infos.merge(tables, len(per_env)), expected)
    assert_same(infos.split(tables, len(per_env)), per_env)
