"""An error's `message` is short, and holds no address and no traceback."""

import asyncio
import os
import pickle
import signal
import socket

import gymnasium
import pytest

import farm_client
from worker_sims import Writer


def raised(call, *args, **kwargs):
    with pytest.raises(farm_client.FarmError) as caught:
        call(*args, **kwargs)
    return caught.value


@pytest.fixture
def env(reusing_box):
    with farm_client.make(Writer, reusing_box.address) as env:
        env.reset()
        yield env


@pytest.mark.parametrize("text", ["No such move.", "Two faults. See:\n  x: at 12:30\n  y"])
def test_an_envs_error_has_the_envs_own_text_also_after_pickling(env, text):
    error = raised(env.step, text)
    assert "Traceback" in str(error) and "127.0.0.1" in str(error)
    assert error.message == pickle.loads(pickle.dumps(error)).message == text


def test_a_long_text_keeps_its_ends_and_an_empty_one_gives_the_class(env):
    message = raised(env.step, f"The move {'x' * 5000}\x07 is illegal").message
    assert len(message) <= 400 and message.startswith("The move x") and message.endswith(r"x\x07 is illegal")
    assert raised(env.step, "").message == "ValueError"


def test_a_vector_and_the_asyncio_client_give_the_same_message(make_vec, reusing_box):
    async def step():
        async with await farm_client.aio.make(Writer, reusing_box.address) as env:
            await env.reset()
            await env.step("No such move.")

    envs = make_vec(Writer, 2, envs_per_worker=1)
    envs.reset()
    errors = raised(envs.step, ["1", "No such move."]), raised(asyncio.run, step())
    assert [error.message for error in errors] == ["No such move."] * 2


def test_a_constructors_error_keeps_its_message_through_gymnasium_make(address):
    error = raised(gymnasium.make, "farm_client:Farm-v0", env="Pendulum-v1", address=address, wings=2)
    assert error.type_name == "TypeError" and error.message.startswith("PendulumEnv.__init__() got an")


def test_our_own_errors_give_their_cause_alone(shared_box, address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"farm://token@127.0.0.1:{unused.getsockname()[1]}"
        errors = {
            "No farm answers (Connection refused).": raised(
                farm_client.make, "CartPole-v1", nobody, acquire_timeout=0.01
            )
        }
    wrong = address.replace(shared_box.token, "wrong")
    errors["token"] = raised(farm_client.make, "CartPole-v1", wrong)
    errors["fleet"] = raised(farm_client.make, "CartPole-v1", [wrong, nobody], acquire_timeout=0.01)
    errors["Wings-v0"] = raised(farm_client.make, "Wings-v0", address)
    errors["16"] = raised(farm_client.make_vec, "CartPole-v1", 17, address, envs_per_worker=1)
    with farm_client.make("CartPole-v1", address) as env:
        env.reset()
        errors["cannot travel"] = raised(env.step, object())
        with env.snapshot() as snapshot:
            pass
        errors["it was closed"] = raised(env.restore, snapshot)
        os.kill(shared_box.pid_of(env), signal.SIGSEGV)
        errors["killed by SIGSEGV"] = raised(env.step, 0)
        with farm_client.make("CartPole-v1", address) as other, farm_client.attach(other.lease_id, address):
            errors["attached"] = raised(other.reset)
    errors["This env is closed."] = raised(env.reset)
    for cause, error in errors.items():
        assert cause in error.message and len(error.message) < 150
        assert not any(part in error.message for part in ("127.0.0.1", str(shared_box.port), "\n", "File "))


@pytest.mark.parametrize("address", ["[::1]:20099", "box-2.example.org:20099"])
def test_every_form_of_address_is_left_out(address):
    texts = {
        f"Farm {address} sent too much. Send less.": "The farm sent too much.",
        f"The stream to farm {address} keeps breaking.": "The stream to the farm keeps breaking.",
        f"Env 1 (E) on farm {address}: it was released by {address}": "Env 1 (E): it was released by ...",
    }
    assert {text: farm_client.FarmError(text).message for text in texts} == texts
