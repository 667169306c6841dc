"""Takes a policy to where a worker would have it, over the same encoding."""

import numpy as np

from farm.worker.config import Config
from farm.worker.policies import Memory, PolicyStore
from farm_client.protocol import batches
from farm_client.protocol.messages import fields, parse
from farm_client.protocol.policies import PolicyRecipe
from farm_client.protocol.values import dumps, loads


def actor_of(policy, observation_space, action_space, store=None):
    """Only a function is given a farm that allows code."""
    recipe, parts = policy.pack()
    store = store or PolicyStore(Config(allow_code=recipe.kind == "function"))
    store.add(loads(dumps(parts)))
    return store.actor(parse(loads(dumps(fields(recipe))), PolicyRecipe), observation_space, action_space)


def seeded(seeds):
    memories = [Memory() for _ in seeds]
    for memory, seed in zip(memories, seeds, strict=True):
        memory.seed(seed)
    return memories


def batch_of(space, count, seed=0):
    space.seed(seed)
    return batches.stack(space, [space.sample() for _ in range(count)])


def assert_close(actual, expected):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
