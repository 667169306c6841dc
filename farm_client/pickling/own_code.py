"""Tells the user's own modules from installed libraries, and reads their source."""

import ast
import functools
import importlib.metadata
import os
import re
import sys
import weakref
from pathlib import Path
from types import ModuleType

_LIBRARIES = ("farm", "farm_client", "gymnasium", "numpy", "torch")  # even in a clone
_STANDARD_LIBRARY = Path(os.__file__).parent
_trees: weakref.WeakKeyDictionary[ModuleType, tuple[object, ast.Module]] = weakref.WeakKeyDictionary()


def own_module(name: object) -> ModuleType | None:
    """The imported module of that name, if it is the user's. So is what was installed from a folder."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    if not isinstance(module, ModuleType):
        return None
    facts = vars(module)  # a lazy module would answer `getattr` with an import
    place = facts.get("__file__") or next(iter(facts.get("__path__", ())), None)
    return module if isinstance(place, str) and is_own(str(name), place) else None


@functools.lru_cache(4096)
def is_own(name: str, place: str) -> bool:
    """`place` is the module's file, or a namespace package's folder."""
    top, path = name.partition(".")[0], Path(place)
    if top in _LIBRARIES or not (path.suffix == ".py" or path.is_dir()):
        return False
    folder = path.parents[min(name.count(".") + (path.name == "__init__.py"), len(path.parents) - 1)]
    libraries, own = _installed_in(folder, folder.stat().st_mtime_ns if folder.is_dir() else 0)
    if top in libraries or top in own:
        return top in own
    return not ({"site-packages", "dist-packages"} & {*path.parts} or path.is_relative_to(_STANDARD_LIBRARY))


@functools.lru_cache(64)
def _installed_in(folder: Path, changed: int) -> tuple[set[str], set[str]]:
    """The libraries' top-level names, and those of pure Python projects that pip has taken from a folder."""
    libraries, own = set[str](), set[str]()
    for one in map(importlib.metadata.PathDistribution, folder.glob("*.dist-info")):
        is_local = '"dir_info"' in (one.read_text("direct_url.json") or "")
        is_local = is_local and "Purelib: true" in (one.read_text("WHEEL") or "")
        is_local = is_local and "conda" not in (one.read_text("INSTALLER") or "")
        if is_local or not folder.name.endswith("-packages"):  # as `pip install --target` fills one
            (own if is_local else libraries).update(re.findall(r"(?m)^\w+", one.read_text("RECORD") or ""))
    return libraries, own


def source_of(module: ModuleType) -> ast.Module:
    """As it was imported. It is empty if that is not known, since the file has been edited or removed."""
    spec, tree = _trees.get(module, (None, None))
    if tree is None or spec is not module.__spec__:  # a reload makes a new spec
        try:
            file, compiled = (
                Path(module.__file__ or ""),
                Path(getattr(module.__spec__, "cached", None) or "/?"),
            )
            edited = compiled.exists() and file.stat().st_mtime > compiled.stat().st_mtime
            tree = ast.parse(b"" if edited else file.read_bytes())
        except (OSError, SyntaxError, ValueError, AttributeError):
            tree = ast.parse("")
        _trees[module] = module.__spec__, tree
    return tree


def absolute(name: str | None, level: int, package: str | None) -> str:
    """The module of `from ..name import x` in that package."""
    parents = (package or "").rsplit(".", level - 1)[0] if level else ""
    return ".".join(filter(None, (parents, name)))
