"""The errors that users catch, and how they cross the wire without pickle."""

from __future__ import annotations

import builtins
import functools
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium.error
import msgspec

from farm_client.protocol.text import plain_lines, printable, quoted

_BRIEF = 400  # characters of an error's `message`
_ADDRESS = r"(?:\[[^]\s]+\]|[\w.-]+):\d+"  # a farm's, or a client's `host:pid`
_WITHOUT_ADDRESSES = (
    (rf" (?:on farm|at) {_ADDRESS}", ""),
    (rf"Farm {_ADDRESS}", "The farm"),
    (rf"farm {_ADDRESS}", "the farm"),
    (_ADDRESS, "..."),
)


class FarmError(Exception):
    """The base of every error that envfarm raises.

    Attributes:
        args: As for any exception, a tuple that holds the whole text.
        steps: If `step_many` raised this, the results of the steps that it had finished.
        rollout: If a rollout raised this, a `Rollout` of the steps that it had finished.
    """

    steps: Sequence[Any] = ()  # that a `step_many` had finished
    rollout: Any = None  # with the steps that a rollout had finished

    @functools.cached_property
    def message(self) -> str:
        """What went wrong, in at most 400 characters, with no address and no traceback.

        It suits a reader who cannot mend the farm, such as a language model. For an `EnvError` it is the
        text of the env's own exception.
        """
        # Our texts give the cause in one sentence. Remedies, logs and tracebacks follow it.
        text = re.split(r"(?<=[^.]\.) |\n|\\n  \|", str(self), maxsplit=1)[0][: 10 * _BRIEF]
        for pattern, stand_in in _WITHOUT_ADDRESSES:
            text = re.sub(pattern, stand_in, text)
        return _brief(text)

    def keep_steps(self, steps: Sequence[Any]) -> None:
        """Internal. Sets `steps`."""
        self.steps = steps

    def keep_rollout(self, rollout: Any) -> None:
        """Internal. Sets `rollout`."""
        self.rollout = rollout

    def add_remark(self, text: str) -> None:
        """Internal. As `add_note`, but it shows in `str(error)`, and on Python 3.10."""
        self.args = (f"{self}\n{text}",)


class FarmUnavailable(FarmError):
    """No farm answered at the address."""


class AuthError(FarmError):
    """The farm refused the token, or its certificate is not the expected one."""


class NotAllowed(FarmError):
    """The farm does not allow the request. For example, it sends code, and `--allow-code` is off."""


class FarmFull(FarmError):
    """Too few workers came free in time, the request is too large, or the farm is draining."""


class UnknownEnv(FarmError):
    """The farm does not serve this env."""


class LeaseLost(FarmError):
    """The env is no longer yours: it was closed, the farm took it back, or another client attached to it."""


class Closed(LeaseLost, gymnasium.error.ClosedEnvironmentError):
    def __init__(self, message: str = "This env is closed. Make a new one.") -> None:
        super().__init__(message)


class CannotSnapshot(FarmError):
    """The env cannot be forked, as when it has a thread or a socket, and has no record for a replay."""


class CannotCopy(CannotSnapshot):
    """Internal. Nor may a copy be rebuilt from the env's history."""


class SnapshotLost(FarmError):
    """The snapshot was closed, its time ran out, or it ended with its env or its farm."""


class LimitExceeded(FarmError):
    """A message or a request is past one of the limits in docs/reference/daemon.md."""


class OutOfDescriptors(LimitExceeded):
    """The client's own process is at its limit of open files."""


class ProtocolError(FarmError):
    """The other end is not a farm, or sent something that the protocol does not allow."""


class Untravelable(FarmError, TypeError):
    """A value of a type that the wire does not carry."""


class EnvError(FarmError):
    """The env raised an exception, and is still alive.

    If the exception's class is a builtin or one of Gymnasium's, this error is an instance of that class too.

    Attributes:
        type_name: The name of the original exception's class.
        remote_traceback: Its traceback on the farm, as text.
        index: The env's index in its vector env, or None.
    """

    type_name = ""
    remote_traceback = ""
    index: int | None = None  # the env's index in its vector

    # Some builtins demand several arguments, or print a repr: keep the plain behaviour.
    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _env_error, (_trusted_base(type(self)), str(self)), self.__dict__


class EnvCrashed(FarmError):
    """The env's process died. The message has the signal or exit code, and the end of its output."""


class EnvTimeout(EnvCrashed):
    """A call passed its deadline, and the env's process was killed."""


