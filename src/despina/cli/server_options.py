"""The options for security, limits and logs, which every serving command takes."""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from despina.api.settings import CLIENT_TIMEOUT_S, MAX_BODY_BYTES, ApiSettings, tls_context
from despina.cli.compat.parser import Parser
from despina.errors import StartupError
from despina.protocol.options import Limit, Option, options_of
from despina.system import trust
from despina.system.logs import Logging

KEY_VARIABLE = "DESPINA_API_KEY"

_COLLECTOR = re.compile(r"((grpc|https?)://)?[\w.:\[\]-]+(/\S*)?")
_LOG_FORMATS = {"text": False, "json": True, "default": False, "iso8601": False}  # And Triton's.


def _origins(given: Sequence[str]) -> frozenset[str]:
    """vLLM takes them as one JSON list."""
    listed = " ".join(given).lower().strip().removeprefix("[").removesuffix("]")
    return frozenset(x.rstrip("/") for x in re.findall(r'[^\s,"]+', listed))


def _are_origins(given: Sequence[str]) -> bool:
    return all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", each) for each in _origins(given))


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    # fmt: off
    api_key: Annotated[str | None, Option(
        f"Clients must send it as a bearer token. Or set {KEY_VARIABLE}.", group="Security",
        metavar="KEY",
    )] = None
    tls_cert: Annotated[Path | None, Option(
        "Serve TLS on every port, with this PEM certificate chain.", group="Security",
        vllm="--ssl-certfile",
    )] = None
    tls_key: Annotated[Path | None, Option(
        "Its private key, unless that is in the same file.", group="Security", vllm="--ssl-keyfile",
    )] = None
    tls_client_ca: Annotated[Path | None, Option(
        "Admit only clients that this authority has signed.", group="Security",
    )] = None
    allowed_origins: Annotated[tuple[str, ...], Option(
        "Let pages from this origin call the server, or from any with *. Repeat it for more.",
        Limit("origins such as https://example.com, or *", _are_origins), unset="none",
        group="Security", metavar="ORIGIN",
    )] = ()
    allow_client_shm: Annotated[bool, Option(
        "Let KServe clients pass tensors in shared memory.", group="Security",
    )] = False
    enable_trainer_routes: Annotated[bool, Option(
        "Let clients pause the engine, put it to sleep and replace its weights.", group="Security",
    )] = False
    enable_adapter_routes: Annotated[bool, Option(
        "Let clients load and unload LoRA adapters.", group="Security",
    )] = False
    trust_remote_code: Annotated[bool, Option(
        "Run code that comes with a checkpoint.", group="Security",
        trtllm_serve="--trust_remote_code",
    )] = False

    max_body_bytes: Annotated[int, Option(
        "The largest HTTP body, or decompressed message.",
        Limit("above 0 and below 2**31", lambda n: 0 < n < 2**31), group="Limits",
        tritonserver="--http-max-input-size",
    )] = MAX_BODY_BYTES
    client_timeout: Annotated[float, Option(
        "Seconds that a client may stall.",
        Limit("above 0 and below 1000000", lambda x: 0 < x < 1e6), group="Limits",
    )] = CLIENT_TIMEOUT_S
    drain_seconds: Annotated[float, Option(
        "How long SIGTERM waits for running requests.",
        Limit("0 or more", lambda x: 0 <= x < math.inf), group="Limits",
        tritonserver="--exit-timeout-secs", vllm="--shutdown-timeout",
    )] = 30

    log_format: Annotated[str, Option(
        "text, or json for one object on each line.",
        Limit("text or json", lambda name: name.lower() in _LOG_FORMATS), group="Logs",
    )] = "text"
    log_file: Annotated[str | None, Option(
        "Log here, not to standard error.", group="Logs", metavar="FILE",
    )] = None
    log_requests: Annotated[bool, Option(
        "Log a line for each request.", group="Logs", vllm="--enable-log-requests",
    )] = False
    log_prompts: Annotated[bool, Option("Log the text of each request.", group="Logs")] = False
    otlp_traces_endpoint: Annotated[str | None, Option(
        "Send each request's spans to this OpenTelemetry collector.",
        Limit("a URL such as grpc://localhost:4317", _COLLECTOR.fullmatch), group="Logs",
        metavar="URL", trtllm_serve="--otlp_traces_endpoint",
    )] = None
    # fmt: on

    def __post_init__(self) -> None:
        if (self.tls_key or self.tls_client_ca) and not self.tls_cert:
            raise StartupError("--tls-cert must be given too.")
        if self.trust_remote_code:
            os.environ[trust.VARIABLE] = "1"

    @classmethod
    def of(cls, given: Any) -> Self:
        """From what a `Parser` has read."""
        return cls(**{name: getattr(given, name) for name in options_of(cls)})

    def logging(self, level: int = logging.INFO) -> Logging:
        return Logging(level, self.log_file, _LOG_FORMATS[self.log_format.lower()])

    def api_settings(self) -> ApiSettings:
        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
            raise StartupError(f"--api-key or {KEY_VARIABLE} is empty, or not printable ASCII.")
        flags = "--tls-cert, --tls-key and --tls-client-ca"
        files = (self.tls_key, self.tls_client_ca)
        http_tls, grpc_tls = (
            tls_context(protocol, self.tls_cert, *files, flags) if self.tls_cert else None
            for protocol in ("http/1.1", "h2")
        )
        return ApiSettings(
            api_key=key,
            http_tls=http_tls,
            grpc_tls=grpc_tls,
            allowed_origins=_origins(self.allowed_origins or ()),
            allow_client_shm=self.allow_client_shm,
            trainer_routes=self.enable_trainer_routes,
            adapter_routes=self.enable_adapter_routes,
            max_body_bytes=self.max_body_bytes,
            client_timeout_s=self.client_timeout,
            log_requests=self.log_requests,
            log_prompts=self.log_prompts,
        )


def add_to_parser(parser: Parser, other_flags: Callable[[Option], str]) -> None:
    for name, option in options_of(ServerOptions).items():
        # This one may stand before a positional argument, so it can take no value.
        details = {"action": "store_true"} if name == "trust_remote_code" else {}
        if name == "otlp_traces_endpoint":  # The first release took it with or without a value.
            details = {"nargs": "?"}
        flags = [option.flag, *other_flags(option).split()]
        parser.add_option(option, flags, default=option.default, **details)
