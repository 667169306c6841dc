"""An SB3 model as a `Policy`: what its wrappers do to observations, and its network up to the sampling."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import distributions, noise
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)
from stable_baselines3.sac.policies import Actor as SACActor
from stable_baselines3.sac.policies import SACPolicy

from farm_client.policy import Policy
from farm_client.protocol.policies import Distribution
from farm_client.sb3.vec_env import RemoteVecEnv

_DISTRIBUTIONS: dict[type, Distribution] = {
    distributions.DiagGaussianDistribution: "clipped_normal",
    distributions.CategoricalDistribution: "categorical",
    distributions.MultiCategoricalDistribution: "categorical",
    distributions.BernoulliDistribution: "categorical",
}
# Beside the model and not in it, so that nothing of ours is saved or copied with it.
_exported: weakref.WeakKeyDictionary[Any, dict[Distribution, _Export]] = weakref.WeakKeyDictionary()


class NotOnFarm(Exception):
    """The text says why the farm cannot choose the actions, and what would let it."""


def unwrap(env: Any) -> tuple[RemoteVecEnv, list[Any]]:
    """Our envs, and the wrappers that change their observations, from the inside out."""
    layers = []
    while isinstance(env, VecEnvWrapper):
        layers.append(env)
        env = env.venv
    if not isinstance(env, RemoteVecEnv):
        raise NotOnFarm(f"the envs are a {type(env).__name__}. Make them with farm_client.sb3.make_vec_env.")
    for layer in layers:
        if type(layer) not in (VecNormalize, VecTransposeImage, VecMonitor, VecCheckNan):
            raise NotOnFarm(
                f"{type(layer).__name__} runs at the trainer. Pass a Gymnasium wrapper that does its job in "
                "make_vec_env's wrappers=, such as FrameStackObservation for VecFrameStack."
            )
    if env._screen:
        raise NotOnFarm('a window shows each step. Leave out render_mode="human".')
    return env, [layer for layer in layers[::-1] if type(layer) in (VecNormalize, VecTransposeImage)]


def as_seen(observations: Any, layers: list[Any]) -> Any:
    """What `unwrap`'s wrappers make of a batch now."""
    for layer in layers:
        change = layer.normalize_obs if type(layer) is VecNormalize else layer.transpose_observations
        observations = change(observations)
    return observations


def check_inherited(owner: Any, base: type, *methods: str) -> None:
    """The farm does what these methods of `base` do, and never calls them."""
    for name in methods:
        if getattr(getattr(owner, name), "__func__", None) is not getattr(base, name):
            raise NotOnFarm(
                f"{type(owner).__name__} has a `{name}` of its own. Keep that of {base.__name__}, and put "
                "your changes in a features extractor or the network's layers."
            )


def distribution_of(model: Any, *, predicting: bool, deterministic: bool = False) -> Distribution:
    """With `predicting` the farm stands in for `model.predict`, and else for a call of its policy."""
    policy = _network(model)
    if not isinstance(policy, BasePolicy):
        raise NotOnFarm(f"a {type(model).__name__} is no model of Stable-Baselines3. Pass one.")
    if np.any(getattr(policy.action_space, "start", 0)):
        raise NotOnFarm(f"Stable-Baselines3 ignores the start of {policy.action_space}. Let it start at 0.")
    if predicting:
        check_inherited(policy, BasePolicy, "predict")
        if model is not policy:
            check_inherited(model, DQN if isinstance(model, DQN) else BaseAlgorithm, "predict")
    try:
        return _sampled_from(policy, predicting)
    except NotOnFarm:
        if deterministic:  # `_predict` itself can be exported, as it draws nothing
            return None
        raise


def _sampled_from(policy: Any, predicting: bool) -> Distribution:
    if isinstance(policy, ActorCriticPolicy):
        own = ("_predict", "get_distribution", "extract_features") if predicting else ("forward",)
        check_inherited(policy, ActorCriticPolicy, *own)
        kind, known = type(policy.action_dist), _DISTRIBUTIONS
    elif isinstance(policy, SACPolicy):
        check_inherited(policy, SACPolicy, "_predict")
        check_inherited(policy.actor, SACActor, "forward")
        kind = type(policy.actor.action_dist)
        known = {distributions.SquashedDiagGaussianDistribution: "squashed_normal"}
    elif predicting:
        return None
    else:
        raise NotOnFarm(f"{type(policy).__name__} is no ActorCriticPolicy. Derive it from that.")
    if kind is distributions.StateDependentNoiseDistribution:
        raise NotOnFarm("gSDE draws its noise at the trainer. Set use_sde=False.")
    if kind not in known:
        raise NotOnFarm(f"the farm cannot sample a {kind.__name__}. Use the algorithm's usual distribution.")
    return known[kind]


def policy_of(model: Any, env: Any, *, predicting: bool, deterministic: bool = False) -> Policy:
    """It acts with the wrappers' present statistics. A model is exported once."""
    (base, layers), network = unwrap(env), _network(model)
    distribution = distribution_of(model, predicting=predicting, deterministic=deterministic)
    known = _exported.setdefault(model, {})
    export, space = known.get(distribution), base._inner().single_observation_space
    if not (export and vars(export.actor.network) is vars(network) and export.actor.space == space):
        if model is network:  # it would keep its own key alive, so the export gets a twin with its attributes
            twin = object.__new__(type(network))
            twin.__dict__, network = vars(network), twin
        export = known[distribution] = _Export(_Actor(network, space, distribution))
    export.actor.prepare(layers, deterministic)
    return export.policy()


