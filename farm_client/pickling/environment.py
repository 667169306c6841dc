"""The environment variables that a policy may read. They may be secrets, so only digests of them travel."""

import hashlib
import os
import pickletools
from collections.abc import Sequence
from types import CodeType

READERS = {"environ", "getenv"}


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
