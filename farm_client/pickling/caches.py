"""Pickles a function under `functools.lru_cache` by value, with the results that it holds."""

import functools
import gc
from collections.abc import Callable
from typing import Any

CACHED = type(functools.cache(len))
Entry = tuple[tuple[Any, ...], dict[str, Any], Any]  # a call's arguments, its keywords and its result


def reduced(cached: Any, can_travel: Callable[[Any], bool]) -> Any:
    """A result that cannot travel, such as a session, is made again on the farm."""
    if (held := entries(cached)) and not can_travel(held):
        held = [*filter(can_travel, held)]
    return _empty, (cached.__wrapped__, cached.cache_parameters()), held, None, None, _fill


def entries(cached: Any) -> list[Entry]:
    """Only the garbage collector is shown them: a key, a result and a link for each, and then a dict."""
    parts, at = gc.get_referents(cached), 1
    while isinstance(link := parts[at + 2], type) and link.__name__ == "_lru_list_elem":
        at += 3
    if type(parts[at]) is not dict:
        raise ValueError(f"this Python hides what {cached.__name__} has cached, so use a dict")
    pairs = [*zip(parts[1:at:3], parts[2:at:3], strict=True)] or [*parts[at].items()]
    typed = cached.cache_parameters()["typed"]
    return [(*_call_of(key, typed), result) for key, result in pairs]


def _call_of(key: Any, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key has the arguments, perhaps a marker and the keywords' names and values, and perhaps the types."""
    if type(key) is not tuple:
        return (key,), {}
    marker = next((at for at, one in enumerate(key) if type(one) is object), None)
    if marker is None:
        return key[: len(key) // (1 + typed)], {}
    count = (len(key) - 1 - marker * (1 + typed)) // (2 + typed)
    keywords = key[marker + 1 :][: 2 * count]
    return key[:marker], dict(zip(keywords[::2], keywords[1::2], strict=True))


def _empty(function: Any, parameters: dict[str, Any]) -> Any:
    given: list[Any] = []

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return given.pop() if given else function(*arguments, **keywords)

    cached = functools.lru_cache(**parameters)(call)
    vars(cached)["_given"] = given
    return cached


def _fill(cached: Any, held: list[Entry]) -> None:
    for arguments, keywords, result in held:
        cached._given.append(result)
        cached(*arguments, **keywords)
        cached._given.clear()
