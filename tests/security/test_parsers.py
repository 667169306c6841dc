"""The fuzzer's targets, on their seeds and on every input that has ever got past a parser."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from farm_client import LimitExceeded, ProtocolError
from farm_client.farms import address
from farm_client.protocol import kinds, values
from farm_client.protocol.messages import Hello, parse
from farm_client.protocol.replies import decode_reply
from peers import tree

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
from fuzzing import trees
from fuzzing.targets import TARGETS, typed_errors

LONG = [kinds.RANGE, 0, 5_000_000, 1]  # ten bytes that a constructor would expand
ONE_BYTE = [kinds.ARRAY, "|u1", [1], b"x"]
SFC64 = {"bit_generator": "SFC64", "state": {"state": LONG}, "has_uint32": 0, "uinteger": 0}


def space(*fields):
    return [kinds.SPACE, None, *fields]


def stacked(depth):
    return space("Sequence", stacked(depth - 1), True) if depth else space("MultiBinary", 1)


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_seeds_and_their_beginnings(name):
    target = TARGETS[name]
    for seed in target.seeds():
        for end in {*range(0, len(seed), len(seed) // 8 + 1), len(seed)}:
            target.run(seed[:end])


def test_the_seeds_are_well_formed_and_cover_every_tag():
    seeds = [*TARGETS["value"].seeds(), *TARGETS["space"].seeds()]
    assert all(values.dumps(values.loads(seed)) == seed for seed in seeds)
    assert {
        node[0] for node in trees.donors() if type(node) is list and node and type(node[0]) is int
    } >= set(kinds.ASSEMBLE)


def test_the_fuzzer_does_not_take_a_lack_of_memory_for_a_typed_error(monkeypatch):
    monkeypatch.setitem(kinds.ASSEMBLE, kinds.SET, lambda: np.empty(1 << 60, np.uint8))
    with pytest.raises(ProtocolError), typed_errors():
        values.decode(tree([kinds.SET]))


@pytest.mark.parametrize("value", [np.array([None, "a"], object), range(3), spaces.Tuple([])], ids=repr)
def test_a_value_that_only_looks_like_a_mapping_is_no_record(value):
    with pytest.raises(ProtocolError):
        parse(value, Hello)
    with pytest.raises(ProtocolError):
        decode_reply(values.encode(([], {"failures": [value]})))


EXPANDING = {
    "an object array's shape": [kinds.OBJECTS, LONG],
    "a spec's wrapper": [kinds.SPEC, {"id": "A-v0"}, [kinds.LIST, LONG]],
    "a generator's state": [kinds.GENERATOR, SFC64],
    "a text's characters": space("Text", 1, 2, LONG),
    "a custom space's shape": space("Custom", "A", LONG, None, [kinds.LIST]),
    "a MultiDiscrete's start": space("MultiDiscrete", ONE_BYTE, LONG),
    "a bytearray": [kinds.BYTEARRAY, 50_000_000],
    "a character beyond Unicode": [kinds.SCALAR, "<U1", b"\xff" * 4],
}
IMPLYING = {
    "empty rows": [kinds.ARRAY, "|u1", [1 << 40, 0], b""],
    "many modest spaces": [kinds.LIST, *[space("MultiBinary", 1 << 20)] * 100],
    "a stack that doubles at each level": stacked(16),
}


@pytest.mark.parametrize("case", EXPANDING)
def test_no_constructor_gets_a_field_of_the_wrong_type(case):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            values.decode(tree(EXPANDING[case]))
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "reply",
    [
        {"last": [(np.zeros((2, 4)), range(1 << 40), None, None, [])]},
        {"last": [(range(1 << 40), None, None, None, [])]},
        {"choices": [{"indices": [0], "steps": 1 << 30, "observations": 0, "actions": 0, "extras": {}}]},
    ],
)
def test_a_small_reply_to_a_rollout_cannot_take_much_memory(reply):
    tracemalloc.start()
    try:
        TARGETS["rollout"].run(values.dumps(reply))
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", IMPLYING)
def test_a_few_bytes_cannot_imply_a_vast_value(case):
    with pytest.raises(LimitExceeded, match="implies"):
        values.decode(tree(IMPLYING[case]))


@pytest.mark.parametrize("offset", [5, 2**31 - 8, 2**31 - 1, -1])
def test_a_field_cannot_lie_outside_its_record(offset):
    record = {"names": ["a"], "formats": ["<f8"], "offsets": [offset], "itemsize": 12}
    assert values.decode(tree([kinds.ARRAY, record | {"offsets": [4]}, [1], bytes(12)]))["a"] == 0
    with pytest.raises(ProtocolError):
        values.decode(tree([kinds.ARRAY, record, [1], bytes(12)]))


@pytest.mark.parametrize("text", ["farm://a\udcfe@box", "farms://box?ca=\udcfe"])
def test_an_address_with_a_byte_that_is_no_text_is_refused(text):
    with pytest.raises(ValueError, match="not printable"):
        address.parse(text)


@pytest.mark.parametrize("sort_keys", [True, False])
def test_a_dict_space_is_batched_in_the_same_order_as_the_original(sort_keys):
    original = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(2))])
    original.sort_keys = sort_keys
    assert list(batch_space(values.loads(values.dumps(original)))) == list(batch_space(original))
