"""`STATE/tokens.json`: the named tokens, as hashes. `farm token` writes it, and the daemon reads it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import filelock
import msgspec

from farm.daemon import events
from farm.daemon.settings import CannotServe
from farm.daemon.state_dir import write_private
from farm.worker.process.token_files import OWN, Token

NAME = re.compile("[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_FILE = "tokens.json"
_LOCK_SECONDS = 10


class TokenError(Exception):
    """One line that names the cause and the remedy."""


class _Entry(msgspec.Struct, frozen=True):
    """Stored across releases."""

    id: Annotated[str, msgspec.Meta(pattern=rf"^{NAME.pattern}\.[0-9a-f]{{16}}$")]
    sha256: str
    max_workers: Annotated[int, msgspec.Meta(ge=1)] | None = None
    allow_code: bool = False

    @property
    def token(self) -> Token:
        return Token(self.id, self.max_workers, self.allow_code)


def digest(secret: str) -> str:
    """A token is long and random, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def listed(state: Path) -> list[Token]:
    return sorted((entry.token for entry in _parse(state, _read(state))), key=lambda token: token.name)


def add(state: Path, name: str, max_workers: int | None, allow_code: bool) -> str:
    """Returns the secret, which is stored nowhere."""
    secret = secrets.token_hex(24)
    with _editing(state) as entries:
        if name in entries:
            raise TokenError(f"There is a token named {name} already. Remove it, or choose another name.")
        entries[name] = _Entry(f"{name}.{secrets.token_hex(8)}", digest(secret), max_workers, allow_code)
    return secret


def set_quota(state: Path, name: str, max_workers: int | None) -> None:
    with _editing(state, name) as entries:
        entries[name] = msgspec.structs.replace(entries[name], max_workers=max_workers)


def remove(state: Path, name: str) -> None:
    with _editing(state, name) as entries:
        del entries[name]


@contextlib.contextmanager
def _editing(state: Path, existing: str | None = None) -> Iterator[dict[str, _Entry]]:
    if existing:
        _read(state)  # so that a mistyped --state-dir is not made
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        _check_user(state)
        with filelock.FileLock(state / "tokens.lock", timeout=_LOCK_SECONDS, mode=0o600):
            entries = {entry.token.name: entry for entry in _parse(state, _read(state))}
            if existing and existing not in entries:
                raise TokenError(f"There is no token named {existing} in {state}. See `farm token list`.")
            yield entries
            write_private(state / _FILE, msgspec.json.format(msgspec.json.encode([*entries.values()])))
    except filelock.Timeout:
        raise TokenError(f"Another `farm token` has been busy in {state} for long. Try again.") from None
    except OSError as error:
        raise TokenError(
            f"The tokens cannot be stored in {state} ({error.strerror}). Check --state-dir and its disk."
        ) from None


def _check_user(state: Path) -> None:
    """A file that root has written, as under sudo, would be closed to the daemon."""
    with contextlib.suppress(FileNotFoundError):
        if (user := (state / "farm.json").stat().st_uid) != os.getuid():
            raise TokenError(
                f"The farm in {state} runs as the user with the id {user}. Run this as that user."
            )


def _read(state: Path) -> bytes:
    try:
        return (state / _FILE).read_bytes()
    except OSError as error:
        if not state.is_dir():
            raise TokenError(f"There is no state directory {state}. Check --state-dir.") from None
        if isinstance(error, FileNotFoundError):
            return b"[]"
        raise TokenError(f"{state / _FILE} cannot be read ({error.strerror}). Check its owner.") from None


def _parse(state: Path, data: bytes) -> list[_Entry]:
    try:
        return msgspec.json.decode(data, type=list[_Entry])
    except (msgspec.DecodeError, ValueError) as error:
        raise TokenError(
            f"{state / _FILE} is damaged ({error}). Mend it, or delete it and add the tokens anew."
        ) from None


class Tokens:
    """Those in force in a daemon. Thread-safe."""

    def __init__(self, state: Path) -> None:
        self.by_id: dict[str, Token] = {}  # with the farm's own. Each change makes a new dict
        self._by_digest: dict[str, Token] = {}
        self._state = state
        self._data: bytes | None = None
        self._problem: str | None = None
        self._lock = threading.Lock()
        try:
            self._load()
        except TokenError as error:  # to go on with none would end their leases
            raise CannotServe(str(error)) from None

    def find(self, secret: str) -> Token | None:
        self.refresh()
        return self._by_digest.get(digest(secret))

    def refresh(self) -> None:
        """While the file cannot be used, as when descriptors run out, the tokens stay as they were."""
        with self._lock:
            before, problem = self.by_id, None
            try:
                self._load()
            except TokenError as error:
                problem = str(error)
                if problem != self._problem:
                    events.warning("tokens not read", reason=problem)
            self._problem = problem
            if self.by_id is not before:
                for owner in before.keys() - self.by_id.keys():
                    events.event("token removed", token=before[owner].name)
                for owner, token in self.by_id.items():
                    if owner not in before:
                        events.event("token added", token=token.name)
                    elif token != before[owner]:
                        events.event("token changed", token=token.name, quota=token.max_workers)

    def _load(self) -> None:
        if (data := _read(self._state)) != self._data:  # its size and its time could miss a change
            named = {entry.sha256: entry.token for entry in _parse(self._state, data)}
            self.by_id = {token.id: token for token in (OWN, *named.values())}
            self._by_digest, self._data = named, data
