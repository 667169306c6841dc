"""Batches of observations and actions, shaped as Gymnasium's vector envs shape them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from farm_client.protocol.records import as_dict

Index = slice | np.ndarray[Any, Any]

# Tested first, since `isinstance` on an abstract base such as Dict is slow.
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ONLY_ARRAYS, _dtype_of = {np.ndarray}, operator.attrgetter("dtype")


def form(space: Space[Any]) -> tuple[Any, Any] | None:
    """The dtype and shape of its values, if they are arrays."""
    return (space.dtype, space.shape or ()) if isinstance(space, _ARRAYS) else None


def forms(space: Space[Any]) -> Any:
    """The `form` of each leaf, in a dict for a Dict and a list for a Tuple. None unless all have one."""
    if isinstance(space, spaces.Dict):
        by_key = {key: forms(member) for key, member in space.items()}
        return None if any(one is None for one in by_key.values()) else by_key
    if isinstance(space, spaces.Tuple):
        members = [*map(forms, space)]
        return None if any(one is None for one in members) else members
    return form(space)


def array_tree(forms: Any, batch: Any, leaves: list[Any]) -> Any:
    """`batch` in the containers that `stack` gives, or None unless it has an array for each of the `forms`.

    Those arrays are added to `leaves`.
    """
    if type(forms) is tuple and type(batch) is np.ndarray:
        leaves.append(batch)
        return batch
    if type(forms) is dict and isinstance(batch, dict):
        tree: Any = {key: array_tree(member, batch.get(key), leaves) for key, member in forms.items()}
        return None if type(None) in map(type, tree.values()) else tree
    if type(forms) is list and type(batch) in (tuple, list) and len(batch) == len(forms):
        tree = tuple([array_tree(*pair, leaves) for pair in zip(forms, batch, strict=True)])
        return None if type(None) in map(type, tree) else tree
    return None


def stack(space: Space[Any], items: Sequence[Any], *, cast: bool = True) -> Any:
    """Without `cast`, arrays keep their own dtype, and not the space's."""
    if isinstance(space, _ARRAYS):
        return stack_arrays(items, space.dtype, space.shape or ()) if cast else np.array(items)
    if isinstance(space, spaces.Dict):
        items = [item if type(item) is dict else as_dict(item) for item in items]
        return {key: stack(member, [item[key] for item in items], cast=cast) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(member, [item[i] for item in items], cast=cast) for i, member in enumerate(space))
    return tuple(items)


def stack_arrays(items: Sequence[Any], dtype: Any, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    batch = np.array(items)  # several times quicker than np.stack
    if batch.dtype == dtype and batch.shape[1:] == shape:
        return batch
    return np.stack(items, out=np.zeros((len(items), *shape), dtype))


def unstack(space: Space[Any], batch: Any) -> Iterable[Any]:
    if not isinstance(space, _ARRAYS):
        if isinstance(space, spaces.Dict):
            columns = [unstack(member, batch[key]) for key, member in space.items()]
            return [dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True)]
        if isinstance(space, spaces.Tuple):
            return zip(*(unstack(member, batch[i]) for i, member in enumerate(space)), strict=True)
    items: Iterable[Any] = batch
    return items


def take(space: Space[Any], batch: Any, index: Index) -> Any:
    if isinstance(batch, np.ndarray):
        return batch[index]
    if isinstance(space, spaces.Dict):
        return {key: take(member, batch[key], index) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(take(member, batch[i], index) for i, member in enumerate(space))
    return tuple(batch[index]) if isinstance(index, slice) else tuple(batch[i] for i in index)


def join(space: Space[Any], batches: Sequence[Any]) -> Any:
    """Shares no array with `batches`."""
    if isinstance(space, _ARRAYS):
        if set(map(type, batches)) == _ONLY_ARRAYS and len(set(map(_dtype_of, batches))) == 1:
            return np.concatenate(batches)
    elif isinstance(space, spaces.Dict):
        return {key: join(member, [batch[key] for batch in batches]) for key, member in space.items()}
    elif isinstance(space, spaces.Tuple):
        return tuple(join(member, [batch[i] for batch in batches]) for i, member in enumerate(space))
    return tuple(item for batch in batches for item in batch)


def checked(space: Space[Any], batch: Any, count: int, path: str = "actions") -> Any:
    """`batch` in a form that `take` accepts, or a ValueError if it is not `count` items of `space`."""
    if isinstance(space, _ARRAYS):
        if not isinstance(batch, np.ndarray | list | tuple):
            batch = np.asarray(batch)
        try:
            shape: Any = batch.shape if type(batch) is np.ndarray else np.shape(batch)
        except ValueError:
            shape = "ragged"
        if shape != (wanted := (count, *(space.shape or ()))):
            raise ValueError(f"{path} must have the shape {wanted}, not {shape}.")
        return batch
    if isinstance(space, spaces.Dict):
        if not hasattr(batch, "keys") or any(key not in batch for key in space):
            raise ValueError(f"{path} must be a dict of batches with the keys {list(space)}.")
        return {key: checked(m, batch[key], count, f"{path}[{key!r}]") for key, m in space.items()}
    length = len(space) if isinstance(space, spaces.Tuple) else count
    if not isinstance(batch, np.ndarray | list | tuple) or len(batch) != length:
        raise ValueError(f"{path} must be a sequence of {length} items.")
    if isinstance(space, spaces.Tuple):
        return tuple(checked(m, batch[i], count, f"{path}[{i}]") for i, m in enumerate(space))
    return batch