def with_action_noise(policy: Policy, action_noise: Any, space: Any) -> Policy:
    """SB3 adds it to actions that are scaled to [-1, 1]."""
    each = action_noise.noises if type(action_noise) is noise.VectorizedActionNoise else [action_noise]
    first, *others = map(_noise_arguments, each)
    if not all(all(map(np.array_equal, first, other)) for other in others):
        raise NotOnFarm("the envs' action noises differ. Give all the same.")
    (std, mean, theta), half = first, (space.high - space.low) / 2
    return policy.with_noise(std * half, mean=mean * half, theta=theta)


def _noise_arguments(one: Any) -> tuple[Any, Any, float]:
    if type(one) is noise.NormalActionNoise:
        return one._sigma, one._mu, 1.0
    is_usual = type(one) is noise.OrnsteinUhlenbeckActionNoise and one.initial_noise is None
    if is_usual and 0 <= (theta := one._theta * one._dt) <= 1:
        return one._sigma * np.sqrt(one._dt), one._mu, theta
    raise NotOnFarm(
        f"this {type(one).__name__} draws at the trainer. Use NormalActionNoise, or "
        "OrnsteinUhlenbeckActionNoise without initial_noise."
    )


def _network(model: Any) -> Any:
    policy = getattr(model, "policy", model)
    return getattr(policy, "_orig_mod", policy)  # of torch.compile


def _example(space: Any) -> Any:
    """Tensors, so that float64 stays so until it is normalised. A sample would move the space's generator."""
    if isinstance(space, spaces.Dict):
        return {key: _example(member) for key, member in space.items()}
    return torch.from_numpy(np.zeros((2, *space.shape), space.dtype))


class _Export:
    """An attempt takes seconds, so a failure is remembered too."""

    def __init__(self, actor: _Actor) -> None:
        self.actor = actor
        self._made: Policy | str | None = None

    def policy(self) -> Policy:
        if self._made is None:
            actor, name = self.actor, type(self.actor.network).__name__
            try:
                self._made = Policy.from_torch(actor, _example(actor.space), actor.distribution, name=name)
            except (ValueError, ImportError) as error:
                self._made = str(error)
        if isinstance(self._made, str):
            raise NotOnFarm(self._made)
        return self._made


class _Actor(torch.nn.Module):
    def __init__(self, network: Any, space: Any, distribution: Distribution) -> None:
        super().__init__()
        self.network, self.space, self.distribution = network, space, distribution
        # Each has a key of the observations or None, and a normaliser's numbers or None for a transposition.
        self._changes: list[tuple[str | None, Any]] = []

    def prepare(self, layers: list[Any], deterministic: bool) -> None:
        self._changes, self._deterministic, nested = [], deterministic, isinstance(self.space, spaces.Dict)
        for layer in layers:
            if type(layer) is VecTransposeImage and not layer.skip:
                self._changes += [(key, None) for key in (layer.image_space_keys if nested else [None])]
            elif type(layer) is VecNormalize and layer.norm_obs:
                each: Any = layer.obs_rms if nested else {None: layer.obs_rms}
                for key, moments in each.items():
                    numbers = moments.mean, np.sqrt(moments.var + layer.epsilon), layer.clip_obs
                    self._changes.append((key, [torch.tensor(one, dtype=torch.float64) for one in numbers]))
        # `predict` transposes an image that no wrapper has.
        wanted, done = self.network.observation_space, {key for key, one in self._changes if one is None}
        for key, own in wanted.items() if nested else [(None, wanted)]:
            given = self.space[key] if nested else self.space
            if key not in done and is_image_space(own) and own.shape != given.shape:
                self._changes.append((key, None))

    def forward(self, observations: Any) -> Any:
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key, numbers in self._changes:
            if numbers is None:
                parts[key] = parts[key].permute(0, 3, 1, 2)
            else:
                mean, std, bound = numbers
                parts[key] = ((parts[key].double() - mean) / std).clamp(-bound, bound).float()
        seen, network = parts.get(None, parts), self.network
        if self.distribution is None:
            return self._within_bounds(
                self._shaped(network._predict(seen, deterministic=self._deterministic))
            )
        if self.distribution == "squashed_normal":
            return tuple(map(self._shaped, network.actor.get_action_dist_params(seen)[:2]))
        # As in `forward`, which goes on to the value and a sample.
        features = network.extract_features(seen)
        if network.share_features_extractor:
            latent = network.mlp_extractor(features)[0]
        else:
            latent = network.mlp_extractor.forward_actor(features[0])
        made = network._get_action_dist_from_latent(latent).distribution
        if isinstance(made, torch.distributions.Normal):
            return self._shaped(made.loc), self._shaped(made.scale.log())
        if isinstance(made, torch.distributions.Bernoulli):
            return torch.stack([torch.zeros_like(made.logits), made.logits], -1).flatten(1)
        return torch.cat([one.logits for one in made], 1) if isinstance(made, list) else made.logits

    def _shaped(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.reshape(-1, *self.network.action_space.shape)

    def _within_bounds(self, actions: torch.Tensor) -> torch.Tensor:
        if not isinstance(space := self.network.action_space, spaces.Box):
            return actions
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        if self.network.squash_output:
            return low + 0.5 * (actions + 1.0) * (high - low)
        return actions.clamp(low, high)
