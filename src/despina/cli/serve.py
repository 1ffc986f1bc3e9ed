"""`despina serve`: its flags."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from despina.api.ports import Endpoint, Endpoints
from despina.cli.flags import given_flags, with_flags
from despina.cli.server_options import ServerOptions
from despina.errors import StartupError
from despina.protocol.options import Option, options_of
from despina.protocol.settings import SETTINGS, EngineSettings

if TYPE_CHECKING:
    from despina.cli.lifecycle import ServerSettings

_PORTS = "port", "grpc_port", "metrics_port"


class ModelOptions(msgspec.Struct, frozen=True, kw_only=True):
    # fmt: off
    served_model_name: Annotated[tuple[str, ...], Option(
        "The model's name on the OpenAI routes. After MODEL, more names may follow it.",
        unset="the hub name, or the folder's", group="Model",
    )] = ()
    tokenizer: Annotated[str | None, Option(
        "A tokenizer's folder or hub name.", unset="the checkpoint's", group="Model",
    )] = None
    enable_auto_tool_choice: Annotated[bool, Option(
        "Changes nothing: tool calls are always recognised.", group="Chat",
    )] = False
    replicas: Annotated[int, Option(
        "Engines that share the requests.", group="Workers", vllm="--data-parallel-size -dp",
    )] = 1
    # fmt: on


class ServeOptions(ModelOptions, frozen=True, kw_only=True):
    # fmt: off
    host: Annotated[str, Option(
        "0.0.0.0 admits other machines.", group="Network", metavar="HOST",
    )] = "127.0.0.1"
    port: Annotated[int, Option(
        "OpenAI, KServe and metrics over HTTP. For any port, 0 picks a free one.", group="Network",
    )] = 8000
    grpc_port: Annotated[int, Option("KServe over gRPC.", group="Network")] = 8001
    metrics_port: Annotated[int, Option("Prometheus metrics alone.", group="Network")] = 8002
    # fmt: on


HOLDERS = ServeOptions, EngineSettings, ServerOptions


@with_flags(*HOLDERS)
def serve(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model repository, a cluster file, a checkpoint's folder, or a hub name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct.",
        ),
    ],
    **flags: Any,
) -> None:
    """Serve a checkpoint, a Triton model repository or a cluster to OpenAI and Triton clients.

    --config FILE reads more flags from YAML, as vLLM does.
    """
    from despina.cli.lifecycle import run

    def settings() -> "ServerSettings":
        own, engine, server = (given_flags(context, flags, each) for each in HOLDERS)
        # These override a file's settings, and "auto" leaves the choice to the file.
        engine = {k: v for k, v in engine.items() if not v == SETTINGS[k].default == "auto"}
        options = ServerOptions(**server)
        return replace(server_of(model, own, engine), options=options)

    run(settings)


def _endpoints(flags: ServeOptions) -> list[Endpoint]:
    declared = options_of(ServeOptions)
    return [Endpoint(flags.host, getattr(flags, x), "--host", declared[x].flag) for x in _PORTS]


def server_of(model: str, own: dict[str, Any], engine: dict[str, Any]) -> "ServerSettings":
    """`own` and `engine` hold the flags that were given, of `ServeOptions` and `EngineSettings`."""
    from despina.cluster.config.file import is_cluster_file
    from despina.cluster.config.plan import replicated
    from despina.repository.files.folders import is_repository

    path = Path(model).expanduser()
    if not (is_cluster_file(path) or is_repository(path)):
        return checkpoint_server(model, own, engine)
    if "tokenizer" in own:
        raise StartupError("--tokenizer is for a checkpoint. Name it in the model's own settings.")
    replicated(model, EngineSettings(**engine), own.get("replicas", 1))  # To check the number.
    return (_of_cluster if is_cluster_file(path) else _of_repository)(path, own, engine)


def checkpoint_server(model: str, own: dict[str, Any], engine: dict[str, Any]) -> "ServerSettings":
    from despina.cli.fleet.tasks import server_for
    from despina.cluster.config.plan import replicated

    flags = ServeOptions(**own)
    plan = replicated(model, EngineSettings(**engine), flags.replicas, flags.tokenizer)
    return server_for(plan, Endpoints(*_endpoints(flags)), flags.served_model_name)


def _of_cluster(path: Path, own: dict[str, Any], engine: dict[str, Any]) -> "ServerSettings":
    from despina.cli.fleet import clusters
    from despina.cli.fleet.tasks import server_for

    if "replicas" in own:
        raise StartupError("--replicas is not for a cluster file. Set num_instances in it.")
    file = clusters.load(path, engine)
    in_file = {"host": file.hostname, "port": file.port}
    own = {name: value for name, value in in_file.items() if value is not None} | own
    flags, movable = ServeOptions(**own), [name not in own for name in _PORTS]
    endpoints = clusters.clear_of_urls(file.plan, _endpoints(flags), movable)
    return server_for(file.plan, endpoints, flags.served_model_name)


def _of_repository(path: Path, own: dict[str, Any], engine: dict[str, Any]) -> "ServerSettings":
    from despina.cli.fleet.tasks import sleep_unless_first
    from despina.cli.lifecycle import ServerSettings
    from despina.cli.servables import ModelRepository
    from despina.repository.managed import RepositorySettings

    if "served_model_name" in own:
        raise StartupError(
            "--served-model-name is for a checkpoint. A repository's folders name its models."
        )
    sleep_unless_first()
    flags = ServeOptions(**own)
    overrides = engine | ({"replicas": flags.replicas} if "replicas" in own else {})
    repository = RepositorySettings(roots=[path], engine=overrides, host=flags.host)
    endpoints = Endpoints(*_endpoints(flags))
    return ServerSettings(servable=ModelRepository(repository), endpoints=endpoints)
