"""The box's side of envfarm: the daemon, its workers and the `farm` command."""

# Every keeper imports this file, so it loads nothing until a name is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from farm.embedded import local
    from farm.locks import exclusive

__all__ = ["exclusive", "local"]

_HOMES = {"exclusive": "farm.locks", "local": "farm.embedded"}


def __getattr__(name: str) -> object:
    import importlib

    if name == "ray":
        return importlib.import_module("farm.ray")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
