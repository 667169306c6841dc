"""Keeps other people's text from passing for ours in logs and terminals."""


def printable(text: str, limit: int = 2000) -> str:
    """One line, with control characters spelled out."""
    if len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    """Several lines, each behind a bar."""
    return "\n".join("  | " + printable(line.expandtabs()) for line in text.rstrip().split("\n")[-200:])
