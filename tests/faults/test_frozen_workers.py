"""A worker that is frozen while idle sets no deadline for its keeper, so only its holder can notice."""

import os
import signal

import pytest

import farm_client


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_reset_of_many_packed_envs_does_not_wait_a_call_timeout_for_each(serve):
    box = serve()
    with farm_client.make_vec("CartPole-v1", 200, box.address, envs_per_worker=200, call_timeout=1) as envs:
        envs.reset(seed=0)
        (worker,) = box.held()
        os.kill(worker["pid"], signal.SIGSTOP)
        with pytest.raises(farm_client.EnvTimeout):
            envs.reset(seed=0)
        assert len(envs.reset(seed=0)[0]) == 200
