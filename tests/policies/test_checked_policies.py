"""At each use a torch policy gives what its module gives then, or raises. The module itself is the oracle."""

import copy
import pickle
import random
import threading
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import farm_client
from farm_client import Policy
from policy_tools import actor_of, assert_close, batch_of, seeded

torch = pytest.importorskip("torch")
Module = pytest.importorskip("torch_tools").Module
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow

SEEN, PUSH = spaces.Box(-1, 1, (4,), np.float32), spaces.Box(-1, 1, (4,))
X = batch_of(SEEN, 6)
GAIN, NORM = 1.0, nn.BatchNorm1d(4)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


def played(policy, x=X):
    return actor_of(policy, SEEN, PUSH).act(x, seeded(range(len(x))))


class Normaliser:
    __slots__ = ("clip", "mean", "var")

    def __init__(self):
        self.mean, self.var, self.clip = torch.zeros(4), np.ones(4), 5.0

    def __call__(self, x):
        scaled = (x - self.mean) / torch.as_tensor(np.sqrt(self.var), dtype=torch.float32)
        return scaled.clamp(-self.clip, self.clip)


class Base(nn.Module):
    def forward(self, x):
        return GAIN * x


class Scattered(Base):
    """Its numbers lie in all the places where users keep them."""

    def __init__(self, closure):
        super().__init__()
        self.normaliser, self.closure, self.lock = Normaliser(), closure, threading.Lock()
        self.body, self.value = nn.Linear(4, 4), torch.compile(nn.Linear(4, 4), backend="eager")
        self.algorithm = types.SimpleNamespace(policy=nn.Linear(4, 4), config={"offsets": [0.0] * 4})
        self.temperature, self.shift = 1, np.zeros(4, np.float32)

    def forward(self, x):
        x = self.body(self.normaliser(super().forward(x)) + torch.from_numpy(self.shift))
        x = x + self.value(x) + self.algorithm.policy(x) + torch.tensor(self.algorithm.config["offsets"])
        return self.closure(x) / self.temperature if type(self) is Scattered else x


def test_every_number_that_a_module_reads_is_current_without_a_new_export(monkeypatch):
    bias = [torch.zeros(4)]
    module = Scattered(lambda x: x + bias[0])
    policy, own = Policy.from_torch(module, X), module.normaliser
    graph = policy.pack()[0].model
    for change in [
        lambda: own.mean.add_(0.5),
        lambda: setattr(own, "mean", torch.randn(4)),
        lambda: own.var.__imul__(3),
        lambda: setattr(own, "clip", 0.5),
        lambda: module.shift.__iadd__(1),
        lambda: nn.init.normal_(module.value.weight),
        lambda: nn.init.normal_(module.algorithm.policy.weight),
        lambda: module.algorithm.config.update(offsets=[1.0, 2.0, 3.0, 4.0]),
        lambda: setattr(module, "body", nn.Linear(4, 4)),
        lambda: setattr(module, "temperature", 0.5),
        lambda: bias.insert(0, torch.ones(4)),
        lambda: monkeypatch.setitem(globals(), "GAIN", -2.0),
    ]:
        before = played(policy)[0]
        change()
        with torch.compiler.set_stance("force_eager"):
            expected = module(torch.tensor(X))
        assert not np.allclose(before, expected.detach())
        assert_close(played(policy)[0], expected)
        assert_close(played(policy.with_weights(module.state_dict()))[0], expected)
    before = policy.pack()[0]
    module.temperature *= 1 + 1e-6  # far below any tolerance
    assert policy.pack()[0].weights != before.weights and before.model == graph


