"""What a policy keeps for one env from step to step."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
import numpy as np

from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.messages import parse

Array = np.ndarray[Any, Any]
_Word = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]

# Sets the policy's draws apart from the env's, and from those of any generators that the env spawns.
_SPAWN_KEY = int.from_bytes(b"policy", "big")


class _Saved(msgspec.Struct):
    position: _Word
    increment: _Word
    state: list[Any]


class Memory:
    """One env's generator and recurrent state."""

    __slots__ = ("generator", "recurrent_state")

    def __init__(self) -> None:
        self.generator = np.random.Generator(np.random.PCG64())
        self.recurrent_state: list[Array] = []  # empty at the start of an episode

    def seed(self, seed: int | None) -> None:
        """With None the draws go on, as an env's do at a reset without a seed."""
        if seed is not None:
            sequence = np.random.SeedSequence(seed, spawn_key=(_SPAWN_KEY,))
            self.generator = np.random.Generator(np.random.PCG64(sequence))

    def position(self) -> bytes:
        """How far the generator has got. It differs between any two envs or steps."""
        position: bytes = self.generator.bit_generator.state["state"]["state"].to_bytes(16, "little")
        return position

    def remember(self, state: list[Array]) -> None:
        self.recurrent_state = state

    def end_episode(self) -> None:
        self.recurrent_state = []

    def save(self) -> dict[str, Any]:
        # Every draw takes whole 64-bit words, so the generator has no half word in hand.
        bits = self.generator.bit_generator.state["state"]
        return {
            "position": bits["state"].to_bytes(16, "little"),
            "increment": bits["inc"].to_bytes(16, "little"),
            "state": [np.array(array) for array in self.recurrent_state],
        }

    def load(self, data: Any) -> None:
        saved = parse(data, _Saved)
        if not all(type(array) is np.ndarray and array.dtype.kind in "biuf" for array in saved.state):
            raise ProtocolError("A policy's saved state must be arrays of numbers.")
        position, increment = (int.from_bytes(word, "little") for word in (saved.position, saved.increment))
        if increment % 2 == 0:  # such a generator can get stuck on one value
            raise ProtocolError("A policy's saved generator must have an odd increment.")
        bits = self.generator.bit_generator
        bits.state = {**bits.state, "state": {"state": position, "inc": increment}}
        self.recurrent_state = [array.copy() for array in saved.state]
