"""Keeps other people's text from passing for ours in logs and terminals."""

import re

_COLOUR = re.compile("\x1b\\[[0-9;]*m")


def printable(text: str, limit: int = 2000) -> str:
    """One line, with control characters spelled out."""
    if len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain_lines(text: str) -> list[str]:
    """As a terminal would show them, but with no colours, and other control characters spelled out."""
    lines = _COLOUR.sub("", text).removesuffix("\n").split("\n") if text else []
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines)  # a progress bar's last state
    return ["\t".join(printable(part, len(part)) for part in line.split("\t")) for line in shown]


def quoted(text: str) -> str:
    """Several lines, each behind a bar."""
    return "\n".join("  | " + printable(line.expandtabs()) for line in text.rstrip().split("\n")[-200:])
