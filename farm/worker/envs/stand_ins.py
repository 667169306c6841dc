"""An info or metadata may hold anything, and one value that cannot travel must not spoil the rest."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from farm_client.protocol.values import Opaque, travels


def with_stand_ins(value: Any, path: str, report: Callable[[str, Opaque], None], depth: int = 0) -> Any:
    """`value` with an `Opaque` in place of each part that cannot travel."""
    if travels(value):
        return value
    if depth < 8 and isinstance(value, dict):
        mended: dict[Any, Any] = OrderedDict() if isinstance(value, OrderedDict) else {}
        for key, item in value.items():
            key = with_stand_ins(key, f"a key of {path}", report, depth + 1)
            mended[key] = with_stand_ins(item, f"{path}[{key!r}]", report, depth + 1)
        return mended
    if depth < 8 and type(value) in (list, tuple):
        return type(value)(with_stand_ins(item, path, report, depth + 1) for item in value)
    try:
        text = repr(value)[:1000]
    except Exception:
        text = object.__repr__(value)
    stand_in = Opaque(type(value).__name__, text)
    report(path, stand_in)
    return stand_in
