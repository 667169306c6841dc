"""Where farms are: URLs, hosts, lists and farm files."""

from __future__ import annotations

import codecs
import dataclasses
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

from farm_client.protocol.text import printable

DEFAULT_PORT = 20099
Addresses = str | Sequence[str] | None

_FORMS = "Use host, host:port, [v6]:port or farm://TOKEN@host:port."
_HOST = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?")
_OPTIONS = ("pin", "ca", "cert", "key")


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
    ip: str | None = None  # one of several records of `host`

    def __str__(self) -> str:
        return _location(self.ip or self.host, self.port)

    def url(self, *, with_token: bool = False) -> str:
        token = f"{quote(self.token, safe='')}@" if with_token and self.token else ""
        query = urlencode({name: getattr(self, name) for name in _OPTIONS if getattr(self, name)})
        scheme = "farms" if self.tls else "farm"
        return f"{scheme}://{token}{_location(self.host, self.port)}{'?' if query else ''}{query}"


def _location(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse(text: str) -> Address:
    """One address. No error repeats the token."""
    scheme, has_scheme, rest = text.strip().partition("://")
    if not has_scheme:
        scheme, rest = "farm", scheme
    token, _, rest = rest.rpartition("@")
    location, _, query = rest.partition("?")
    if scheme.lower() not in ("farm", "farms"):
        raise ValueError(f"A farm's URL starts with farm:// or farms://. {_FORMS}")
    host, port = _split_location(location.rstrip("/"))
    options = {name.lower(): value for name, value in parse_qsl(query, keep_blank_values=True)}
    tls = scheme.lower() == "farms"
    if options and not (tls and options.keys() <= set(_OPTIONS) and all(options.values())):
        raise ValueError(f"Only a farms:// URL takes options, and only {'=, '.join(_OPTIONS)}= with values.")
    pin = options["pin"].lower().replace(":", "") if "pin" in options else None
    if pin is not None and not re.fullmatch("[0-9a-f]{64}", pin):
        raise ValueError("The URL's pin must be 64 hex digits. Copy the whole URL that `farm serve` printed.")
    ca, cert, key = (options.get(name) for name in _OPTIONS[1:])
    return Address(host, port, unquote(token) or None, tls, pin, ca, cert, key)


def _split_location(location: str) -> tuple[str, int]:
    if match := re.fullmatch(r"\[(.*)\](?::(.*))?", location):
        host, port = match.groups()
    elif location.count(":") == 1:
        host, port = location.split(":")
    else:
        host, port = location, None
    if _as_ip(host) is None and not (len(host) < 254 and _HOST.fullmatch(host)):
        raise ValueError(f"{printable(host, 80)!r} is not a host name or an IP address. {_FORMS}")
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"The port after {printable(host)!r} must be a number from 1 to 65535. {_FORMS}")
    return host.lower(), int(port or DEFAULT_PORT)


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
    for item in [addresses] if isinstance(addresses, str) else addresses:
        if not isinstance(item, str):
            raise ValueError(f"An address is a string, not {type(item).__name__}. {_FORMS}")
        item = item.strip()
        found += [item] if item.startswith("@") else item.replace(",", " ").split()
    if not found:
        raise ValueError(f"The address is empty. {_FORMS}")
    return found


def without_tokens(addresses: Addresses) -> str | list[str]:
    clean = [entry if entry.startswith("@") else parse(entry).url() for entry in entries(addresses)]
    return clean[0] if len(clean) == 1 else clean


def resolve(addresses: Addresses) -> list[Address]:
    """The farms that `addresses` stands for right now: files and DNS names are read afresh."""
    found: list[Address] = []
    for entry in entries(addresses):
        for address in read_file(Path(entry[1:]).expanduser()) if entry.startswith("@") else [parse(entry)]:
            found += _records(address)
    return list(dict.fromkeys(found))


def _records(address: Address) -> list[Address]:
    if address.host == "localhost" or _as_ip(address.host):
        return [address]
    try:
        records = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return [address]  # dialling it reports the failure
    # A box with both kinds of address is still one farm.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    ips = sorted({str(record[4][0]) for record in records})
    return [dataclasses.replace(address, ip=ip) for ip in ips] if len(ips) > 1 else [address]


def read_file(path: Path) -> list[Address]:
    """One `address [max workers]` a line, with # comments."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"The farm file {path} cannot be read: {error.strerror}.") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    addresses = []
    for number, line in enumerate(data.decode("utf-16" if utf16 else "utf-8-sig", "replace").splitlines(), 1):
        words = re.findall(r"[^\s,;\"']+", line.partition("#")[0])
        if not words:
            continue
        try:
            if len(words) > 2 or not all(re.fullmatch("[0-9]{1,9}", word) for word in words[1:]):
                raise ValueError("Write one address a line, then perhaps the most workers to take from it.")
            limit = int(words[1]) if words[1:] else None
            addresses.append(dataclasses.replace(parse(words[0]), max_workers=limit))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return addresses
