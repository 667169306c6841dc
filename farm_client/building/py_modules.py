"""Finds the files of `py_modules`, and packs them into an archive that depends on their content alone."""

import functools
import hashlib
import importlib.metadata
import operator
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from farm_client.farms.uploads import Archive
from farm_client.protocol import limits
from farm_client.protocol.errors import LimitExceeded

Module = str | os.PathLike[str] | ModuleType
PyModules = Module | Iterable[Module] | None
File = tuple[str, str, os.stat_result]  # its name in the archive, its path, and what `stat` says

_LEFT_OUT = frozenset({
    ".git", ".hg", ".svn", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis",
    ".ipynb_checkpoints", ".cache", ".tox", ".nox", ".DS_Store",
})  # fmt: skip
_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})  # in a virtual environment or a cache
# An installed package brings these along, so that `importlib.metadata` finds its version and entry points.
_METADATA = {"METADATA": "METADATA", "PKG-INFO": "METADATA", "entry_points.txt": "entry_points.txt"}
_OURS = ("farm", "farm_client")
_FINE_CLOCK_NS, _COARSE_CLOCK_NS = 20_000_000, 2_000_000_000  # how finely a file system may tell time


def paths(given: PyModules) -> tuple[str, ...]:
    """Absolute, and checked."""
    if given is None:
        return ()
    found: dict[str, list[str]] = {}
    several: Any = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for path in (os.path.abspath(os.path.expanduser(one)) for item in several for one in _paths_of(item)):
        name = os.path.basename(path).removesuffix(".py")
        if not (os.path.isdir(path) or (os.path.isfile(path) and path.endswith(".py"))):
            raise ValueError(f"py_modules takes folders and .py files, and {path!r} is neither.")
        if not name.isidentifier() or name in _OURS:
            raise ValueError(
                f"py_modules names {path!r}, which cannot be imported on a farm as {name!r}. "
                "Name the package's own folder, such as './mine', and not the project around it."
            )
        if path not in (portions := found.setdefault(name, [])):
            portions.append(path)
        if len(portions) > 1 and not all(map(_is_portion, portions)):
            raise ValueError(f"py_modules has two modules named {name!r}: {portions[0]!r} and {path!r}.")
    return tuple(path for portions in found.values() for path in portions)


def pack(roots: Iterable[str]) -> Archive:
    began = time.time_ns()
    roots = sorted(roots, key=os.path.basename)
    files = _within_limits(_merged([*map(_files, roots), *map(_metadata, roots)]))
    facts = [(path, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for _, path, one in files]
    signature = hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:32]
    if archive := Archive.cached(signature=signature):
        return archive
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with zipfile.ZipFile(file, "w") as packed:
        for name, path, one in files:
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, (0o755 if one.st_mode & 0o100 else 0o644) << 16
            if entry.is_dir():
                packed.writestr(entry, b"")
                continue
            with open(path, "rb") as source, packed.open(entry, "w") as target:
                shutil.copyfileobj(source, target)
    archive = Archive.of(file)
    # A file that is edited again within one tick of its file system's clock would look unchanged.
    changed = max(one.st_ctime_ns for _, _, one in files)
    if not 0 <= began - changed < (_FINE_CLOCK_NS if changed % 10**9 else _COARSE_CLOCK_NS):
        archive.cache(signature)
    return archive


def _paths_of(item: object) -> list[str]:
    if isinstance(item, ModuleType):
        if "." in item.__name__:
            raise ValueError(f"py_modules takes whole packages. Give {item.__name__.partition('.')[0]}.")
        folders = [folder for folder in getattr(item, "__path__", ()) if os.path.isdir(folder)]
        return folders or [str(getattr(item, "__file__", item.__name__))]
    if not isinstance(item, str | os.PathLike):
        raise ValueError(f"py_modules takes paths or modules, not a {type(item).__name__}.")
    return [os.fsdecode(item)]


def _is_portion(path: str) -> bool:
    """Whether it is a folder of a namespace package, of today's kind or of pkgutil's."""
    first = Path(path, "__init__.py")
    return os.path.isdir(path) and (not first.exists() or b"extend_path" in first.read_bytes())


def _merged(sources: Iterable[Iterable[File]]) -> Iterator[File]:
    """As an import does, it takes a module from the first folder that has it."""
    owners: dict[str, int] = {}
    for number, source in enumerate(sources):
        for file in source:
            name = file[0]
            folders = [name[: at + 1] for at, letter in enumerate(name) if letter == "/"]
            if all(owners.get(key, number) == number for key in (*folders, name)):
                owners[name] = number
                if name.endswith("/__init__.py") and not _is_portion(os.path.dirname(file[1])):
                    owners[folders[-1]] = number
                yield file


