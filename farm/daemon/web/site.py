"""What each path answers."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import time
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from typing import Any

from prometheus_client.exposition import choose_encoder

from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.callers import Farms
from farm.daemon.rpc.farm import Farm
from farm.daemon.web import metrics
from farm.daemon.web.pictures import Pictures, Refusal

_PATHS = "/, /healthz, /readyz, /metrics, /status and /frames/WORKER/N"
_NO_TOKEN = "Send the farm's token as `Authorization: Bearer TOKEN`."
_FRAME = re.compile(r"/frames/(\w+)/([^/]*)")
_ENV_NUMBER = re.compile("[0-9]{1,9}")
# They share one scope, and the last starts the page.
_SCRIPTS = ("text.js", "login.js", "overview.js", "workers.js", "frames.js", "crashes.js", "page.js")


@dataclass(frozen=True)
class Response:
    status: HTTPStatus
    body: bytes
    kind: str = "text/plain; charset=utf-8"
    age: float | None = None  # of a frame, in seconds


def say(code: HTTPStatus, text: str) -> Response:
    return Response(code, f"{text}\n".encode(errors="replace"))


class Site:
    def __init__(self, farms: Farms, supervisor: Supervisor, name: str) -> None:
        self.pictures = Pictures(supervisor)
        self._farms = farms
        self._supervisor = supervisor
        self._name = name
        self._page, self.policy = _assemble_page()

    def answer(self, path: str, authorization: str, accept: str) -> Response:
        farm = self._farms.for_secret(_bearer(authorization))
        try:
            if path == "/healthz":
                self._farms.of("").ping()
                return say(HTTPStatus.OK, "ok")
            if path == "/readyz":
                problem = self._farms.of("").why_unready()
                return say(HTTPStatus.SERVICE_UNAVAILABLE, problem) if problem else say(HTTPStatus.OK, "ok")
            if path == "/":
                # The page holds no data. A browser shows it in spite of the 401, and it asks for the token.
                code = HTTPStatus.OK if farm else HTTPStatus.UNAUTHORIZED
                return Response(code, self._page, "text/html; charset=utf-8")
            if farm is None:
                return say(HTTPStatus.UNAUTHORIZED, _NO_TOKEN)
            if path == "/metrics":
                encode, kind = choose_encoder(accept)
                registry = metrics.registry(farm.status, with_daemon=not farm.view.owner)
                return Response(HTTPStatus.OK, encode(registry), kind)
            if path == "/status":
                return Response(HTTPStatus.OK, json.dumps(self._status(farm)).encode(), "application/json")
            if match := _FRAME.fullmatch(path):
                if not _ENV_NUMBER.fullmatch(match[2]):
                    return say(HTTPStatus.NOT_FOUND, "There is no such env. A worker's are numbered from 0.")
                picture, age = self.pictures.take(farm.view, match[1], int(match[2]))
                return Response(HTTPStatus.OK, picture, "image/png", age)
        except Refusal as refusal:
            return say(refusal.status, str(refusal))
        except PermissionError:  # the token was removed a moment ago
            return say(HTTPStatus.UNAUTHORIZED, _NO_TOKEN)
        except ConnectionError:
            return say(HTTPStatus.SERVICE_UNAVAILABLE, "The daemon is stopping.")
        return say(HTTPStatus.NOT_FOUND, f"There is only {_PATHS}.")

    def _status(self, farm: Farm) -> dict[str, Any]:
        fields, readings = farm.status(), self._supervisor.rates.history(farm.view.owner)
        now = time.monotonic()
        history = [(round(now - then, 1), round(rate, 4)) for then, rate in readings]
        return {"address": self._name, **fields, "history": history}


def _bearer(authorization: str) -> str:
    scheme, _, offered = authorization.partition(" ")
    sent = offered.strip().encode("latin-1", "replace")  # a header's bytes arrive as Latin-1
    return sent.decode(errors="surrogateescape") if scheme.lower() == "bearer" else ""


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
