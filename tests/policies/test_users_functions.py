"""A function on the farm is the user's function: its present values, its own noise, and its outputs."""

import functools
import itertools
import os
import random
import sys
import threading
from collections import deque
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import farm_client
import own_code_tools
from farm.worker.config import Config
from farm.worker.policies import PolicyError, PolicyStore
from farm_client import Policy
from harness import assert_same, sync
from policy_tools import actor_of, seeded

slow, project = pytest.mark.slow, own_code_tools.project
REAL = spaces.Box(-np.inf, np.inf, (1,), np.float64)

AGENT = {
    "learner/__init__.py": "",
    "learner/table.txt": "0",
    "learner/store.py": """
        import socket, types
        GAIN = 1.0
        LINK = types.SimpleNamespace(unpicklable=socket.socket.__new__(socket.socket))
        def gain():
            return GAIN
    """,
    "learner/agent.py": """
        import dataclasses, enum, functools, importlib, pathlib, threading, typing
        import numpy as np
        import learner.store
        from . import store
        from .store import gain

        WEIGHT, LOCK, TABLE = 1.0, threading.Lock(), pathlib.Path(__file__).parent / "table.txt"
        T = typing.TypeVar("T")

        class Mode(enum.Enum):
            GREEDY = 0

        @dataclasses.dataclass
        class Base(typing.Generic[T]):
            mode: Mode = Mode.GREEDY
            scale = 1.0

            def __call__(self, seen):
                return full(seen, self.scale + self.mode.value + self.nothing)

            @functools.cached_property
            def nothing(self):
                return 0

        class Net(Base[int]):
            def __call__(self, seen):
                return super().__call__(seen)

        @functools.lru_cache
        def cached():
            return WEIGHT

        @functools.singledispatch
        def full(seen, value):
            return np.full((len(seen), 1), value)

        def own_global(seen):
            with LOCK:
                return full(seen, WEIGHT + float(TABLE.read_text()))

        def imported_inside(seen):
            from . import store as late
            from learner.store import GAIN
            return full(seen, (late.GAIN + GAIN) / 2)

        def by_text(seen, name="".join(["GA", "IN"])):
            return full(seen, getattr(store, name))

        def by_key(seen):
            return full(seen, (globals()["WEIGHT"] + importlib.import_module("learner.store").GAIN) / 2)

        WAYS = [
            own_global, imported_inside, by_text, by_key, Net(),
            lambda seen: full(seen, gain()),
            lambda seen: full(seen, store.GAIN),
            lambda seen: full(seen, learner.store.gain()),
            lambda seen: full(seen, cached()),
        ]
    """,
}


@pytest.mark.parametrize("sent", [pytest.param(True, marks=slow), False], ids=["py_modules", "nothing sent"])
def test_a_policy_reads_the_present_values_of_the_users_modules(address, project, sent):
    agent = project.load("learner.agent", AGENT)
    policies, modules = [Policy(way) for way in agent.WAYS], [project.folder / "learner"] * sent
    with farm_client.make_vec("Pendulum-v1", 9, address, envs_per_worker=9, py_modules=modules) as envs:
        envs.reset(seed=0)
        if sent:  # as on another machine
            (project.folder / "learner" / "table.txt").unlink()
        for value in (1.0, 0.5, 1.0, -0.25):
            agent.WEIGHT = agent.store.GAIN = agent.Base.scale = value
            assert envs.rollout(policies, 1).actions.ravel().tolist() == [value] * 9


def test_loading_a_policy_in_the_users_process_leaves_their_classes_alone(project):
    agent = project.load("learner.agent", AGENT)
    method = agent.Base.__call__
    actor_of(Policy(agent.Net()), REAL, REAL)
    assert agent.Base.__call__ is method


@pytest.mark.parametrize("place", ["site-packages", "target"])
@pytest.mark.parametrize("source", ["dir_info", "archive_info"])
def test_a_library_goes_by_name_and_a_project_installed_from_its_folder_by_value(
    project, monkeypatch, place, source
):
    project.write({
        f"{place}/tool.py": "def act(seen): return 'its own constant'",
        f"{place}/tool-1.dist-info/RECORD": "tool.py,,",
        f"{place}/tool-1.dist-info/WHEEL": "Root-Is-Purelib: true",
        f"{place}/tool-1.dist-info/direct_url.json": f'{{"{source}": {{}}}}',
    })  # fmt: skip
    monkeypatch.syspath_prepend(project.folder / place)
    recipe, parts = Policy(project.load("tool").act).pack()
    assert (b"its own constant" in parts[recipe.model]) == (source == "dir_info")


