"""Exposes a method of `Farm` over Pyro5. There is no way to do that without saying who may call it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import Pyro5.api

from farm_client.protocol import VERSION, errors, pyro
from farm_client.protocol.errors import FarmError, NotAllowed, ProtocolError


def own_token(method: Callable[..., Any]) -> Any:
    """For the farm's own token alone."""
    return _expose(method, named_too=False)


def any_token(method: Callable[..., Any]) -> Any:
    """For named tokens too. The method must find all that it touches through the caller's view."""
    return _expose(method, named_too=True)


def _expose(method: Callable[..., Any], *, named_too: bool) -> Any:
    """Its results travel as plain data, and its errors as builtins."""

    @functools.wraps(method)
    def call(farm: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            farm.view.check_token()  # a connection can outlast its token
            if farm.view.owner and not named_too:
                raise NotAllowed(
                    f"Only the farm's own token may call {method.__name__}, and this is the named token "
                    f"{farm.view.token.name}. Ask the farm's operator."
                )
            if method.__name__ in pyro.GRANTING and (version := kwargs.pop("protocol", 1)) != VERSION:
                raise ProtocolError(pyro.mismatch(client=version))
            result = method(farm, *args, **kwargs)
        except FarmError as error:
            raise errors.to_builtin(error) from None
        except ConnectionAbortedError as error:
            raise errors.to_builtin(errors.FarmUnavailable(error)) from None
        is_record = isinstance(result[0] if type(result) is list and result else result, msgspec.Struct)
        return msgspec.to_builtins(result) if is_record else result

    return Pyro5.api.expose(call)


def as_text(value: object) -> str:
    if type(value) is not str or len(value) > 1000:
        raise ProtocolError(f"An id or a name must be a short string, and this is a {type(value).__name__}.")
    return value


def as_seconds(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise ProtocolError(f"A timeout must be a number of seconds, not {value!r}.")
    return float(value)
