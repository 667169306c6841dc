"""What a client may name where the farm or its token does not allow its code."""

from __future__ import annotations

import importlib
import io
import pickle
from typing import Any

import gymnasium
from msgspec.structs import asdict, replace

from farm.worker.config import Config
from farm.worker.process.token_files import Token
from farm_client.pickling import PYTHON, changed_globals
from farm_client.protocol.errors import MISSING_MODULE, NotAllowed

# These take a name as their argument, which would get past the check.
_BY_NAME = (
    "get_wrapper_attr", "set_wrapper_attr", "has_wrapper_attr", "get_attr", "set_attr", "call", "call_async",
)  # fmt: skip


unpickled = 0  # how often this process has loaded a holder's code


class _TokenWithoutCode(Config, frozen=True):
    """Of a farm that allows code, for a token that does not. A refusal then names the token."""

    token: str = ""


def for_token(config: Config, token: Token) -> Config:
    """Code runs only if both allow it."""
    if token.allow_code or not config.allow_code:
        return config
    return replace(_TokenWithoutCode(**asdict(config), token=token.name), allow_code=False)


def check_attribute(config: Config, name: object) -> None:
    if type(name) is not str:
        raise NotAllowed("An attribute's name must be a string.")
    if config.allow_code:
        return
    needed = "a token added" if isinstance(config, _TokenWithoutCode) else "a farm started"
    own = name.removeprefix("unwrapped.")  # the same attributes, past the wrappers
    if own.startswith("_") or "." in own:
        raise NotAllowed(f"{name!r} is private or dotted, which needs {needed} with --allow-code.")
    if own in _BY_NAME:
        raise NotAllowed(f"{name!r} reaches any attribute, which needs {needed} with --allow-code.")


def check_code(config: Config, what: str) -> None:
    if isinstance(config, _TokenWithoutCode):
        raise NotAllowed(
            f"The token {config.token} may not run code, so this farm refuses {what}. Ask its operator for a "
            "token with --allow-code, or to name the code with --import MODULE or --env NAME=module:callable."
        )
    if not config.allow_code:
        raise NotAllowed(
            f"This farm runs no client's code, so it refuses {what}. Start it with --allow-code, "
            "or name the code there with --import MODULE or --env NAME=module:callable."
        )


def check_factory(config: Config) -> None:
    if config.envs:
        raise NotAllowed(f"This farm serves only {', '.join(config.envs)}, so it takes no factory.")
    check_code(config, "a factory")


class _ByNameOnly(pickle.Unpickler):
    """For a pickle from another version of Python, whose bytecode could crash the interpreter."""

    python: str | None

    def find_class(self, module: str, name: str) -> Any:
        if name in ("CodeType", "_builtin_type", "_make_function", "_make_skeleton_class"):
            raise NotAllowed(
                f"Code from Python {self.python} cannot run on this farm's Python {PYTHON}. Use the same "
                "version, or define it at the top level of a module, and send that with py_modules."
            )
        return super().find_class(module, name)


def unpickle(config: Config, data: bytes, python: str | None, what: str) -> Any:
    global unpickled
    check_code(config, what)
    unpickled += 1

    def load(file: io.BytesIO) -> Any:
        if python == PYTHON:
            return pickle.load(file)
        unpickler = _ByNameOnly(file)
        unpickler.python = python
        return unpickler.load()

    value = load(file := io.BytesIO(data))
    if file.tell() < len(data) and config.own_process:  # in a thread, the modules are the trainer's
        changed_globals.assign(load(file), lambda part: load(io.BytesIO(part)))
    return value


def names_module(config: Config, module: str, *also: str) -> bool:
    """Whether the operator has named `module`, or a package that holds it in public."""
    return any(
        module == package or (module.startswith(package + ".") and "._" not in module[len(package) :])
        for package in (*config.imports, *also)
    )


def wrapper_class(config: Config, name: str) -> type[gymnasium.Wrapper[Any, Any, Any, Any]]:
    module, _, attribute = name.partition(":")
    if not (module and attribute.isidentifier()):
        raise NotAllowed(f"A wrapper's name must read 'module:Class', not {name!r}.")
    if attribute.startswith("_") or not names_module(config, module, "gymnasium.wrappers"):
        check_code(config, f"the wrapper {name}")
    try:
        kind = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise NotAllowed(f"The wrapper {name} cannot be found: {error}. {MISSING_MODULE}") from None
    if not (isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper)):
        raise NotAllowed(f"{name} is not a subclass of gymnasium.Wrapper.")
    # An allowed module may have imported the class from anywhere.
    packages = (*config.imports, "gymnasium.wrappers")
    if not any(f"{kind.__module__}.".startswith(f"{package}.") for package in packages):
        check_code(config, f"the wrapper {name}, which comes from {kind.__module__}")
    return kind
