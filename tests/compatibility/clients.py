"""What a trainer of either version does in the tests of an upgrade."""

import asyncio
import pickle

import farm_client

_held = {}  # in the trainer's process


def refusals(address):
    """The class and the text of the error that each way to get an env ends in."""
    ways = {
        "make": lambda: farm_client.make("CartPole-v1", address),
        "make_vec": lambda: farm_client.make_vec("CartPole-v1", 2, address),
        "aio.make": lambda: asyncio.run(farm_client.aio.make("CartPole-v1", address)),
        "attach": lambda: farm_client.attach("0" * 32, address),
    }
    return {name: _error_of(way) for name, way in ways.items()}


def hold(address):
    """Leaves an env and a vector in mid-episode, and a spare worker. Returns a kept snapshot, pickled."""
    _held["env"] = farm_client.make("CartPole-v1", address, on_crash="replay")
    _held["vector"] = farm_client.make_vec("CartPole-v1", 2, address, envs_per_worker=1)
    farm_client.make("Pendulum-v1", address).close()
    for env in _held.values():
        env.reset(seed=0)
    _held["env"].restore(_held["env"].snapshot())  # its worker is now a snapshot's copy
    return pickle.dumps(_held["vector"].snapshot(keep=3600))


def go_on():
    """The errors that the held envs' next steps end in."""
    errors = [_error_of(lambda env=env: env.step(env.action_space.sample())) for env in _held.values()]
    while _held:
        _held.popitem()[1].close()
    return errors


def _error_of(call):
    try:
        call()
    except farm_client.FarmError as error:
        return type(error).__name__, str(error)
    return None
