"""The globals and class attributes that the trainer's source assigns or edits.

That is all there is to go by for one whose first value came from a file or the like, and is not known.
"""

import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from types import ModuleType

from farm_client.pickling import own_code

MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
Place = tuple[str, str]  # the last name of a module or class, and a name in it


def in_module(module: ModuleType) -> Iterator[str]:
    """Each as a global's name or "Class.attribute". It may have been reached through a parent package."""
    main = sys.modules["__main__"]
    cells = vars(main).get("In")  # of IPython
    cells = (*map(str, cells),) if type(cells) is list else ()
    for owner, name in _places((*map(id, list(sys.modules.values())),), main, cells):
        if owner in module.__name__.split(".") and name in vars(module):
            yield name
        elif isinstance(kind := vars(module).get(owner), type) and kind.__module__ == module.__name__:
            yield f"{owner}.{name}"


@functools.lru_cache(1)
def _places(imported: tuple[int, ...], main: ModuleType, cells: tuple[str, ...]) -> list[Place]:
    modules = [main, *filter(None, map(own_code.own_module, list(sys.modules)))]
    places = {place for module in modules for place in _places_in(own_code.source_of(module), module)}
    notebook = ast.parse("")
    for cell in cells:
        with contextlib.suppress(SyntaxError, ValueError):
            notebook.body.extend(ast.parse(cell).body)
    return sorted(places | _places_in.__wrapped__(notebook, main))


@functools.lru_cache(4096)
def _places_in(source: ast.Module, module: ModuleType) -> set[Place]:
    nodes, own = list(ast.walk(source)), module.__name__.rpartition(".")[2]
    aliases: dict[str, list[str]] = {}

    def path(node: ast.AST) -> list[str]:
        if isinstance(node, ast.Name):
            return aliases.get(node.id, ["", node.id])
        if isinstance(node, ast.Attribute):
            return [*path(node.value), node.attr]
        return path(node.value) if isinstance(node, ast.Subscript) else []

    for node in nodes:
        match node:
            case ast.Import(names):
                aliases |= {one.asname or one.name: one.name.split(".") for one in names}
                aliases |= {top: [top] for one in names if not one.asname for top in one.name.split(".")[:1]}
            case ast.ImportFrom(parent, names):
                aliases |= {one.asname or one.name: [*(parent or "").split("."), one.name] for one in names}
            case ast.Assign([ast.Name(name)], ast.Attribute() as value):
                aliases.setdefault(name, path(value))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    scopes: dict[ast.AST, tuple[set[str], set[str]]] = {}  # the parameters and variables around each node
    for function in functions:
        inner = list(ast.walk(function))
        given, local = scopes.get(function, (set(), set()))
        given = given | {one.arg for one in inner if isinstance(one, ast.arg)}
        local = local | {one.id for one in inner if type(one) is ast.Name and type(one.ctx) is ast.Store}
        local -= {name for one in inner if isinstance(one, ast.Global) for name in one.names}
        scopes |= dict.fromkeys(inner, (given, local))
    places: set[Place] = set()
    for node in nodes:
        found: list[list[str]] = []
        match node:
            case ast.Global(globals_):
                found = [["", name] for name in globals_]
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                found = [path(node)]
            case ast.Call(ast.Attribute(owner, method)) if method in MUTATORS:
                found = [path(owner)]
            case ast.Call(ast.Name("setattr") | ast.Attribute(attr="setattr"), [owner, key, _]):
                found = [[*path(owner), str(key.value) if isinstance(key, ast.Constant) else ""]]
        for parts in found:
            if len(parts) > 1 and not parts[0]:  # a variable of this module
                if node not in scopes or parts[1] in scopes[node][0]:
                    continue  # the farm's import does it too, or it is any object, as `self.config` is
                parts = parts[1:] if parts[1] in scopes[node][1] else [own, *parts[1:]]
            places.update(itertools.pairwise(parts))
    return places
