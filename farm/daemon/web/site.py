"""What each path answers."""

from __future__ import annotations

import base64
import hashlib
import hmac
import itertools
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

_HISTORY_SECONDS = 600
_FRAME = re.compile(r"/frames/(\w+)/([0-9]{1,9})")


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
        self._samples: deque[tuple[float, int]] = deque(maxlen=_HISTORY_SECONDS + 1)  # time and steps
        self._page, self.policy = _assemble_page()

    def sample(self) -> None:
        """Keeps the history, so that the page opens with a full chart."""
        now = time.monotonic()
        if not self._samples or now - self._samples[-1][0] > 0.9:
            self._samples.append((now, status.total(self._supervisor, "steps")))

    def answer(self, path: str, authorization: str, accept: str) -> Response:
        allowed = self._allows(authorization)
        try:
            if path == "/healthz":
                self._farm.ping()
                return say(HTTPStatus.OK, "ok")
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
                return Response(HTTPStatus.OK, self.pictures.take(match[1], int(match[2])), "image/png")
        except Refusal as refusal:
            return say(refusal.status, str(refusal))
        except ConnectionError:
            return say(HTTPStatus.SERVICE_UNAVAILABLE, "The daemon is stopping.")
        return say(HTTPStatus.NOT_FOUND, "There is only /, /healthz, /metrics, /status and /frames/WORKER/N.")

    def _allows(self, authorization: str) -> bool:
        if self._token is None:
            return True
        scheme, _, offered = authorization.partition(" ")
        # A header's bytes arrive as Latin-1.
        tokens = offered.strip().encode("latin-1", "replace"), self._token.encode(errors="surrogateescape")
        theirs, ours = (hashlib.sha256(token).digest() for token in tokens)
        return hmac.compare_digest(theirs, ours) and scheme.lower() == "bearer"

    def _status(self) -> dict[str, Any]:
        now = time.monotonic()
        history = [
            (round(now - end, 1), round((steps - before) / (end - start), 2))
            for (start, before), (end, steps) in itertools.pairwise(self._samples.copy())
        ]
        return {"address": self._name, **self._farm.status(), "history": history}


def _assemble_page() -> tuple[bytes, str]:
    """The page as one file, and a Content-Security-Policy that lets it run its own code and load nothing."""
    files = resources.files(__package__)
    page = (files / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src blob: data:; base-uri 'none'; "
    policy += "form-action 'none'; frame-ancestors 'none'"
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        code = (files / name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{code}</{tag}>")
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
    return page.encode(), policy
