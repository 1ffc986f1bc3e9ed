"""`despina vllm serve`: `despina serve` with vLLM's defaults, and a few more of its flags."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer

from despina.api.ports import Endpoints
from despina.cli.flags import given_flags, with_flags
from despina.cli.serve import HOLDERS as SERVE_HOLDERS
from despina.cli.serve import checkpoint_server
from despina.cli.server_options import KEY_VARIABLE, ServerOptions
from despina.errors import StartupError
from despina.protocol.options import Option, between

if TYPE_CHECKING:
    from despina.cli.lifecycle import ServerSettings

_CERT_REQUIRED = 2  # As in the `ssl` module.
_SWITCHES = {
    "VLLM_SERVER_DEV_MODE": "enable_trainer_routes",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "enable_adapter_routes",
}
_DEFAULTS = {
    "host": "0.0.0.0",
    "generation_config": "auto",
    "grpc_port": None,
    "metrics_port": None,
}


class VllmOptions(msgspec.Struct, frozen=True, kw_only=True):
    # fmt: off
    hf_token: Annotated[str | None, Option(
        "The token for the Hugging Face hub.", unset="HF_TOKEN, or the stored one", group="Model",
        metavar="TOKEN",
    )] = None
    download_dir: Annotated[Path | None, Option(
        "Where downloads are kept.", unset="the hub's cache", group="Model", metavar="DIR",
    )] = None
    ssl_ca_certs: Annotated[Path | None, Option(
        "The authority that signs clients' certificates.", group="Security",
    )] = None
    ssl_cert_reqs: Annotated[int, Option(
        "2 admits only clients that it has signed.", between(0, 2), group="Security",
    )] = 0
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], Option(
        "The least that is logged.", group="Logs",
    )] = "info"
    # fmt: on


HOLDERS = (*SERVE_HOLDERS, VllmOptions)


@with_flags(*HOLDERS, **_DEFAULTS)
def serve(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint's folder or hub name.")
    ],
    **flags: Any,
) -> None:
    """Serve a checkpoint, with vLLM's flags and defaults."""
    from despina.cli.lifecycle import run

    run(lambda: _settings(model, *(given_flags(context, flags, each) for each in HOLDERS)))


def _settings(model: str, *given: dict[str, Any]) -> "ServerSettings":
    own, engine, server, rest = given
    vllm = VllmOptions(**rest)
    for variable, value in ("HF_TOKEN", vllm.hf_token), ("HF_HUB_CACHE", vllm.download_dir):
        if value:
            os.environ[variable] = str(value)
    if (key := os.environ.get("VLLM_API_KEY")) and KEY_VARIABLE not in os.environ:
        server.setdefault("api_key", key)
    for variable, name in _SWITCHES.items():
        if os.environ.get(variable, "").strip().lower() in ("1", "true"):
            server.setdefault(name, True)
    if vllm.ssl_cert_reqs == _CERT_REQUIRED:
        if not vllm.ssl_ca_certs:
            raise StartupError("--ssl-cert-reqs 2 needs --ssl-ca-certs.")
        server["tls_client_ca"] = vllm.ssl_ca_certs
    options = ServerOptions(**server)
    settings = checkpoint_server(
        model,
        {"host": _DEFAULTS["host"], "served_model_name": (model,)} | own,
        {"generation_config": _DEFAULTS["generation_config"]} | engine,
    )
    http, grpc, metrics = settings.endpoints
    return replace(
        settings,
        endpoints=Endpoints(
            http, grpc if "grpc_port" in own else None, metrics if "metrics_port" in own else None
        ),
        options=options,
        log_level=logging.getLevelNamesMapping()[vllm.log_level.upper()],
    )
