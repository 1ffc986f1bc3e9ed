"""The settings that HTTP and gRPC share: the API key, TLS, limits and logging."""

import hmac
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from despina.errors import StartupError, Unauthenticated

MAX_BODY_BYTES = 64 * 2**20
MAX_HEADER_BYTES = 2**16
CLIENT_TIMEOUT_S = 60.0
SHUTDOWN_GRACE_S = 0.25  # Enough to send what is already answered. The rest is cancelled.


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    name: str = "triton"  # In the server's metadata, where clients look for this.
    api_key: str | None = field(default=None, repr=False)
    http_tls: ssl.SSLContext | None = None
    grpc_tls: ssl.SSLContext | None = None
    allowed_origins: frozenset[str] = frozenset()  # For CORS. "*" is any.
    allow_client_shm: bool = False
    trainer_routes: bool = False
    adapter_routes: bool = False
    max_body_bytes: int = MAX_BODY_BYTES  # Of HTTP, and of anything once it is decompressed.
    client_timeout_s: float = CLIENT_TIMEOUT_S
    log_requests: bool = False
    log_prompts: bool = False
    continuous_usage: bool = False  # What a stream's `continuous_usage_stats` is when absent.

    def is_key(self, given: str) -> bool:
        key = self.api_key
        return bool(key and hmac.compare_digest(given.encode(errors="replace"), key.encode()))

    def check_key(self, authorization: str, also: str = "") -> None:
        """`also` is another key that will do."""
        if self.api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        given, keys = key.strip().encode(errors="replace"), filter(None, (self.api_key, also))
        if scheme.lower() != "bearer" or not any(
            hmac.compare_digest(given, x.encode()) for x in keys
        ):
            raise Unauthenticated("This server needs its API key: send Authorization: Bearer KEY.")


def tls_context(
    protocol: str, certificate: Path, key: Path | None, client_ca: Path | None, flags: str
) -> ssl.SSLContext:
    """`flags` are those that name the files."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(certificate, key, password=b"")  # Never a prompt.
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(
            f"The files for TLS cannot be used: {error.strerror or error}. {flags} must name PEM "
            "files, with a key that fits the certificate and has no password."
        ) from None
    return context