def test_a_change_that_the_example_does_not_show_is_exported_and_a_habit_of_it_is_warned_of():
    def forward(self, x):
        return F.leaky_relu(x, self.slope) if self.leaky else self.activation(x)

    module = Module(forward, leaky=False, slope=0.1, activation=nn.ReLU())
    policy = Policy.from_torch(module, np.zeros((2, 4)))
    for name, value in [("activation", nn.Tanh()), ("leaky", True), ("leaky", False), ("leaky", True)]:
        setattr(module, name, value)
        assert_close(played(policy)[0], module(torch.tensor(X)))
    module.slope = 0.2
    with pytest.warns(UserWarning, match=r"exported again.*leaky_relu.*0\.2.*in a tensor"):
        assert_close(played(policy)[0], module(torch.tensor(X)))


def test_nothing_of_the_users_changes_and_what_it_reaches_runs_in_eval_mode():
    norm, hooked = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), []

    def forward(self, x):
        self.calls += 1
        self.seen.add_(1)
        self.history.append(x)
        self.last = torch.distributions.Normal(NORM(norm(self.layer(x))), 1)
        self.last.sample(), torch.rand_like(x), torch.randint(3, (2,))
        return self.last.mean

    module = Module(forward, calls=0, seen=nn.Buffer(torch.zeros(())), history=[], layer=nn.Linear(4, 4))
    module.layer.register_forward_hook(lambda *_: hooked.append(1))
    module(torch.randn(8, 4))  # it now keeps a distribution, and tensors with gradients

    def state():
        each = [one for root in (module, norm, NORM) for one in root.modules()]
        tensors = [torch.get_rng_state(), *(buffer for one in each for buffer in one.buffers())]
        plain = module.calls, module.last, len(module.history), len(hooked), [one.training for one in each]
        return plain, [tensor.tolist() for tensor in tensors]

    before = state()
    actions, _ = played(Policy.from_torch(module, X))
    assert state() == before
    assert_close(actions, copy.deepcopy(NORM).eval()(norm.eval()(module.layer(torch.tensor(X)))))


def test_a_module_trains_in_another_thread_as_it_would_alone():
    def trained(meanwhile, steps=None):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        optimizer, done = torch.optim.Adam(module.parameters()), 0
        thread = threading.Thread(target=meanwhile, args=[module])
        thread.start()
        while thread.is_alive() if steps is None else done < steps:
            optimizer.zero_grad()
            module(torch.randn(16, 4)).square().mean().backward()
            optimizer.step()
            done += 1
            thread.join(0.01 if steps is None else 0)
        return done, [tensor.tolist() for tensor in module.state_dict().values()]

    def use(module):
        policy = Policy.from_torch(module, X)
        versions.extend(policy.pack()[0].weights for _ in range(100))

    versions = []
    steps, weights = trained(use)
    assert len(versions) == 100 and len(set(versions)) > 1
    assert trained(lambda module: None, steps)[1] == weights


def remembers(self, x):
    self.memory = 0.5 * self.memory + x.mean(0)
    return self.memory + x


def warms_up(self, x):
    self.steps += 1
    return x if self.steps < 1000 else -x


def decays(self, x):
    self.gain *= 1 - 1e-9
    return self.gain * x + 1e-3 * self.gain


