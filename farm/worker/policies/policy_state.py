"""What a policy keeps for one env from step to step, and the random numbers that it draws from that."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from farm_client.pickling.by_value import Brought
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.messages import parse

Array = np.ndarray[Any, Any]
_Word = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]

# Sets the policy's draws apart from the env's, and from those of any generators that the env spawns.
_SPAWN_KEY = int.from_bytes(b"policy", "big")
_MOST_GLOBAL = 3  # generators: Python's, numpy's and torch's


class _Saved(msgspec.Struct):
    position: _Word
    increment: _Word
    state: list[Any]
    noise: Any = 0.0


class Memory:
    """One env's generator, recurrent state and latest added noise."""

    __slots__ = ("generator", "noise", "recurrent_state")

    def __init__(self) -> None:
        self.generator = np.random.Generator(np.random.PCG64())
        self.recurrent_state: list[Array] = []  # empty at the start of an episode
        self.noise: Array | float = 0.0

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

    def remember_noise(self, noise: Array) -> None:
        self.noise = noise

    def end_episode(self) -> None:
        self.recurrent_state, self.noise = [], 0.0

    def save(self) -> dict[str, Any]:
        # Every draw takes whole 64-bit words, so the generator has no half word in hand.
        bits = self.generator.bit_generator.state["state"]
        return {
            "position": bits["state"].to_bytes(16, "little"),
            "increment": bits["inc"].to_bytes(16, "little"),
            "state": [np.array(array) for array in self.recurrent_state],
            "noise": self.noise,
        }

    def load(self, data: Any) -> None:
        saved = parse(data, _Saved)
        arrays = saved.state if type(saved.noise) is float else [*saved.state, saved.noise]
        if not all(type(array) is np.ndarray and array.dtype.kind in "biuf" for array in arrays):
            raise ProtocolError("A policy's saved state must be arrays of numbers.")
        position, increment = (int.from_bytes(word, "little") for word in (saved.position, saved.increment))
        if increment % 2 == 0:  # such a generator can get stuck on one value
            raise ProtocolError("A policy's saved generator must have an odd increment.")
        bits = self.generator.bit_generator
        bits.state = {**bits.state, "state": {"state": position, "inc": increment}}
        self.recurrent_state = [array.copy() for array in saved.state]
        self.noise = copy.copy(saved.noise)


class Noise:
    """The random numbers that a function draws itself.

    Before each call, every generator that it can reach is seeded from those of the envs that it plays. So
    none has a state that a snapshot, a replay or a new worker would have to carry.
    """

    def __init__(self, brought: Brought, *, with_globals: bool) -> None:
        if brought.imports_torch:  # its generator must be there before the first call, to be seeded
            with contextlib.suppress(ImportError), globals_kept(with_globals):
                importlib.import_module("torch")
        for owner in brought.unseeded:
            owner._np_random = np.random.default_rng()
        self._brought = [*brought.generators, *(owner._np_random for owner in brought.unseeded)]
        self._with_globals = with_globals
        self.is_repeatable = with_globals and not brought.may_draw_unseeded
        self.include([])

    def include(self, generators: list[Any]) -> None:
        """Those that the function holds now, since it may have made some on the farm."""
        shared = {*map(id, _global_generators()), id(vars(random)["_inst"])}
        found = {id(one): one for one in self._brought + generators if id(one) not in shared}
        inner = {id(bits) for one in found.values() if (bits := _bits_of(one)) is not one}
        self.generators = [one for key, one in found.items() if key not in inner]

    @contextlib.contextmanager
    def seeded(self, positions: bytes) -> Iterator[None]:
        """From the positions of the envs' memories. It leaves the env's global generators as they were."""
        size = 16 * (_MOST_GLOBAL + len(self.generators))
        seeds = np.frombuffer(hashlib.shake_128(positions).digest(size), np.uint32).reshape(-1, 4)
        with globals_kept(self._with_globals):
            for generator, words in zip(_global_generators() * self._with_globals, seeds, strict=False):
                _seed(generator, words)
            for generator, words in zip(self.generators, seeds[_MOST_GLOBAL:], strict=True):
                _seed(generator, words)
            yield


@contextlib.contextmanager
def globals_kept(wanted: bool) -> Iterator[None]:
    """Not wanted in a thread of the trainer, whose other threads draw from them meanwhile."""
    kept = [(one, _state_of(one)) for one in _global_generators() * wanted]
    try:
        yield
    finally:
        for generator, state in kept:
            (generator.setstate if generator is random else generator.set_state)(state)


def _global_generators() -> list[Any]:
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [random, np.random.mtrand._rand, *([torch] if torch else [])]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":  # numpy reads a list twenty times faster than its array
            state["state"]["key"] = state["state"]["key"].tolist()
        return state
    return generator.getstate() if generator is random else generator.get_state()


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


def _seed(generator: Any, words: Any) -> None:
    bits, number = _bits_of(generator), int.from_bytes(words.tobytes(), "little")
    if isinstance(generator, np.random.RandomState):  # it also keeps a spare normal variate
        if type(bits) is np.random.MT19937:
            generator.seed(words)
        else:
            generator.set_state(type(bits)(number).state)
    elif isinstance(bits, np.random.BitGenerator):
        type(bits).__init__(bits, number)  # unlike a new state, this reaches what it spawns too
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(number >> 64)
    else:
        generator.seed(number)
