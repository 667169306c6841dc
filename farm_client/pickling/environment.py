"""The environment variables and library settings that a policy may read.

The variables may be secrets, so only digests of them travel.
"""

import hashlib
import importlib
import os
import pickletools
from collections.abc import Sequence
from types import CodeType
from typing import Any

READERS = {"environ", "getenv"}
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")


def digests(pickled: bytes, codes: Sequence[CodeType], called: Sequence[CodeType]) -> dict[str, bytes | None]:
    """Of those that a string names, or begins or ends as "AGENT_" does "AGENT_EPS".

    The strings are the values in the pickle, and the constants in those of its `codes` that may be `called`.
    """
    texts = {text for _, text, _ in pickletools.genops(pickled) if type(text) is str}
    for code in codes:
        texts -= {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_consts}
    texts |= {text for code in called for text in code.co_consts if type(text) is str}
    starts = tuple(text for text in texts if text.endswith("_") and text.strip("_"))
    ends = tuple(text for text in texts if text.startswith("_") and text.strip("_"))
    named = [name for name in os.environ if name in texts or name.startswith(starts) or name.endswith(ends)]
    return {name: digest(name) for name in sorted(named) if not name.startswith("FARM_")}


def digest(name: str) -> bytes | None:
    """So short that it tells two values apart, and cannot confirm a guess at a long one."""
    value = os.environ.get(name)
    return None if value is None else hashlib.sha256(os.fsencode(f"{name}={value}")).digest()[:4]


def jax_settings() -> dict[str, Any]:
    """Those that change its results on a CPU, whether code or a variable has set them."""
    values = importlib.import_module("jax").config.values
    return {name: values[name] for name in _JAX_SETTINGS if name in values}