@pytest.mark.parametrize(
    ("forward", "text"),
    [
        (lambda self, x: x.clamp(-9, 9) if x.shape[0] > 1 else x, "batch of one row"),
        (lambda self, x: (x + 1) * (2 if x.shape[0] > 1 else 3), "size of the batch"),
        (lambda self, x: x if x.shape[0] != 8 else -x, "batch of any size"),
        (lambda self, x: F.batch_norm(x, None, None, training=True), "batch of one row"),
        (lambda self, x: x if x.sum() > 0 else -x, "a tensor's values"),
        (lambda self, x: F.dropout(x, 0.5), "draws random numbers"),
        (lambda self, x: F.dropout1d(x[:, :, None], 1e-9)[:, :, 0], "draws random numbers"),
        (lambda self, x: F.rrelu(x, training=True), "draws random numbers"),
        (lambda self, x: -x if random.random() < 1e-9 else x, "draws random numbers"),
        (lambda self, x: x + torch.tensor(np.random.rand(4)).float(), "draws random numbers"),
        (lambda self, x: x * self.generator.random(), "draws random numbers"),
        (remembers, "earlier calls.*state="),
        (warms_up, "earlier calls.*state="),
        (decays, "earlier calls.*state="),
        (lambda self, x: x * self.count.add_(1).gt(1000) + 1 / (self.count < 1000), "earlier calls.*state="),
    ],
)
def test_a_module_that_no_graph_could_follow_is_refused(forward, text, capfd):
    members = {"memory": torch.zeros(4), "steps": 0, "gain": 1.0, "count": torch.zeros(())}
    module, before = Module(forward, generator=np.random.default_rng(), **members), torch.get_rng_state()
    with pytest.raises(ValueError, match=f"(?s)'Module' .*{text}"):
        Policy.from_torch(module, np.zeros((2, 4)))
    assert torch.equal(torch.get_rng_state(), before)
    assert capfd.readouterr() == ("", "")


def test_operations_that_the_exporter_gets_wrong_at_extremes_are_right():
    def forward(self, x):
        a, b = x[:, :1], x[:, 1:2]
        each = [F.logsigmoid(a), torch.logaddexp(a, b), torch.logaddexp2(a, b), torch.atan2(a, b)]
        masked = torch.distributions.Categorical(logits=torch.cat([a, b, a - torch.inf], 1))
        each += [masked.entropy()[:, None], torch.distributions.Bernoulli(logits=a).entropy()]
        return x.tanh(), torch.cat(each, 1)

    values = [0.0, -0.0, 1, -1, -18, 200, -200]
    x = np.array([[a, b, 0, 0] for a in values for b in values], np.float32)
    _, extras = played(Policy.from_torch(Module(forward), X), x)
    assert_close(extras["value"], forward(None, torch.tensor(x))[1])


class Spike(gymnasium.Env):
    """Only the tenth step of an episode shows a large number."""

    observation_space, action_space = spaces.Box(-1e4, 1e4, (4,)), PUSH

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.steps += 1
        seen = self.np_random.random(4, np.float32) + 200 * (self.steps == 10)
        return seen, 0.0, False, self.steps == 200, {}


def test_a_graph_that_leaves_its_module_on_one_observation_fails_every_kind_of_use(make_vec, monkeypatch):
    from farm_client.policies import torch_rewrites

    # An operation that the exporter is known to get wrong stands for those that are not known.
    monkeypatch.delitem(torch_rewrites.REWRITES, "logaddexp")
    envs, module = make_vec(Spike, 2), Module(lambda self, x: (x.tanh(), torch.logaddexp(x, -x)[:, 0]))
    policy, fine = (Policy.from_torch(one, X) for one in (module, Module(lambda self, x: (x * 0, x[:, 0]))))

    def collect():
        with farm_client.collect(envs, policy, 50) as collector:
            next(collector)

    for use in [
        lambda: envs.rollout(policy, 150),
        lambda: envs.rollout_async(policy.with_weights({}), 150).result(),
        lambda: envs.rollout([fine, policy], 150),
        lambda: farm_client.evaluate(envs, policy, [0]),
        collect,
    ]:
        envs.reset(seed=0)
        assert np.isfinite(envs.rollout(policy, 5).extras["value"]).all()
        with pytest.raises(
            ValueError, match=r"for value, its ONNX graph gives inf where the module gives 200"
        ):
            use()


