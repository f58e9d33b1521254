"""Encrypts a launch's connections. Both ends of each hold the launch's own certificate."""

from __future__ import annotations

import contextlib
import datetime
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_PIECE_BYTES = 256 << 10
_KEY_START = b"-----BEGIN ENCRYPTED PRIVATE KEY-----"


def new_certificate(secret: bytes) -> bytes:
    """A self-signed certificate in PEM, followed by its key, which ``secret`` encrypts."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=tfspark")
    # It is trusted for one launch only, so its dates need not depend on the hosts' clocks.
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    signed = builder.not_valid_before(dates[0]).not_valid_after(dates[1]).sign(key, hashes.SHA256())
    pem, lock = serialization.Encoding.PEM, serialization.BestAvailableEncryption(_password(secret))
    locked_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock)
    return signed.public_bytes(pem) + locked_key


def context(certificate: bytes, secret: bytes, is_server: bool) -> ssl.SSLContext:
    """It presents the certificate, and accepts no other."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version, made.check_hostname = ssl.TLSVersion.TLSv1_3, False
    made.verify_mode = ssl.CERT_REQUIRED
    if is_server:
        made.num_tickets = 0
    made.load_verify_locations(cadata=certificate.partition(_KEY_START)[0].decode())
    with tempfile.NamedTemporaryFile() as file:  # Python reads a key only from a file
        file.write(certificate)
        file.flush()
        made.load_cert_chain(file.name, password=_password(secret))
    return made


def _password(secret: bytes) -> bytes:
    return secret.hex().encode()


class TlsStream:
    """TLS for a connection on which one thread sends while another receives.

    An ``SSLSocket`` does not allow that. The handshake takes place on first use.
    """

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        self._connection = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._state, self._opening, self._is_open = threading.Lock(), threading.Lock(), False

    def sendall(self, content: memoryview) -> None:
        self._open()
        while len(content):
            with self._state:
                count = self._tls.write(content[:_PIECE_BYTES])
            self._flush()
            content = content[count:]

    def recv_into(self, buffer: memoryview) -> int:
        self._open()
        return self._reading(lambda: self._tls.read(len(buffer), buffer))  # type: ignore

    def _open(self) -> None:
        with self._opening:
            if not self._is_open:
                self._reading(self._tls.do_handshake, flushes=True)
                self._flush()
                self._is_open = True

    def _reading(self, operation: Callable[[], _Result], flushes: bool = False) -> _Result:
        while True:
            with self._state, contextlib.suppress(ssl.SSLWantReadError):
                return operation()
            if flushes:
                self._flush()
            if not (received := self._connection.recv(_PIECE_BYTES)):
                raise ConnectionError("the connection was closed")
            with self._state:
                self._incoming.write(received)

    def _flush(self) -> None:
        with self._state:
            sealed = self._outgoing.read()
        self._connection.sendall(sealed)
