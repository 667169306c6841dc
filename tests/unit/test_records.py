"""Dataclasses and pydantic models become dicts, and actions become them again."""

import dataclasses
import datetime
import decimal
import enum
import threading
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import numpy.typing as npt
import pydantic
import pytest

from farm.cli.check import Comparison
from farm.worker.envs.kinds import actions
from farm.worker.envs.stand_ins import with_stand_ins
from farm_client import Opaque
from farm_client.building import recipes
from farm_client.protocol.replies import decode_action, encode_action
from farm_client.protocol.values import dumps, loads, with_arrays
from harness import assert_same


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: float = 0.0


class Search(pydantic.BaseModel, extra="forbid"):
    query: str = pydantic.Field(alias="q")
    near: Point | None = None

    @pydantic.computed_field
    def words(self) -> int:
        return len(self.query.split())


@pydantic.dataclasses.dataclass
class Wait:
    seconds: pydantic.PositiveInt


@dataclasses.dataclass
class Everything:
    colour: Colour
    when: datetime.datetime
    who: uuid.UUID
    price: decimal.Decimal
    file: Path
    data: bytes
    points: tuple[Point, ...]
    tags: set[str]
    search: Search


class EverythingModel(pydantic.BaseModel):
    inner: Everything


@dataclasses.dataclass
class Numbers:
    array: npt.NDArray[np.float32]
    narrow: np.float32
    free: Any


@dataclasses.dataclass
class Node:
    links: list


EVERYTHING = Everything(
    Colour.RED, datetime.datetime(2020, 1, 2, 3), uuid.UUID(int=5), decimal.Decimal("1.10"), Path("/a"),
    b"\xff", (Point(1),), {"a"}, Search(q="a b", near=Point(2)),
)  # fmt: skip


def arriving(action, annotation):
    def step(action: annotation, later: "NotImported"): ...  # noqa: F821

    validate = actions.validator(actions.annotated_classes(step))
    sent = decode_action(encode_action(action))
    return validate(sent) if validate else sent


def as_info(info):
    return loads(dumps(with_stand_ins(info, "info", lambda path, stand_in: None)))


@pytest.mark.parametrize(
    "action", [EVERYTHING, EVERYTHING.search, Wait(3), EverythingModel(inner=EVERYTHING)]
)
def test_an_action_arrives_equal_to_the_object_that_was_sent(action):
    assert arriving(action, type(action)) == action


def test_an_observation_is_a_dict_of_plain_values():
    expected = {
        "colour": 1, "when": "2020-01-02T03:00:00", "who": str(EVERYTHING.who), "price": "1.10", "file": "/a",
        "data": b"\xff", "points": ({"x": 1, "y": 0.0},), "tags": {"a"},
        "search": {"query": "a b", "near": {"x": 2, "y": 0.0}, "words": 2},
    }  # fmt: skip
    assert_same(loads(dumps(with_arrays(EVERYTHING))), expected)


def test_numpy_values_keep_their_types_unless_a_field_wants_pythons():
    sent = Numbers(np.float32([1, 2]), np.float32(0.1), np.int8(3))
    assert_same(vars(arriving(sent, Numbers)), vars(sent))
    assert_same(vars(arriving({"x": np.int64(1), "y": np.float32(0.5)}, Point)), {"x": 1, "y": 0.5})
    from_json = arriving({"array": [1.0], "narrow": 0.5, "free": 3}, Numbers)
    assert_same(vars(from_json), {"array": np.array([1.0]), "narrow": np.float32(0.5), "free": 3})


@pytest.mark.parametrize(
    ("action", "annotation", "words"),
    [
        (
            {"q": "a", "near": {"x": "left"}},
            Search,
            "not a valid Search: `near.x`: Input should be a valid int",
        ),
        ({"seconds": 0}, Wait, "`seconds`: Input should be greater than 0"),
        ({"array": "text", "narrow": 1.0, "free": 0}, Numbers, r"\$.array"),
        ({"z": 1}, Point | Search, "not a valid Point: .*`x`.* not a valid Search: `q`"),
        (3, Point | None, "must be a Point"),
    ],
)
def test_a_bad_action_names_its_field(action, annotation, words):
    with pytest.raises(ValueError, match=words):
        arriving(action, annotation)


