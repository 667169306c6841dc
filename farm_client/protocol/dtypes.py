"""numpy's dtypes as data. None that holds pointers is ever read."""

import functools
import re
from typing import Any

import numpy as np

_DTYPE = re.compile(r"[<>|][biufcSUVmM][1-9]\d{0,8}(\[\d{0,9}[a-zA-Z]{1,2}\])?")


@functools.lru_cache(256)
def describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return {"base": describe_dtype(dtype.base), "shape": dtype.shape}
    if dtype.fields is None or dtype.names is None:
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }


def read_dtype(node: Any) -> np.dtype[Any]:
    if type(node) is str:
        return _simple_dtype(node)
    dtype: np.dtype[Any]
    if "base" in node:
        dtype = np.dtype((read_dtype(node["base"]), tuple(node["shape"])))
    else:
        layout: Any = {key: node[key] for key in ("names", "offsets", "itemsize")}
        dtype = np.dtype(layout | {"formats": [read_dtype(item) for item in node["formats"]]})
        fields = (dtype.fields or {}).values()
        # numpy checks this too, but in 32 bits, and would then copy from outside the array.
        if any(offset + field.itemsize > dtype.itemsize for field, offset, *_ in fields):
            raise ValueError("a field outside its record")
    if dtype.itemsize <= 0:
        raise ValueError("empty dtype")
    return dtype


@functools.lru_cache(256)
def _simple_dtype(text: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(text):  # above all no "O": it would read pointers from the wire
        raise ValueError("unknown dtype")
    return np.dtype(text)
