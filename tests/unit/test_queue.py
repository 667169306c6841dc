"""The order in which tokens get room, on a pool with no processes."""

import gc
import itertools
import sys

import pytest

from farm.daemon.pool import Pool
from farm.daemon.pool.records import START_UP_CHECK, Activity, Request, Rules
from farm_client import FarmFull, LimitExceeded
from farm_client.protocol import limits
from farm_client.protocol.messages import Crash


class Lab:
    def __init__(self, capacity, **quotas):
        self.pool = Pool(capacity, Rules(grace=1e9, idle_timeout=100, spares=0))
        self.pool.set_tokens(dict.fromkeys(["", "a", "b", "c"]) | quotas, 0)
        self.keys = itertools.count()

    def ask(self, owner, count=1, **more):
        request = self.pool.request(Request(str(next(self.keys)), "env", count, owner=owner, **more), 0)
        self.pool.advance({}, 0)
        return request

    def release(self, owner, count=1):
        for lease in self.pool.leases.of(owner)[:count]:
            self.pool.end(lease, "released", 0)
        for name in self.pool.workers.clearing():
            self.pool.exited(name, Crash(name, "", "exited"), False, 0)
        self.pool.advance({}, 0)


def admitted(*requests):
    return [request.admitted for request in requests]


def test_the_token_that_holds_least_goes_first_and_among_equals_the_oldest_request():
    lab = Lab(6)
    lab.ask("a", 5), lab.ask("b")
    a, b, c, second_c = map(lab.ask, "abcc")
    lab.release("a")
    assert admitted(a, b, c, second_c) == [False, False, True, False]
    lab.release("a")
    assert admitted(a, b, second_c) == [False, True, False]
    lab.release("a")
    assert admitted(a, second_c) == [False, True]


def test_within_a_token_a_small_request_waits_behind_a_large_one():
    lab = Lab(4)
    lab.ask("b", 2)
    large, small = lab.ask("a", 3), lab.ask("a")
    assert admitted(large, small) == [False, False]
    lab.release("b")
    assert admitted(large, small) == [True, False]


def test_the_holders_of_a_token_take_turns_and_each_ones_copies_go_before_its_new_envs():
    lab = Lab(1)
    lab.ask("a")
    waiting = {f"many {number}": lab.ask("a", holder="many") for number in range(3)}
    waiting["one"] = lab.ask("a", holder="one")
    waiting["late copy"] = lab.ask("a", holder="late", urgent=True)
    waiting["copy of many"] = lab.ask("a", holder="many", urgent=True)
    for name in ("copy of many", "one", "late copy", "many 0", "many 1", "many 2"):
        lab.release("a")
        assert waiting.pop(name).admitted and not any(admitted(*waiting.values()))


