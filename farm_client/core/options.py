"""How a holder wants its envs treated."""

import builtins
import dataclasses
import functools
import hashlib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, Literal

from farm_client.protocol.compression import Compress
from farm_client.protocol.messages import JOURNAL_BYTES as JOURNAL_BYTES
from farm_client.protocol.messages import Surroundings, fields
from farm_client.protocol.values import dumps

OnCrash = Literal["raise", "truncate", "replay"]
CrashOn = type[Exception] | str | Iterable[type[Exception] | str] | None
Folder = str | PurePath | None


@dataclasses.dataclass(frozen=True)
class Options:
    call_timeout: float | None = None
    acquire_timeout: float = 60
    on_crash: OnCrash = "raise"
    compress: Compress = "auto"
    journal_bytes: int = JOURNAL_BYTES
    forward_output: bool = False
    crash_on: tuple[str, ...] = ()  # as `_exception_names` gives them
    fetch_to: Folder = None  # an absolute path, once a farm has been reached
    py_modules: tuple[str, ...] = ()  # absolute paths
    code: str | None = None  # the digest of their archive
    surroundings: Surroundings | None = None

    def __post_init__(self) -> None:
        if self.on_crash not in ("raise", "truncate", "replay"):
            raise ValueError(f"on_crash must be 'raise', 'truncate' or 'replay', not {self.on_crash!r}.")
        if self.compress != "auto" and not isinstance(self.compress, bool):
            raise ValueError(f"compress must be 'auto', True or False, not {self.compress!r}.")
        if self.call_timeout is not None and not (_is_finite(self.call_timeout) and self.call_timeout > 0):
            raise ValueError(f"call_timeout must be a number of seconds above 0, not {self.call_timeout!r}.")
        if not (_is_finite(self.acquire_timeout) and self.acquire_timeout >= 0):
            raise ValueError(f"acquire_timeout must be a number of seconds, not {self.acquire_timeout!r}.")
        if not isinstance(self.forward_output, bool):
            raise ValueError(f"forward_output must be True or False, not {self.forward_output!r}.")
        positive("journal_bytes", self.journal_bytes)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """From those of `make` or `make_vec`. `py_modules` are added later, when they have been read."""
        names = {field.name for field in dataclasses.fields(cls)} - {"py_modules", "crash_on"}
        given = {name: value for name, value in arguments.items() if name in names}
        return cls(**given, crash_on=_exception_names(arguments["crash_on"]))

    @property
    def replays(self) -> bool:
        return self.on_crash == "replay"

    @property
    def recovers(self) -> bool:
        """Whether calls go on after a crash, and do not raise."""
        return self.on_crash != "raise"

    @functools.cached_property
    def set_up(self) -> str:
        """Stands for `code` and `surroundings`. Empty if there are none."""
        both = self.code, self.surroundings and fields(self.surroundings)
        return hashlib.sha256(dumps(both)).hexdigest()[:32] if any(both) else ""

    def as_arguments(self) -> dict[str, Any]:
        """Those of `make` that lead to these options."""
        names = ("call_timeout", "acquire_timeout", "on_crash", "compress", "journal_bytes", "forward_output")
        lists = {name: list(getattr(self, name)) for name in ("crash_on", "py_modules")}
        return {name: getattr(self, name) for name in (*names, "fetch_to")} | lists

    def with_own_paths(self, text: str) -> str:
        """Puts the user's paths in place of those of the upload, as in a traceback."""
        folder = f"/uploads/{self.code}/"
        if not self.code or folder not in text:
            return text
        own = {re.split(r"[\\/]", path)[-1]: path for path in self.py_modules}
        in_quotes_or_bare = r"""(?:(?<=")/[^"\n]{0,500}?|(?<![\w/])/[^\s"']{0,500}?)"""
        return re.sub(rf"{in_quotes_or_bare}{folder}(\w+(?:\.py)?)", lambda at: own.get(at[1], at[0]), text)


def _exception_names(crash_on: CrashOn) -> tuple[str, ...]:
    """Classes travel by name, so that the farm need not allow code, nor the trainer have the simulator."""

    def name_of(kind: object) -> str:
        if isinstance(kind, type) and issubclass(kind, Exception):
            return f"{kind.__module__}.{kind.__qualname__}"
        if isinstance(kind, str) and (re.fullmatch(r"\w+([.:][\w<>]+)+", kind) or hasattr(builtins, kind)):
            return kind.replace(":", ".")
        raise ValueError(
            f"crash_on takes exception classes, or names like 'mujoco.FatalError', not {kind!r}."
        )

    several = isinstance(crash_on, Iterable) and not isinstance(crash_on, str)
    kinds: Any = crash_on if several else () if crash_on is None else [crash_on]
    return tuple(sorted(set(map(name_of, kinds))))


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def positive(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")
    return int(value)
