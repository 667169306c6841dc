"""How a client opens a stream, keeps it across a broken connection, and loses it."""

import pytest
from compliance.client import Op, recipe
from compliance.values import decode, encode

pytest_plugins = ["compliance.fixtures"]


@pytest.fixture
def playing(holder):
    holder.build(recipe(length=100))
    holder.reset(0)
    return holder


def is_goodbye(frame):
    return frame.op == Op.GOODBYE and isinstance(decode(frame.tree, frame.blob), str)


def test_a_hello_is_answered_with_a_hello(holder):
    frame = holder.hello(resume=True)
    assert frame.op == Op.HELLO
    assert decode(frame.tree, frame.blob) == ()


def test_a_ticket_is_good_once(holder):
    assert holder.hello(holder.grant["ticket"]) is None
    assert holder.hello(resume=True).op == Op.HELLO


def test_a_ticket_must_come_from_the_farm(holder):
    assert holder.hello("00" * 16) is None


def test_a_hello_needs_the_leases_whole_id(playing):
    assert is_goodbye(playing.other().hello(lease=playing.id[:8]))
    assert playing.call("total") == 0


def test_a_repeated_number_gets_the_same_reply_and_runs_nothing(playing):
    for _ in range(3):  # a worker may treat a run of like steps in a quicker way
        playing.one(Op.STEP, 1)
    first = playing.last
    playing.stream.send(Op.STEP, playing.number, *encode(1))
    assert playing.stream.receive() == first
    assert playing.call("total") == 3


def test_a_client_can_resume_and_collect_the_reply_that_it_lost(playing):
    playing.one(Op.STEP, 1)
    first = playing.last
    playing.stream.close()
    assert playing.hello(resume=True).op == Op.HELLO
    playing.stream.send(Op.STEP, playing.number, *encode(1))
    assert playing.stream.receive() == first
    assert playing.call("total") == 1


def test_a_new_stream_closes_the_earlier_one_and_voids_half_a_request(playing):
    earlier = playing.stream
    earlier.socket.sendall(earlier.frame(Op.STEP, playing.number + 1, *encode(1))[:-1])
    assert playing.hello(resume=True).op == Op.HELLO
    assert earlier.receive() is None
    assert playing.call("total") == 0


def test_numbers_may_skip_and_use_all_their_bytes(playing):
    playing.number = 1 << 60
    assert playing.one(Op.STEP, 1)[0][1] == 1


def test_a_frame_may_come_byte_by_byte(playing):
    playing.number += 1
    for byte in playing.stream.frame(Op.STEP, playing.number, *encode(1)):
        playing.stream.socket.sendall(bytes([byte]))
    assert playing.reply()[0][0][1] == 1


def test_another_holder_can_take_over_in_mid_episode(playing):
    playing.one(Op.STEP, 1)
    taker = playing.other()
    assert taker.hello().op == Op.HELLO
    assert is_goodbye(playing.stream.receive())
    assert is_goodbye(playing.hello(resume=True))
    assert taker.one(Op.STEP, 1)[0][1] == 2  # its numbers start afresh


def test_a_holder_hears_of_its_release(control, playing):
    control.release(playing.id)
    assert is_goodbye(playing.stream.receive())
    assert playing.stream.receive() is None


def test_a_client_can_close_its_lease(control, playing):
    assert playing.ask(Op.CLOSE, ()) == []
    assert playing.stream.receive() is None
    assert control.status()["leases"] == 0


def test_unknown_fields_are_ignored(take_lease):
    later = {"unheard_of": [1, {"a": None}]}
    holder = take_lease(**later)
    wrapper = {"name": "gymnasium.wrappers:TimeLimit", "args": (1,), "kwargs": {}, "code": None} | later
    holder.build(recipe(fields={"wrappers": [wrapper]} | later), **later)
    holder.one(Op.RESET, {"seed": 0, "options": None} | later)
    assert holder.one(Op.STEP, 1)[3] is True


def test_an_unknown_op_is_a_failure_and_the_stream_goes_on(holder):
    before_building = holder.attempt(255, ())
    holder.build()
    for results, (failure,) in (before_building, holder.attempt(255, ())):
        assert (results, failure["error"]) == ([], "ProtocolError")
    assert holder.call("total") == 0
