"""Gymnasium's own envs, with the methods that remote ones add. All can be copied by `deepcopy`."""

import copy
from functools import partial

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

import farm_client
from farm.worker.policies import Memory
from farm.worker.policies.exploration import sampler_for
from programs import simulators

SEEDS, MOST_DRAWS = 20, 3000
ROLLOUT = ("observations", "actions", "rewards", "terminated", "truncated", "infos")
_draws = {}


def learn_draws(address):
    """Which actions the farm samples for a seed is its own affair, so an undisturbed rollout tells."""
    if not _draws:
        with farm_client.make_vec(simulators.Endless, SEEDS, address, envs_per_worker=SEEDS) as envs:
            envs.reset(seed=0)
            rollout = envs.rollout(Policy(sampled=True), MOST_DRAWS)
        _draws.update(actions=rollout.actions, log_prob=rollout.extras["log_prob"])


class Policy(farm_client.Policy):
    """One that the twin can play too. Training changes its `weights` in place."""

    def __init__(self, sampled=False, recurrent=False):
        self.weights, self.sampled, self.recurrent = np.array([1.0, -0.5]), sampled, recurrent
        self.function = partial(simulators.play, self.weights, sampled)
        super().__init__(self.function, "categorical" if sampled else None, state=0.0 if recurrent else None)


class OnnxPolicy(Policy):
    """The farm gets `simulators.play` as a model, with the same operations in the same types."""

    def __init__(self, sampled, recurrent):
        from onnx import numpy_helper, parser

        super().__init__(sampled, recurrent)
        first = "double[n, 2]" if sampled else "int64[n]"
        graph = f"""
            <ir_version: 8, opset_import: ["": 17]>
            play (double[n, width] x{", double[n] state_in" * recurrent})
                => ({first} first, double[n] value{", double[n] state_out" * recurrent})
            <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}> {{
                a = Gather<axis = 1>(x, zero)  b = Gather<axis = 1>(x, one)
                v = Gather(weights, zero)  w = Gather(weights, one)
                av = Mul(a, v)  bw = Mul(b, w)  sum = Add(av, bw)
                {"kept = Mul(half, state_in)" * recurrent}
                value = {"Add(sum, kept)" if recurrent else "Identity(sum)"}
                state_out = Identity(value)  zeros = Sub(a, a)
                column = Unsqueeze(zeros, last)  positive = Greater(value, zeros)
                first = {"Add(column, logits)" if sampled else "Cast<to = 7>(positive)"}
            }}
        """
        model = parser.parse_model(graph)
        arrays = {"weights": self.weights, "half": np.array(0.5), "logits": simulators.LOGITS}
        model.graph.initializer.extend(numpy_helper.from_array(one, name) for name, one in arrays.items())
        self.model = farm_client.Policy.from_onnx(model.SerializeToString(), self.distribution)

    def pack(self):
        return self.model.with_weights({"weights": self.weights}).pack()


def explorer(env, way):
    """One of three policies for that env. Its outputs are constant, and its draws are what is tested."""
    distribution, vary = {
        "masked": [
            ("categorical", lambda policy: policy.with_mask()),
            ("greedy", lambda policy: policy.with_mask().with_epsilon(0.4)),
            ("categorical", lambda policy: policy.with_epsilon(0.2).with_mask()),
        ],
        "steered": [
            ("squashed_normal", lambda policy: policy),
            ("clipped_normal", lambda policy: policy),
            ("squashed_normal", lambda policy: policy.with_epsilon(0.2).with_noise(0.1, theta=0.2)),
        ],
    }[env][way]
    return vary(farm_client.Policy(partial(simulators.constant, env == "steered"), distribution))


class LocalEnv(gymnasium.Wrapper):
    """It also keeps what a worker keeps for the env's policy."""

    def __init__(self, id, **kwargs):
        super().__init__(gymnasium.make(id, **kwargs))
        self.unseeded_resets, self.policy_memory = 0, Memory()

    def reset(self, *, seed=None, options=None):
        self.policy_state = 0.0
        self.policy_memory.seed(seed)
        self.policy_memory.end_episode()
        if seed is None:
            self.unseeded_resets += 1
        else:
            self.policy_seed, self.drawn = seed, 0
        return super().reset(seed=seed, options=options)

    def draw(self):
        self.drawn += 1
        return [_draws[name][self.drawn - 1, self.policy_seed] for name in ("actions", "log_prob")]

    def call(self, name, *args):
        return self.get_wrapper_attr(name)(*args)

    def apply(self, function, *args):
        return function(self.env, *args)


class LocalVector(SyncVectorEnv):
    def apply(self, function, *args):
        return tuple(env.apply(function, *args) for env in self.envs)

    def rollout(self, policy, steps):
        rows, extras = [], []
        recipe = None if isinstance(policy, Policy) else policy.pack()[0]
        for _ in range(steps):
            seen = copy.deepcopy(self._observations)
            actions, extra = self._explore(recipe, seen) if recipe else self._choose(policy, seen)
            rows.append((seen, actions, *self.step(actions)[1:]))
            extras.append(extra)
        *arrays, infos = zip(*rows, strict=True)
        rollout = dict(zip(ROLLOUT, [*map(simulators.stacked, arrays), list(infos)], strict=True))
        rollout["next_observations"] = copy.deepcopy(self._observations)
        rollout["extras"] = {name: np.array([one[name] for one in extras]) for name in extras[0]}
        return rollout

    def _explore(self, recipe, seen):
        """The worker's own sampler draws, from memories that no fault has touched."""
        outputs, extras = [*simulators.constant(not recipe.mask, seen)], {}
        if recipe.mask:
            extras[recipe.mask] = np.array([env.unwrapped.mask()[recipe.mask] for env in self.envs])
            outputs[0][~extras[recipe.mask]] = -np.inf
        sampler, memories = (
            sampler_for(recipe, self.single_action_space),
            [e.policy_memory for e in self.envs],
        )
        actions, drawn = sampler.sample(sampler.check(outputs, len(seen)), memories)
        return actions, extras | drawn

    def _choose(self, policy, seen):
        state = [np.array([env.policy_state for env in self.envs])] if policy.recurrent else []
        actions, value, *next_state = policy.function(seen, *state)
        for env, own in zip(self.envs, *next_state, strict=True) if policy.recurrent else ():
            env.policy_state = own
        if not policy.sampled:
            return actions, value if isinstance(value, dict) else {"value": value}
        actions, log_prob = map(np.array, zip(*(env.draw() for env in self.envs), strict=True))
        return actions, {"value": value, "log_prob": log_prob}


def contents(rollout):
    """A `farm_client.Rollout` in the form of the twin's."""
    if isinstance(rollout, dict):
        return rollout
    return {name: getattr(rollout, name) for name in (*ROLLOUT, "next_observations", "extras")}
