import gymnasium

import farm_client
from harness import play_alike


def test_an_assignment_to_a_native_vector_reaches_it(address):
    local = gymnasium.make_vec("CartPole-v1", 4)
    with farm_client.make_vec("CartPole-v1", 4, address, native=True, envs_per_worker=4) as envs:
        envs.unwrapped.gravity = local.unwrapped.gravity = 3.0
        envs.tag = 1
        play_alike(envs, local, 20)
        assert envs.tag == 1