def test_the_work_for_a_request_does_not_grow_with_the_queue():
    def lines_run(length):
        lab, count = Lab(2), itertools.count()
        waiting = [lab.ask("a") for _ in range(length)]

        def trace(*_):
            next(count)
            return trace

        previous = sys.gettrace()
        gc.disable()  # or the lines of its callbacks, and of other tests' finalizers, would count
        sys.settrace(trace)
        try:
            lab.ask("a"), lab.ask("a", urgent=True), lab.pool.room("b")
            lab.pool.withdraw(waiting[length // 2], 0)
            lab.release("a")
        finally:
            sys.settrace(previous)
            gc.enable()
        return next(count)

    assert lines_run(10) == lines_run(2000)


@pytest.mark.parametrize("capacity", [6, 40])
def test_a_large_request_is_overtaken_for_a_while_and_then_gets_the_room(capacity):
    lab = Lab(capacity)
    lab.ask("a", 3), lab.ask("b"), lab.ask("c")
    large, overtaken = lab.ask("a", capacity - 3), 0
    for owner in itertools.islice(itertools.cycle("bc"), 200):  # each has its next request ready
        small = lab.ask(owner)
        lab.release(owner)
        overtaken += small.admitted
        if large.admitted:
            break
    assert large.admitted and overtaken == max(capacity, 8)


@pytest.mark.parametrize(("quotas", "count"), [({"a": 3}, 1), ({}, 4)], ids=["quota", "capacity"])
def test_a_token_that_waits_for_itself_holds_up_nobody(quotas, count):
    lab = Lab(6, **quotas)
    lab.ask("a", 3)
    waiting = lab.ask("a", count)
    for _ in range(30):
        assert lab.pool.room("b") == (3, "") and lab.ask("b", 3).admitted
        lab.release("b", 3)
    assert not waiting.admitted
    lab.release("a")
    assert waiting.admitted


def test_snapshots_count_but_for_the_one_that_a_fork_starts_from():
    lab = Lab(8, a=4)
    lab.ask("a")
    lab.pool.queue.snapshots = {"a": {"s1"}, "b": {"s2", "s3"}}
    assert lab.pool.room("a") == (2, "the token a has a quota of 4, and holds 1 worker and 1 snapshot")
    plain = lab.ask("a", 3)
    assert not plain.admitted
    lab.pool.withdraw(plain, 0)
    assert lab.ask("a", 3, uncounted=frozenset({"s1"})).admitted
    assert not lab.ask("a", uncounted=frozenset({"s1"})).admitted


def test_a_request_past_the_quota_is_refused_at_once():
    with pytest.raises(FarmFull, match="can never fit: the token a has a quota of 2"):
        Lab(8, a=2).ask("a", 3)


def test_a_token_at_its_quota_takes_back_its_own_idle_lease_and_no_other():
    lab = Lab(8, a=1)
    (other,), (own,), waiting = lab.ask("b").leases, lab.ask("a").leases, lab.ask("a")
    lab.pool.advance({other.worker: Activity(), own.worker: Activity(quiet_since=5)}, 200)
    assert (other.reserved, own.reserved, own.crash.taken_back) == (True, False, True) and waiting.admitted


def test_one_tokens_waiting_requests_leave_room_in_the_queue_for_others(monkeypatch):
    monkeypatch.setattr(limits, "WAITING_ACQUIRES", 50)
    lab = Lab(4, a=1)
    for _ in range(limits.WAITING_ACQUIRES + 1):
        lab.ask("a")
    with pytest.raises(LimitExceeded):
        lab.ask("a")
    assert lab.ask("b").admitted


def test_the_name_of_the_start_up_check_gives_a_named_token_no_room():
    lab = Lab(1)
    (lease,) = lab.ask("b").leases
    lab.pool.exited(lease.worker, Crash(lease.worker, "", "died"), False, 0)
    named = lab.ask("a", holder=START_UP_CHECK)
    assert not named.admitted
    lab.pool.withdraw(named, 0)
    assert lab.ask("", holder=START_UP_CHECK).admitted


def test_a_named_token_does_not_learn_who_is_ahead_of_it():
    lab = Lab(3)
    lab.ask("c")
    lab.ask("a", 3, holder="gpu1:7")
    named, own = lab.ask("b"), lab.ask("")
    assert lab.pool.why_waiting(named) == "it waits behind a request of another token"
    assert "gpu1:7" in lab.pool.why_waiting(own) and "gpu1:7" in lab.pool.room("")[1]
    assert lab.pool.room("b") == (0, "it keeps 2 more for its queue, led by a request of another token")


def test_moves_that_overlap_are_no_way_round_the_quota():
    lab = Lab(8, a=2)
    (lease,) = lab.ask("a").leases
    for _ in range(2):
        lab.pool.replace(lease, lease.worker, "overlap", 0)
        lab.pool.advance({}, 0)
    with pytest.raises(FarmFull, match="This token is moving envs out of 2 workers"):
        lab.pool.replace(lease, lease.worker, "overlap", 0)
    assert len(lease.workers) == 3