def test_a_global_that_cannot_travel_is_refused_and_not_left_stale(project):
    store = project.load("learner.store", AGENT)
    with pytest.raises(ValueError, match=r"cannot be pickled.*socket"):
        Policy(lambda seen: store.LINK).pack()


def reporting(read):
    return Policy(lambda seen: (seen[:, :1] * 0, np.full(len(seen), read())))


@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 8}, {"typed": True}])
def test_a_cache_brings_what_it_holds(make_vec, options):
    envs, gain = make_vec("Pendulum-v1", 1), 1

    @functools.lru_cache(**options)
    def scaled(count=1, extra=0):
        return threading.Lock() if count == "lock" else gain + extra + (count and scaled(count - 1))

    def read():
        return scaled() + scaled(2) + scaled(1, extra=2) + scaled(count=3) + scaled("lock").locked()

    envs.reset(seed=0)
    read()
    gain = 100
    policy = reporting(lambda: read() + scaled(5))
    assert envs.rollout(policy, 2).extras["value"].ravel().tolist() == [read() + scaled(5)] * 2


def test_a_script_may_cache_a_helper(make_vec):
    script = {"__name__": "__main__", "cache": functools.cache}
    exec("@cache\ndef first(): return 3", script)
    envs, first = make_vec("Pendulum-v1", 1), script["first"]
    envs.reset(seed=0)
    assert envs.rollout(reporting(first), 1).extras["value"] == envs.apply(lambda env: first())[0] == 3


def test_a_variable_of_the_environment_that_differs_is_refused_and_never_sent(make_vec, monkeypatch):
    envs, environ, key = make_vec("Pendulum-v1", 1), os.environ, "_".join(["AGENT", "KEY"])
    envs.reset(seed=0)
    for name in ("AGENT_EPS", key, "UNRELATED", "FARM_SLOT"):
        monkeypatch.setenv(name, "a secret")
    for read in (
        lambda: len(os.environ.get("AGENT_EPS", "")),
        lambda: len(os.getenv(key, "")),
        lambda: len(environ.get(key, "")),
        lambda name="EPS": len(os.getenv(f"AGENT_{name}", "")),
    ):
        assert not any(
            b"a secret" in one or b"UNRELATED" in one for one in reporting(read).pack()[1].values()
        )
        with pytest.raises(farm_client.EnvError, match=r"environment variable AGENT_.*outside the function"):
            envs.rollout(reporting(read), 1)

    class Settings:
        def __init__(self):
            self.length = len(os.environ["AGENT_EPS"])

    settings = Settings()
    assert envs.rollout(reporting(lambda: settings.length), 1).extras["value"] == 8
    assert envs.rollout(reporting(lambda: int(os.environ["FARM_SLOT"])), 1).extras["value"] >= 0
    assert actor_of(reporting(lambda: len(environ[key])), REAL, REAL).act(np.zeros((1, 1)), seeded([0]))[
        1
    ] == {"value": 8}


@slow
def test_a_function_has_the_trainers_default_dtype_and_the_env_its_own(make_vec):
    torch = pytest.importorskip("torch")
    envs, policy = make_vec("Pendulum-v1", 1), reporting(lambda: torch.tensor(0.1).item())
    envs.reset(seed=0)
    torch.set_default_dtype(torch.float64)
    try:
        assert envs.rollout(policy, 1).extras["value"].item() == 0.1
    finally:
        torch.set_default_dtype(torch.float32)
    assert envs.apply(lambda env: str(torch.get_default_dtype()))[0] == "torch.float32"


@slow
def test_a_function_runs_under_the_trainers_autocast(make_vec):
    torch = pytest.importorskip("torch")

    def product():
        return (torch.full((1, 1), 0.1) @ torch.ones(1, 1)).item()

    envs, exact = make_vec("Pendulum-v1", 1), product()
    envs.reset(seed=0)
    with torch.autocast("cpu"):
        assert envs.rollout(reporting(product), 1).extras["value"].item() == product() != exact
    assert envs.rollout(reporting(product), 1).extras["value"].item() == exact


