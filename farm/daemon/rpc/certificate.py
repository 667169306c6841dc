"""The farm's certificate: the operator's own, or one that we make once and keep."""

from __future__ import annotations

import datetime
import hashlib
import re
import ssl
from pathlib import Path

from farm.daemon.settings import CannotServe, Settings
from farm.daemon.state_dir import StateDir, write_private
from farm.worker.process.tls import TlsFiles


def prepare(settings: Settings, state: StateDir) -> TlsFiles | None:
    if not (settings.tls or settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    cert, key = settings.tls_cert, settings.tls_key
    if (cert is None) != (key is None):
        raise CannotServe("--tls-cert and --tls-key go together. Give both, or only --tls to have them made.")
    if cert is None or key is None:
        cert, key = state.path / "cert.pem", state.path / "key.pem"
        if not (cert.exists() and key.exists()):
            try:
                _make(cert, key)
            except OSError as error:
                raise state.unusable(error) from None
    ca = settings.tls_client_ca
    try:
        TlsFiles(str(cert), str(key), str(ca) if ca else None).context()
        # Workers read these for each stream. With copies, renewing the originals breaks no running farm.
        copies = _copy(cert, state, "cert"), _copy(key, state, "key"), _copy(ca, state, "ca") if ca else None
        files = TlsFiles(*copies)
        pin(files)
    except (OSError, LookupError) as error:
        raise CannotServe(
            f"The TLS files cannot be used ({error}). Check that {cert} and {key} are a matching, "
            "unencrypted PEM pair, and that any --tls-client-ca is a PEM file."
        ) from None
    return files


def pin(files: TlsFiles) -> str:
    """The SHA-256 of the first certificate in the file, which is the farm's own."""
    pem = re.findall(
        f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", Path(files.cert).read_text("latin-1"), re.DOTALL
    )[0]
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()


def _copy(source: Path, state: StateDir, name: str) -> str:
    target = state.path / f"serving-{name}.pem"
    data = source.read_bytes()
    try:
        write_private(target, data)
    except OSError:  # a full disk must not keep a daemon from adopting its workers
        return str(source.absolute())
    return str(target)


def _make(cert: Path, key: Path) -> None:
    # Imported here: it is slow to load, and needed once in a farm's life.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "envfarm")])
    now = datetime.datetime.now(datetime.timezone.utc)
    start, end = now - datetime.timedelta(days=1), now + datetime.timedelta(days=36500)
    builder = x509.CertificateBuilder(
        name, name, private.public_key(), x509.random_serial_number(), start, end
    )
    pem = serialization.Encoding.PEM
    cert.unlink(missing_ok=True)  # so that a crash between the two writes leaves no mismatched pair
    write_private(
        key, private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    write_private(cert, builder.sign(private, hashes.SHA256()).public_bytes(pem))
