"""What import-linter cannot check: that no module assigns the fields of another's classes."""

import ast
import re

from harness import ROOT

# Objects of libraries whose fields are named like some of ours.
LIBRARIES = {"bits.state", "own.state", "core.render_mode", "twin._np_random", "self._core._np_random"}
LIBRARIES |= {"timer.daemon"}
LIBRARIES |= {"core._np_random_seed", "self._core._np_random_seed", "owner._np_random", "twin.__dict__"}


def assignments(tree):
    nodes = ast.walk(tree)
    return [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def is_shared(node):
    """A status block is memory that several processes write."""
    return re.search(r"(status|open_block\(.*\))$", ast.unparse(node.value))


def fields(tree):
    """The names that the module's classes declare, or assign on `self`."""
    bodies = [line for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for line in node.body]
    targets = [name for line in bodies for name in getattr(line, "targets", [getattr(line, "target", None)])]
    declared = {name.id for name in targets if isinstance(name, ast.Name)}
    return declared | {node.attr for node in assignments(tree) if is_on_self(node)}


def foreign_writes(sources):
    trees = {name: ast.parse(text) for name, text in sources.items()}
    own = {name: fields(tree) for name, tree in trees.items()}
    ours = set().union(*own.values())  # any other name is a library's
    return [
        f"{name}: {ast.unparse(node)}"
        for name, tree in trees.items()
        for node in assignments(tree)
        if not is_on_self(node) and node.attr in ours - own[name] and ast.unparse(node) not in LIBRARIES
        if not is_shared(node)
    ]


def test_a_write_to_another_modules_field_is_found():
    sources = {"a": "class A:\n    x = 0\nA().x = 1", "b": "thing.x = 2\nthing.y = 3"}
    assert foreign_writes(sources) == ["b: thing.x"]


def test_no_module_writes_anothers_fields():
    paths = [path for package in ("farm", "farm_client") for path in (ROOT / package).rglob("*.py")]
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in paths}
    for part in ("records", "leases", "queue"):  # the pool's records and parts
        sources["farm/daemon/pool/__init__.py"] += sources.pop(f"farm/daemon/pool/{part}.py")
    sources["farm_client/core/lease.py"] += sources.pop("farm_client/core/calls.py")  # and the lease's
    assert foreign_writes(sources) == []
