"""A version's public surface, as sentences that two versions can be compared by."""

import inspect
import re
from dataclasses import dataclass, field

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass
class Surface:
    offered: set = field(default_factory=set)  # all that is there, documented or not
    promised: set = field(default_factory=set)  # the public part of that
    required: dict = field(default_factory=dict)  # for each function or command, what a caller must give

    def add(self, fact, public=True):
        self.offered.add(fact)
        if public:
            self.promised.add(fact)

    def add_function(self, name, function, public=True, *, only=None):
        """`only` limits the public arguments to these names."""
        self.add(f"{name} is callable", public)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # written in C
            return
        required = self.required[name] = set()
        for position, one in enumerate(one for one in parameters if one.name != "self"):
            shown = public and (only is None or one.name in only)
            if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                self.add(f"{name} takes {'*args' if one.kind == one.VAR_POSITIONAL else '**kwargs'}", shown)
                continue
            argument = f"argument {position}" if one.kind == one.POSITIONAL_ONLY else one.name
            if one.kind in _POSITIONAL:
                self.add(f"{name} takes {argument} at position {position}", shown)
            if one.kind != one.POSITIONAL_ONLY:
                self.add(f"{name} takes {argument} by keyword", shown)
            if one.default is one.empty:
                required.add(argument)
            else:
                self.add(f"{name} has {argument}={show(one.default)}", shown)


def show(default):
    """The same text for equal values, in any process."""
    if isinstance(default, float) and default.is_integer():
        default = int(default)
    return re.sub(r" at 0x\w+", "", repr(default))


def lost(old, new):
    """What a program that was written for `old` could miss in `new`."""
    demands = [
        f"{name} needs no {argument}"
        for name, required in old.required.items()
        if f"{name} is callable" in old.promised
        for argument in new.required.get(name, set()) - required
    ]
    return sorted([*old.promised - new.offered, *demands])
