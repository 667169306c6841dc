"""Values, spaces and frames survive the wire with their types and bits."""

import collections
import enum
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from farm.worker.serving.flat_replies import encode_batch, encode_step, encode_steps
from farm_client import CustomSpace
from farm_client.protocol import infos
from farm_client.protocol.frames import FrameReader, FrameWriter, Pieces
from farm_client.protocol.replies import (
    decode_action,
    decode_actions,
    decode_reply,
    encode_action,
    encode_actions,
)
from farm_client.protocol.transitions import Joiner, columns_of
from farm_client.protocol.values import Message, decode, dumps, encode, loads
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


numbers = st.booleans() | st.integers() | st.floats() | scalars


@given(arrays.arrays(dtypes, shapes), numbers, numbers, st.dictionaries(keys, numbers, max_size=3))
def test_a_flat_step_is_as_exact_as_any_value(observation, reward, flag, info):
    step = observation, reward, flag, False, info
    if message := encode_step(step):
        assert_same(decode_reply(message), ([step], None))
    assert_same(decode_action(encode_action(reward)), reward)


def test_real_steps_take_the_flat_form():
    info = {"a": np.float64(1), "b": np.float32(2), "lives": 3}
    step = np.ones((2, 3), np.float32), np.float64(0.5), np.False_, True, info
    assert_same(decode_reply(encode_step(step)), ([step], None))


def joined(message):
    tree, blob = message
    return Message(tree, b"".join(blob) if type(blob) is list else blob)


@given(
    arrays.arrays(dtypes, shapes),
    st.dictionaries(keys, arrays.arrays(dtypes, 2), max_size=2),
    st.sampled_from([[], [0, 2**32 - 1]]),
    st.sampled_from("CF"),
)
def test_a_flat_batch_is_as_exact_as_any_value(array, info, digests, order):
    batch = array.copy(order), None, np.ones(2), np.ones((2, 2), bool), [(None, info)] if info else []
    if message := encode_batch(batch, digests):
        (flat,), notes = decode_reply(joined(message))
        assert_same(([columns_of(flat)], notes.digests if notes else []), ([batch], digests))
    else:
        assert not (array.dtype.kind in "biuf" and array.size and not info)
    assert_same(decode_actions(encode_actions(array)), (array, None))
    assert_same(decode_action(encode_action(array)), array)


usual_numbers = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.floats(allow_nan=False).map(np.float64),
    st.floats(allow_nan=False, width=32).map(np.float32),
    st.just(np.int64(-3)),
]


@given(st.data(), st.sampled_from([(), (2, 3), (5000,)]), st.integers(1, 3))
def test_steps_that_are_packed_directly_are_exact_or_refused(data, shape, count):
    kinds = data.draw(st.dictionaries(st.sampled_from("abc"), st.sampled_from(usual_numbers)))
    odd = data.draw(st.booleans())
    an_info = st.dictionaries(keys, numbers, max_size=2) if odd else st.fixed_dictionaries(kinds)
    given_infos = [data.draw(an_info) for _ in range(count)]
    if not odd:
        given_infos = [{key: info[key] for key in kinds} for info in given_infos]
    steps = [
        (np.full(shape, row / 3, np.float32), row / 7, row == 1, np.bool_(row == 2), info)
        for row, info in enumerate(given_infos)
    ]
    assert encode_steps(steps, np.dtype(np.int64), shape) is None  # that cast would change the values
    if message := encode_steps(steps, np.dtype(np.float32), shape):
        (flat,), _ = decode_reply(joined(message))
        observations, _, rewards, flags, tables = columns_of(flat)
        assert_same(
            [observations, rewards, *flags], [np.array(one) for one in [*zip(*steps, strict=True)][:4]]
        )
        whole = [(slice(0, count), columns) for _, columns in tables]
        assert_same(infos.split(whole, count), given_infos)
        slow = [(np.arange(count), columns) for _, columns in infos.tabulate(given_infos)]
        assert_same(infos.merge(whole, count), infos.merge(slow, count))
    else:
        assert odd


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
        pieces += decode_reply(joined(encode_batch(batch)))[0]
    join = Joiner(spaces.Box(0, 1, shape)).join
    steps = join(pieces, sum(sizes), None, list_infos)
    assert_same(steps, join([*map(columns_of, pieces)], sum(sizes), None, list_infos))
    assert_same(steps[0], np.concatenate([columns_of(piece)[0] for piece in pieces]))
    assert all(array.flags.writeable and array.flags.aligned for array in steps[:4])


@pytest.mark.parametrize("number", [2**63, 10**400, np.uint32(0x7F800001).view(np.float32)])
def test_a_number_that_packing_would_alter_goes_the_long_way(number):
    assert encode_steps([(0, 0.0, False, False, {"x": number})], np.dtype(np.int64), ()) is None


@pytest.mark.parametrize("compress", [False, True])
def test_a_blob_that_is_kept_survives_later_frames(compress):
    writer, reader, kept = FrameWriter(compress), FrameReader(), []
    for number in range(3):
        data = writer.write(2, number, Message(b"", bytes([number]) * 40_000))
        kept.append(np.ndarray(100, np.uint8, reader.feed(data).message.blob, 39_900)[::2])
    assert [set(view) for view in kept] == [{0}, {1}, {2}]


@settings(max_examples=30)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([False, True, "auto"]),
    st.sampled_from([7, 5000, 1 << 20]),
)
def test_frames_survive_any_chunking_and_compression(random, mode, chunk):
    writer, reader = FrameWriter(mode), FrameReader()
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
    data, received = b"".join(written), []
    for at in range(0, len(data), chunk):
        part = data[at : at + chunk]
        while frame := reader.feed(part):
            received.append((frame.op, frame.number, *map(bytes, frame.message)))
            part = b""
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
