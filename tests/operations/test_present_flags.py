"""A copy of a kept snapshot obeys the flags that the daemon has now."""

import pytest

import farm_client
from farm_client import LimitExceeded, NotAllowed, Policy
from sims import Walk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*moved to a new worker")]


def restart(box, *flags):
    box.kill()
    box.flags = ["--import", "sims", *map(str, flags)]
    box.start()


def test_a_resumed_snapshot_obeys_the_present_flags(serve):
    box = serve("--import", "sims", "--allow-code")
    policy = Policy(lambda observations: [0] * len(observations))
    with farm_client.make_vec("Walk-v0", 1, box.address) as envs:
        envs.reset(seed=0)
        envs.rollout(policy, 2)
        snapshot = envs.snapshot(keep=600)
    with farm_client.make("Walk-v0", box.address, wrappers=[lambda env: env]) as env:
        wrapped = env.snapshot(keep=600)

    restart(box, "--recycle-resets", 2, "--max-snapshots", 2)
    with farm_client.resume(snapshot) as envs:
        for needs_code in (
            lambda: envs.apply(repr),
            lambda: envs.get_attr("_np_random"),
            lambda: envs.rollout(policy, 2),
        ):
            with pytest.raises(NotAllowed, match="--allow-code"):
                needs_code()
        with pytest.raises(LimitExceeded, match="--max-snapshots"):
            envs.snapshot()
        pid = envs.call("pid")
        for _ in range(3):
            envs.reset()
        assert envs.call("pid") != pid
    with pytest.raises(NotAllowed, match="--allow-code"):
        farm_client.resume(wrapped)

    restart(box, "--allow-code", "--threads", 2)
    with farm_client.resume(snapshot) as envs:
        assert envs.apply(lambda env: isinstance(env.unwrapped, Walk)) == (True,)
        envs.reset()
        assert envs.call("variable", "OMP_NUM_THREADS") == ("2",)


def test_a_resumed_snapshot_gains_the_rights_and_loses_the_limits_of_the_last_daemon(serve):
    box = serve("--import", "sims", "--recycle-resets", 2)
    with farm_client.make("Walk-v0", box.address) as env:
        env.reset(seed=0)
        snapshot = env.snapshot(keep=600)
    restart(box, "--allow-code")
    with farm_client.resume(snapshot) as env:
        for _ in range(4):
            env.reset()
        assert env.apply(lambda env: env.unwrapped.resets) == 5
