"""Writes docs/reference/api.md from the docstrings.

It reads the source and imports none of it. So the page is the same on every Python and Gymnasium, and needs
neither Ray nor the adapters' libraries.

A module is public if it has `__all__`. A class that a public function returns is public too. A class's
docstring describes its attributes under "Attributes:". A description that starts with "Internal" keeps its
name off the page.
"""

import ast
import functools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/api.md"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
OPENING = """\
# Python API

<!-- Written by scripts/api_docs.py. Edit the docstrings, then run it. -->

Every public function and class. [The guide](../guide/tutorial.md) shows them in use, and the
[glossary](glossary.md) has our words. What a class inherits unchanged from another library is left out."""


@dataclass
class Entry:
    """A public name, and the statement that defines it in `module`."""

    name: str
    module: str
    node: ast.AST
    text: str
    members: list["Entry"] = field(default_factory=list)

    @property
    def is_attribute(self) -> bool:
        return not isinstance(self.node, (ast.ClassDef, *FUNCTIONS)) or _is_decorated(self.node, "property")


def source_of(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(source_of(module).read_text() if source_of(module).exists() else "")


def _find(module: str, name: str) -> tuple[str, ast.AST] | None:
    """The definition of a name such as `make` or `snapshot.Snapshot`. None if it is another library's."""
    first, _, rest = name.partition(".")
    for top in _tree(module).body:
        for node in top.body if isinstance(top, ast.If) else [top]:
            if isinstance(node, ast.ImportFrom):
                for alias in (one for one in node.names if (one.asname or one.name) == first):
                    if rest and source_of(inner := f"{node.module}.{alias.name}").exists():
                        return _find(inner, rest)
                    return _find(node.module, name.replace(first, alias.name, 1))
            elif isinstance(node, (ast.ClassDef, *FUNCTIONS)) and node.name == first:
                return _members(module, node).get(rest) if rest else (module, node)
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                is_alias = isinstance(node.value, ast.Name | ast.Attribute)
                return _find(module, ast.unparse(node.value)) if is_alias else (module, node.value)
    return None


def _lineage(module: str, kind: ast.ClassDef) -> Iterator[tuple[str, ast.ClassDef]]:
    """The class, and then its bases among our own."""
    yield module, kind
    for base in kind.bases:
        if found := _find(module, ast.unparse(base)):
            yield from _lineage(*found)


def _members(module: str, kind: ast.ClassDef) -> dict[str, tuple[str, ast.AST]]:
    """Its methods and properties, inherited ones too, and then whatever else it assigns."""
    defined, assigned = {}, {}
    for home, one in _lineage(module, kind):
        for statement in one.body:
            is_method = isinstance(statement, FUNCTIONS)
            if is_method:
                defined.setdefault(statement.name, (home, statement))
            for node in sorted(_targets(statement), key=lambda node: (node.lineno, node.col_offset)):
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                    assigned.setdefault(node.attr, (home, node))
                elif isinstance(node, ast.Name) and not is_method:
                    assigned.setdefault(node.id, (home, node))
    return defined | {name: found for name, found in assigned.items() if name not in defined}


def _targets(statement: ast.AST) -> Iterator[ast.expr]:
    return (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))


def _is_decorated(node: ast.AST, word: str) -> bool:
    return any(word in ast.unparse(one) for one in getattr(node, "decorator_list", ()))


def _docstring(node: ast.AST) -> tuple[str, dict[str, str]]:
    """Its text, and the descriptions under "Attributes:"."""
    whole = ast.get_docstring(node) if isinstance(node, (ast.Module, ast.ClassDef, *FUNCTIONS)) else None
    text, _, section = (whole or "").partition("\nAttributes:\n")
    items = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    return text.strip(), {name: " ".join(words.split()) for name, words in items}


def _entry(name: str, module: str, node: ast.AST) -> Entry:
    entry = Entry(name, module, node, _docstring(node)[0])
    if isinstance(node, ast.ClassDef):
        lineage = [one for _, one in _lineage(module, node)]
        described = {key: text for one in reversed(lineage) for key, text in _docstring(one)[1].items()}
        # An error's bases have sections of their own.
        own = set(ast.walk(node)) if lineage[-1].name.endswith("Error") else None
        for key, (home, member) in _members(module, node).items():
            text = _docstring(member)[0] or described.get(key, "")
            if not (key.startswith("_") or text.startswith("Internal")) and (own is None or member in own):
                entry.members.append(Entry(f"{name}.{key}", home, member, text))
    return entry