def test_a_function_is_refused_where_jax_is_set_otherwise(project, monkeypatch):
    """With a stand-in, since JAX is large. The real one has the same `config.values`."""
    source = (
        "import types\nconfig = types.SimpleNamespace(values={'jax_enable_x64': True})\ndef tanh(x): return x"
    )
    project.write({"site-packages/jax.py": source})
    monkeypatch.syspath_prepend(project.folder / "site-packages")
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    jax = project.load("jax")
    policy, other = Policy(lambda seen: jax.tanh(seen)), Policy(lambda seen: seen)
    actor_of(policy, REAL, REAL)
    for one in (policy, other):
        monkeypatch.setattr(one, "pack", lambda packed=one.pack(): packed)  # noqa: B008
    jax.config.values["jax_enable_x64"] = False
    actor_of(other, REAL, REAL)
    with pytest.raises(PolicyError, match=r"jax_enable_x64 is True at the trainer.*JAX_ENABLE_X64=True"):
        actor_of(policy, REAL, REAL)


steps_done, session = 0, None


def remembering():
    """By the variable in which each keeps something."""
    calls, phase, turns, counter, ticks = 0, 0, 0, [0], itertools.count()
    frames, average, previous = deque(maxlen=4), None, None
    normaliser = gymnasium.wrappers.utils.RunningMeanStd(shape=(3,))

    counts, visits, nested = np.zeros(1 << 18), dict.fromkeys(range(2000), 0), [[0] * 100 for _ in range(100)]
    boxes, mixed = np.zeros(1, object), [*range(2000), lambda: None, 0]

    def counting(table, key):
        def function(seen):
            table[key] += 1

        return function

    def in_depth(seen):
        nested[-1][-1] += 1

    def by_global(seen):
        global steps_done
        steps_done += 1

    def by_cell(seen):
        nonlocal calls
        calls += 1

    def periodic(seen):
        nonlocal phase
        phase = (phase + 1) % 4

    def seldom(seen):
        nonlocal turns
        turns += bool(seen[0, 2] > 3)

    def by_item(seen):
        counter[0] += 1

    def smoothing(seen):
        nonlocal average
        average = seen if average is None else (average + seen) / 2

    def differencing(seen):
        nonlocal previous
        change, previous = seen - (seen if previous is None else previous), seen
        return change[:, :1]

    class Agent:
        epsilon, made = 1.0, 0

        def act(self, seen):
            self.epsilon *= 0.99999

        def __call__(self, seen):
            type(self).made += 1

    large = (counts, -1), (visits, 1999), (boxes, 0), (mixed, -1)
    return {
        "steps_done": by_global, "calls": by_cell, "phase": periodic, "turns": seldom, "counter": by_item,
        "average": smoothing, "previous": differencing, "epsilon": Agent().act, "made": Agent(),
        "ticks": lambda seen: next(ticks) * seen[:, :1], "frames": lambda seen: frames.append(seen),
        "normaliser": lambda seen: normaliser.update(seen), "nested": in_depth,
        **{f"table(?#{n})": counting(table, key) for n, (table, key) in enumerate(large)},
    }  # fmt: skip


def test_a_function_that_keeps_state_between_calls_is_refused(make_vec):
    envs = make_vec("Pendulum-v1", 1)
    for name, function in remembering().items():
        policy = Policy(lambda seen, f=function: seen[:, :1] * 0 if (own := f(seen)) is None else own)
        for _ in range(2):
            envs.reset(seed=0)
            with pytest.raises(farm_client.EnvError, match=rf"keeps state in `\S*{name}.*trainer.*state="):
                envs.rollout(policy, 32)


def test_lazy_values_caches_buffers_and_generators_are_no_state(make_vec):
    memo, table, buffer, rng, last = {}, np.full(9, np.nan), np.zeros((1, 1)), None, 0

    def function(seen, total):
        global session
        nonlocal rng, last
        if session is None:
            session, rng = threading.Lock(), np.random.default_rng(0)
        last = int(abs(seen[0, 2]))
        table[last] = memo.setdefault(last, last / 8)
        buffer[:] = table[last] + rng.random() + np.random.rand()
        total += 1
        return buffer, total, total

    def play(lengths):
        envs, policy = make_vec("Pendulum-v1", 1), Policy(function, state=0.0)
        envs.reset(seed=0)
        each = []
        for memo["update"], length in enumerate(lengths):
            each.append(envs.rollout(policy, length))
        assert each[-1].extras["value"][-1] == 40
        return np.concatenate([one.actions for one in each])

    assert_same(play([40]), play([1, 19, 20]))


def test_a_large_cache_and_a_large_buffer_are_no_state(make_vec):
    envs, memo, buffer = make_vec("Pendulum-v1", 1), dict.fromkeys(range(10, 2000)), np.zeros((1 << 18, 1))

    def function(seen):
        buffer[:1] = memo.setdefault(float(seen[0, 2]), float(seen[0, 2]))
        return buffer[:1]

    envs.reset(seed=0)
    rollout = envs.rollout(Policy(function), 32)
    assert_same(rollout.actions, rollout.observations[..., 2:])