def _metadata(root: str) -> Iterator[File]:
    """That of the distributions which it is installed from, so that it can ask for its own version."""
    search = tuple(map(os.path.abspath, (os.path.dirname(root), *sys.path)))
    changed = tuple(os.stat(folder).st_mtime_ns for folder in search if os.path.isdir(folder))
    for name, folder in _distributions(root, search, changed).items():
        for file, sent_as in _METADATA.items():
            if os.path.isfile(path := os.path.join(folder, file)):
                yield f"{name}.dist-info/{sent_as}", path, os.stat(path)


@functools.lru_cache(32)
def _distributions(root: str, search: tuple[str, ...], changed: object) -> dict[str, Path]:
    """By name. `importlib.metadata.packages_distributions` takes seconds, and misses editable installs."""
    package, found = os.path.basename(root).removesuffix(".py"), dict[str, Path]()
    for folder in (one for place in search for one in sorted(Path(place).glob("*.*-info"))):
        name = re.sub(r"[\W_]+", "_", folder.stem.partition("-")[0]).lower()
        read = importlib.metadata.PathDistribution(folder).read_text
        source = re.search(r'"url": *"(file:[^"]+)"', read("direct_url.json") or "")
        listed = read("RECORD") if str(folder.parent) == os.path.dirname(root) else None
        if name != "envfarm" and (
            name == package.lower()
            or package in (read("top_level.txt") or "").split()
            or (source and f"{Path(root).as_uri()}/".startswith(source[1].rstrip("/") + "/"))
            or re.search(rf"^{package}(/|\.py,)", listed or "", re.MULTILINE)
        ):
            found.setdefault(name, folder)
    return {name: folder for name, folder in found.items() if name.isidentifier()}


def _files(root: str) -> Iterator[File]:
    name = os.path.basename(root)
    if os.path.isfile(root):
        yield name, root, os.stat(root)
        return
    files = _walk(root, name, (os.path.realpath(root),))
    if (first := next(files, None)) is None or first[0] == f"{name}/":
        raise ValueError(f"py_modules names {root!r}, which holds no file, or is a virtual environment.")
    yield first
    yield from files


def _walk(folder: str, name: str, around: tuple[str, ...]) -> Iterator[File]:
    """`around` has the real path of each folder from the package's down to this one."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=operator.attrgetter("name"))
    if any(entry.name in _MARKERS for entry in entries):
        return
    # What is neither is such as an editor's lock.
    entries = [one for one in entries if one.name not in _LEFT_OUT and (one.is_file() or one.is_dir())]
    if not entries:
        yield f"{name}/", folder, os.stat(folder)
    for entry in entries:
        real = _target(entry.path, around[0]) if entry.is_symlink() else None
        if not stat.S_ISDIR((facts := entry.stat()).st_mode):
            yield f"{name}/{entry.name}", entry.path, facts
        elif real not in around:
            inner = real or os.path.join(around[-1], entry.name)
            yield from _walk(entry.path, f"{name}/{entry.name}", (*around, inner))


def _target(link: str, package: str) -> str:
    target = os.path.realpath(link)
    is_environment = any(os.path.exists(os.path.join(target, marker)) for marker in _MARKERS)
    if not (is_environment or os.path.join(target, "").startswith(os.path.join(package, ""))):
        raise ValueError(
            f"{link!r} is a link to {target!r}, outside its package, where py_modules does not go. "
            "Put a copy in its place, or move the link out of the package."
        )
    return target


def _within_limits(found: Iterable[File]) -> list[File]:
    files: list[File] = []
    for file in found:
        files.append(file)
        if len(files) > limits.UPLOAD_FILES:
            break
    size = sum(one.st_size for _, _, one in files)
    if len(files) > limits.UPLOAD_FILES or size > limits.UPLOAD_BYTES:
        largest = sorted(files, key=lambda file: -file[2].st_size)[:5]
        raise LimitExceeded(
            f"py_modules holds {'over ' * (len(files) > limits.UPLOAD_FILES)}{size:,} bytes in "
            f"{len(files):,} files. The limits are {limits.UPLOAD_BYTES:,} and {limits.UPLOAD_FILES:,}. "
            "Move data sets and outputs out of the package, and copy those that the env needs to the box. "
            "The largest files:" + "".join(f"\n  {one.st_size:>15,}  {path!r}" for _, path, one in largest)
        )
    return files
