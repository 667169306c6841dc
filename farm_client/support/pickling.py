"""The user's code as bytes, for a farm that runs it."""

import sys
from typing import Any

import cloudpickle

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def pickled(value: Any, what: str) -> bytes:
    try:
        data: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise ValueError(
            f"The {what} cannot be pickled ({error}). Build what cannot travel inside the factory."
        ) from error
    return data


def application(function: Any, args: tuple[Any, ...]) -> tuple[bytes, str]:
    """The first two arguments of an APPLY request."""
    if not callable(function):
        raise TypeError(f"apply takes a function, not a {type(function).__name__}. For a method, use call.")
    return pickled((function, args), "function, or an argument of it,"), PYTHON
