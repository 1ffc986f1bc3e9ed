"""The flags for running a server in production, which every serving command takes."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import typer

from despina.api.policy import CLIENT_TIMEOUT_S, MAX_BODY_BYTES, Policy, tls_context
from despina.cli.compat.parser import Parser, boolean
from despina.errors import StartupError
from despina.system import trust
from despina.system.logs import Logging

KEY_VARIABLE = "DESPINA_API_KEY"

_LOG_FORMATS = {"text": False, "json": True, "default": False, "iso8601": False}  # And Triton's.
_LONGEST_S = 1e6
_HELP = {
    "api_key": f"Clients must send it as a bearer token. Or {KEY_VARIABLE}.",
    "tls_cert": "Serve TLS on every port, with this PEM certificate chain.",
    "tls_key": "Its private key, unless that is in the same file.",
    "tls_client_ca": "Admit only clients that this authority has signed.",
    "allow_client_shm": "Let KServe clients pass tensors in shared memory.",
    "trust_remote_code": "Run code that comes with a checkpoint.",
    "max_body_bytes": "The largest HTTP body, or decompressed message.",
    "client_timeout": "Seconds that a client may stall.",
    "drain_seconds": "How long SIGTERM waits for running requests.",
    "log_format": "text or json.",
    "log_file": "Instead of standard error.",
    "log_requests": "Log a line for each request.",
    "log_prompts": "Log the text of each request.",
}


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_key: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_client_shm: bool = False
    trust_remote_code: bool = False
    max_body_bytes: int = MAX_BODY_BYTES
    client_timeout: float = CLIENT_TIMEOUT_S
    drain_seconds: float = 30.0
    log_format: str = "text"
    log_file: str | None = None
    log_requests: bool = False
    log_prompts: bool = False

    def __post_init__(self) -> None:
        for flag, fits, expected in (
            ("--max-body-bytes", 0 < self.max_body_bytes < 2**31, "above 0 and below 2**31"),
            ("--client-timeout", 0 < self.client_timeout < _LONGEST_S, "seconds, above 0"),
            (
                "--drain-seconds (--exit-timeout-secs)",
                0 <= self.drain_seconds < math.inf,
                "0 or more",
            ),
            ("--log-format", self.log_format.lower() in _LOG_FORMATS, "text or json"),
            ("--tls-cert", self.tls_cert or not (self.tls_key or self.tls_client_ca), "given too"),
        ):
            if not fits:
                raise StartupError(f"{flag} must be {expected}.")
        if self.trust_remote_code:
            os.environ[trust.VARIABLE] = "1"

    @classmethod
    def of(cls, given: Any) -> Self:
        """From what a `Parser` has read."""
        return cls(**{each.name: getattr(given, each.name) for each in fields(cls)})

    def logging(self, level: int = logging.INFO) -> Logging:
        return Logging(level, self.log_file, _LOG_FORMATS[self.log_format.lower()])

    def policy(self) -> Policy:
        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
            raise StartupError(f"--api-key or {KEY_VARIABLE} is empty, or not printable ASCII.")
        flags, files = (
            "--tls-cert, --tls-key and --tls-client-ca",
            (self.tls_key, self.tls_client_ca),
        )
        http_tls, grpc_tls = (
            tls_context(protocol, self.tls_cert, *files, flags) if self.tls_cert else None
            for protocol in ("http/1.1", "h2")
        )
        return Policy(
            api_key=key,
            http_tls=http_tls,
            grpc_tls=grpc_tls,
            allow_client_shm=self.allow_client_shm,
            max_body_bytes=self.max_body_bytes,
            client_timeout_s=self.client_timeout,
            log_requests=self.log_requests,
            log_prompts=self.log_prompts,
        )


def add_to_parser(parser: Parser, aliases: Mapping[str, Sequence[str]]) -> None:
    for each in fields(ServerOptions):
        kind = (get_args(each.type) or [each.type])[0]
        switch = {"type": boolean, "nargs": "?", "const": True}
        if "trust" in each.name:  # It may stand before a positional argument.
            switch = {"action": "store_true"}
        details: dict[str, Any] = switch if kind is bool else {"type": kind}
        flags = f"--{each.name.replace('_', '-')}", *aliases.get(each.name, ())
        parser.add_argument(*flags, default=each.default, help=_HELP[each.name], **details)


def add_to_command(command: Callable[..., None]) -> Callable[..., None]:
    """For Typer: the flags take the place of the command's `**keywords`."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    for each in fields(ServerOptions):
        flag, panel = f"--{each.name.replace('_', '-')}", "Operation"
        option = typer.Option(flag, help=_HELP[each.name], rich_help_panel=panel)
        kind = command.__annotations__[each.name] = Annotated[each.type, option]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(each.name, keyword, default=each.default, annotation=kind)
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command