MISSING_MODULE = "If it is yours, send it with py_modules=[...]; otherwise install it on the farm."

# What our own code raises when a reply does not have the form that its request calls for.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError)


def malformed(sender: str, cause: Exception) -> ProtocolError:
    error = ProtocolError(
        f"{sender} sent a reply that could not be used ({type(cause).__name__}: {printable(str(cause))}). "
        "Either it is malformed, or this is a bug in the client."
    )
    error.__cause__ = cause
    return error


# The builtin that stands for each error over Pyro5, which carries no other classes.
_BUILTIN: dict[type[FarmError], type[Exception]] = {
    FarmUnavailable: ConnectionError,
    AuthError: PermissionError,
    NotAllowed: PermissionError,
    FarmFull: RuntimeError,
    UnknownEnv: LookupError,
    LeaseLost: LookupError,
    SnapshotLost: LookupError,
    CannotSnapshot: RuntimeError,
    CannotCopy: RuntimeError,
    LimitExceeded: ValueError,
    ProtocolError: ValueError,
    EnvError: RuntimeError,
    EnvTimeout: TimeoutError,
    EnvCrashed: RuntimeError,
}
_BY_NAME = {kind.__name__: kind for kind in _BUILTIN}
_REFUSALS = (NotAllowed, UnknownEnv, LeaseLost, LimitExceeded, ProtocolError, CannotSnapshot, CannotCopy)
_TRUSTED = {
    f"{module.__name__}.{name}": kind
    for module in (builtins, gymnasium.error)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Exception) and name not in ("Exception", "ExceptionGroup")
}


def _brief(text: str) -> str:
    """Keeps both ends, since a long value often stands in the middle."""
    half = _BRIEF // 2 - 3
    return text if len(text) <= _BRIEF else f"{text[:half]} ... {text[-half:]}"


def retyped(error: Exception, kind: Callable[[str], Exception]) -> Exception:
    """An error of another class, with the same text and attributes."""
    twin = kind(str(error))
    vars(twin).update(vars(error))
    return twin


def to_builtin(error: FarmError) -> Exception:
    kind = next((kind for kind in _BUILTIN if isinstance(error, kind)), ProtocolError)
    return _BUILTIN[kind](f"{kind.__name__}: {error}")


def from_text(text: str, farm: str) -> FarmError:
    """The reverse of `to_builtin`, from the exception's text."""
    name, _, message = text.partition(": ")
    if name in _BY_NAME:
        return _BY_NAME[name](f"Farm {farm}: {printable(message)}")
    return ProtocolError(f"Farm {farm} could not serve the call: {printable(text)}")


def _trusted_base(kind: type) -> str:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next((name for name in names if name in _TRUSTED), "")


@functools.cache
def _env_error_class(base: str) -> type[EnvError]:
    return type("EnvError", (EnvError, _TRUSTED[base]), {"__module__": "farm_client"})


def _env_error(base: str, message: str) -> EnvError:
    return (_env_error_class(base) if base in _TRUSTED else EnvError)(message)


class Failure(msgspec.Struct, frozen=True):
    """An exception in a worker, as data."""

    error: str
    message: str
    index: int | None = None  # the env's index in its worker
    type_name: str = ""
    base: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: Exception, index: int | None = None) -> Failure:
        name = type(error).__name__
        try:
            message = str(error)[:10_000]
        except Exception:
            message = "(its text could not be read)"
        if type(error) in _REFUSALS:
            return cls(name, message, index)
        if isinstance(error, ModuleNotFoundError):
            message += f". {MISSING_MODULE}"
        trace = "".join(traceback.format_exception(error))[-50_000:]
        return cls("EnvError", message, index, name, _trusted_base(type(error)), trace)

    def to_error(self, where: str, first: int | None = None) -> FarmError:
        """`first` is the vector's index of the worker's first env."""
        message = printable(self.message)
        if self.error != "EnvError":
            kind = _BY_NAME.get(self.error)
            return (kind if kind in _REFUSALS else ProtocolError)(f"{where}: {message}")
        text = f"{where} raised {printable(self.type_name)}: {message}\n{quoted(self.traceback)}"
        error = _env_error(self.base, text)
        error.type_name, error.remote_traceback = self.type_name, self.traceback
        error.message = _brief("\n".join(plain_lines(self.message)) or printable(self.type_name))
        error.index = None if first is None or self.index is None else first + self.index
        return error
