"""What frameworks need of `Farm-v0`, shown without them."""

import contextlib
import traceback

import gymnasium
import pytest

import farm_client
from harness import TOKEN, play_alike, sync
from sims import Scripted

FARM = "farm_client:Farm-v0"


def test_env_id_is_another_name_for_env(address):
    with gymnasium.make(FARM, env_id="CartPole-v1", address=address) as env, env.spec.make() as again:
        for remote in (env, again):
            play_alike(remote, gymnasium.make("CartPole-v1"), 30)
    with contextlib.closing(gymnasium.make_vec(FARM, 2, env_id="CartPole-v1", address=address)) as envs:
        play_alike(envs, sync("CartPole-v1", 2), 30)


@pytest.mark.slow
def test_a_constructors_own_env_id_still_reaches_it(address):
    def numbered(env_id):
        env = Scripted(nonce=env_id)
        env.spec, env.number = gymnasium.spec("CartPole-v1"), env_id
        return env

    with gymnasium.make(FARM, env=numbered, address=address, env_kwargs={"env_id": 7}) as env:
        assert env.get_wrapper_attr("number") == 7
    with gymnasium.make(FARM, env=numbered, address=address, env_id=6) as env:
        assert env.get_wrapper_attr("number") == 6
    with farm_client.make(numbered, address, env_id=8) as env, env.spec.make() as again:
        assert again.number == 8


@pytest.mark.slow
def test_an_unknown_argument_is_a_type_error_that_shows_no_token(address):
    with pytest.raises(TypeError, match="unexpected keyword argument 'frameskip'") as caught:
        gymnasium.make(FARM, env_id="CartPole-v1", address=address, frameskip=1)
    assert isinstance(caught.value, farm_client.EnvError)
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) + repr(caught.value)