def test_a_union_takes_the_one_class_that_fits_and_never_guesses():
    tagged = [dataclasses.make_dataclass(name, [("kind", Literal[name], name)]) for name in ("Up", "Down")]
    assert type(arriving(tagged[1](), Annotated[tagged[0] | tagged[1], "a move"])) is tagged[1]
    left, right = (dataclasses.make_dataclass(name, []) for name in ("Left", "Right"))
    with pytest.raises(ValueError, match="fits Left and Right alike"):
        arriving(right(), left | right)


@pytest.mark.parametrize(
    ("action", "annotation"),
    [(None, Point | None), ("pass", Point | str), ({"z": 1}, Point | dict[str, int]), ({"z": 1}, "Unknown")],
)
def test_what_an_annotation_allows_beside_records_is_passed_on(action, annotation):
    assert arriving(action, annotation) == action


@pytest.mark.parametrize("library", ["dataclasses", "pydantic"])
def test_a_subclass_arrives_as_itself_at_the_top_and_nested(library):
    def record(name, base=None, **fields):
        if library == "dataclasses":
            return dataclasses.make_dataclass(name, fields.items(), bases=(base,) if base else ())
        return pydantic.create_model(name, __base__=base, **{k: (v, ...) for k, v in fields.items()})

    move = record("Move", x=int)
    stop, jump = record("Stop", move), record("Jump", move, height=int)
    plan = record("Plan", moves=list[move], named=dict[str, move | None], count=int)
    moves = [move(x=1), stop(x=2), jump(x=3, height=4)]
    assert [arriving(one, move) for one in moves] == moves
    whole = plan(moves=moves, named={"a": moves[1], "b": None}, count=3)
    assert arriving(whole, plan) == whole

    theirs = record("Move", x=int)  # the client need not have the farm's classes
    assert arriving(record("Stop", theirs)(x=2), move) == stop(x=2)
    assert arriving(record("Mine", record("Base"), x=int)(x=1), move) == move(x=1)
    with pytest.raises(ValueError, match="no subclass Fly of Move"):
        arriving(record("Fly", theirs)(x=2), move)


def test_an_operators_class_must_be_a_record():
    with pytest.raises(TypeError, match="farm_action_class must be a dataclass"):
        actions.given_classes(type("Env", (), {"farm_action_class": "Move"})())


def test_only_the_part_of_a_record_that_cannot_travel_gets_a_stand_in():
    info = as_info({"node": Node([1, threading.Lock()]), Point(1): "as a key"})
    (one, lock), key = info["node"]["links"], list(info)[1]
    assert (one, type(lock), key) == (1, Opaque, Opaque("Point", "Point(x=1, y=0.0)"))


def test_a_record_that_contains_itself_is_a_stand_in_or_an_error():
    nodes = [Node([]) for _ in range(3)]
    for node in nodes:
        node.links += nodes
    assert type(as_info({"node": nodes[0]})["node"]) is Opaque
    with pytest.raises(TypeError, match="action has the type Node"):
        encode_action(nodes[0])


def test_a_record_among_a_constructors_arguments_still_travels_as_code():
    recipe = loads(recipes.write("Some-v0", [], {"start": Point(1), "size": 2}))
    assert recipe["kwargs"] == {"size": 2} and recipe["code_kwargs"]


def test_farm_check_compares_a_record_field_by_field():
    comparison = Comparison()
    assert comparison.first(["observation"], [EVERYTHING], [with_arrays(EVERYTHING)]) is None
    assert comparison.conversions["observation"] == "Everything arrives as dict"
    assert "observation['x'] is 1 here" in comparison.first(["observation"], [Point(1)], [{"x": 2, "y": 0.0}])
