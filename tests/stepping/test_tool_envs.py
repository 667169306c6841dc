"""A class with `reset` and tools, and no `step`."""

import asyncio
import os
import random

import pytest
from gymnasium.error import ResetNeeded

import farm_client
from harness import wait_until


class Cart:
    def reset(self, prompt="", options=(), **row):
        self.items = [*options]
        return f"{prompt} {sorted(row.items())}"

    def buy(self, item):
        self.items.append((item, random.random()))
        if item == "moon":
            raise KeyError("not for sale")
        return self.items

    async def count(self):
        await asyncio.sleep(0)
        return len(self.items)

    def process(self):
        return os.getpid()

    def render(self, page):
        return f"page {page}"

    def metadata(self, item):
        return f"about {item}"

    def close(self, tab):
        return f"closed {tab}"


class LikeGymnasium:
    async def reset(self, seed=None, options=None):
        return seed, options

    def close(self):
        print("closed", flush=True)


@pytest.fixture
def cart(address):
    with farm_client.make(Cart, address, on_crash="replay") as env:
        yield env


def test_options_are_keywords_and_tools_are_called_even_with_gymnasiums_names(cart):
    row = {"prompt": "Shop.", "options": ["a"], "level": 2}
    assert cart.reset(seed=1, options=row) == (Cart().reset(**row, seed=1), {})
    assert [cart.call(name, "x") for name in ("render", "metadata", "close")] == [
        "page x",
        "about x",
        "closed x",
    ]
    with pytest.raises(TypeError, match=r"Cart has no step method.*call\(name"):
        cart.step("buy")
    assert (cart.call("count"), cart.call("items")) == (1, ["a"])


def test_a_reset_like_gymnasiums_gets_its_options_whole_and_close_runs(address):
    with farm_client.make(LikeGymnasium, address) as env:
        assert env.reset(seed=3, options={"level": 2}) == (3, {"level": 2})
    wait_until(lambda: "closed" in env.logs())


def test_a_replay_runs_each_tool_once_also_one_that_raised(cart, shared_box):
    cart.reset()
    cart.call("buy", "tea")
    with pytest.raises(KeyError, match="not for sale"):
        cart.call("buy", item="moon")
    before = cart.call("buy", "jam")
    shared_box.kill_worker(cart)
    assert len(before) == 3 and cart.call("buy", "ham")[:-1] == before


def test_a_replay_whose_tool_answers_differently_loses_the_episode(cart, shared_box):
    cart.reset()
    cart.call("process")
    shared_box.kill_worker(cart)
    with pytest.raises(ResetNeeded, match="lost in a crash"):
        cart.call("count")
    cart.reset()
    assert cart.call("count") == 0


def test_forks_and_snapshots_keep_their_own_state_through_a_crash(cart, shared_box):
    cart.reset()
    bought = cart.call("buy", "tea")
    (copy,) = cart.fork(1)
    with copy, cart.snapshot() as snapshot:
        more = copy.call("buy", "jam")
        shared_box.kill_worker(copy)
        assert (copy.call("items"), cart.call("items")) == (more, bought)
        cart.call("buy", "ham")
        cart.restore(snapshot)
        assert cart.call("buy", "jam") == more


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
def test_a_named_class_serves_a_vector_and_is_recycled_without_the_clients_code(serve):
    box = serve("--env", "Cart=test_tool_envs:Cart", "--recycle-resets", 1)
    with farm_client.make_vec("Cart", 2, box.address) as envs:
        processes = set()
        for _ in range(3):
            assert envs.reset(options={"prompt": "Shop.", "options": ["a"]})[0] == ("Shop. []",) * 2
            envs.select([1]).call("buy", "tea")
            assert envs.call("count") == (1, 2)
            processes.update(envs.call("process"))
        assert len(processes) > 2
