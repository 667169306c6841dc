"""`make_vec` against `SyncVectorEnv`."""

import contextlib
import copy
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ale_py
import gymnasium
import minigrid
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers

import farm_client
from harness import TOKEN, assert_same, clean_environment, play_alike, sync, wait_until
from sims import Scripted, Walk, fail_on_one, fresh, picture

gymnasium.register_envs(ale_py)
gymnasium.register_envs(minigrid)
pytestmark = pytest.mark.filterwarnings("ignore")


def play_with_masks(remote, local, steps):
    """For any autoreset mode: what has ended is reset by hand where nothing else does it."""
    assert_same(remote.reset(seed=3), local.reset(seed=3))
    local.action_space.seed(0)
    for step in range(steps):
        actions = local.action_space.sample()
        expected = local.step(actions)
        assert_same(remote.step(actions), expected, f"step {step}")
        mask = expected[2] | expected[3]
        if local.autoreset_mode != AutoresetMode.DISABLED:
            mask = (np.arange(local.num_envs) == 1) & (step % 17 == 0)
        if mask.any():
            assert_same(remote.reset(options={"reset_mask": mask}), local.reset(options={"reset_mask": mask}))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "name",
    [
        "CartPole-v1",
        "Blackjack-v1",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("Taxi-v4", "Humanoid-v5", "ALE/Breakout-v5")
        ),
        pytest.param("MiniGrid-LavaGapS5-v0", marks=pytest.mark.slow),
    ],
)
def test_real_envs_equal_the_sync_vector_env(make_vec, name, mode):
    remote, local = make_vec(name, 5, autoreset_mode=mode), sync(name, 5, mode)
    assert (remote.action_space, remote.metadata) == (local.action_space, local.metadata)
    play_with_masks(remote, local, 230)


BOX = spaces.Box(0, 1, (2,))
EVERY_SPACE = [
    spaces.Dict(
        [("z", spaces.MultiBinary(3)), ("a", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Text(3)]))]
    ),
    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 9, (), np.int16)]),
    spaces.Sequence(BOX),
    spaces.Sequence(BOX, stack=True),
    spaces.Graph(BOX, spaces.Discrete(2)),
    spaces.OneOf([BOX, spaces.Discrete(2)]),
]


@pytest.mark.parametrize("space", EVERY_SPACE, ids=lambda space: type(space).__name__)
def test_every_space_works_for_observations_and_actions(make_vec, space):
    factory = fresh(lambda: Scripted(observation_space=copy.deepcopy(space), action_space=space))
    remote = make_vec(factory, 3, envs_per_worker=2, autoreset_mode="SameStep")
    local = sync(factory, 3, AutoresetMode.SAME_STEP)
    assert remote.observation_space == local.observation_space
    play_alike(remote, local, 8)


def test_an_observation_is_cast_to_its_spaces_dtype_as_in_the_sync_vector_env(make_vec):
    factory = fresh(on_step=lambda env, _: (np.full(2, 0.1), np.float32(0.1), 0, 0, {}))
    play_alike(make_vec(factory, 2, envs_per_worker=2), sync(factory, 2), 2)


@pytest.mark.parametrize("envs_per_worker", [1, 2, 3])
def test_infos_keep_every_value_and_their_masks_however_the_envs_are_packed(make_vec, envs_per_worker):
    infos = [{"score": 0}, {"score": 0.7}, {"score": 1, "only": "me"}]
    envs = make_vec(
        [fresh(on_reset=lambda env, i=i: (np.zeros(2), i)) for i in infos], envs_per_worker=envs_per_worker
    )
    expected = {
        "score": [0, 0.7, 1],
        "_score": [True] * 3,
        "only": [None, None, "me"],
        "_only": [False, False, True],
    }
    assert_same(envs.reset()[1], {key: np.array(values) for key, values in expected.items()})


def test_the_final_observation_survives_an_autoreset_into_the_same_buffer(make_vec):
    def write(env, value):
        env.buffer = getattr(env, "buffer", np.zeros(2, np.float32))
        env.buffer[:] = value
        return env.buffer

    factory = fresh(
        on_reset=lambda env: (write(env, 0), {}), on_step=lambda env, _: (write(env, 9), 0, 1, 0, {})
    )
    envs = make_vec(factory, 1, autoreset_mode=AutoresetMode.SAME_STEP)
    envs.reset()
    observations, *_, info = envs.step([0])
    assert (observations.tolist(), info["final_obs"][0].tolist()) == ([[0, 0]], [9, 9])


