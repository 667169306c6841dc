"""What each path answers."""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import re
import time
from collections import deque
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from typing import Any

from prometheus_client.exposition import choose_encoder

from farm.daemon import status
from farm.daemon.farm import Farm
from farm.daemon.supervisor import Supervisor
from farm.daemon.web import metrics
from farm.daemon.web.pictures import Pictures, Refusal
from farm.daemon.web.rates import Rates

_HISTORY_SECONDS = 600
_PATHS = "/, /healthz, /readyz, /metrics, /status and /frames/WORKER/N"
_FRAME = re.compile(r"/frames/(\w+)/([^/]*)")
_ENV_NUMBER = re.compile("[0-9]{1,9}")
# They share one scope, and the last starts the page.
_SCRIPTS = ("text.js", "login.js", "overview.js", "workers.js", "frames.js", "crashes.js", "page.js")


@dataclass(frozen=True)
class Response:
    status: HTTPStatus
    body: bytes
    kind: str = "text/plain; charset=utf-8"


def say(code: HTTPStatus, text: str) -> Response:
    return Response(code, f"{text}\n".encode(errors="replace"))


class Site:
    def __init__(self, farm: Farm, supervisor: Supervisor, name: str, token: str | None) -> None:
        self.pictures = Pictures(supervisor)
        self._farm = farm
        self._supervisor = supervisor
        self._name = name
        self._token = token
        self._metrics = metrics.registry(farm.status)
        self._rates = Rates()
        self._history: deque[tuple[float, float]] = deque(maxlen=_HISTORY_SECONDS)  # time and rate
        self._page, self.policy = _assemble_page()
        self.sample()  # or the first second's steps would be in no rate

    def sample(self) -> None:
        """Keeps the rates and their history, so that the page has both as soon as it opens."""
        now = time.monotonic()
        if self._history and now - self._history[-1][0] < 0.9:
            return
        with self._supervisor.lock:
            total = status.total(self._supervisor, "steps")
            workers = {name: one.counts()["steps"] for name, one in self._supervisor.processes.items()}
        self._rates.read(now, total, workers)
        self._history.append((now, self._rates.of()))

    def answer(self, path: str, authorization: str, accept: str) -> Response:
        allowed = self._allows(authorization)
        try:
            if path == "/healthz":
                self._farm.ping()
                return say(HTTPStatus.OK, "ok")
            if path == "/readyz":
                problem = self._farm.why_unready()
                return say(HTTPStatus.SERVICE_UNAVAILABLE, problem) if problem else say(HTTPStatus.OK, "ok")
            if path == "/":
                # The page holds no data. A browser shows it in spite of the 401, and it asks for the token.
                code = HTTPStatus.OK if allowed else HTTPStatus.UNAUTHORIZED
                return Response(code, self._page, "text/html; charset=utf-8")
            if not allowed:
                return say(HTTPStatus.UNAUTHORIZED, "Send the farm's token as `Authorization: Bearer TOKEN`.")
            if path == "/metrics":
                encode, kind = choose_encoder(accept)
                return Response(HTTPStatus.OK, encode(self._metrics), kind)
            if path == "/status":
                return Response(HTTPStatus.OK, json.dumps(self._status()).encode(), "application/json")
            if match := _FRAME.fullmatch(path):
                if not _ENV_NUMBER.fullmatch(match[2]):
                    return say(HTTPStatus.NOT_FOUND, "There is no such env. A worker's are numbered from 0.")
                return Response(HTTPStatus.OK, self.pictures.take(match[1], int(match[2])), "image/png")
        except Refusal as refusal:
            return say(refusal.status, str(refusal))
        except ConnectionError:
            return say(HTTPStatus.SERVICE_UNAVAILABLE, "The daemon is stopping.")
        return say(
            HTTPStatus.NOT_FOUND,
            f"There is only {_PATHS}.",
        )

    def _allows(self, authorization: str) -> bool:
        if self._token is None:
            return True
        scheme, _, offered = authorization.partition(" ")
        # A header's bytes arrive as Latin-1.
        tokens = offered.strip().encode("latin-1", "replace"), self._token.encode(errors="surrogateescape")
        theirs, ours = (hashlib.sha256(token).digest() for token in tokens)
        return hmac.compare_digest(theirs, ours) and scheme.lower() == "bearer"

    def _status(self) -> dict[str, Any]:
        farm, now = self._farm.status(), time.monotonic()
        workers = [one | {"steps_per_second": self._rates.of(one["name"])} for one in farm["workers"]]
        history = [(round(now - then, 1), round(rate, 4)) for then, rate in self._history.copy()]
        return {"address": self._name, **farm, "workers": workers, "history": history}


def _assemble_page() -> tuple[bytes, str]:
    """The page as one file, and a Content-Security-Policy that lets it run its own code and load nothing."""
    files = resources.files(__package__)
    page = (files / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src blob: data:; base-uri 'none'; "
    policy += "form-action 'none'; frame-ancestors 'none'"
    for tag, names in (("style", ("page.css",)), ("script", _SCRIPTS)):
        code = "\n".join((files / name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{code}</{tag}>")
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
    return page.encode(), policy
