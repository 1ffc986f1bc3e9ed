"""`despina serve`: its flags."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from despina.api.ports import Endpoint, Endpoints
from despina.cli.server_options import ServerOptions, add_to_command
from despina.errors import StartupError

if TYPE_CHECKING:
    from despina.cli.lifecycle import ServerSettings

_PORTS = {"--port": 8000, "--grpc-port": 8001, "--metrics-port": 8002}


def _network(description: str, **details: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Network", **details)


def _engine(description: str, **details: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Engine", **details)


@add_to_command
def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model repository, a cluster file, a checkpoint's folder, or a hub name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct.",
        ),
    ],
    served_model_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The model's name on the OpenAI routes.",
            show_default="the hub name, or the folder's",
        ),
    ] = None,
    host: Annotated[
        str | None, _network("0.0.0.0 admits other machines.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None,
        _network("OpenAI and KServe over HTTP. 0 picks a free port.", show_default="8000"),
    ] = None,
    grpc_port: Annotated[int | None, _network("KServe over gRPC.", show_default="8001")] = None,
    metrics_port: Annotated[
        int | None, _network("Prometheus metrics.", show_default="8002")
    ] = None,
    device: Annotated[str, _engine("auto (a GPU if there is one), cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _engine("auto, bfloat16, float16 or float32.")] = "auto",
    quantization: Annotated[
        str | None, _engine("int4, int8 or fp8: round the weights as they load.")
    ] = None,
    kv_cache_dtype: Annotated[str, _engine("auto, or fp8 for twice the tokens.")] = "auto",
    max_seq_len: Annotated[
        int | None,
        _engine("Most tokens in a prompt and its output together.", show_default="the model's"),
    ] = None,
    max_batch_size: Annotated[
        int | None, _engine("Most sequences that run at once. The rest wait.", show_default="auto")
    ] = None,
    max_num_tokens: Annotated[
        int | None,
        _engine("Most tokens in one step. Longer prompts take several.", show_default="auto"),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, _engine("Size of the KV cache, in tokens.", show_default="auto")
    ] = None,
    tp_size: Annotated[
        int | None, _engine("Ranks that share each step, a GPU to each.", show_default="1")
    ] = None,
    replicas: Annotated[
        int | None, _engine("Engines that share the requests.", show_default="1")
    ] = None,
    speculate: Annotated[
        bool,
        typer.Option(
            "--speculate",
            help="Guess tokens by lookup in the prompt and the output. The text stays the same.",
            rich_help_panel="Engine",
        ),
    ] = False,
    lora_modules: Annotated[
        list[str] | None,
        _engine("A PEFT adapter, which clients choose by `model`. Repeat it.", metavar="NAME=PATH"),
    ] = None,
    load_format: Annotated[
        str, _engine("auto, safetensors, or dummy for random weights.")
    ] = "auto",
    max_queue_size: Annotated[
        int | None, _engine("Most sequences that wait. More are refused.", show_default="8192")
    ] = None,
    watchdog_seconds: Annotated[
        float | None, _engine("Restart an engine that is silent this long.", show_default="120")
    ] = None,
    **options: Any,
) -> None:
    """Serve a checkpoint, a Triton model repository or a cluster to OpenAI and Triton clients."""
    from despina.cli.lifecycle import run

    engine = {
        "device": device,
        "dtype": dtype,
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_dtype,
        "max_seq_len": max_seq_len,
        "max_batch_size": max_batch_size,
        "max_num_tokens": max_num_tokens,
        "kv_cache_tokens": kv_cache_tokens,
        "tp_size": tp_size,
        "load_format": load_format,
        "max_queue_size": max_queue_size,
        "watchdog_seconds": watchdog_seconds,
        "speculate": speculate or None,
        "lora_modules": tuple(lora_modules or ()) or None,
    }
    given = {field: value for field, value in engine.items() if value not in (None, "auto")}
    flags = _Flags(model, served_model_name, host, [port, grpc_port, metrics_port], given, replicas)
    run(lambda: _settings(flags, ServerOptions(**options)))


@dataclass(frozen=True)
class _Flags:
    """What was not given is `None`, or left out."""

    model: str
    name: str | None
    host: str | None
    ports: list[int | None]
    engine: dict[str, Any]
    replicas: int | None

    def endpoints(self) -> list[Endpoint]:
        host = "127.0.0.1" if self.host is None else self.host
        return [
            Endpoint(host, default if port is None else port, "--host", flag)
            for port, (flag, default) in zip(self.ports, _PORTS.items(), strict=True)
        ]


def _settings(flags: _Flags, options: ServerOptions) -> "ServerSettings":
    return replace(_of_model(flags), options=options)


def _of_model(flags: _Flags) -> "ServerSettings":
    from despina.cli.servables import engine_settings
    from despina.cli.tasks import server_for
    from despina.cluster.config.file import is_cluster_file
    from despina.cluster.config.plan import replicated
    from despina.repository.files.folders import is_repository

    engine, path = engine_settings(flags.engine, {}), Path(flags.model).expanduser()
    plan = replicated(flags.model, engine, 1 if flags.replicas is None else flags.replicas)
    if is_cluster_file(path):
        return _of_cluster(path, flags)
    if is_repository(path):
        return _of_repository(path, flags)
    return server_for(plan, Endpoints(*flags.endpoints()), flags.name)


def _of_cluster(path: Path, flags: _Flags) -> "ServerSettings":
    from despina.cli import clusters
    from despina.cli.tasks import server_for

    if flags.replicas is not None:
        raise StartupError("--replicas is not for a cluster file. Set num_instances in it.")
    file, (port, *others) = clusters.load(path, flags.engine), flags.ports
    ports = [file.port if port is None else port, *others]
    flags = replace(flags, host=file.hostname if flags.host is None else flags.host, ports=ports)
    movable = [each is None for each in ports]
    return server_for(
        file.plan, clusters.clear_of_urls(file.plan, flags.endpoints(), movable), flags.name
    )


def _of_repository(path: Path, flags: _Flags) -> "ServerSettings":
    from despina.cli.lifecycle import ServerSettings
    from despina.cli.servables import ModelRepository
    from despina.cli.tasks import sleep_unless_first
    from despina.repository.managed import RepositorySettings

    if flags.name is not None:
        raise StartupError(
            "--served-model-name is for a checkpoint. A repository's folders name its models."
        )
    sleep_unless_first()
    overrides = flags.engine | ({} if flags.replicas is None else {"replicas": flags.replicas})
    endpoints = flags.endpoints()
    repository = RepositorySettings(roots=[path], engine=overrides, host=endpoints[0].host)
    return ServerSettings(servable=ModelRepository(repository), endpoints=Endpoints(*endpoints))
