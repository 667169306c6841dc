"""The infos of many envs, as columns.

Envs whose infos have the same keys share a *table*: their rows (None for all) and a column per key.
A column is an array where that loses nothing, a dict of columns for nested dicts, and else a list.
So `merge` gives the same result however the envs were spread over workers.
"""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Table = tuple[Any, dict[Any, Any]]


class Plain(np.ndarray[Any, Any]):
    """A column of Python's own numbers, which stands for their list."""


class Boxed(np.ndarray[Any, Any]):
    """A column of numpy's bools, which stands for their list: Gymnasium keeps those as objects."""


_ARRAYS = frozenset({np.ndarray, Plain})
_all_true = functools.lru_cache(16)(functools.partial(np.ones, dtype=np.bool_))


def tabulate(infos: Sequence[dict[Any, Any]]) -> list[Table]:
    if not any(infos):
        return []
    groups: dict[tuple[Any, ...], list[int]] = {}
    for row, info in enumerate(infos):
        groups.setdefault(tuple(info), []).append(row)
    if len(groups) == 1:
        return [(None, _columns(infos))]
    return [(np.array(rows), _columns([infos[row] for row in rows])) for keys, rows in groups.items() if keys]


def _columns(infos: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    columns = zip(*(info.values() for info in infos), strict=True)
    return {
        key: list(values) if key == "final_obs" else _column(values)
        for key, values in zip(infos[0], columns, strict=True)
    }


def _column(values: Sequence[Any]) -> Any:
    first = values[0]
    if len(set(map(type, values))) == 1:
        if isinstance(first, np.number):
            return np.array(values)
        stackable = type(first) is np.ndarray and first.ndim and not first.dtype.hasobject
        if stackable and len({(value.shape, value.dtype) for value in values}) == 1:
            return np.array(values, first.dtype)
    return list(values)


def select(tables: list[Table], picked: Array, count: int) -> list[Table]:
    """The tables of rows `picked` out of `count`, numbered anew in that order."""
    new_rows = np.full(count, -1)
    new_rows[picked] = np.arange(len(picked))
    result: list[Table] = []
    for rows, columns in tables:
        renumbered = new_rows if rows is None else new_rows[rows]
        kept = np.flatnonzero(renumbered >= 0)
        if len(kept):
            result.append((renumbered[kept], pick(columns, kept)))
    return sorted(result, key=lambda table: int(table[0].min()))


def pick(column: Any, kept: Array) -> Any:
    if isinstance(column, dict):
        return {key: pick(nested, kept) for key, nested in column.items()}
    return column[kept] if isinstance(column, np.ndarray) else [column[i] for i in kept]


def _values(column: Any) -> list[Any]:
    if isinstance(column, dict):
        rows = zip(*map(_values, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    if type(column) is Plain:
        return column.tolist()  # type: ignore[no-any-return]
    if type(column) is np.ndarray and column.ndim > 1:  # a view of a row would keep all rows, or their frame
        return [*map(np.ndarray.copy, column)]
    return list(column.copy())  # a range, which could be vast, has no such method


def split(tables: list[Table], count: int) -> list[dict[Any, Any]]:
    """One info per env, as the envs gave them."""
    infos: list[dict[Any, Any]] = [{} for _ in range(count)]
    for rows, columns in tables:
        for row, info in zip(np.arange(count)[rows].tolist(), _values(columns), strict=True):
            infos[row].update(info)
    return infos


def merge(tables: list[Table], count: int, fresh: bool = False) -> dict[Any, Any]:
    """A vector env's info: for each key an array, and under `_key` the mask of the envs that gave it.

    If the columns are `fresh`, nothing else has their memory, and they need no copy.
    """
    info: dict[Any, Any] = {}
    if len(tables) == 1 and type(rows := tables[0][0]) is slice and rows == slice(0, count):
        everyone = _all_true(count)  # the usual case: all envs gave the same keys
        for key, column in tables[0][1].items():
            if type(column) in _ARRAYS and len(column) == count:
                info[key] = np.asarray(column) if fresh else np.array(column)
            elif type(column) is dict:
                info[key] = merge([(rows, column)], count, fresh)
            else:
                info[key] = _merge_column(key, [(rows, column)], count)
            info[f"_{key}"] = everyone.copy()
        return info
    pieces: dict[Any, list[tuple[Any, Any]]] = {}
    for rows, columns in tables:
        for key, column in columns.items():
            pieces.setdefault(key, []).append((rows, column))
    for key, parts in pieces.items():
        info[key] = _merge_column(key, parts, count)
        mask = info[f"_{key}"] = np.zeros(count, np.bool_)
        for rows, _ in parts:
            mask[rows] = True
    return info


def _merge_column(key: Any, parts: list[tuple[Any, Any]], count: int) -> Any:
    first = parts[0][1]
    if type(first) is np.ndarray and not first.dtype.hasobject:
        merged, form = np.zeros((count, *first.shape[1:]), first.dtype), (first.dtype, first.shape[1:])
        for rows, column in parts:
            if type(column) is not np.ndarray or (column.dtype, column.shape[1:]) != form:
                break
            merged[rows] = column
        else:
            return merged
    if all(isinstance(column, dict) for _, column in parts):
        return merge(parts, count)
    everyone = np.arange(count)
    rows = np.concatenate([everyone[rows] for rows, _ in parts])
    values = [value for _, column in parts for value in _values(column)]
    if key != "final_obs":
        if all(isinstance(value, dict) for value in values):
            tables = [(everyone[: len(rows)] if at is None else at, c) for at, c in tabulate(values)]
            return merge([(rows[at], columns) for at, columns in tables], count)
        numbers = _as_numbers(values, values[rows.argmin()])
        if numbers is not None:
            merged = np.zeros((count, *numbers.shape[1:]), numbers.dtype)
            merged[rows] = numbers
            return merged
    merged = np.full(count, None, object)
    for row, value in zip(rows, values, strict=True):
        merged[row] = value
    return merged


def _as_numbers(values: list[Any], first: Any) -> Array | None:
    """In the first env's dtype, as in SyncVectorEnv, unless that would change a value."""
    if type(first) not in (int, float, bool) and not isinstance(first, np.number | np.ndarray):
        return None
    dtype = first.dtype if isinstance(first, np.ndarray) else np.dtype(type(first))
    with contextlib.suppress(ValueError, OverflowError):  # ragged shapes, huge ints
        if len(set(map(type, values))) == 1 and not isinstance(first, np.ndarray):
            return np.array(values, dtype)
        wide = np.array(values)
        if wide.dtype.kind not in "biufc":
            return wide if isinstance(first, np.ndarray) and wide.dtype.kind == dtype.kind else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a lossy cast is what we are testing for
            narrow = wide.astype(dtype)
        return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide
    return None
