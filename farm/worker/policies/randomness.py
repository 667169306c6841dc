"""The random numbers that a function draws itself.

Before each call, every generator that it can reach is seeded from those of the envs that it plays. So none
has a state that a snapshot, a replay or a new worker would have to carry.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farm.worker.policies.memory import Memory
from farm_client.pickling.by_value import Brought


class Noise:
    def __init__(self, brought: Brought, *, with_globals: bool) -> None:
        if brought.imports_torch:  # its generator must be there before the first call, to be seeded
            with contextlib.suppress(ImportError), globals_kept(with_globals):
                importlib.import_module("torch")
        for owner in brought.unseeded:
            owner._np_random = np.random.default_rng()
        found = [*brought.generators, *(owner._np_random for owner in brought.unseeded)]
        inner = {id(bits) for one in found if (bits := _bits_of(one)) is not one}
        self._generators = [one for one in found if id(one) not in inner]
        self._with_globals = with_globals

    @contextlib.contextmanager
    def seeded(self, memories: Sequence[Memory]) -> Iterator[None]:
        """It leaves the memories as they are, and the env's global generators as they were."""
        generators = self._generators + _global_generators() * self._with_globals
        positions = b"".join(memory.position() for memory in memories)
        seeds = np.frombuffer(hashlib.shake_128(positions).digest(16 * len(generators)), np.uint32)
        with globals_kept(self._with_globals):
            for generator, words in zip(generators, seeds.reshape(-1, 4), strict=True):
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