def modules() -> dict[str, list[Entry]]:
    """Each public module's functions, then its classes, and last its errors."""
    found = {}
    for package in ("farm_client", "farm"):
        inner = sorted(f"{package}.{path.stem}" for path in (ROOT / package).glob("[a-z]*"))
        for module in [package, *inner]:
            if exported := _find(module, "__all__"):
                names = ast.literal_eval(exported[1])
                found[module] = [_entry(f"{module}.{name}", *_find(module, name)) for name in names]
    known = {entry.node for entries in found.values() for entry in entries}
    for entries in found.values():
        for entry in entries:  # the list grows meanwhile
            for home, kind in filter(None, map(_returned, [entry, *entry.members])):
                if isinstance(kind, ast.ClassDef) and kind not in known:
                    known.add(kind)
                    entries.append(_entry(kind.name, home, kind))
        entries.sort(key=lambda one: (one.module.endswith("errors"), isinstance(one.node, ast.ClassDef)))
    return found


def _returned(entry: Entry) -> tuple[str, ast.AST] | None:
    annotation = getattr(entry.node, "returns", None)
    return annotation and _find(entry.module, ast.unparse(annotation).partition("[")[0])


def page() -> str:
    public = modules()
    index = [
        f"| {_link(module, module)} | {', '.join(_link(_short(one), one.name) for one in entries)} |"
        for module, entries in public.items()
    ]
    blocks = [OPENING, "\n".join(["| Module | Names |", "|---|---|", *index])]
    for module, entries in public.items():
        blocks += [f"## `{module}`", _prose(_docstring(_tree(module))[0].partition("\n\n")[0])]
        for entry in entries:
            blocks += [f"### `{entry.name}`", *_section(entry)]
    return "\n\n".join(blocks) + "\n"


def _section(entry: Entry) -> Iterator[str]:
    if not isinstance(entry.node, ast.ClassDef):
        yield _signature(_short(entry), entry.module, entry.node)
    elif any(_is_decorated(one.node, "classmethod") for one in entry.members):  # users construct it
        yield _signature(_short(entry), *_members(entry.module, entry.node)["__init__"])
    elif entry.module.endswith("errors"):
        yield f"Derives from `{ast.unparse(entry.node.bases[0])}`."
    yield _prose(entry.text)
    attributes = [one for one in entry.members if one.is_attribute]
    if rows := [f"| `{_short(one)}` | {_prose(' '.join(one.text.split()))} |" for one in attributes]:
        yield "\n".join(["| Attribute | Meaning |", "|---|---|", *rows])
    for method in (one for one in entry.members if not one.is_attribute):
        owner = f"{_short(entry)}." * _is_decorated(method.node, "classmethod")
        call = _call(owner + _short(method), method.module, method.node)
        yield f"- **`{call}`**\n\n{textwrap.indent(_prose(method.text), '  ')}"


def _signature(name: str, module: str, function: ast.AST) -> str:
    return f"`{_call(name, module, function)}`"


def _call(name: str, module: str, function: ast.AST) -> str:
    """Without annotations, whose aliases mean nothing to a user."""
    arguments = ast.parse(f"def f({ast.unparse(function.args)}): ...").body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Name) and (constant := _find(module, node.id)):
            node.id = ast.unparse(constant[1])
    text = re.sub(r"^(self|cls)\b(, /)?(, )?", "", ast.unparse(arguments)).replace("'", '"')
    return f"{'await ' * isinstance(function, ast.AsyncFunctionDef)}{name}({text})"


def _short(entry: Entry) -> str:
    return entry.name.rpartition(".")[2]


def _link(text: str, heading: str) -> str:
    return f"[`{text}`](#{heading.replace('.', '').lower()})"


def _prose(text: str) -> str:
    return re.sub(r"\bdocs/([\w/-]+\.md)", r"[\1](../\1)", text)


if __name__ == "__main__":
    PAGE.write_text(page())