def test_a_buffer_and_a_cache_are_no_state_beside_any_noise(make_vec):
    envs, memo, buffer = make_vec("Pendulum-v1", 1), {}, np.zeros((1, 1))

    def writing(draw):
        def function(seen):
            buffer[:] = memo.setdefault(int(seen[0, 2]), 0.5) + draw()
            return buffer

        return Policy(function)

    envs.reset(seed=0)
    for draw in (lambda: np.random.rand(), lambda: np.random.default_rng().random()):
        assert len(np.unique(envs.rollout(writing(draw), 32).actions)) == 32


def noisy():
    """Each output is drawn from another kind of generator."""
    modern, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    unseeded, used, bound = spaces.Dict(a=REAL), spaces.Box(0, 1, seed=0), np.random.rand

    def function(seen):
        draws = {
            "modern": modern.random,
            "legacy": legacy.randn,
            "plain": plain.random,
            "unseeded": lambda: unseeded.sample()["a"][0],
            "used": lambda: used.sample()[0],
            "bound": bound,
            "numpy": np.random.randn,
            "random": random.random,
        }
        extras = {name: [draw() for _ in seen] for name, draw in draws.items()}
        return np.array(extras["modern"])[:, None], extras

    return Policy(function)


def test_a_functions_noise_is_independent_and_follows_the_envs_seeds(make_vec):
    envs, policy = make_vec("Pendulum-v1", 4, envs_per_worker=2), noisy()

    def noise(seed, lengths):
        envs.reset(seed=seed)
        each = [envs.rollout(policy, length).extras for length in lengths]
        return np.array([np.concatenate([extras[name] for extras in each]) for name in each[0]])

    first, other = noise(0, [3, 3]), noise(10, [6])
    assert len(np.unique([first, other])) == first.size + other.size
    assert_same(noise(0, [1, 5]), first)


@slow
def test_a_functions_noise_is_the_same_after_a_crash(shared_box):
    def play(kills):
        policy, results = noisy(), []
        with farm_client.make_vec("Pendulum-v1", 2, shared_box.address, on_crash="replay") as envs:
            envs.reset(seed=0)
            for _ in range(3):
                results.append(envs.rollout(policy, 150).extras)
                if kills:
                    shared_box.kill_worker()
                    envs.call("spec")
        return results

    assert_same(play(kills=True), play(kills=False))


@slow
def test_torchs_noise_follows_the_seeds_and_leaves_its_global_generator_alone():
    torch = pytest.importorskip("torch")
    own = torch.Generator().manual_seed(0)
    policy = Policy(lambda seen: (torch.rand(1, 1), torch.rand(1, generator=own)))
    before = torch.get_rng_state()

    def noise(seed):
        actor, memories = actor_of(policy, REAL, REAL, PolicyStore(Config(allow_code=True))), seeded([seed])
        steps = [actor.act(np.zeros((1, 1)), memories) for _ in range(3)]
        return [number for actions, extras in steps for number in (actions.item(), extras["value"].item())]

    assert noise(0) == noise(0) and len({*noise(0), *noise(1)}) == 12
    assert torch.equal(torch.get_rng_state(), before)


class Global(gymnasium.Env):
    observation_space, action_space = REAL, REAL

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed), random.seed(seed)
        return np.zeros(1), {}

    def step(self, action):
        return np.random.randn(1) + random.gauss(0, 1), 0.0, False, False, {}


def test_a_policy_leaves_the_global_generators_to_the_env(make_vec):
    envs, local = make_vec(Global, 1), sync(Global, 1)
    envs.reset(seed=0)
    rollout = envs.rollout(noisy(), 5)
    local.reset(seed=0)
    assert_same(rollout.observations[1:], np.array([local.step(one)[0] for one in rollout.actions[:-1]]))


def giving(**extras):
    return Policy(lambda seen: (seen[:, :1] * 0, {key: [one] * len(seen) for key, one in extras.items()}))


