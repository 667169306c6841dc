"""Envs that only some farms of a fleet have."""

import os
import signal

import gymnasium
import psutil
from gymnasium.envs.classic_control import CartPoleEnv


def picky():
    """As a simulator that is registered everywhere, but installed only where HAS_SIMULATOR is set."""
    if not os.environ.get("HAS_SIMULATOR"):
        raise gymnasium.error.DependencyNotInstalled("The simulator is not installed.")
    return CartPoleEnv()


def fatal():
    """Where DOOMED is set, the whole box dies while the env is being built."""
    if os.environ.get("DOOMED"):
        next(one for one in psutil.Process().parents() if "farm.cli" in one.cmdline()).kill()
        os.kill(os.getpid(), signal.SIGKILL)
    return CartPoleEnv()


gymnasium.register("Rare-v0", "gymnasium.envs.classic_control.cartpole:CartPoleEnv")
gymnasium.register("Picky-v0", picky)
