"""The oracle is plain Stable-Baselines3 on a `DummyVecEnv`, made to take the actions that the farm chose."""

import contextlib
import copy
import gc
import importlib
import subprocess
import sys
import warnings
import weakref
from functools import partial

import numpy as np
import pytest

import farm_client
import learner_sims  # noqa: F401
from harness import assert_same, clean_environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*render_mode"),
    pytest.mark.filterwarnings("error:.*not on the farm"),
]
COUNT = 3
SMALL = {
    "PPO": {"n_steps": 24, "batch_size": 72, "n_epochs": 2},
    "A2C": {"n_steps": 6},
    "SAC": {"learning_starts": 20, "batch_size": 8, "buffer_size": 600, "actor_lag": 8},
    "TD3": {"learning_starts": 20, "batch_size": 8, "buffer_size": 600, "train_freq": 5},
    "DDPG": {"learning_starts": 20, "batch_size": 8, "buffer_size": 600},
    "DQN": {"learning_starts": 20, "batch_size": 8, "buffer_size": 600, "target_update_interval": 30},
}
POLICIES = {"image": "CnnPolicy", "dict": "MultiInputPolicy"}


@pytest.fixture(scope="module")
def sb3():
    """Loaded only now: collecting the plain suite must not cost an import of torch."""
    library = pytest.importorskip("stable_baselines3")
    for name in ("env_util", "evaluation", "vec_env", "callbacks", "noise"):
        importlib.import_module(f"stable_baselines3.common.{name}")
    return library


@pytest.fixture(scope="module")
def box(serve_module):
    """It runs no client's code."""
    return serve_module("--import", "learner_sims", "--import", "trainer_sims", "--reuse", "--workers", 6)


@pytest.fixture
def remote(sb3, box):
    made = []

    def make(env="Course-v0", count=COUNT, address=box.address, **kwargs):
        made.append(farm_client.sb3.make_vec_env(env, count, address, envs_per_worker=2, **kwargs))
        return made[-1]

    yield make
    for envs in made:
        envs.close()


def local(sb3, count=COUNT, **kwargs):
    return sb3.common.env_util.make_vec_env("Course-v0", count, env_kwargs=kwargs)


def build(library, name, envs, policy="MlpPolicy", **kwargs):
    settings = SMALL[name] | {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}} | kwargs
    if library is not farm_client.sb3:
        settings.pop("actor_lag", None)
    return getattr(library, name)(policy, envs, **settings)


def watcher(sb3, at_step=lambda callback: True):
    """Keeps what a callback finds in `locals` at each step, and the buffer after each rollout."""

    class Watcher(sb3.common.callbacks.BaseCallback):
        def __init__(self):
            super().__init__()
            self.steps, self.buffers = [], []

        def _on_step(self):
            names = ("actions", "clipped_actions", "buffer_actions", "values", "log_probs", "n_steps")
            names += ("new_obs", "obs_tensor", "rewards", "dones", "infos")
            step = copy.deepcopy({name: self.locals[name] for name in names if name in self.locals})
            step |= {name: float(self.locals[name]) for name in ("idx", "done") if name in self.locals}
            if "clipped_actions" in step:  # SB3 gives a MultiBinary floats
                step["clipped_actions"] = step["clipped_actions"].astype(self.model.action_space.dtype)
            for info in step["infos"]:
                info.get("episode", {}).pop("t", None)
            self.steps.append(step | {"timesteps": self.num_timesteps})
            return at_step(self) is not False

        def _on_rollout_end(self):
            if buffer := getattr(self.model, "rollout_buffer", None):
                self.buffers.append(copy.deepcopy(arrays_of(buffer)))

    return Watcher()


def arrays_of(buffer):
    return {name: value for name, value in vars(buffer).items() if type(value) in (np.ndarray, dict)}


def force_actions(model, steps):
    import torch

    recorded = iter(steps)

    def forward(observations):
        actions = torch.as_tensor(next(recorded)["actions"])
        values, log_probs, _ = model.policy.evaluate_actions(observations, actions)
        return actions, values, log_probs

    def sample(*_):
        actions = next(recorded)["actions"]
        return actions, model.policy.scale_action(actions) if actions.dtype.kind == "f" else actions

    if hasattr(model, "rollout_buffer"):
        model.policy.forward = forward
    else:
        model._sample_action = sample