@pytest.mark.parametrize("per_worker", [1, 2])
def test_extras_of_several_policies_do_not_depend_on_the_workers(make_vec, per_worker):
    envs = make_vec("Pendulum-v1", 2, envs_per_worker=per_worker)
    envs.reset(seed=0)
    extras = envs.rollout([giving(value=1), giving(value=0.5)], 1).extras
    assert_same(extras, {"value": np.array([[1, 0.5]])})
    for pair in ([giving(value=1.0), giving()], [giving(value=[1.0, 2.0]), giving(value=1.0)]):
        for policies in (pair, pair[::-1]):
            with pytest.raises(farm_client.EnvError, match="must have the same extras") as caught:
                envs.rollout(policies, 1)
            assert isinstance(caught.value, ValueError) and not caught.value.rollout.extras


@pytest.mark.parametrize("state", [0, False, np.zeros((), np.int8)])
def test_a_state_is_never_truncated_to_its_first_dtype(state):
    actor = actor_of(Policy(lambda seen, total: (seen, total + 200.5), state=state), REAL, REAL)
    with pytest.raises(ValueError, match=r"next state.*state=0\.0"):
        actor.act(np.zeros((1, 1)), seeded([0]))


class Cornered(gymnasium.Env):
    """Its observation is a mask, and after the last move it allows none."""

    observation_space, action_space = spaces.MultiBinary(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = np.array([1, 1, self.np_random.integers(2)], np.int8)
        return self.free.copy(), {}

    def step(self, action):
        assert self.free[action]
        self.free[action] = 0
        return self.free.copy(), 1.0, not self.free.any(), False, {}


def masked(seen):
    entropy = np.where(seen.any(1), 1.0, np.nan)
    return np.where(seen, 0.0, -np.inf), {"value": np.full(len(seen), 7.0), "entropy": entropy}


ON_NO_MOVES = {
    "masks": Policy(masked, "categorical"),
    "gives no action": Policy(
        lambda seen: (np.where(seen.any(1), seen.argmax(1), -1), np.full(len(seen), 7.0))
    ),
    "raises": Policy(lambda seen: ([np.flatnonzero(row)[0] for row in seen], np.full(len(seen), 7.0))),
}


@pytest.mark.parametrize("per_worker", [1, 3])
@pytest.mark.parametrize("way", ON_NO_MOVES)
def test_a_final_observation_needs_no_usable_action(make_vec, way, per_worker):
    envs, local = make_vec(Cornered, 3, envs_per_worker=per_worker), sync(Cornered, 3)
    envs.reset(seed=0)
    seen, _ = local.reset(seed=0)
    for length in (12, 1, 1, 1, 1):
        rollout = envs.rollout(ON_NO_MOVES[way], length)
        for step, actions in enumerate(rollout.actions):
            assert_same(rollout.observations[step], seen)
            assert (
                rollout.extras["value"][step].tolist() == (7.0 * (seen.any(1) | (way != "raises"))).tolist()
            )
            seen, *_ = local.step(actions)
        assert all(np.isfinite(column).all() for column in rollout.extras.values())


def test_a_fault_beside_a_final_observation_is_still_reported(make_vec):
    envs = make_vec(Cornered, 3, envs_per_worker=3)
    envs.reset(seed=0)
    with pytest.raises(farm_client.EnvError, match="NaN or infinity in logits"):
        envs.rollout(Policy(lambda seen: np.where(seen * [1, 1, 0], 0.0, -np.inf), "categorical"), 12)


class Clock(gymnasium.Env):
    observation_space, action_space = REAL, REAL

    def __init__(self, start):
        self.start = start

    def reset(self, *, seed=None, options=None):
        self.time = self.start
        return np.array([self.time]), {}

    def step(self, action):
        self.time += 1
        return np.array([self.time]), 0.0, self.time == 14, False, {}


def test_collect_gives_every_complete_segment_before_a_policys_error(make_vec):
    def fragile(seen):
        assert seen[0, 0] != 2
        return seen

    envs, found = make_vec([partial(Clock, 0.0), partial(Clock, 10.0)], envs_per_worker=1), []
    with (
        pytest.raises(farm_client.EnvError, match="fragile"),
        farm_client.collect(envs, Policy(fragile), 4) as c,
    ):
        found.extend((one.env_id, one.next_observation.tolist()) for one in c)
    assert found == [(1, [14.0])]


def test_a_segment_that_ends_where_the_policy_fails_has_its_next_observation(make_vec):
    def fragile(seen):
        assert seen[0, 0] != 1
        return seen

    envs, found = make_vec([partial(Clock, 0.0), partial(Clock, 13.0)], envs_per_worker=2), []
    with pytest.raises(farm_client.EnvError), farm_client.collect(envs, Policy(fragile), 4) as segments:
        found.extend(one.next_observation.tolist() for one in segments)
    assert found == [[14.0]]
