"""Raises an env's warning at the trainer, as if the env were here."""

import builtins
import functools
import sys
import warnings
from collections import deque

from farm_client.protocol.messages import EnvWarning
from farm_client.protocol.text import plain_lines, printable

_MOST_WARNINGS = 1000


def issue_new(pending: deque[str | EnvWarning], issued: set[EnvWarning]) -> None:
    """Empties a lease's warnings. Ours are text; each of the env's is issued once."""
    while pending:
        if isinstance(warning := pending.popleft(), str):
            warnings.warn(warning, stacklevel=3)
        elif warning not in issued and len(issued) < _MOST_WARNINGS:
            issued.add(warning)
            issue(warning)


def issue(warning: EnvWarning) -> None:
    text, category = "\n".join(plain_lines(warning.text)), _category(warning.category, warning.base)
    warnings.warn_explicit(text, category, printable(warning.file), warning.line, printable(warning.module))


def _category(name: str, base: str) -> type[Warning]:
    """The class itself if this process has it. A farm must not make us import anything."""
    module, _, attribute = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    return found if isinstance(found, type) and issubclass(found, Warning) else _stand_in(attribute, base)


@functools.lru_cache(256)
def _stand_in(name: str, base: str) -> type[Warning]:
    parent = getattr(builtins, base, None)
    parent = parent if isinstance(parent, type) and issubclass(parent, Warning) else Warning
    return type(printable(name, 100), (parent,), {})