def assert_near(actual, expected, path="value"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_near(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_near(*pair, f"{path}[{index}]")
    else:
        assert type(actual) is type(expected), path
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=path, strict=True)


def frozen_normaliser(sb3, envs, **kwargs):
    envs = sb3.common.vec_env.VecNormalize(envs, training=False, clip_obs=3, **kwargs)
    moments = envs.obs_rms["joints"] if kwargs else envs.obs_rms
    moments.mean, moments.var = moments.mean + 20, moments.var * 50
    return envs


@pytest.mark.parametrize(
    ("name", "observations", "actions", "wrapper"),
    [
        ("PPO", "vector", "box", "frozen"),
        ("PPO", "dict", "multi", "frozen"),
        ("A2C", "image", "discrete", None),
        ("A2C", "counts", "binary", None),
        ("SAC", "vector", "box", "moving"),
        ("TD3", "dict", "box", None),
        ("DDPG", "vector", "box", None),
        ("DQN", "vector", "discrete", None),
    ],
)
def test_callbacks_buffers_logs_and_weights_are_sb3s_for_the_same_actions(
    sb3, remote, name, observations, actions, wrapper
):
    def reward_more(callback):
        callback.locals["rewards"][0] += 1

    def run(library, envs, steps=None):
        if wrapper == "frozen":
            envs = frozen_normaliser(
                sb3, envs, **{"norm_obs_keys": ["joints"]} if observations == "dict" else {}
            )
        elif wrapper:
            envs = sb3.common.vec_env.VecNormalize(envs)
        model = build(library, name, envs, POLICIES.get(observations, "MlpPolicy"))
        callback = watcher(sb3, reward_more)
        if steps:
            force_actions(model, steps)
        model.learn(60, callback).learn(60, callback, reset_num_timesteps=False)
        episodes = [(one["r"], one["l"]) for one in model.ep_info_buffer]
        assert len(episodes) > 10 and envs.get_attr("steps") == [model.num_timesteps // COUNT] * COUNT
        return {
            "steps": callback.steps,
            "buffers": callback.buffers or arrays_of(model.replay_buffer),
            "episodes": np.array(episodes),
            "successes": list(model.ep_success_buffer),
            "weights": dict(model.policy.state_dict()),
        }

    kinds = {"observations": observations, "actions": actions}
    ours = run(farm_client.sb3, remote(**kinds))
    assert_near(ours, run(sb3, local(sb3, **kinds), ours["steps"]))


def test_hindsight_replay_with_an_update_after_each_episode_learns_as_sb3s(sb3, remote):
    """The buffer calls the envs' `compute_reward` while they are ahead, which is no reason to slow down."""

    def run(library, envs, steps=None):
        settings = {"replay_buffer_class": sb3.HerReplayBuffer, "train_freq": (1, "episode")}
        model, callback = build(library, "TD3", envs, "MultiInputPolicy", **settings), watcher(sb3)
        if steps:
            force_actions(model, steps)
        model.learn(60, callback)
        assert model._n_updates > 2
        return {"steps": callback.steps, "weights": dict(model.policy.state_dict())}

    ours = run(farm_client.sb3, remote(count=1, observations="goal"))
    assert_near(ours, run(sb3, local(sb3, 1, observations="goal"), ours["steps"]))


@pytest.mark.parametrize("actions", ["box", "multi", "binary"])
def test_the_farm_samples_from_ppos_policy_under_moving_statistics(sb3, remote, actions):
    """The farm's own log-probabilities show that it saw what the buffer holds. So the first ratio is 1."""
    import torch

    envs = remote(actions=actions)
    start, rollouts = envs._inner().rollout_async, []
    envs._inner().rollout_async = lambda *args: rollouts.append(start(*args)) or rollouts[-1]
    model = build(farm_client.sb3, "PPO", sb3.common.vec_env.VecNormalize(envs), learning_rate=0.05)
    train, ratios, callback = model.train, [], watcher(sb3)

    def checked_train():
        (batch,) = model.rollout_buffer.get()
        with torch.no_grad():
            ratios.append(
                model.policy.evaluate_actions(batch.observations, batch.actions)[1] - batch.old_log_prob
            )
        train()

    model.train = checked_train
    model.learn(3 * 24 * COUNT, callback)
    assert torch.cat(ratios).abs().max() < 1e-5
    assert [len(one.result()) for one in rollouts] == [1, 4, 16, 3, 24, 24]
    farms = np.concatenate([one.result().extras["log_prob"] for one in rollouts])
    assert_near(farms, np.concatenate([buffer["log_probs"] for buffer in callback.buffers]))
    twin = sb3.common.vec_env.VecNormalize(local(sb3, actions=actions))
    twin.seed(0)
    twin.reset()
    for step in callback.steps:
        assert_near(step["rewards"], twin.step(step["clipped_actions"])[1])
    assert_same(vars(model.env.obs_rms), vars(twin.obs_rms))


@pytest.mark.parametrize("lag", [0, 10])
def test_an_off_policy_actor_lags_no_more_than_it_is_told(sb3, remote, lag):
    """Each update writes its number into the actor, and the actions show it."""
    import torch

    model = build(farm_client.sb3, "TD3", remote(), train_freq=2, learning_starts=0, actor_lag=lag)
    layer, callback = model.actor.mu[-2], watcher(sb3)

    def train(**_):
        with torch.no_grad():
            layer.weight.zero_()
            layer.bias.fill_(np.arctanh(model.num_timesteps / COUNT / 100))

    model.train = train
    train()
    model.learn(60 * COUNT, callback)
    versions = np.array([round(step["buffer_actions"][0, 0] * 100) for step in callback.steps])
    late = np.arange(60) - versions  # SB3's own weights are up to one step old, at this train_freq
    assert late.min() == 0 and lag <= late.max() <= lag + 1
    with pytest.raises(ValueError, match="actor_lag must be"):
        build(farm_client.sb3, "TD3", model.env, actor_lag=-1)


def test_the_warm_up_and_the_noise_are_spread_as_sb3s(sb3, remote):
    noises = sb3.common.noise
    model = build(farm_client.sb3, "TD3", remote(), learning_starts=900, gradient_steps=0)
    for noise in (
        noises.NormalActionNoise(np.array([0.1, 0]), np.array([0.05, 0.2])),
        noises.OrnsteinUhlenbeckActionNoise(np.array([0.5, 0]), np.array([0.3, 0.1]), theta=2, dt=0.1),
    ):
        plain = build(sb3, "TD3", local(sb3), learning_starts=900, gradient_steps=0)
        spreads = []
        for one in (model, plain):
            one.action_noise, callback = noise, watcher(sb3)
            one.actor.mu[-2].weight.data.zero_()
            one.learn(2400, callback)
            actions = np.array([step["buffer_actions"] for step in callback.steps])
            spreads.append([(part.mean((0, 1)), part.std((0, 1))) for part in np.split(actions, [300])])
        np.testing.assert_allclose(spreads[0][0], spreads[1][0], atol=0.08)
        np.testing.assert_allclose(spreads[0][1], spreads[1][1], atol=0.03)


def test_dqn_explores_by_its_schedule(sb3, remote):
    settings = {"learning_starts": 0, "gradient_steps": 0, "exploration_fraction": 0.5}
    model = build(farm_client.sb3, "DQN", remote(actions="discrete"), exploration_final_eps=0, **settings)
    model.q_net.q_net[-1].bias.data[2] = 1000
    model.learn(2400, callback := watcher(sb3))
    others = np.array([step["actions"] != 2 for step in callback.steps]).reshape(4, -1).mean(1)
    np.testing.assert_allclose(others, [0.75 * 0.75, 0.75 * 0.25, 0, 0], atol=0.06)


def test_a_normalised_run_that_is_resumed_ends_with_the_weights_of_an_unbroken_one(
    sb3, remote, box, tmp_path
):
    torch, normalized = importlib.import_module("torch"), sb3.common.vec_env.VecNormalize
    envs = normalized(remote())
    unbroken = build(farm_client.sb3, "PPO", envs).learn(24 * COUNT)
    with envs.snapshot() as snapshot:
        unbroken.progress = torch.get_rng_state(), np.random.get_state(), envs.returns
        unbroken.save(tmp_path / "model")
        envs.save(tmp_path / "statistics")
        unbroken.learn(24 * COUNT, reset_num_timesteps=False)
        resumed = farm_client.resume(snapshot, box.address)
    with resumed:
        envs = normalized.load(tmp_path / "statistics", resumed)
        model = farm_client.sb3.PPO.load(tmp_path / "model", envs, "cpu", force_reset=False)
        torch_state, numpy_state, envs.returns = model.progress
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        model.learn(24 * COUNT, reset_num_timesteps=False)
    assert_same(model.policy.parameters_to_vector(), unbroken.policy.parameters_to_vector())


def test_a_run_that_a_callback_stops_goes_on_later_and_loads_without_envfarm(sb3, remote, tmp_path):
    def interfere(callback):
        if callback.n_calls == 8:
            callback.model.save(tmp_path / "early")
        return callback.n_calls != 10

    envs = sb3.common.vec_env.VecNormalize(remote(), norm_reward=False)
    model, callback = build(farm_client.sb3, "SAC", envs), watcher(sb3, interfere)
    assert model.learn(1000, callback).num_timesteps == 10 * COUNT
    model.learn(30 * COUNT, callback, reset_num_timesteps=False)
    assert [step["infos"][0]["steps"] for step in callback.steps] == list(range(1, 41))
    model.save(tmp_path / "model")
    envs.save(tmp_path / "statistics")
    model.save_replay_buffer(tmp_path / "buffer")
    script = """
import pickle, sys
sys.modules["farm_client"] = sys.modules["farm"] = None
from stable_baselines3 import SAC
SAC.load("early")
model, statistics = SAC.load("model"), pickle.load(open("statistics", "rb"))
model.load_replay_buffer("buffer")
print(model.predict(statistics.normalize_obs(statistics.old_obs), deterministic=True)[0].tolist())
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, env=clean_environment(), text=True)
    assert_near(np.float32(eval(output)), model.predict(model._last_obs, deterministic=True)[0])
    loaded = farm_client.sb3.SAC.load(tmp_path / "model", envs, device="cpu")
    assert loaded.learn(30, reset_num_timesteps=False).num_timesteps == 50 * COUNT and loaded.actor_lag == 8


def test_a_crash_changes_nothing_that_is_learnt(sb3, remote, serve):
    box = serve("--import", "learner_sims", "--workers", 3)

    def weights(crash_at):
        with remote(address=box.address, on_crash="replay") as envs:
            model = build(farm_client.sb3, "SAC", envs)
            model.learn(120, watcher(sb3, lambda one: one.n_calls != crash_at or box.kill_worker()))
        return model.policy.parameters_to_vector()

    assert_same(weights(crash_at=17), weights(crash_at=None))


def test_evaluate_policy_plays_sb3s_episodes_and_then_new_ones_that_follow_the_seed(sb3, remote, tmp_path):
    ours = frozen_normaliser(sb3, remote(seed=5, monitor_dir=tmp_path))
    theirs = frozen_normaliser(sb3, local(sb3))
    theirs.seed(5)
    model = build(sb3, "PPO", frozen_normaliser(sb3, local(sb3)))
    model.policy.action_net.weight.data *= 200
    play = partial(farm_client.sb3.evaluate_policy, model, ours, return_episode_rewards=True)
    expected = sb3.common.evaluation.evaluate_policy(model, theirs, COUNT, return_episode_rewards=True)
    first, second = play(COUNT), play(7)
    np.testing.assert_allclose(np.sort(first), np.sort(expected), 1e-4)
    assert len(set(first[0] + second[0])) == 10
    assert sorted(sb3.common.monitor.load_results(str(tmp_path)).r) == pytest.approx(
        sorted(first[0] + second[0])
    )
    ours.seed(5)
    assert (play(COUNT), play(7)) == (first, second)
    ours.seed(5)
    assert play(COUNT, deterministic=False)[0] != first[0]
    with pytest.raises(AssertionError, match="below threshold"):
        play(reward_threshold=1000)
    steps = []
    with pytest.warns(UserWarning, match="`callback`") as caught:
        lengths = [play(2, callback=lambda *_: steps.append(1))[1] for _ in range(2)]
    assert sum(one.category is not ResourceWarning for one in caught) == 1 and len(steps) == np.sum(lengths)


def test_evaluate_policy_takes_images_as_predict_does_and_the_mode_of_gsde(sb3, remote):
    theirs = local(sb3, observations="image")
    model = build(sb3, "SAC", theirs, "CnnPolicy", use_sde=True)
    theirs.seed(2)
    actual = farm_client.sb3.evaluate_policy(model, remote(observations="image", seed=2), COUNT)
    np.testing.assert_allclose(actual, sb3.common.evaluation.evaluate_policy(model, theirs, COUNT), 1e-4)


def test_evaluate_policy_cuts_no_episode_of_an_env_without_a_time_limit(sb3, remote, monkeypatch):
    monkeypatch.setattr("farm_client.evaluation.playing.STEP_LIMIT", 2)
    model = build(sb3, "PPO", theirs := local(sb3))
    theirs.seed(5)
    actual = farm_client.sb3.evaluate_policy(model, remote(seed=5), COUNT)
    np.testing.assert_allclose(actual, sb3.common.evaluation.evaluate_policy(model, theirs, COUNT), 1e-4)


def test_evaluate_policy_exports_a_bare_policy_once_and_keeps_it_alive_no_longer(sb3, remote, monkeypatch):
    export, exports = farm_client.Policy.from_torch, []
    monkeypatch.setattr(
        farm_client.Policy, "from_torch", lambda *args, **named: exports.append(1) or export(*args, **named)
    )
    policy, ours, theirs = build(sb3, "PPO", local(sb3)).policy, remote(), local(sb3)
    for _ in range(2):
        policy.action_net.bias.data += 1
        ours.seed(5), theirs.seed(5)
        expected = sb3.common.evaluation.evaluate_policy(policy, theirs, COUNT)
        np.testing.assert_allclose(farm_client.sb3.evaluate_policy(policy, ours, COUNT), expected, 1e-4)
    policy = weakref.ref(policy)
    gc.collect()
    assert len(exports) == 1 and policy() is None


def test_eval_callback_logs_saves_and_stops_as_sb3s(sb3, remote, tmp_path):
    normalised, stop = sb3.common.vec_env.VecNormalize, sb3.common.callbacks.StopTrainingOnRewardThreshold(-1)
    tests, folders = normalised(remote(seed=9)), {"log_path": tmp_path, "best_model_save_path": tmp_path}
    callback = farm_client.sb3.EvalCallback(tests, stop, n_eval_episodes=8, eval_freq=15, **folders)
    model = build(farm_client.sb3, "A2C", normalised(remote())).learn(1000, callback)
    assert model.num_timesteps == 15 * COUNT and (tmp_path / "best_model.zip").exists()
    assert_same(tests.obs_rms.mean, model.env.obs_rms.mean)
    logged = np.load(tmp_path / "evaluations.npz")
    assert logged["results"].mean() == pytest.approx(callback.best_mean_reward)
    assert logged["successes"].shape == (1, 8) and (logged["ep_lengths"][logged["successes"]] == 9).all()


def learn_with_one_warning(model, words, callback=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(100, callback).learn(50, callback)
    (message,) = [str(one.message) for one in caught if "not on the farm" in str(one.message)]
    assert words in message
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize("cause", ["gSDE", "VecFrameStack", "DummyVecEnv", "`forward`", "Quiet", "random"])
def test_what_cannot_run_on_the_farm_learns_as_in_sb3_with_one_warning(sb3, remote, cause):
    import torch

    class Own(sb3.ppo.MlpPolicy):
        def forward(self, observations, deterministic=False):
            return super().forward(observations, deterministic=True)

    class Quiet(sb3.common.noise.ActionNoise):
        def __call__(self):
            return np.zeros(2, np.float32)

    class Shaky(sb3.common.torch_layers.FlattenExtractor):
        def forward(self, observations):
            return observations + torch.randn_like(observations)

    name, settings = {
        "gSDE": ("PPO", {"use_sde": True}),
        "`forward`": ("A2C", {"policy": Own}),
        "Quiet": ("TD3", {"action_noise": Quiet()}),
        "random": ("PPO", {"policy_kwargs": {"features_extractor_class": Shaky}}),
    }.get(cause, ("SAC", {}))

    def make(library, envs):
        stacked = sb3.common.vec_env.VecFrameStack(envs, 2) if cause == "VecFrameStack" else envs
        return build(library, name, stacked, **copy.deepcopy(settings))

    ours = learn_with_one_warning(
        make(farm_client.sb3, local(sb3) if cause == "DummyVecEnv" else remote()), cause
    )
    assert_same(ours, make(sb3, local(sb3)).learn(100).learn(50).policy.parameters_to_vector())


def test_a_farm_without_onnx_runtime_is_stepped(sb3, remote, serve, tmp_path):
    (tmp_path / "onnx.py").write_text("raise ModuleNotFoundError(\"No module named 'onnx'\")")
    path = clean_environment()["PYTHONPATH"]
    box = serve("--import", "learner_sims", "--workers", 2, environment={"PYTHONPATH": f"{tmp_path}:{path}"})
    ours = learn_with_one_warning(build(farm_client.sb3, "PPO", remote(address=box.address)), "pip install")
    assert_same(ours, build(sb3, "PPO", local(sb3)).learn(100).learn(50).policy.parameters_to_vector())


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_callback_that_now_and_then_calls_the_envs_learns_as_in_sb3(sb3, remote, name):
    def run(library, envs):
        read = []

        def curriculum(callback):
            if callback.n_calls % 10 == 0:
                read.append(callback.training_env.get_attr("steps")[0])
                callback.training_env.env_method("set_bonus", callback.n_calls)

        model, callback = build(library, name, envs), [watcher(sb3, curriculum)]
        if library is sb3:
            return read, model.learn(100, callback).learn(50, callback).policy.parameters_to_vector()
        return read, learn_with_one_warning(model, "Watcher calls `get_attr`", callback)

    ours = run(farm_client.sb3, remote())
    assert ours[0][:3] == [10, 20, 30]
    assert_same(ours, run(sb3, local(sb3)))


def set_level(envs):
    envs.set_attr("level", 1)


def test_calls_of_the_training_envs_are_foreseen_and_those_of_others_are_not(sb3, remote):
    import torch

    from farm_client.sb3.callbacks import find_call

    stock, envs, other = sb3.common.callbacks, remote(), local(sb3)
    model = build(sb3, "A2C", sb3.common.vec_env.VecNormalize(envs))

    class Teacher:
        def __init__(self, envs):
            self.envs = envs

        def teach(self):
            self.envs.env_method("harder")

    def found(step, parent=stock.BaseCallback, around=lambda one: one):
        callback = type("Own", (parent,), {"_on_step": step})()
        vars(callback).update(mine=Teacher(model.env), theirs=Teacher(other), eval_env=other, render=False)
        call = find_call(model._init_callback(around(callback)), envs, ["_on_step"])
        return call and call.split("`")[1]

    class Videos(stock.BaseCallback):
        @torch.no_grad()
        def _on_step(self):
            return [self.model.get_env().render() for _ in range(2)]

    assert found(lambda self: self.model.env.get_images()) == "get_images"
    assert found(lambda self: self.locals["env"].get_attr("x")) == "get_attr"
    assert found(lambda self: envs.snapshot()) == "snapshot"
    assert found(lambda self: self.mine.teach()) == "env_method"
    assert found(lambda self: set_level(self.training_env)) == "set_attr"
    assert found(lambda self: super(type(self), self)._on_step(), Videos) == "render"
    assert found(Videos._on_step, around=lambda one: [stock.EveryNTimesteps(9, one)]) == "render"
    assert found(None, around=lambda _: lambda seen, _: set_level(seen["self"].env)) == "set_attr"
    assert not found(lambda self: (self.training_env.save("file"), self.eval_env.render(), self.render))
    assert not found(lambda self: (self.training_env.num_envs, self.theirs.teach()))
    assert not found(lambda self: set_level(self.eval_env))
    assert not found(None, around=lambda _: [stock.EvalCallback(model.env), stock.CheckpointCallback(9, ".")])


def test_ppo_stays_on_the_farm_when_a_callback_calls_the_envs_between_rollouts(sb3, remote):
    class Curriculum(sb3.common.callbacks.BaseCallback):
        def _on_rollout_start(self):
            self.training_env.set_attr("bonus", 100 * self.n_calls)

        def _on_step(self):
            assert (self.locals["rewards"] // 100 == (self.n_calls - 1) // 24 * 24).all()
            return True

        def _on_rollout_end(self):
            read.append(self.training_env.get_attr("steps")[0])

    read = []
    build(farm_client.sb3, "PPO", remote()).learn(3 * 24 * COUNT, Curriculum())
    assert read == [24, 48, 72]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_an_unforeseen_call_finds_the_envs_at_its_step_or_is_refused(sb3, remote, name):
    envs = remote()
    model, method = build(farm_client.sb3, name, envs), envs.get_attr("set_bonus")[0]
    read, steps = [], partial(envs.get_attr, "steps")
    others = [partial(envs.set_attr, "bonus", 1000), partial(method, 1000), partial(copy.deepcopy, envs)]

    def swallow(callback):
        for call in [steps, *others] * (callback.n_calls == 7):
            with contextlib.suppress(RuntimeError):
                read.append(call())

    with pytest.raises(RuntimeError, match=r"wrong step\. Import the algorithm from stable_baselines3"):
        model.learn(100, watcher(sb3, swallow))
    assert not read and model.num_timesteps == 7 * COUNT and envs.get_attr("bonus") == [0] * COUNT
    later = watcher(sb3, lambda one: one.n_calls % 7 or read.append(steps()[0]))
    with pytest.warns(UserWarning, match="a callback calls"):
        model.learn(21 * COUNT, later, reset_num_timesteps=False)
    assert read == [step["infos"][0]["steps"] for step in later.steps[6::7]] and len(read) == 3

    read.clear()  # a call at each step is met at the first, where the envs are not ahead
    model, each = build(farm_client.sb3, name, envs), watcher(sb3, lambda _: read.append(steps()[0]))
    learn_with_one_warning(model, "self.locals['infos']", each)
    assert read == [step["infos"][0]["steps"] for step in each.steps]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_after_a_stop_learning_goes_on_with_the_present_weights_and_envs(sb3, remote, name, tmp_path):
    envs = sb3.common.vec_env.VecNormalize(remote(monitor_dir=tmp_path), norm_reward=False)
    model, callback = build(farm_client.sb3, name, envs), watcher(sb3)
    earlier = sum(map(len, envs.env_method("get_episode_lengths")))  # the farm reuses an env with its Monitor
    model.learn(1000, watcher(sb3, lambda one: one.n_calls != 7))
    if name == "PPO":
        model.policy.action_net.bias.data += 50
    else:
        envs.set_attr("bonus", 1000)
    model.learn(24 * COUNT, callback, reset_num_timesteps=False)
    taken, first = envs.get_attr("steps")[0], callback.steps[0]
    assert [step["infos"][0]["steps"] for step in callback.steps] == list(range(taken - 23, taken + 1))
    assert taken > 7 + 24 and round(envs.obs_rms.count) == (1 + taken) * COUNT
    episodes = sum(map(len, envs.env_method("get_episode_lengths"))) - earlier
    assert len(sb3.common.monitor.load_results(str(tmp_path))) == episodes
    if name == "PPO":
        assert first["actions"].min() > 40
    else:
        assert first["rewards"].min() > 1000
