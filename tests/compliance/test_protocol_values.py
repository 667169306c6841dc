"""What a client can send and receive, plain and compressed."""

import numpy as np
import pytest
from compliance.client import PROBE, Op, recipe
from compliance.examples import EXAMPLES, fingerprint
from compliance.values import Tagged, Tree, decode, encode

from harness import assert_same

pytest_plugins = ["compliance.fixtures"]


def test_a_client_can_send_every_kind_of_value(holder):
    holder.build()
    arrived = {name: holder.call("fingerprint", Tree(tree)) for name, (_, tree) in EXAMPLES.items()}
    assert arrived == {name: fingerprint(value) for name, (value, _) in EXAMPLES.items()}


def test_a_client_can_receive_every_kind_of_value(holder):
    """Both trees are decoded, since a value may have several."""
    holder.build()
    arrived = {name: fingerprint(holder.call("example", name)) for name in EXAMPLES}
    assert arrived == {name: fingerprint(decode(*encode(Tree(tree)))) for name, (_, tree) in EXAMPLES.items()}


def test_arrays_take_the_blobs_bytes_in_turn(holder):
    holder.build()
    arrays = (np.arange(5001, dtype=np.int16), np.ones(2), {"a": np.arange(6000.0).reshape(3, -1)})
    assert_same(holder.call("echo", *arrays), (arrays, {}))


def test_what_cannot_travel_in_an_info_arrives_as_its_repr_with_one_warning(holder):
    holder.build(recipe(info="opaque"))
    holder.reset(0)
    opaque = holder.one(Op.STEP, 1)[4]["handle"]
    assert (opaque.tag, opaque.items[0]) == (21, "object")
    assert opaque.items[1].startswith("<object object")
    assert ["handle" in warning for warning in holder.notes["warnings"]] == [True]
    holder.one(Op.STEP, 1)
    assert not holder.notes.get("warnings")
    assert holder.call("fingerprint", opaque).startswith("Opaque ")


def test_a_spec_travels_both_ways(holder):
    holder.build()
    spec = holder.call("spec")
    fields, wrappers = spec.items
    assert (spec.tag, fields["id"], fields["reward_threshold"], wrappers) == (22, PROBE, 5.0, [])
    assert holder.call("fingerprint", Tagged(22, [fields, wrappers])).startswith("EnvSpec ")


def images():
    """Each differs a little from the last. Their sizes vary, and most are no whole number of words."""
    image = np.zeros(30_000, np.uint8)
    for number, size in enumerate([20_003, 20_003, 9_001, 30_000, 20_003, 20_003]):
        image[[number * 1001, size - 1]] = number + 1
        yield image[:size].copy()


@pytest.mark.parametrize("compress", [False, True, "auto"])
def test_a_client_chooses_whether_replies_are_compressed(take_lease, compress):
    holder, compressed = take_lease(compress=compress), []
    holder.build()
    for image in images():
        assert_same(holder.call("echo", image), ((image,), {}))
        compressed.append(holder.last.compressed)
    assert any(compressed) is bool(compress)


@pytest.mark.parametrize("compress", [False, True])
def test_a_client_can_compress_any_of_its_requests(take_lease, compress):
    holder = take_lease(compress=compress)
    holder.build()
    for number, image in enumerate(images()):
        results = holder.exchange(Op.CALL, *encode(("echo", (image,), {})), compress=number != 1)
        assert_same(results, [(0, ((image,), {}))])


def test_a_new_stream_starts_with_a_blank_history(take_lease):
    holder, image = take_lease(compress=True), next(images())
    holder.build()
    request = encode(("echo", (image,), {}))
    expected = holder.exchange(Op.CALL, *request, compress=True)
    holder.hello(resume=True, compress=True)
    holder.stream.send(Op.CALL, holder.number, *request, compress=True)
    assert_same(holder.reply(), expected)
    assert_same(holder.exchange(Op.CALL, *request, compress=True), [(0, ((image,), {}))])