@pytest.mark.parametrize(
    "scaled",
    [lambda self, x: x * self.gain.item(), lambda self, x: torch.vmap(lambda row: row * self.gain)(x)],
    ids=["item", "vmap"],
)
def test_item_and_vmap_are_checked_in_the_same_rollout_with_any_weights(make_vec, monkeypatch, scaled):
    from farm_client.policies import torch_rewrites

    def forward(self, x):
        x = scaled(self, x)
        return x.tanh(), torch.logaddexp(x, -x)[:, 0]

    monkeypatch.delitem(torch_rewrites.REWRITES, "logaddexp")
    envs, module = make_vec(Spike, 2), Module(forward, gain=nn.Parameter(torch.tensor(0.1)))
    policy = Policy.from_torch(module, X)
    envs.reset(seed=0)
    envs.rollout([policy, policy.with_weights([0.2])], 20)
    envs.reset(seed=0)
    pending, large = envs.rollout_async(policy, 20), policy.with_weights([1.0])
    nn.init.ones_(module.gain)
    assert np.isfinite(pending.result().extras["value"]).all()
    for one in (policy, large):
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="for value, its ONNX graph gives inf"):
            envs.rollout(one, 20)


def test_rounding_that_the_module_itself_magnifies_is_no_error():
    def forward(self, x):
        squashed = (9 * x).tanh()
        cancelled = (1e5 * x[:, :1].expand(-1, 64)) @ torch.linspace(-1, 1, 64)
        return squashed, torch.log(1 - squashed.square() + 1e-6), (squashed >= 1).long(), cancelled

    x = np.linspace(0.7, 1, 240, dtype=np.float32).reshape(-1, 4)
    actions, extras = played(Policy.from_torch(Module(forward), x), x)
    expected = forward(None, torch.tensor(x))
    assert_close(actions, expected[0])
    assert not np.allclose(extras["value"], expected[1], rtol=1e-3)


def test_a_recurrent_policy_on_a_dict_follows_a_helpers_numbers():
    def forward(self, x, state):
        state = self.cell(self.normaliser(x["a"]) * x["b"][:, None], state)
        return state, state

    space = spaces.Dict(a=SEEN, b=spaces.Discrete(3))
    module, x = Module(forward, cell=nn.GRUCell(4, 4), normaliser=Normaliser()), batch_of(space, 3)
    policy = Policy.from_torch(module, x, state=np.zeros(4, int))
    module.normaliser.mean += 1
    actor, memories, state = actor_of(policy, space, PUSH), seeded(range(3)), torch.zeros(3, 4)
    for _ in range(3):
        state, _ = module({key: torch.tensor(array) for key, array in x.items()}, state)
        assert_close(actor.act(x, memories)[0], state)


def test_weights_in_bfloat16_and_a_copy_of_the_policy():
    module, other = (nn.Linear(4, 4).bfloat16() for _ in range(2))
    policy = Policy.from_torch(module, X)
    variants = [
        policy.with_weights(one)
        for one in (other.state_dict(), nn.utils.parameters_to_vector(other.parameters()))
    ]
    for variant in [*variants, pickle.loads(pickle.dumps(variants[0])), copy.deepcopy(variants[0])]:
        assert_close(played(variant)[0], other.float()(torch.tensor(X)))
    assert_close(played(pickle.loads(pickle.dumps(policy)))[0], module.float()(torch.tensor(X)))


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
def test_a_scripted_layer_and_vmap():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    module = Module(
        lambda self, x: torch.vmap(self.layer)(self.scripted(x)), scripted=scripted, layer=nn.Linear(4, 4)
    )
    policy = Policy.from_torch(module, X)
    for weights in module.parameters():
        nn.init.normal_(weights)
    actions, _ = played(policy)
    assert scripted.training
    assert_close(actions, module.eval()(torch.tensor(X)))


def test_float64_with_elu():
    module = nn.Sequential(nn.Linear(4, 4), nn.ELU(), nn.GELU(), nn.Linear(4, 4)).double()
    assert_close(played(Policy.from_torch(module, X))[0], module(torch.tensor(X).double()))


def test_a_module_in_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        module = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        policy = Policy.from_torch(module, X)
        nn.init.normal_(module.module.weight)
        for one in (policy, policy.with_weights(module.state_dict())):
            assert_close(played(one)[0], module(torch.tensor(X)))
    finally:
        torch.distributed.destroy_process_group()
