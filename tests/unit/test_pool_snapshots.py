"""When the pool ends a snapshot, and how many it allows, on a pool with no processes."""

import pytest

from farm.daemon.pool import Pool
from farm.daemon.pool.records import Request, Rules, Snapshot


@pytest.fixture
def pool():
    pool = Pool(4, Rules(grace=1e9, idle_timeout=1e9, spares=0, most_snapshots=12))
    pool.set_tokens({"": None, "a": 3, "b": None}, 0)
    return pool


def snapshot(name, lease="gone", owner="", **more):
    return Snapshot(name, lease, owner, name.startswith("r"), **{"id": name, **more})


def test_without_a_holder_only_a_kept_snapshot_lasts_and_a_replays_for_a_while(pool):
    found = [snapshot("s1"), snapshot("s2", expires=1000), snapshot("s3", id=""), snapshot("r1")]
    assert [[*pool.snapshots.review(found, now)] for now in (0, 100, 130)] == [["s1"], ["s1"], ["s1", "r1"]]
    assert pool.snapshots.counted == {"": {"s2", "s3"}}


def test_a_snapshot_ends_with_its_lease_or_its_token(pool):
    pool.request(Request("key", "env", 1), 0)
    pool.advance({}, 0)
    [lease] = pool.leases.values()
    found = [snapshot("s1", lease.short), snapshot("r1", lease.short), snapshot("s2", owner="b", expires=9)]
    assert pool.snapshots.review(found, 0) == {}
    pool.snapshots.note_closed(lease.short, 1)
    pool.set_tokens({"": None}, 1)
    over = pool.snapshots.review(found, 1)
    assert "env was closed" in over["s1"] == over["r1"] and over["s2"] == "its token was removed"


def test_what_one_token_takes_lowers_the_others_limits_down_to_their_parts(pool):
    def room(owner):
        return min(one.most - one.besides for one in pool.snapshots.limits()[owner] if not one.of_all)

    assert [room(owner) for owner in ("", "a", "b")] == [8, 2, 8]
    pool.snapshots.review([snapshot(f"s{n}", owner="b", expires=9) for n in range(8)], 0)
    assert [room(owner) for owner in ("", "a", "b")] == [2, 2, 8]
