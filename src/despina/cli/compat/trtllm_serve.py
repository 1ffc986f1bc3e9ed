"""`despina trtllm-serve`: that program's commands, flags and defaults, as despina's settings."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.api.ports import Endpoint, Endpoints
from despina.cli.compat.parser import Parser
from despina.cli.fleet import clusters
from despina.cli.fleet.tasks import server_for
from despina.cli.lifecycle import ServerSettings
from despina.cli.servables import Workers
from despina.cli.server_options import ServerOptions, add_to_parser
from despina.cluster.config.options import EngineOptions, read_engine_options, take_text
from despina.cluster.config.plan import replicated
from despina.cluster.config.tables import read_table
from despina.cluster.deployment import Part
from despina.errors import StartupError
from despina.protocol import peers
from despina.protocol.settings import SETTINGS, EngineSettings

_ENGINE = {name: each for name, each in SETTINGS.items() if each.trtllm_serve}
# The first release took their flags with or without a value.
_MAY_BE_BARE = "revision chat_template tool_call_parser reasoning_parser moe_expert_parallel_size"
_IGNORED = "--backend --num_postprocess_workers --gpus_per_node --max_beam_width"
_LACKING = "--cluster_size --moe_cluster_parallel_size --media_io_kwargs"
_REFUSED = """--disagg_cluster_uri --metadata_server_config_file --custom_tokenizer
    --custom_module_dirs --grpc"""
_LOG_LEVELS = dict.fromkeys(["trace", "debug", "verbose"], logging.DEBUG) | {
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "internal_error": logging.ERROR,
}


def read_settings(arguments: list[str]) -> ServerSettings:
    match arguments:
        case ["disaggregated", *flags]:
            return _proxy(flags)
        case ["disaggregated_mpi_worker", *flags]:
            return _workers(flags)
        case ["mm_embedding_serve", *_]:
            raise StartupError("`trtllm-serve mm_embedding_serve` is not supported.")
    return _one_worker(arguments[arguments[:1] == ["serve"] :])


def _one_worker(arguments: list[str]) -> ServerSettings:
    parser = _parser(
        "", "Serve a checkpoint. Other commands: disaggregated, disaggregated_mpi_worker."
    )
    add = parser.group("Model").add_argument
    add("model", metavar="MODEL", help="A checkpoint's folder or hub name.")
    add("--tokenizer", metavar="NAME", help="Default: the checkpoint's.")
    add(
        "--config",
        "--extra_llm_api_options",
        type=Path,
        metavar="FILE",
        help="YAML that overrides the flags.",
    )
    for setting in _ENGINE.values():
        details = {"nargs": "?"} if setting.name in _MAY_BE_BARE.split() else {}
        parser.add_option(setting, setting.trtllm_serve.split(), **details)
    parser.set_defaults(pp_size=1)
    add = parser.group("Network").add_argument
    add("--host", default="localhost", help="Default: localhost.")
    add("--port", type=int, default=8000, metavar="N", help="Default: 8000.")
    add = parser.group("Accepted, with no effect").add_argument
    add("--cp_size", "--context_parallel_size", type=int, default=1, metavar="1")
    add("--server_role", type=str.upper, choices=["CONTEXT", "GENERATION"], help="It takes both.")
    add(
        "--fail_fast_on_attention_window_too_large", "--enable_chunked_prefill", action="store_true"
    )
    parser.ignore(_IGNORED.split())
    parser.object_to(_LACKING.split(), "despina lacks that feature.", fatal=False)
    parser.object_to(_REFUSED.split(), "leave it out.", fatal=True)
    given = _read(parser, arguments)
    if given.cp_size != 1:
        raise StartupError("--cp_size must be 1: no other value is supported.")
    options = _read_config(given.config) if given.config else EngineOptions()
    fields = {name: value for name in _ENGINE if (value := getattr(given, name)) is not None}
    engine = EngineSettings(**fields | options.engine)
    settings = server_for(
        replicated(options.model or given.model, engine, 1, options.tokenizer or given.tokenizer),
        Endpoints(http=Endpoint(given.host, given.port)),
    )
    return _with_options(settings, given)


def _read_config(path: Path) -> EngineOptions:
    table = read_table(path)
    if secret := take_text(table, "internal_request_auth_key"):
        os.environ[peers.SECRET_VARIABLE] = secret
    options = read_engine_options(table)
    clusters.report(str(path), table.diagnostics)
    return options


def _workers(arguments: list[str]) -> ServerSettings:
    parser = _parser(" disaggregated_mpi_worker", "Run a file's workers, with or without mpirun.")
    given = _read(parser, arguments)
    file = clusters.load(given.config_file, {})
    if not all(each.url for each in file.plan.workers):
        raise StartupError(
            f"{given.config_file} needs urls in both sections, for the proxy to find the workers "
            "by. Or run it all with `despina serve`."
        )
    return _with_options(server_for(file.plan, None), given)


def _proxy(arguments: list[str]) -> ServerSettings:
    parser = _parser(" disaggregated", "Serve clients from workers that are started elsewhere.")
    add = parser.add_argument
    add("-t", "--server_start_timeout", type=float, default=180.0, metavar="SECONDS")
    add(
        "-r",
        "--request_timeout",
        type=float,
        default=180.0,
        metavar="SECONDS",
        help="To the first token.",
    )
    parser.object_to(["--metrics-log-interval"], "read /metrics instead.", fatal=False)
    parser.object_to(["-m", "--metadata_server_config_file"], "list urls instead.", fatal=True)
    given = _read(parser, arguments)
    for name in ("server_start_timeout", "request_timeout"):
        if not 0 < getattr(given, name) < math.inf:
            raise StartupError(f"--{name} must be a number of seconds above 0.")
    file = clusters.load(given.config_file, {}, proxy_only=True)
    plan = replace(file.plan, first_token_timeout_s=given.request_timeout)
    port = 8000 if file.port is None else file.port
    settings = ServerSettings(
        servable=Workers(plan, Part(leads=False, start_timeout_s=given.server_start_timeout)),
        endpoints=Endpoints(Endpoint(file.hostname or "localhost", port, "hostname", "port")),
    )
    return _with_options(settings, given)


def _with_options(settings: ServerSettings, given: Any) -> ServerSettings:
    return replace(
        settings,
        options=ServerOptions.of(given),
        log_level=_LOG_LEVELS[given.log_level],
        api_overrides={"continuous_usage": True},
    )


def _parser(command: str, description: str) -> Parser:
    usage = "-c FILE [FLAGS]" if command else "MODEL [FLAGS]"
    parser = Parser(f"despina trtllm-serve{command}", description, usage)
    if command:
        parser.add_argument(
            "-c", "--config_file", "--config", type=Path, required=True, metavar="FILE"
        )
    return parser


def _read(parser: Parser, arguments: list[str]) -> Any:
    """With the flags that all the commands share, which come last in --help."""
    add_to_parser(parser, lambda option: option.trtllm_serve)
    parser.group("Logs").add_argument(
        "-l",
        "--log_level",
        type=str.lower,
        choices=_LOG_LEVELS,
        default="info",
        metavar="LEVEL",
        help=f"One of {', '.join(_LOG_LEVELS)}.",
    )
    return parser.read(arguments)
