"""Where farms are (URLs, hosts, lists and farm files), and which token a client shows to which."""

import codecs
import contextlib
import dataclasses
import ipaddress
import json
import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from farm_client.protocol import limits
from farm_client.protocol.text import printable
from farm_client.support.parallel import in_background, in_parallel

DEFAULT_PORT = 20099
Addresses = str | Sequence[str] | None

_FORMS = "Use host, host:port, [v6]:port or farm://TOKEN@host:port."
_HOST = re.compile(r"\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?")
_OPTIONS = ("pin", "ca", "cert", "key")
_SEPARATORS = r"\s,;\"'\ufeff\u200b"  # with those that spreadsheets and copying leave behind
_WORD = re.compile(f"[^{_SEPARATORS}]+")
_COMMENT = re.compile(f"(?<![^{_SEPARATORS}])#|#(?![^{_SEPARATORS}]*@)")  # but a token may hold a #
_FAILED_CELL = re.compile(  # what a spreadsheet saves for a formula that failed
    rf"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!|NAME\?)(?![^{_SEPARATORS}])", re.IGNORECASE
)
_HEADINGS = ("address", "addresses", "host", "hosts", "hostname", "ip", "url", "total", "subtotal", "sum")
_LOWEST_PORT = 1024

# A spec must not hold a token, yet `spec.make()` needs one: so this process remembers those that worked.
_accepted: dict[tuple[str, int, bool, str | None], str] = {}


@dataclass(frozen=True)
class Address:
    host: str
    port: int = DEFAULT_PORT
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    pin: str | None = None  # SHA-256 of the farm's certificate
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    max_workers: int | None = None
    ip: str | None = None  # a record of `host`. A lease stays with it, whatever becomes of the name
    one_of_several: bool = field(default=False, compare=False)
    line: str | None = field(default=None, compare=False, repr=False)  # where a farm file lists it

    def __str__(self) -> str:
        return _location(self.ip if self.ip and self.one_of_several else self.host, self.port)

    @property
    def needs_look_up(self) -> bool:
        return not (self.ip or self.host == "localhost" or _as_ip(self.host))

    def url(self, *, with_token: bool = False) -> str:
        token = f"{quote(self.token, safe='')}@" if with_token and self.token else ""
        query = urlencode({name: getattr(self, name) for name in _OPTIONS if getattr(self, name)})
        scheme = "farms" if self.tls else "farm"
        return f"{scheme}://{token}{_location(self.host, self.port)}{'?' if query else ''}{query}"


