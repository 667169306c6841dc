"""The pool's state machine, driven at random against a model of workers and clients."""

import contextlib
import dataclasses
import itertools

import msgspec
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from farm.daemon.pool import Pool
from farm.daemon.pool.records import Activity, Clear, Forget, Lease, Request, Rules, Save, Start, State, Stop
from farm.daemon.pool.workers import Worker
from farm_client import FarmFull, LeaseLost
from farm_client.protocol.messages import Crash

RULES = Rules(grace=10, idle_timeout=100, spares=2, warm=("a",))
QUOTAS = {"": None, "ci.1": 2, "vision.1": None}
some = st.integers(0, 20)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.now, self.keys = Pool(3, RULES), 0.0, itertools.count()
        self.activity = {}  # of the processes that are alive
        self.slots, self.saved = {}, {}
        self.to_clear, self.to_stop = {}, set()
        self.dirty = {}  # worker: the lease whose env is in it
        self.requests, self.ended = [], set()
        self.most = 3
        self.quotas, self.served = dict(QUOTAS), {}  # worker: the owner of its first lease
        self.pool.set_tokens(self.quotas, self.now)

    def advance(self):
        pool = self.pool
        pool.advance(self.activity, self.now)
        for effect in iter(pool.next_effect, None):
            match effect:
                case Start(name):
                    worker = pool.workers[name]
                    assert worker.slot not in self.slots.values()
                    self.activity[worker.name], self.slots[worker.name] = (
                        Activity(quiet_since=self.now),
                        worker.slot,
                    )
                case Stop(name):
                    self.to_stop.add(name)
                case Clear(name, lease):
                    self.to_clear[name] = lease
                case Save(lease) if lease.id in pool.leases:
                    assert lease.id not in self.ended, "an id came back"
                    self.saved[lease.id] = lease.__copy__()
                case Forget(lease):
                    self.saved.pop(lease.id, None)
                    self.ended.add(lease.id)
        for lease in pool.leases.values():
            if lease.worker:
                assert self.dirty.setdefault(lease.worker, lease.id) == lease.id, "an env was inherited"
                assert self.served.setdefault(lease.worker, lease.owner) == lease.owner, "it changed hands"
                assert lease.worker not in self.to_stop
                assert self.activity[lease.worker].ended != lease.short, "it has ended on that worker"

    def change(self, name, **fields):
        self.activity[name] = dataclasses.replace(self.activity[name], **fields)

    def die(self, name, failed_to_start=False):
        del self.activity[name], self.slots[name]
        self.to_clear.pop(name, None)
        self.to_stop.discard(name)
        self.pool.exited(name, Crash(name, "", "died"), failed_to_start, self.now)

    @rule(env=st.sampled_from("ab"), count=st.integers(1, 4), number=some)
    def acquire(self, env, count, number):
        request = Request(str(next(self.keys)), env, count, owner=pick(self.quotas, number))
        try:
            self.requests.append(self.pool.request(request, self.now))
        except FarmFull:
            assert count > min(self.pool.capacity, self.quotas[request.owner] or 5) or self.pool.draining

    @precondition(lambda self: len(self.ended) > 1)
    @rule(number=some)
    def remove_a_token_and_add_it_again(self, number):
        old = pick(filter(None, self.quotas), number)
        self.quotas[f"{old}1"] = self.quotas.pop(old)
        self.pool.set_tokens(self.quotas, self.now)
        self.requests = [request for request in self.requests if request.owner != old]

    @precondition(lambda self: any(not request.settled for request in self.requests))
    @rule(number=some, give_up=st.booleans())
    def retry_or_give_up(self, number, give_up):
        request = pick((request for request in self.requests if not request.settled), number)
        if give_up:
            self.pool.withdraw(request, self.now)
            self.requests.remove(request)
        elif not request.admitted:
            retry = Request(request.key, request.env, request.count, owner=request.owner)
            assert self.pool.request(retry, self.now) is request

    @precondition(lambda self: self.pool.leases)
    @rule(number=some)
    def hand_to_a_stock_proxy(self, number):
        self.pool.set_stock(pick(self.pool.leases.values(), number), True)

    @precondition(lambda self: self.pool.leases)
    @rule(number=some)
    def release(self, number):
        self.pool.end(pick(self.pool.leases.values(), number), "released", self.now)

    @precondition(lambda self: self.pool.leases)
    @rule(number=some, reason=st.sampled_from(["crash", "move", "overlap"]))
    def replace(self, number, reason):
        lease = pick(self.pool.leases.values(), number)
        with contextlib.suppress(FarmFull):
            self.pool.replace(lease, lease.worker or "dead", reason, self.now)

    @precondition(lambda self: any(lease.former for lease in self.pool.leases.values()))
    @rule(number=some)
    def finish_a_move(self, number):
        lease = pick((lease for lease in self.pool.leases.values() if lease.former), number)
        self.pool.leave(lease, pick(lease.workers, number // 3), self.now)

    @precondition(lambda self: self.activity)
    @rule(number=some, attached=st.booleans(), busy=st.booleans())
    def use(self, number, attached, busy):
        self.change(pick(self.activity, number), attached=attached, busy=busy, quiet_since=self.now)

    @precondition(lambda self: self.activity)
    @rule(number=some, failed_to_start=st.booleans())
    def crash(self, number, failed_to_start):
        self.die(pick(self.activity, number), failed_to_start)

    @rule(keep=st.booleans())
    def workers_obey(self, keep):
        for name in self.to_stop & self.activity.keys():
            self.die(name)
        for name, lease in list(self.to_clear.items()):
            if keep:
                self.change(name, ended=lease[:8], cleared=True, attached=False, busy=False)
                del self.to_clear[name]
                self.dirty.pop(name, None)
            else:
                self.die(name)

    @rule(seconds=st.sampled_from([1, 11, 101]))
    def wait(self, seconds):
        protected = [
            lease.id
            for lease in self.pool.leases.values()
            if lease.worker
            and (self.activity[lease.worker].busy or (self.is_held(lease) and not self.pool.queue))
        ]
        self.now += seconds
        self.advance()
        assert {one.id for one in self.pool.leases.values() if one.worker} >= set(protected), (
            "a lease in use was taken"
        )

    def is_held(self, lease):
        return lease.stock or self.activity[lease.worker].attached

    @rule(capacity=st.none() | st.integers(1, 5))
    def renew(self, capacity):
        held = {lease.id: lease.worker for lease in self.pool.leases.values()}
        self.pool.renew(capacity, self.now)
        self.most = max(self.most, self.pool.capacity)
        assert {lease.id: lease.worker for lease in self.pool.leases.values()} == held

    @precondition(lambda self: len(self.ended) > 3)
    @rule()
    def drain(self):
        self.pool.drain(self.now)

    @rule()
    def restart(self):
        held = {lease.id: lease.worker for lease in self.pool.leases.values() if lease.worker}
        self.pool, self.requests = Pool(self.pool.capacity, RULES), []
        workers = [Worker(name, slot, None, self.now) for name, slot in self.slots.items()]
        self.pool.adopt(workers, [lease.__copy__() for lease in self.saved.values()], {}, self.now)
        self.pool.set_tokens(self.quotas, self.now)
        assert {lease.id: lease.worker for lease in self.pool.leases.values() if lease.worker} == held

    @invariant()
    def the_books_balance(self):
        self.advance()
        pool = self.pool
        names = [name for lease in pool.leases.values() for name in lease.workers]
        assert sorted(names) == sorted(w.name for w in pool.workers.values() if w.state is State.HELD)
        assert pool.workers.keys() == self.activity.keys()
        assert sum(lease.reserved for lease in pool.leases.values()) <= self.most
        assert len(
            [w for w in pool.workers.values() if w.state in (State.IDLE, State.HELD)]
        ) <= self.most + sum(len(lease.formers) for lease in pool.leases.values())
        assert len({id(own) for request in pool.queue for own in request.leases}) == sum(
            len(request.leases) for request in pool.queue
        ), "a lease waits twice"
        assert {one.owner for one in (*pool.leases.values(), *pool.queue)} <= self.quotas.keys()
        for owner, quota in self.quotas.items():
            waiting = [not one.admitted for one in self.requests if not one.error and one.owner == owner]
            assert waiting == sorted(waiting), "someone jumped the queue"
            leases = pool.leases.of(owner)
            assert quota is None or sum(lease.reserved for lease in leases) <= quota
            assert quota is None or sum(len(lease.formers) for lease in leases) <= quota
        assert all(len(request.leases) == request.count * request.admitted for request in self.requests)

    def teardown(self):
        """Whatever has happened, once all leases are released the whole farm can be had again."""
        self.advance()
        while self.pool.leases:
            lease = next(iter(self.pool.leases.values()))
            self.pool.end(lease, "released", self.now)
            self.advance()
            with contextlib.suppress(LeaseLost):
                self.pool.leases.find(lease.id, "")
                raise AssertionError("an ended lease was found")
        assert not self.pool.queue
        if not self.pool.draining:
            request = self.pool.request(Request("last", "b", self.pool.capacity), self.now)
            for _ in range(4):
                self.workers_obey(keep=True)
                self.wait(11)
            assert request.settled and not request.error


TestPool = Machine.TestCase
TestPool.settings = settings(max_examples=100, stateful_step_count=40, phases=[Phase.generate])


def test_a_warm_env_that_cannot_start_is_retried_ever_more_rarely():
    pool, starts = Pool(2, RULES), []
    for second in range(600):
        pool.advance({}, second)
        for name in list(pool.workers):
            starts.append(second)
            pool.exited(name, Crash(name, "a", "died"), True, second)
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert gaps[:7] == [2, 4, 8, 16, 32, 60, 60]


def test_the_grace_time_waits_until_all_workers_of_a_request_have_started():
    pool = Pool(2, RULES)
    request = pool.request(Request("key", "b", 2), 0)
    pool.advance({}, 0)
    quick, slow = (lease.worker for lease in request.leases)
    pool.advance({quick: Activity(), slow: Activity(starting=True)}, 50)
    pool.advance({quick: Activity(), slow: Activity(attached=True)}, 55)
    assert [lease.worker for lease in pool.leases.values()] == [quick, slow]
    pool.advance({quick: Activity(), slow: Activity(attached=True)}, 61)
    assert [lease.worker for lease in pool.leases.values()] == [None, slow]


@pytest.mark.parametrize("slow", [Activity(starting=True), Activity(attached=True, busy=True)])
def test_the_grace_time_waits_for_a_holders_other_requests_but_not_once_it_has_opened_a_stream(slow):
    pool = Pool(4, Rules(grace=10, idle_timeout=100, spares=0))
    holders = {"slow": "trainer", "new": "trainer", "dropped": "trainer", "stranger's": "other"}
    leases = {
        key: settle(pool, pool.request(Request(key, "b", 1, holders[key]), 0), 0).leases[0] for key in holders
    }
    activity = {lease.worker: Activity(reached=key == "dropped") for key, lease in leases.items()}
    pool.advance(activity | {leases["slow"].worker: slow}, 50)
    assert [key for key, lease in leases.items() if lease.worker] == ["slow", "new"]


def lapsed(pool, key, now):
    """A lease that has got a worker, and lost it for lack of a stream."""
    (lease,) = settle(pool, pool.request(Request(key, "b", 1), now), now).leases
    pool.advance({lease.worker: Activity()}, now + 11)
    pool.exited(next(iter(pool.workers)), Crash("", "", "exited"), False, now + 11)
    return lease


def settle(pool, request, now):
    pool.advance({}, now)
    assert request.settled
    return request


def test_leases_that_recover_go_before_new_requests_and_in_their_own_order():
    pool = Pool(1, Rules(grace=10, idle_timeout=100, spares=0))
    leases = [lapsed(pool, "first", 0), lapsed(pool, "second", 20)]
    settle(pool, pool.request(Request("holder", "b", 1), 40), 40)
    new = pool.request(Request("new", "b", 1), 40)
    recovering = [pool.replace(lease, lease.crash.worker, "crash", 40) for lease in leases]
    assert list(pool.queue) == [*recovering, new]


def test_leases_whose_holders_never_come_back_are_bounded_and_forgotten_rather_than_ended(monkeypatch):
    monkeypatch.setattr("farm.daemon.pool.timeouts._MOST_UNRESERVED", 3)
    pool = Pool(1, Rules(grace=10, idle_timeout=100, spares=0))
    leases = [lapsed(pool, str(number), 20 * number) for number in range(10)]
    assert list(pool.leases.values()) == leases[-3:]
    pool.advance({}, 100_000)
    assert [pool.leases.find(lease.id, "") for lease in leases] == [None] * 10
    assert sum(isinstance(effect, Forget) for effect in iter(pool.next_effect, None)) == 10


def test_a_lease_does_not_get_back_a_worker_that_has_served_another_since():
    """Its holder may still be asking for that one to be replaced, if the first answer was lost."""
    pool = Pool(3, Rules(grace=10, idle_timeout=100, spares=0))

    def lapse(lease, now):
        name = lease.worker
        pool.advance({name: Activity()}, now)
        pool.advance({name: Activity(ended=lease.short, cleared=True)}, now)
        assert pool.workers[name].state is State.IDLE
        return name

    (lease,) = settle(pool, pool.request(Request("first", "b", 1), 0), 0).leases
    old = lapse(lease, 20)
    (other,) = settle(pool, pool.request(Request("second", "b", 1), 20), 20).leases
    settle(pool, pool.replace(lease, old, "crash", 25), 25)
    assert lapse(other, 32) == old
    unheard = lapse(lease, 40)
    settle(pool, pool.replace(lease, old, "crash", 40), 40)
    assert lease.worker not in (None, old, unheard)


def test_a_lease_is_stored_and_read_in_the_first_releases_format():
    stored = {"id": "a" * 40, "key": "k", "env": "b", "holder": "h", "worker": "w2", "former": "w1"}
    lease = msgspec.convert(stored | {"seated": False}, Lease)
    assert (lease.workers, lease.reserved) == (["w1", "w2"], False)
    assert msgspec.to_builtins(lease).items() >= (stored | {"seated": False}).items()


def test_a_former_workers_slow_close_is_not_cut_and_delays_no_recovery():
    pool = Pool(2, Rules(grace=1000, idle_timeout=1000, spares=0))
    (lease,) = settle(pool, pool.request(Request("key", "b", 1), 0), 0).leases
    former = lease.worker
    settle(pool, pool.replace(lease, former, "overlap", 0), 0)
    pool.leave(lease, former, 0)
    pool.advance({former: Activity(ended=lease.short, closing=True)}, 500)
    assert pool.workers[former].state is State.CLEARING

    dead = lease.worker
    pool.exited(dead, Crash(dead, "b", "died"), False, 500)
    settle(pool, pool.replace(lease, dead, "crash", 500), 500)
    pool.advance({former: Activity(ended=lease.short)}, 513)  # past its deadline, and its keeper does nothing
    assert pool.workers[former].state is State.STOPPING


def test_workers_that_envs_are_leaving_are_bounded_and_one_token_cannot_have_them_all():
    pool = Pool(4, Rules(grace=1000, idle_timeout=1000, spares=0))

    def overlap_nine_times(owner, count):
        for lease in settle(pool, pool.request(Request("key", "b", count, owner=owner), 0), 0).leases * 9:
            with contextlib.suppress(FarmFull):
                settle(pool, pool.replace(lease, lease.worker, "overlap", 0), 0)
        return len(pool.workers)

    assert overlap_nine_times("ci.1", 1) == 1 + 2
    assert overlap_nine_times("vision.1", 3) == 2 * 4


def test_a_first_try_that_gives_up_leaves_its_retry_the_leases():
    pool = Pool(1, RULES)
    pool.advance({}, 0)  # the warm env takes the only slot, so a lease for another has to wait for a worker
    pool.add_caller(first := pool.request(Request("key", "b", 1), 0))
    pool.advance({}, 0)
    assert first.admitted and not first.settled
    pool.add_caller(retry := pool.request(Request("key", "b", 1), 1))
    pool.remove_caller(first, 1)
    assert [*pool.leases.values()] == retry.leases != []
    pool.remove_caller(retry, 2)
    assert not pool.leases
