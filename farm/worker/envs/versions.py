"""Which version of its simulator an env runs, so that its holder can keep to one across farms.

The simulator is the packages that the env's classes come from, that their modules import, and whose objects
the env holds. Modules that are not installed have a checksum for a version, and their imports count too.
"""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from farm.worker.envs import user_modules
from farm.worker.envs.kinds.interface import Simulator

# They simulate nothing, and boxes often differ in them. Gymnasium counts for the envs that it brings along.
_IGNORED = sys.stdlib_module_names | {
    "farm", "farm_client", "__main__", "gymnasium", "numpy", "typing_extensions", "packaging", "tqdm",
    "matplotlib", "imageio", "PIL", "yaml",
}  # fmt: skip


def of(simulators: Sequence[Simulator]) -> dict[str, str]:
    made = (simulator.as_made() for simulator in simulators if simulator.own_versions() is None)
    cores = {type(core): core for core in (getattr(one, "unwrapped", one) for one in made)}
    checksums = user_modules.versions()
    versions, sources = {}, {}
    for kind, core in cores.items():
        for name in sorted(_modules(core, set(checksums))):
            package = name.partition(".")[0]
            if version := _version(package, installed=name not in checksums):
                versions[package] = version
            if name in checksums:  # one file may hold other envs on another box
                sources[f"{name} (for {kind.__name__})"] = f"with the checksum {checksums[name]:x}"
    for simulator in simulators:
        own = simulator.own_versions() or {}
        versions |= {name: version for name, version in own.items() if _counts(name.partition(" ")[0])}
    return versions | sources


def _modules(core: object, own: set[str]) -> set[str]:
    kinds = [kind for kind in type(core).__mro__ if _counts(kind.__module__) or kind.__module__ == "__main__"]
    unread = [kind.__module__ for kind in kinds]
    values = [*getattr(core, "__dict__", {}).values()]
    for kind in kinds:  # a class that came as code has no module here
        scopes = {
            id(one.__globals__): one.__globals__ for one in vars(kind).values() if type(one) is FunctionType
        }
        values += [value for scope in scopes.values() for value in scope.values()]
    found: set[str] = set()
    unread += map(_module_of, values)
    while unread:
        if (name := unread.pop()) not in found and _counts(name):
            found.add(name)
            if name in own:
                unread += map(_module_of, list(getattr(sys.modules.get(name), "__dict__", {}).values()))
    return found


def _counts(module: str) -> bool:
    is_env = module.startswith("gymnasium.envs.") and module != "gymnasium.envs.registration"
    return is_env or module.partition(".")[0] not in _IGNORED


def _module_of(value: Any) -> str:
    """Goes by its type, so that no proxy or lazy module is woken."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    else:
        name = (value if issubclass(kind, type | FunctionType | BuiltinFunctionType) else kind).__module__
    return name if isinstance(name, str) else "builtins"


@functools.cache
def _version(package: str, *, installed: bool) -> str | None:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if not isinstance(version, str):
        try:
            version = importlib.metadata.version(package) if installed else None
        except (importlib.metadata.PackageNotFoundError, ValueError):
            version = None
    return version and version.partition("+")[0]  # without the name of the build
