"""How a holder wants its envs treated."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from farm_client.protocol.compression import Compress

OnCrash = Literal["raise", "truncate", "replay"]
JOURNAL_BYTES = 256 << 20


@dataclass(frozen=True)
class Options:
    call_timeout: float | None = None
    acquire_timeout: float = 60
    on_crash: OnCrash = "raise"
    compress: Compress = "auto"
    journal_bytes: int = JOURNAL_BYTES

    def __post_init__(self) -> None:
        if self.on_crash not in ("raise", "truncate", "replay"):
            raise ValueError(f"on_crash must be 'raise', 'truncate' or 'replay', not {self.on_crash!r}.")
        if self.compress != "auto" and not isinstance(self.compress, bool):
            raise ValueError(f"compress must be 'auto', True or False, not {self.compress!r}.")
        if self.call_timeout is not None and not (_is_finite(self.call_timeout) and self.call_timeout > 0):
            raise ValueError(f"call_timeout must be a number of seconds above 0, not {self.call_timeout!r}.")
        if not (_is_finite(self.acquire_timeout) and self.acquire_timeout >= 0):
            raise ValueError(f"acquire_timeout must be a number of seconds, not {self.acquire_timeout!r}.")
        positive("journal_bytes", self.journal_bytes)

    @property
    def recovers(self) -> bool:
        """Whether calls go on after a crash, and do not raise."""
        return self.on_crash != "raise"


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def positive(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")
    return int(value)
