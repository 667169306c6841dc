"""Passes the warnings of an env's code on to its holder, whose own filters then decide."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

from farm_client.protocol.messages import EnvWarning

_MOST = 100  # for one lease. The log has them all

_seen: set[EnvWarning] = set()
_waiting: list[EnvWarning] = []  # from imports and constructors, before there is a holder to tell
_tell: Callable[[EnvWarning], object] = _waiting.append


def install() -> None:
    """Before any of the user's modules is imported, so that their filters come before ours."""
    show = warnings.showwarning

    def show_and_tell(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        show(message, category, filename, lineno, *rest)
        if len(_seen) < _MOST and (warning := _describe(message, category, filename, lineno)) not in _seen:
            _seen.add(warning)
            _tell(warning)

    warnings.showwarning = show_and_tell  # type: ignore[assignment]
    if not sys.warnoptions:
        for category in (DeprecationWarning, PendingDeprecationWarning):
            warnings.simplefilter("default", category)


def send_to(tell: Callable[[EnvWarning], object]) -> None:
    global _tell
    _tell = tell
    while _waiting:
        tell(_waiting.pop(0))


def forget_holder() -> None:
    global _tell
    _tell = _waiting.append
    _seen.clear()
    warnings.filterwarnings("default", "\0")  # any change to the filters makes Python show each one anew


def _describe(message: Any, category: type[Warning], file: str, line: int) -> EnvWarning:
    base = next(kind.__name__ for kind in category.__mro__ if kind.__module__ == "builtins")
    files = ((name, getattr(one, "__dict__", {}).get("__file__")) for name, one in list(sys.modules.items()))
    module = next((name for name, own in files if own == file), str(file))
    name = f"{category.__module__}:{category.__name__}"
    return EnvWarning(name, base, str(message)[:2000], str(file), int(line or 0), module)