def test_resetting_one_env_twice_leaves_the_others_and_the_options_alone(make_vec):
    envs = make_vec(fresh(Walk), 4, envs_per_worker=2)
    before, _ = envs.reset(seed=np.int64(0))
    options = {"reset_mask": np.array([False, True, False, False]), "start": 1000}
    for _ in range(2):
        after, _ = envs.reset(options=options)
        assert (after[[0, 2, 3]] == before[[0, 2, 3]]).all() and after[1, 0] > 900
    assert (list(options), envs.get_attr("resets")) == (["reset_mask", "start"], (1, 3, 1, 1))


def test_seed_lists_kwargs_attributes_and_frames_go_to_each_env(make_vec):
    lengths = [{"length": n} for n in (2, 3, 4)]
    remote = make_vec(Walk, env_kwargs=lengths, envs_per_worker=2, render_mode="rgb_array")
    local = SyncVectorEnv([partial(Walk, render_mode="rgb_array", **own) for own in lengths])
    for envs in (remote, local):
        envs.set_attr("drift", [1.0, 2.0, 3.0])
        envs.set_attr("pause", 0)
    play_alike(remote, local, 9)
    assert_same(remote.reset(seed=[5, None, 7]), local.reset(seed=[5, None, 7]))
    for name in ("drift", "observe", "np_random_seed"):
        assert_same(remote.get_attr(name), local.get_attr(name))
    assert_same(remote.render(), local.render())
    assert remote.call("variable", "NO_SUCH") == (None,) * 3
    with pytest.raises(ValueError, match="2 items for 3 envs"):
        remote.set_attr("drift", [1, 2])


def test_a_list_of_ids_makes_one_vector(shared_box):
    names = ["CartPole-v0", "CartPole-v1", "CartPole-v1"]
    with farm_client.make_vec(names, address=shared_box.address) as remote:
        play_alike(remote, SyncVectorEnv([partial(gymnasium.make, name) for name in names]), 30)
        assert [spec.id for spec in remote.get_attr("spec")] == names


@pytest.mark.parametrize("envs_per_worker", [1, 2])
def test_envs_with_different_spaces_are_refused_and_released(reusing_box, envs_per_worker):
    with pytest.raises(RuntimeError, match=r"(?s)Env 1 .*same spaces"):
        farm_client.make_vec(
            [fresh(), fresh(Walk)], None, reusing_box.address, envs_per_worker=envs_per_worker
        )
    assert not reusing_box.held()


def test_gymnasiums_vector_wrappers_and_its_make_vec_work(address):
    def wrapped(envs):
        envs = vector_wrappers.NormalizeReward(vector_wrappers.NormalizeObservation(envs))
        return vector_wrappers.DictInfoToList(vector_wrappers.ClipReward(envs, -1, 1))

    remote = gymnasium.make_vec("farm_client:Farm-v0", 4, env="CartPole-v1", address=address)
    with contextlib.closing(remote):
        assert isinstance(remote, farm_client.RemoteVectorEnv)
        assert TOKEN not in repr(remote.spec)
        play_alike(wrapped(remote), wrapped(sync("CartPole-v1", 4)), 60)


@pytest.mark.parametrize("actions", [[0] * 3, np.zeros((4, 1), int), [0, 0, 0, [0, 1]], 1, None], ids=repr)
def test_a_batch_of_the_wrong_shape_is_refused_before_any_env_steps(make_vec, actions):
    envs = make_vec(fresh(Walk), 4, envs_per_worker=2)
    envs.reset()
    with pytest.raises(ValueError, match=r"must have the shape \(4,\)"):
        envs.step(actions)
    assert envs.get_attr("time") == (0,) * 4


def test_an_error_names_the_envs_index_and_the_vector_goes_on(make_vec):
    envs = make_vec(fresh(on_step=fail_on_one), 4, envs_per_worker=2)
    envs.reset()
    with pytest.raises(ZeroDivisionError, match="Env 3 ") as caught:
        envs.step([0, 0, 0, 1])
    assert caught.value.index == 3
    assert envs.step([0] * 4)[1].tolist() == [1] * 4


def test_only_known_envs_are_packed_unasked(serve):
    box = serve("--import", "sims")
    for name, wrappers, workers in (
        ("CartPole-v1", [gymnasium.wrappers.RecordEpisodeStatistics], min(box.status()["cores"], 3)),
        ("CartPole-v1", ["sims:AddOne"], 3),
        ("Walk-v0", [], 3),
    ):
        with farm_client.make_vec(name, 3, box.address, wrappers=wrappers):
            assert len(box.held()) == workers


def test_two_trainers_cannot_deadlock_on_half_a_farm_each(serve):
    box = serve("--workers", 3)

    def train(_):
        for _ in range(10):
            with farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=1) as envs:
                envs.reset()
                wait_until(lambda: len(box.held()) == 2)  # the other gives its two back one by one

    with ThreadPoolExecutor() as pool:
        list(pool.map(train, range(2)))


