"""Tells the user's own modules from installed libraries, and reads their source."""

import ast
import functools
import glob
import os
import sys
import weakref
from pathlib import Path
from types import ModuleType

_OURS = ("farm", "farm_client")
_trees: weakref.WeakKeyDictionary[ModuleType, tuple[object, ast.Module]] = weakref.WeakKeyDictionary()


def own_module(name: object) -> ModuleType | None:
    """The imported module of that name, if it is the user's. An editable install is."""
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
    if top in _OURS or not (path.suffix == ".py" or path.is_dir()):
        return False
    if {"site-packages", "dist-packages"} & {*path.parts} or path.is_relative_to(Path(os.__file__).parent):
        return False
    for folder in path.parents[: name.count(".") + 2]:  # as `pip install --target` leaves a library
        for record in glob.glob(os.path.join(glob.escape(str(folder)), "*.dist-info", "RECORD")):
            if f"\n{path.relative_to(folder).as_posix()}" in "\n" + Path(record).read_text(errors="replace"):
                return False
    return True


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
