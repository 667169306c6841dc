"""An info or metadata may hold anything, and one value that cannot travel must not spoil the rest."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from farm_client.protocol.records import as_dict
from farm_client.protocol.values import Opaque, travels

Report = Callable[[str, Opaque], None]


def with_stand_ins(value: Any, path: str, report: Report, depth: int = 0) -> Any:
    """`value` with a dict in place of each record, and an `Opaque` for each part that cannot travel."""
    if travels(value):
        return value
    if (fields := as_dict(value)) is not value:
        return with_stand_ins(fields, path, report, depth)
    if depth < 8 and isinstance(value, dict):
        mended: dict[Any, Any] = OrderedDict() if isinstance(value, OrderedDict) else {}
        for key, item in value.items():
            key = _key(key, f"a key of {path}", report)
            mended[key] = with_stand_ins(item, f"{path}[{key!r}]", report, depth + 1)
        return mended
    if depth < 8 and type(value) in (list, tuple):
        return type(value)(with_stand_ins(item, path, report, depth + 1) for item in value)
    return _stand_in(value, path, report)


def _key(key: Any, path: str, report: Report) -> Any:
    """A record gets a stand-in here, since a dict cannot be a key."""
    if travels(key):
        return key
    if type(key) is tuple:
        return tuple(_key(item, path, report) for item in key)
    return _stand_in(key, path, report)


def _stand_in(value: Any, path: str, report: Report) -> Opaque:
    try:
        text = repr(value)[:1000]
    except Exception:
        text = object.__repr__(value)
    stand_in = Opaque(type(value).__name__, text)
    report(path, stand_in)
    return stand_in
