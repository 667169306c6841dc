"""Values, each with a tree for it written out from the table of tags in docs/internals/protocol.md."""

from collections import OrderedDict, deque, namedtuple

import numpy as np
from gymnasium import spaces

Point = namedtuple("Point", "x y")
_RECORD = np.dtype([("id", "|u1"), ("pair", "<i2", (2,))])
_RECORD_TREE = {
    "names": ["id", "pair"],
    "formats": ["|u1", {"base": "<i2", "shape": [2]}],
    "offsets": [0, 1],
    "itemsize": 5,
}
_STATE = {"bit_generator": "PCG64", "state": {"state": 1 << 100, "inc": 7}, "has_uint32": 0, "uinteger": 0}
_GENERATOR = np.random.default_rng()
_GENERATOR.bit_generator.state = _STATE
_BYTE, _TRUE = [2, "|u1", [1], b"\x09"], [2, "|b1", [1], b"\x01"]
_THREE = [20, None, "Discrete", 3, 0, "int64"]
_GRAPH = spaces.Graph(spaces.Discrete(3), None)
_GRAPH.node_space = spaces.Discrete(3)  # the constructor gave the first one a random generator

EXAMPLES = {
    "nil": (None, None),
    "boolean": (True, True),
    "float": (-0.1, -0.1),
    "binary": (b"\x00\xff", b"\x00\xff"),
    "least int": (-(1 << 63), -(1 << 63)),
    "greatest int": ((1 << 64) - 1, (1 << 64) - 1),
    "string": ("grüß", "grüß"),
    "map": ({"b": 1, "a": (2,)}, {"b": 1, "a": [0, 2]}),
    "0 tuple": ((1, ()), [0, 1, [0]]),
    "1 list": ([1, []], [1, 1, [1]]),
    "2 array": (np.array([[1, 2], [3, 4]], "<i2"), [2, "<i2", [2, 2], b"\1\0\2\0\3\0\4\0"]),
    "2 big-endian array": (np.array([1], ">u2"), [2, ">u2", [1], b"\0\1"]),
    "2 empty array": (np.zeros((0, 2), "<f4"), [2, "<f4", [0, 2], b""]),
    "2 structured array": (np.array([(1, (2, 3))], _RECORD), [2, _RECORD_TREE, [1], b"\1\2\0\3\0"]),
    "3 float64": (np.float64(0.5), [3, 0.5]),
    "4 int64": (np.int64(-5), [4, -5]),
    "5 float32": (np.float32(1), [5, "<f4", b"\0\0\x80\x3f"]),
    "5 numpy string": (np.str_("a"), [5, "U", "a"]),
    "5 numpy bytes": (np.bytes_(b"a"), [5, "S", b"a"]),
    "5 date": (np.datetime64(1, "D"), [5, "0-d", [2, "<M8[D]", [], b"\1\0\0\0\0\0\0\0"]]),
    "6 dict": ({2: "a", (1,): "b"}, [6, 2, "a", [0, 1], "b"]),
    "7 OrderedDict": (OrderedDict(b=1, a=2), [7, "b", 1, "a", 2]),
    "8 set": ({1}, [8, 1]),
    "9 frozenset": (frozenset({1}), [9, 1]),
    "10 big int": (-(1 << 64), [10, "-10000000000000000"]),
    "11 any string": ("a\ud800", [11, b"a\xed\xa0\x80"]),
    "12 complex": (1 - 2j, [12, 1.0, -2.0]),
    "13 bytearray": (bytearray(b"a"), [13, b"a"]),
    "14 array of objects": (np.array([[None, "a"]], object), [14, [0, 1, 2], None, "a"]),
    "15 named tuple": (Point(1, 2), [15, "Point", [0, "x", "y"], 1, 2]),
    "16 graph": (spaces.GraphInstance(np.array([9], "u1"), None, None), [16, _BYTE, None, None]),
    "17 deque": (deque([1, 2], 5), [17, 5, 1, 2]),
    "18 range": (range(1, 9, 2), [18, 1, 9, 2]),
    "19 generator": (_GENERATOR, [19, _STATE | {"state": {"state": [10, f"{1 << 100:x}"], "inc": 7}}]),
    "20 Box": (spaces.Box(9, 9, (1,), np.uint8), [20, None, "Box", _BYTE, _BYTE, _TRUE, _TRUE]),
    "20 Discrete": (spaces.Discrete(3), _THREE),
    "20 MultiDiscrete": (
        spaces.MultiDiscrete([9], np.uint8, start=[9]),
        [20, None, "MultiDiscrete", _BYTE, _BYTE],
    ),
    "20 MultiBinary": (spaces.MultiBinary(2), [20, None, "MultiBinary", 2]),
    "20 Text": (spaces.Text(4, min_length=2, charset="a"), [20, None, "Text", 2, 4, [0, "a"]]),
    "20 Dict": (spaces.Dict({"a": spaces.Discrete(3)}), [20, None, "Dict", {"a": _THREE}, True]),
    "20 Tuple": (spaces.Tuple([spaces.Discrete(3)]), [20, None, "Tuple", _THREE]),
    "20 OneOf": (spaces.OneOf([spaces.Discrete(3)]), [20, None, "OneOf", _THREE]),
    "20 Sequence": (spaces.Sequence(spaces.Discrete(3)), [20, None, "Sequence", _THREE, False]),
    "20 Graph": (_GRAPH, [20, None, "Graph", _THREE, None]),
}


def fingerprint(value):
    """Text that tells any two of the examples apart, and each from a value of another type."""
    shown = value.bit_generator.state if isinstance(value, np.random.Generator) else value
    return f"{type(value).__name__} {getattr(value, 'dtype', '')} {shown!r}"
