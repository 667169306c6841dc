"""`PolicyStore`: the parts of policies that a worker has been sent, and what it has made of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from farm.worker import permissions
from farm.worker.config import Config
from farm.worker.policies import models
from farm.worker.policies.actor import Actor, PolicyError, Runner
from farm.worker.policies.exploration import sampler_for
from farm.worker.policies.functions import FunctionRunner
from farm.worker.policies.policy_state import globals_kept
from farm_client.protocol import batches, values
from farm_client.protocol.errors import FarmError, NotAllowed, ProtocolError
from farm_client.protocol.policies import PolicyRecipe, digest


class PolicyStore:
    def __init__(self, config: Config, *, owns_globals: bool = True) -> None:
        """Without `owns_globals`, the interpreter's modules and global generators are left alone."""
        self._config, self._owns_globals = config, owns_globals
        self._parts: dict[str, bytes] = {}
        self._sessions: dict[str, Any] = {}  # by the digest of the model
        self._actors: dict[PolicyRecipe, tuple[Actor, tuple[Space[Any], Space[Any]]]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._parts

    def add(self, parts: Mapping[str, bytes]) -> None:
        """Adds all of them, or none."""
        if any(type(part) is not bytes or digest(part) != key for key, part in parts.items()):
            raise ProtocolError("A part of a policy does not match its digest.")
        self._parts.update(parts)

    def keep_only(self, digests: Iterable[str]) -> None:
        """Forgets every other part, and all that was made from one."""
        kept = set(digests)
        self._parts = {key: part for key, part in self._parts.items() if key in kept}
        self._sessions = {key: session for key, session in self._sessions.items() if key in kept}
        self._actors = {key: made for key, made in self._actors.items() if kept.issuperset(key.digests)}

    def actor(self, recipe: PolicyRecipe, observation_space: Space[Any], action_space: Space[Any]) -> Actor:
        """The spaces are those of one env."""
        spaces = observation_space, action_space
        if recipe.epsilon is not None or recipe.noise:  # a schedule would fill the cache
            return self._load(recipe, *spaces)
        if recipe not in self._actors or self._actors[recipe][1] != spaces:
            self._actors[recipe] = self._load(recipe, *spaces), spaces
        return self._actors[recipe][0]

    def _load(self, recipe: PolicyRecipe, observations: Space[Any], actions: Space[Any]) -> Actor:
        name = recipe.name
        if missing := [key for key in recipe.digests if key not in self._parts]:
            raise ProtocolError(f"The policy {name!r} needs the part {missing[0][:12]}, which was not sent.")
        try:
            chosen = sampler_for(recipe, actions)
            if recipe.kind == "function":
                runner = self._function(recipe, actions)
                return Actor(name, runner, chosen, runner.noise, runner.check, mask=recipe.mask)
            return Actor(name, self._model(recipe, observations, actions), chosen, mask=recipe.mask)
        except FarmError:
            raise
        except Exception as error:
            cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise PolicyError(f"The policy {name!r} cannot be loaded on the farm: {cause}") from error

    def _function(self, recipe: PolicyRecipe, actions: Space[Any]) -> FunctionRunner:
        what = f"the policy {recipe.name!r}"
        try:
            with globals_kept(self._owns_globals):  # an import may draw
                loaded = permissions.unpickle(self._config, self._parts[recipe.model], recipe.python, what)
        except NotAllowed as error:  # its remedies are for envs
            cause = str(error).partition(". ")[0]
            allowing = "Start it with --allow-code (a named token needs that flag too)"
            remedy = "Use the same version" if self._config.allow_code else allowing
            raise NotAllowed(f"{cause}. {remedy}, or use Policy.from_torch or Policy.from_onnx.") from None
        (function, state), _, brought = loaded
        return FunctionRunner(function, state, recipe.distribution, actions, brought, self._owns_globals)

    def _model(self, recipe: PolicyRecipe, observations: Space[Any], actions: Space[Any]) -> Runner:
        if batches.form(actions) is None:
            raise ValueError(f"a model's actions are one array, which cannot fill {actions}. Use a function.")
        weights = {} if recipe.weights is None else values.loads(self._parts[recipe.weights])
        if type(weights) is not dict or not all(
            type(array) is np.ndarray and array.dtype.kind in "biuf" for array in weights.values()
        ):
            raise ProtocolError(f"The weights of the policy {recipe.name!r} must be arrays of numbers.")
        if recipe.model not in self._sessions:
            self._sessions[recipe.model] = models.load_session(self._parts[recipe.model], recipe.name)
        return models.ModelRunner(self._sessions[recipe.model], weights, recipe.distribution, observations)
