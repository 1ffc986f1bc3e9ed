"""`despina tritonserver`: Triton's flags and defaults, as despina's settings."""

import logging
from pathlib import Path
from typing import Any

from despina.api.ports import Endpoint, Endpoints
from despina.api.settings import tls_context
from despina.cli.banner import say
from despina.cli.compat.parser import Parser, boolean
from despina.cli.fleet.tasks import sleep_unless_first
from despina.cli.lifecycle import ServerSettings
from despina.cli.servables import ModelRepository
from despina.cli.server_options import ServerOptions, add_to_parser
from despina.errors import StartupError
from despina.repository.managed import RepositorySettings

_SERVICES = {"http": 8000, "grpc": 8001, "metrics": 8002}
_IGNORED = """backend-config backend-directory strict-model-config pinned-memory-pool-byte-size
    cuda-memory-pool-byte-size enable-peer-access model-load-thread-count http-thread-count log-info
    log-warning log-error allow-gpu-metrics allow-cpu-metrics metrics-config
    metrics-interval-ms"""
_LACKING = """repository-poll-secs reuse-http-port reuse-grpc-port http-header-forward-pattern
    grpc-header-forward-pattern trace-config trace-file trace-level trace-rate
    trace-count trace-log-frequency cache-config cache-directory response-cache-byte-size rate-limit
    rate-limit-resource host-policy repoagent-directory buffer-manager-thread-count
    model-load-retry-count model-load-gpu-limit min-supported-compute-capability
    cuda-virtual-address-size grpc-infer-allocation-pool-size grpc-infer-thread-count
    grpc-infer-response-compression-level grpc-max-response-pool-size grpc-keepalive-time
    grpc-keepalive-timeout grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data
    grpc-http2-min-recv-ping-interval-without-data grpc-http2-max-ping-strikes
    grpc-max-connection-age grpc-max-connection-age-grace"""
_SECURITY = "http-restricted-api grpc-restricted-protocol"
_TLS_FILES = "--grpc-server-cert", "--grpc-server-key", "--grpc-root-cert"
_OTHER_MODELS = "model-config-name model-namespacing allow-sagemaker allow-vertex-ai"


def _flags(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


def _parser() -> Parser:
    parser = Parser(
        "despina tritonserver",
        "Serve a model repository, with Triton's flags.",
        "--model-repository DIR [FLAGS]",
    )
    switch: dict[str, Any] = {"type": boolean, "metavar": "BOOL"}
    add = parser.group("Models").add_argument
    add(
        "--model-repository",
        "--model-store",
        action="append",
        type=Path,
        required=True,
        metavar="DIR",
    )
    add(
        "--model-control-mode", type=str.lower, choices=["none", "explicit", "poll"], default="none"
    )
    add(
        "--load-model",
        action="append",
        default=[],
        metavar="NAME",
        help="In explicit mode. * is all.",
    )
    add("--exit-on-error", default=True, help="Exit if a model fails to load.", **switch)
    add("--strict-readiness", default=True, help="Be ready only when all models are.", **switch)
    add("--disable-auto-complete-config", action="store_true")
    add = parser.group("Network").add_argument
    for service, port in _SERVICES.items():
        add(f"--{service}-port", type=int, default=port, metavar="N", help=f"Default: {port}.")
        add(f"--{service}-address", metavar="HOST", help="Default: 0.0.0.0.")
        add(f"--allow-{service}", default=True, help="Default: true.", **switch)
    add("--id", default="triton", metavar="NAME", help="The server's name in its metadata.")
    add_to_parser(parser, lambda option: option.tritonserver)
    add = parser.group("TLS for gRPC alone").add_argument
    for flag in ("--grpc-use-ssl", "--grpc-use-ssl-mutual"):
        add(flag, nargs="?", const=True, default=False, **switch)
    for flag in _TLS_FILES:
        add(flag, type=Path, metavar="FILE")
    add = parser.group("Logs").add_argument
    add("--log-verbose", nargs="?", const="1", default="0", metavar="N", help="Above 0, log more.")
    parser.ignore(_flags(_IGNORED))
    parser.object_to(_flags(_LACKING), "despina lacks that feature.", fatal=False)
    parser.object_to(_flags(_SECURITY), "use --api-key, which guards all but health.", fatal=True)
    parser.object_to(_flags(_OTHER_MODELS), "leave it out.", fatal=True)
    return parser


def read_settings(arguments: list[str]) -> ServerSettings:
    given = _parser().read(arguments)
    sleep_unless_first()
    if given.model_control_mode == "poll":
        raise StartupError(
            "--model-control-mode=poll is not supported. Use explicit, and load models by the API."
        )
    if given.load_model and given.model_control_mode != "explicit":
        raise StartupError("--load-model needs --model-control-mode=explicit.")
    options = ServerOptions.of(given)
    given.metrics_address = given.metrics_address or given.http_address
    endpoints = {
        service: Endpoint(
            getattr(given, f"{service}_address") or "0.0.0.0",
            getattr(given, f"{service}_port"),
            f"--{service}-address",
            f"--{service}-port",
        )
        for service in _SERVICES
        if getattr(given, f"allow_{service}")
    }
    repository = RepositorySettings(
        roots=given.model_repository,
        explicit=given.model_control_mode == "explicit",
        load_first=given.load_model,
        auto_complete=not given.disable_auto_complete_config,
        exit_on_error=given.exit_on_error,
        strict_readiness=given.strict_readiness,
        drain_s=options.drain_seconds,
        host=given.grpc_address or given.http_address or "0.0.0.0",
    )
    quiet = given.log_verbose.lower() in ("0", "false", "off")
    return ServerSettings(
        servable=ModelRepository(repository),
        endpoints=Endpoints(**endpoints),
        options=options,
        log_level=logging.INFO if quiet else logging.DEBUG,
        api_overrides={"name": given.id} | _grpc_tls(given),
        announce_as_triton=True,
    )


def _grpc_tls(given: Any) -> dict[str, Any]:
    certificate, mutual = given.grpc_server_cert, given.grpc_use_ssl_mutual
    if not (given.grpc_use_ssl or mutual):
        if certificate or given.grpc_server_key or given.grpc_root_cert:
            say("Warning: the --grpc certificates are ignored without --grpc-use-ssl.", "yellow")
        return {}
    if not certificate or (mutual and not given.grpc_root_cert):
        raise StartupError(f"TLS for gRPC needs {_TLS_FILES[2 if certificate else 0]}.")
    files = certificate, given.grpc_server_key, given.grpc_root_cert if mutual else None
    return {"grpc_tls": tls_context("h2", *files, ", ".join(_TLS_FILES))}
