"""The client's half of TLS: the farm is verified before anything is sent to it."""

import hashlib
import os
import socket
import ssl

from farm_client.farms.address import Address
from farm_client.protocol.errors import AuthError


def client_context(address: Address) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        if address.ca:
            context.load_verify_locations(os.path.expanduser(address.ca))
        elif address.pin:  # `secure` compares the certificate itself
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        else:
            context.load_default_certs()
        if address.cert:
            key = os.path.expanduser(address.key) if address.key else None
            context.load_cert_chain(os.path.expanduser(address.cert), key, password="")
    except OSError as error:
        raise AuthError(f"The ca=, cert= or key= file for farm {address} cannot be used: {error}") from None
    return context


def secure(sock: socket.socket, address: Address, context: ssl.SSLContext) -> ssl.SSLSocket:
    wrapped = wrap(sock, address, context)
    try:
        shake_hands(wrapped, address)
    except BaseException:
        wrapped.close()
        raise
    return wrapped


def wrap(sock: socket.socket, address: Address, context: ssl.SSLContext) -> ssl.SSLSocket:
    """Nothing may be sent on it until `shake_hands` has returned."""
    return context.wrap_socket(sock, server_hostname=address.host, do_handshake_on_connect=False)


def shake_hands(sock: ssl.SSLSocket, address: Address) -> None:
    """On a socket that does not block, call it again whenever it has asked to read or write."""
    try:
        sock.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise AuthError(
            f"The certificate of farm {address} is not trusted ({error.verify_message}). "
            "Use the URL that `farm serve` printed, which pins it, or add ?ca=FILE."
        ) from None
    if address.pin and hashlib.sha256(sock.getpeercert(True) or b"").hexdigest() != address.pin:
        raise AuthError(
            f"Farm {address} shows another certificate than the URL pins. "
            "If it was replaced on purpose, copy the new URL from `farm serve`."
        )
