"""Exported modules and the workers' sampling, with torch as the oracle."""

import copy
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import farm_client
from farm.worker.config import Config
from farm.worker.policies import Memory, PolicyStore, models
from farm_client.policy import Policy
from harness import assert_same
from policy_tools import actor_of, assert_close, batch_of, seeded

torch = pytest.importorskip("torch")
Module = pytest.importorskip("torch_tools").Module
nn = torch.nn
pytestmark = pytest.mark.slow

SEEN, PUSH = spaces.Box(-1, 1, (5,), np.float64), spaces.Box(-1, 1, (2,))


class Agent(nn.Module):
    """With all that an export might freeze by mistake, and two weights that are equal at first."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout())
        self.actor, self.critic, self.unused = nn.Linear(8, 2), nn.Linear(8, 1), nn.Linear(8, 8)
        self.log_std, self.shift = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.register_buffer("centre", torch.zeros(5))
        self.scale = torch.ones(5)

    def forward(self, x):
        hidden = self.body((x - self.centre) / self.scale)
        return self.actor(hidden) + self.shift, self.log_std, self.critic(hidden).squeeze(-1)

    def learn(self):
        mean, log_std, value = self(torch.randn(16, 5))
        (mean.square().mean() + log_std.sum() + value.mean()).backward()
        torch.optim.SGD(self.parameters(), 0.1).step()
        self.centre, self.scale = self.centre + 0.1, self.scale * 1.1


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def exported():
    agent = Agent()
    return agent, Policy.from_torch(agent, batch_of(SEEN, 1), "normal")


def assert_acts_as(actor, agent, count):
    observations = batch_of(SEEN, count)
    actions, extras = actor.act(observations, seeded(range(count)))
    mean, log_std, value = copy.deepcopy(agent).eval()(torch.tensor(observations).float())
    log_prob = torch.distributions.Normal(mean, log_std.exp()).log_prob(torch.tensor(actions)).sum(1)
    assert actions.dtype == np.float32 and list(extras) == ["value", "log_prob"]
    assert_close(extras["value"], value)
    assert_close(extras["log_prob"], log_prob)
    assert_same(observations, batch_of(SEEN, count))


def test_each_pack_has_the_current_weights_and_the_worker_keeps_its_session(exported, monkeypatch):
    (agent, policy), store, loaded = exported, PolicyStore(Config()), []
    monkeypatch.setattr(
        models, "load_session", lambda *args, load=models.load_session: loaded.append(1) or load(*args)
    )
    earlier = []
    for _ in range(3):
        recipe, parts = policy.pack()
        assert policy.pack() == (recipe, parts)
        assert [key for key in parts if key not in store] == list(recipe.digests[bool(earlier) :])
        earlier.append((actor_of(policy, SEEN, PUSH, store), copy.deepcopy(agent)))
        agent.learn()
    for actor, then in earlier:
        for count in (8, 1, 3, 3):
            assert_acts_as(actor, then, count)
    assert len(loaded) == 1 and agent.training


def test_results_outlast_later_steps(exported):
    actor, memories = actor_of(exported[1], SEEN, PUSH), seeded(range(4))
    results = [actor.act(batch_of(SEEN, 4, seed), memories) for seed in range(2)]
    before = copy.deepcopy(results)
    actor.act(batch_of(SEEN, 4, 2), memories)
    assert_same(results, before)


def test_other_weights_share_the_export(exported):
    agent, policy = exported
    other, moved = Agent(), copy.deepcopy(agent)
    other.scale = agent.scale
    vector = nn.utils.parameters_to_vector(agent.parameters()) + 0.05
    nn.utils.vector_to_parameters(vector.detach().clone(), moved.parameters())
    variants = {other: policy.with_weights(other.state_dict()), moved: policy.with_weights(vector)}
    agent.learn()
    for module, variant in variants.items():
        assert variant.pack()[0].model == policy.pack()[0].model
        assert_acts_as(actor_of(variant, SEEN, PUSH), module, 2)
    assert Policy.from_torch(other, torch.zeros(7, 5), "normal").pack()[0].model == policy.pack()[0].model
    for wrong, text in [
        (vector[1:], "vector"),
        ({"x": 1}, "no weight 'x'"),
        ({"shift": [1]}, r"shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=text):
            policy.with_weights(wrong)


def test_a_module_with_a_shared_layer_that_writes_to_its_input_and_buffer():
    def forward(self, x):
        x *= 2
        self.calls += 1
        return self.again(self.layer(x))[:, :2], x

    layer, observations = nn.Linear(5, 5), batch_of(SEEN, 3)
    module = Module(forward, layer=layer, again=layer, calls=nn.Buffer(torch.ones(())))
    policy = Policy.from_torch(module, observations)
    nn.init.normal_(layer.weight)
    actor = actor_of(policy.with_weights(module.state_dict()), SEEN, PUSH)
    expected, doubled = module(torch.tensor(observations).float())
    for _ in range(2):
        actions, extras = actor.act(observations, seeded(range(3)))
        assert_close(actions, expected)
        assert_close(extras["value"], doubled)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_file_from_either_of_torchs_own_exporters(tmp_path, dynamo):
    agent, path = Agent().eval(), tmp_path / "agent.onnx"
    agent.learn()
    names = ["mean", "std", "value"]
    torch.onnx.export(agent, (torch.zeros(1, 5),), path, output_names=names, dynamo=dynamo, verbose=False)
    assert_acts_as(actor_of(Policy.from_onnx(path, "normal"), SEEN, PUSH), agent, 3)


def test_dict_observations_with_images_masks_and_named_outputs():
    def forward(self, x):
        image = self.conv(x["image"].float() / 255).flatten(1)
        logits = self.head(torch.cat([image, self.embed(x["value"][0]), x["value"][1]], 1))
        logits = logits.masked_fill(x["mask"] > torch.tensor([1, 0, 0]), -torch.inf)
        entropy = torch.distributions.Categorical(logits=logits, validate_args=False).entropy()
        return logits, {"value": entropy, "mask": x["mask"], "logits": logits}

    space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 4, 4), np.uint8),
        mask=spaces.MultiBinary(3),
        value=spaces.Tuple([spaces.Discrete(4), SEEN]),
        ignored=SEEN,
    )
    module = Module(forward, conv=nn.Conv2d(2, 1, 3), embed=nn.Embedding(4, 2), head=nn.Linear(11, 3))
    policy, x = Policy.from_torch(module, batch_of(space, 3), "categorical"), batch_of(space, 50)
    actions, extras = actor_of(policy, space, spaces.Discrete(3)).act(x, seeded(range(50)))
    tensors = {key: torch.tensor(x[key]) for key in ("image", "mask")}
    logits, named = module(
        tensors | {"value": (torch.tensor(x["value"][0]), torch.tensor(x["value"][1]).float())}
    )
    for name, expected in named.items():
        assert_close(extras[name], expected)
    assert_close(
        extras["log_prob"], torch.distributions.Categorical(logits=logits).log_prob(torch.tensor(actions))
    )
    assert np.isfinite(extras["log_prob"]).all() and np.isinf(extras["logits"]).any()


def test_an_lstm_keeps_each_envs_state_until_its_episode_ends():
    def forward(self, x, state):
        output, (h, c) = self.lstm(x[None], (state[0][None], state[1][None]))
        return output[0], (h[0], c[0])

    module, start = Module(forward, lstm=nn.LSTM(5, 2)), (np.ones(2), torch.zeros(2))
    policy = Policy.from_torch(module, batch_of(SEEN, 1), state=start)
    nn.init.normal_(module.lstm.weight_hh_l0)
    actor, memories = actor_of(policy, SEEN, PUSH), seeded(range(3))
    h, c = torch.ones(3, 2), torch.zeros(3, 2)
    for step in range(6):
        observations = batch_of(SEEN, 3, step)
        with torch.no_grad():
            expected, (h, c) = module(torch.tensor(observations).float(), (h, c))
        assert_close(actor.act(observations, memories)[0], expected)
        memories[step % 3].end_episode()
        h[step % 3], c[step % 3] = 1, 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_of_another_precision_and_an_example_without_a_batch(dtype):
    module, observations = nn.Linear(5, 2).to(dtype), batch_of(SEEN, 3)
    actions, extras = actor_of(Policy.from_torch(module, SEEN.sample()), SEEN, PUSH).act(
        observations, seeded(range(3))
    )
    assert_close(actions, module.double()(torch.tensor(observations)))
    assert extras == {}


@pytest.mark.parametrize(
    ("forward", "text"),
    [
        (lambda self, x: self.layer(x[..., :3]), "fails on its example"),
        (lambda self, x: torch.distributions.Normal(x, 1), "must return tensors"),
        (lambda self, x: self.layer(x) + torch.randn_like(x), "draws random numbers"),
        (lambda self, x: self.layer(x).view(len(x), -1), "(?s:.*)not len"),
        (lambda self, x: x if x.sum() > 0 else -x, "cannot be exported"),
    ],
)
def test_a_module_that_cannot_serve_is_refused_with_the_reason(forward, text):
    with pytest.raises(ValueError, match=f"'Module' .*{text}"):
        Policy.from_torch(Module(forward, layer=nn.Linear(5, 5)), batch_of(SEEN, 1))


def test_a_module_whose_layers_have_changed_is_exported_again(exported, monkeypatch):
    monkeypatch.setattr(exported[0], "critic", nn.Linear(8, 3))
    assert_acts_as(actor_of(exported[1], SEEN, PUSH), exported[0], 4)


DRAWS = 20_000


def draw(outputs, distribution, space):
    """As many draws from one generator, one after another, as from many generators."""
    policy = Policy(lambda x: tuple(np.tile(one, (len(x), *[1] * one.ndim)) for one in outputs), distribution)
    memories = seeded(range(DRAWS // 2)) + seeded([DRAWS]) * (DRAWS // 2)
    actions, extras = actor_of(policy, SEEN, space).act(np.zeros((DRAWS, 5)), memories)
    assert (actions.dtype, actions.shape) == (space.dtype, (DRAWS, *space.shape))
    return torch.tensor(actions), extras["log_prob"]


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(8, start=-3), spaces.MultiDiscrete([[3, 1], [2, 2]], np.int32, start=[[0, 5], [-1, 0]])],
)
def test_categorical_samples_follow_torchs_distribution(space):
    logits = torch.tensor([0.5, -torch.inf, 2, 0, -1, 1, 0.3, 0]) + 1000
    actions, log_prob = draw([logits.numpy()], "categorical", space)
    chosen = (actions - torch.tensor(space.start)).reshape(DRAWS, -1).T
    sizes = space.nvec.ravel().tolist() if space.shape else [8]
    oracles = [torch.distributions.Categorical(logits=part.double()) for part in logits.split(sizes)]
    assert_close(log_prob, sum(oracle.log_prob(own) for oracle, own in zip(oracles, chosen, strict=True)))
    for oracle, own in zip(oracles, chosen, strict=True):
        error = torch.bincount(own, minlength=len(oracle.probs)) / DRAWS - oracle.probs
        assert (error.abs() <= 4 * (oracle.probs * (1 - oracle.probs) / DRAWS).sqrt()).all()


def test_normal_samples_follow_torchs_distribution_and_are_not_clipped():
    mean, log_std = torch.tensor([[0.0, 5], [-1, 0]]), torch.tensor([[0.0, -2], [1, 0.5]])
    actions, log_prob = draw([mean.numpy(), log_std.numpy()], "normal", spaces.Box(-1, 1, (2, 2)))
    oracle = torch.distributions.Normal(mean, log_std.exp())
    assert_close(log_prob, oracle.log_prob(actions).sum((1, 2)))
    quantiles = oracle.cdf(actions).flatten(1)
    distance = (quantiles.sort(0).values - torch.linspace(0, 1, DRAWS)[:, None]).abs().max()
    assert distance < 2 / DRAWS**0.5  # Kolmogorov and Smirnov's test
    assert (torch.corrcoef(quantiles.T) - torch.eye(4)).abs().max() < 4 / DRAWS**0.5


def test_a_log_std_may_follow_the_observations():
    actor = actor_of(Policy(lambda x: (x[:, :2], x[:, 2:4]), "normal"), SEEN, PUSH)
    for step in range(3):
        x = torch.tensor(batch_of(SEEN, 4, step))
        actions, extras = actor.act(x.numpy(), seeded(range(4)))
        oracle = torch.distributions.Normal(x[:, :2], x[:, 2:4].exp())
        assert_close(extras["log_prob"], oracle.log_prob(torch.tensor(actions)).sum(1))


def test_a_function_may_return_tensors():
    module, observations = nn.Linear(5, 2), batch_of(SEEN, 1)
    actor = actor_of(Policy(lambda x: module(torch.tensor(x).float())), SEEN, PUSH)
    assert_close(actor.act(observations, [Memory()])[0], module(torch.tensor(observations).float()))


def test_a_module_runs_on_a_farm_that_allows_no_code_and_loads_no_torch(serve):
    box, module = serve(), nn.Sequential(nn.Linear(4, 50_000), nn.Linear(50_000, 2))
    size = 4 * sum(weights.numel() for weights in module.parameters())
    with farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=2) as envs:
        policy, transfers = Policy.from_torch(module, envs.reset(seed=0)[0], "categorical"), []
        for learns in (False, False, True):
            if learns:
                nn.init.normal_(module[1].bias)
            before, rollout = envs.bytes_moved, envs.rollout(policy, 20)
            transfers.append(round((envs.bytes_moved - before) / size))
            logits = module(torch.from_numpy(rollout.observations))
            expected = torch.distributions.Categorical(logits=logits).log_prob(torch.tensor(rollout.actions))
            assert_close(rollout.extras["log_prob"], expected)
        assert transfers == [1, 0, 1]
        loaded = Path(f"/proc/{box.held()[0]['pid']}/maps").read_text()
        assert "onnxruntime" in loaded and "libtorch" not in loaded
        with copy.deepcopy(envs) as twin:  # ONNX Runtime leaves the worker fit to fork
            assert_same(twin.rollout(policy, 20).actions, envs.rollout(policy, 20).actions)