@pytest.mark.slow
def test_workers_start_in_parallel_with_a_progress_bar_on_a_terminal(shared_box, tmp_path):
    script = f"""
import farm_client, os, sims, time
def meet():
    open(os.path.join({str(tmp_path)!r}, str(os.getpid())), "w").close()
    while len(os.listdir({str(tmp_path)!r})) < 2:  # each constructor ends only once the other has begun
        time.sleep(0.05)
    return sims.Walk(start_pause=2.5)
farm_client.make_vec(meet, 2).close()
"""
    terminal, stderr = pty.openpty()
    environment = clean_environment(FARM_ADDRESS=shared_box.address)
    subprocess.run([sys.executable, "-c", script], env=environment, stderr=stderr, check=True, timeout=100)
    assert b"] 0/2" in os.read(terminal, 1 << 16)
    os.close(terminal)
    os.close(stderr)


def test_a_native_vector_env_runs_in_each_worker(make_vec):
    play_alike(
        make_vec("CartPole-v1", 64, native=True, envs_per_worker=64),
        gymnasium.make_vec("CartPole-v1", 64),
        60,
    )
    envs = make_vec("CartPole-v1", 64, native=True, batch_size=32)
    envs.async_reset(seed=0)
    seen = set()
    while len(seen) < 64:
        observations, *_, info = envs.recv()
        assert observations.shape == (32, 4)
        seen |= set(info["env_id"])
        envs.send(np.zeros(32, int), info["env_id"])
    with pytest.raises(farm_client.UnknownEnv, match="no vector implementation"):
        make_vec("Pendulum-v1", 2, native=True)


@pytest.mark.slow
def test_ales_own_vector_env_and_an_envpool_are_served(make_vec):
    import envpool

    local = gymnasium.make_vec("ALE/Breakout-v5", 2)
    remote = make_vec("ALE/Breakout-v5", 4, native=True, envs_per_worker=2)
    assert_same(remote.reset(seed=0)[0][:2], local.reset(seed=0)[0])
    observations, *_, info = remote.step(np.ones(4, int))
    assert_same(observations[:2], local.step(np.ones(2, int))[0])
    assert info["env_id"].tolist() == [0, 1, 2, 3]

    def pool(num_envs, seed):
        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    remote, local = make_vec(pool, 4, native=True, envs_per_worker=2, seed=7), pool(4, 7)
    assert_same(remote.reset()[0], local.reset()[0])
    for _ in range(30):
        assert_same(remote.step(np.ones(4, int))[:4], local.step(np.ones(4, int))[:4])


@pytest.mark.parametrize(
    ("noisy", "compress", "least", "most"),
    [(False, "auto", 0, 0.02), (False, False, 1, 1.01), (True, "auto", 1, 1.01)],
)
def test_compression_is_lossless_and_on_where_it_pays(make_vec, noisy, compress, least, most):
    factory = fresh(
        observation_space=spaces.Box(0, 255, (200, 200), np.uint8),
        on_reset=lambda env: (picture(env, noisy), {}),
        on_step=lambda env, _: (picture(env, noisy), 0.0, False, False, {}),
    )
    envs = make_vec(factory, 2, envs_per_worker=2, compress=compress)
    before = envs.bytes_moved
    play_alike(envs, sync(factory, 2), 99)
    # Compressing noise would add a 64th.
    assert least <= (envs.bytes_moved - before) / (100 * 2 * 200 * 200) <= most


def test_closing_in_mid_step_frees_the_workers(shared_box):
    envs = farm_client.make_vec(partial(Walk, pause=100), 2, shared_box.address)
    envs.reset()
    envs.send([0, 0])
    envs.close()
    wait_until(lambda: not shared_box.held())


def test_an_observation_that_does_not_fit_names_its_env(make_vec):
    envs = make_vec([fresh(), fresh(on_reset=lambda env: (np.zeros(3), {}))], envs_per_worker=2)
    with pytest.raises(ValueError, match=r"Env 1 .*does not fit"):
        envs.reset()


def test_an_info_key_that_cannot_travel_spoils_no_other(make_vec):
    info = make_vec(fresh(on_reset=lambda env: (np.zeros(2), {object(): 1, "x": 2})), 1).reset()[1]
    assert info["x"].tolist() == [2]


@pytest.mark.slow
def test_each_packed_envs_reset_has_its_own_deadline(make_vec):
    envs = make_vec(fresh(Walk), 12, envs_per_worker=12, call_timeout=2)
    envs.set_attr("reset_pause", 0.5)
    assert envs.reset()[0].shape == (12, 2)
