"""What a client can do on a farm that has the feature "snapshots"."""

import contextlib
import secrets

import pytest
from compliance import values
from compliance.client import PROBE, VERSION, Op
from compliance.envs import Probe

from harness import assert_same

pytest_plugins = ["compliance.fixtures"]


def greeted(holder, grant):
    other = holder.other(grant)
    assert other.hello(grant["ticket"]).op == Op.HELLO
    return other


def test_a_client_can_go_back_to_a_snapshot_and_lease_a_copy_of_it(control, holder):
    local, described = Probe(), holder.build()
    assert_same(holder.reset(0), local.reset(seed=0))
    (snapshot, indices), expected = holder.one(Op.SNAPSHOT, (None, secrets.token_hex(16))), local.step(1)
    assert indices == [0] and control.check_snapshot(id=snapshot) is None
    assert_same(holder.one(Op.STEP, 1), expected)

    how = {"reason": "restore", "snapshot": snapshot}
    restored = greeted(
        holder, control.replace(id=holder.id, worker=holder.worker, protocol=VERSION, timeout=30, **how)
    )
    assert restored.id == holder.id and restored.ask(Op.RESUME, (False, False)) == []
    assert_same(restored.one(Op.STEP, 1), expected)

    asked = {"env": PROBE, "count": 1, "key": secrets.token_hex(16), "holder": "a test", "protocol": VERSION}
    (grant,) = control.lease(timeout=30, snapshots=[snapshot], **asked)
    with contextlib.closing(greeted(holder, grant)) as copy:
        description, as_built = copy.one(Op.RESUME, (True, False))
        assert (description["recipes"], as_built) == (described["recipes"], None)
        assert_same(copy.one(Op.STEP, 1), expected)

    control.close_snapshots(ids=[snapshot])
    with pytest.raises(LookupError, match=r"^SnapshotLost: .*it was closed"):
        control.check_snapshot(id=snapshot)


def test_a_client_can_replay_from_the_snapshot_that_a_note_names(control, holder):
    local, base, journal = Probe(length=99), None, []
    holder.build(track=True, journal_bytes=4000)
    assert_same(holder.reset(0), local.reset(seed=0))
    for _ in range(12):
        assert_same(holder.one(Op.STEP, 1)[0], local.step(1)[0])
        base = (holder.number, *holder.notes["snapshots"]) if holder.notes.get("snapshots") else base
        journal += [(holder.number, int(Op.STEP), *values.encode(1))] if base else []
    grant = control.replace(
        id=holder.id, worker=holder.worker, protocol=VERSION, timeout=30, snapshot=base[1]
    )
    successor = greeted(holder, grant)
    successor.ask(Op.REPLAY, ({0: base[0]}, journal))
    assert successor.notes["digests"] == holder.notes["digests"]
    assert_same(successor.one(Op.STEP, 1)[0], local.step(1)[0])


def test_a_flat_step_ends_with_its_digest(holder, take_lease):
    other, local = take_lease(), Probe()
    holder.build(track=True), other.build(track=True)
    holder.reset(0), other.reset(0), local.reset(seed=0)
    assert_same([holder.one(Op.STEP, 1), other.one(Op.STEP_MANY, [1])], [local.step(1)] * 2)
    assert [one.last.tree.startswith(values.FLAT) for one in (holder, other)] == [True, False]
    assert holder.notes["digests"] == other.notes["digests"]


@pytest.mark.parametrize("keep", [0, -1.0, "60", float("nan")])
def test_a_bad_keep_is_refused(holder, keep):
    holder.build()
    results, (failure,) = holder.attempt(Op.SNAPSHOT, (keep, secrets.token_hex(16)))
    assert (results, failure["error"]) == ([], "ProtocolError")