def _location(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse(text: str) -> Address:
    """One address. No error repeats the token."""
    if not text.strip().isprintable():
        raise ValueError(f"The address holds a character that is not printable. {_FORMS}")
    scheme, has_scheme, rest = text.strip().partition("://")
    if not has_scheme:
        scheme, rest = "farm", scheme
    token, _, rest = rest.rpartition("@")
    if scheme.lower() not in ("farm", "farms"):
        raise ValueError(f"A farm's URL starts with farm:// or farms://. {_FORMS}")
    host, port, query = _split(rest)  # the token is off, since it may hold any character
    options = {name.lower(): value for name, value in parse_qsl(query, keep_blank_values=True)}
    tls = scheme.lower() == "farms"
    if options and not (tls and options.keys() <= set(_OPTIONS) and all(options.values())):
        raise ValueError(f"Only a farms:// URL takes options, and only {'=, '.join(_OPTIONS)}= with values.")
    pin = options["pin"].lower().replace(":", "") if "pin" in options else None
    if pin is not None and not re.fullmatch("[0-9a-f]{64}", pin):
        raise ValueError("The URL's pin must be 64 hex digits. Copy the whole URL that `farm serve` printed.")
    ca, cert, key = (options.get(name) for name in _OPTIONS[1:])
    return Address(host, port, unquote(token) or None, tls, pin, ca, cert, key)


def _split(text: str) -> tuple[str, int, str]:
    location = text.partition("?")[0].rstrip("/")
    # Unlike a URL, an address may give an IPv6 host without brackets, and any other host within them.
    text = f"[{location}]{text[len(location) :]}" if _as_ip(location) else text
    try:
        url = urlsplit("//" + re.sub(r"^\[([^:]*)\]", r"\1", text), allow_fragments=False)
        host = "" if url.path.strip("/") else url.hostname or ""
    except ValueError:
        host = ""
    is_name = len(host) < 254 and _HOST.fullmatch(host) and not host.replace(".", "").isdigit()
    if not (is_name or _as_ip(host)):
        raise ValueError(f"{printable(location, 80)!r} is not a host name or an IP address. {_FORMS}")
    with contextlib.suppress(ValueError):
        if url.port != 0 and not url.netloc.endswith(":"):
            return host.lower(), url.port or DEFAULT_PORT, url.query
    raise ValueError(f"The port after {printable(host)!r} must be a number from 1 to 65535. {_FORMS}")


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip if host.isprintable() else None


def is_loopback(host: str) -> bool:
    ip = _as_ip(host)
    return host == "localhost" if ip is None else ip.is_loopback


def entries(addresses: Addresses) -> list[str]:
    """Each address or @file on its own. The default is FARM_ADDRESS, then localhost."""
    if addresses is None:
        addresses = os.environ.get("FARM_ADDRESS", "").strip() or "localhost"
    found: list[str] = []
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        addresses = [addresses]
    for item in addresses:
        if not isinstance(item, str):
            remedy = "Give its .address." if hasattr(item, "address") else _FORMS
            raise ValueError(f"An address is a string, not {type(item).__name__}. {remedy}")
        item = item.strip()
        found += [item] if item.startswith("@") else item.replace(",", " ").split()
    if not found:
        raise ValueError(f"The address is empty. {_FORMS}")
    return found


def without_tokens(addresses: Addresses) -> str | list[str]:
    clean = [entry if entry.startswith("@") else parse(entry).url() for entry in entries(addresses)]
    return clean[0] if len(clean) == 1 else clean


def anchored(entry: str) -> str:
    """The same farms, even after a change of the working directory."""
    return f"@{os.path.abspath(os.path.expanduser(entry[1:]))}" if entry.startswith("@") else entry


def resolve(
    addresses: Addresses, before: Sequence[Address] = (), seconds: float | None = None
) -> list[Address]:
    """The farms that `addresses` stands for right now: files and DNS names are read afresh.

    A name that cannot be looked up, or not within `seconds`, keeps the records that it has in `before`.
    """
    listed: list[Address] = []
    for entry in entries(addresses):
        listed += read_file(Path(anchored(entry)[1:])) if entry.startswith("@") else [parse(entry)]
    names = list({one.host for one in listed if one.needs_look_up})
    # A look-up cannot be interrupted, so one that takes too long is left behind.
    look_up = _look_up if seconds is None else lambda name: in_background(_look_up, name).result(seconds)
    records = dict(zip(names, in_parallel(look_up, names), strict=True))
    found: list[Address] = []
    for address in listed:
        ips = records.get(address.host, [])
        if isinstance(ips, Exception):
            ips = sorted({one.ip for one in before if one.ip and one.host == address.host})
        pinned = [dataclasses.replace(address, ip=ip, one_of_several=len(ips) > 1) for ip in ips]
        found += pinned or [address]  # dialling a name with no records reports the failure
    return list(dict.fromkeys(found))


def _look_up(name: str) -> list[str]:
    records = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    # A box with both kinds of address is still one farm.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    return sorted({str(record[4][0]) for record in records})


def read_file(path: Path) -> list[Address]:
    """One `address [max workers]` a line, with # comments."""
    try:
        data = path.read_bytes()
    except OSError as error:
        limits.check_descriptors(error)
        raise ValueError(f"The farm file {printable(str(path))} cannot be read: {error.strerror}.") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = re.split(r"\r*\n|\r", data.decode("utf-16" if utf16 else "utf-8", "replace").rstrip("\x1a"))
    addresses = []
    for number, line in enumerate(lines, 1):
        where = f"{printable(str(path))}, line {number}"
        try:
            if words := _words(line):
                addresses.append(dataclasses.replace(_read_line(*words), line=where))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
    return addresses


def _words(line: str) -> list[str]:
    content = _COMMENT.split(line)[0]
    words = _WORD.findall(content)
    if len(words) < 2 and (cell := _FAILED_CELL.match(line, len(content))):
        raise ValueError(
            f"{cell[0]} is a spreadsheet's error, and stands where the "
            f"{'most workers go' if words else 'address goes'}. Mend the cell, or start a comment with '# '."
        )
    return words


def _read_line(text: str, limit: str | None = None, *rest: str) -> Address:
    if text.lower() in _HEADINGS:
        raise ValueError(
            f"{text!r} looks like a heading or a total. Start the line with '#', "
            f"or if it is a host, write {text}:{DEFAULT_PORT}."
        )
    address = parse(text)
    if limit is None:
        return address
    if rest or not (number := re.fullmatch(r"([0-9]{1,9})(\.00?)?", limit)):  # but 1.000 may be a thousand
        raise ValueError("Write one address a line, then perhaps the most workers as a whole number.")
    limit = number[1]
    if int(limit) >= _LOWEST_PORT and not re.search(f":0*{address.port}/*([?]|$)", text):
        raise ValueError(
            f"{limit} looks like a port, but stands where the most workers go. "
            f"Write {_location(address.host, int(limit))}, or else {address} {limit}."
        )
    return dataclasses.replace(address, max_workers=int(limit))


# Tokens


def default_state_dir() -> Path:
    if chosen := os.environ.get("FARM_STATE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "envfarm"


def choose_token(address: Address, sock: socket.socket) -> str:
    return given_token(address) or _stored_token(address, sock)


def remember_token(address: Address) -> None:
    if token := given_token(address):  # not the stored one, which must pass its check each time
        _accepted[_identity(address)] = token


def recall_token(address: Address) -> str | None:
    """For an address that was stored without its token: one that has worked, or the environment's."""
    if (token := _accepted.get(_identity(address))) or given_token(address):
        return token
    with contextlib.suppress(ValueError):
        for listed in (parse(entry) for entry in entries(None) if not entry.startswith("@")):
            if _identity(listed) == _identity(address):
                return listed.token
    return None


def _identity(address: Address) -> tuple[str, int, bool, str | None]:
    return address.host, address.port, address.tls, address.pin


def given_token(address: Address) -> str:
    return address.token or os.environ.get("FARM_TOKEN", "").strip()


def _stored_token(address: Address, sock: socket.socket) -> str:
    """The token of this machine's farm, for that farm alone.

    Another port may be a tunnel to elsewhere. So may its own port on another interface, such as the ::1
    that `localhost` tries first, or while its daemon is not running.
    """
    peer = sock.getpeername()[0]
    if is_loopback(peer) or peer == sock.getsockname()[0]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError):
            state = default_state_dir()
            record = json.loads((state / "farm.json").read_text())
            if record["port"] == address.port and _listens(record["interface"], peer) and _has_daemon(state):
                return (state / "token").read_text().strip()
    return ""


def _listens(interface: str, ip: str) -> bool:
    ip = ip.removeprefix("::ffff:") if "." in ip else ip
    return interface in (ip, "::") or (interface == "0.0.0.0" and ":" not in ip)


def _has_daemon(state: Path) -> bool:
    import fcntl  # Unix only, as are daemons

    for _ in range(10):  # a daemon that is starting has its port a moment before its lock
        try:
            with open(state / "lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        time.sleep(0.02)
    return False
