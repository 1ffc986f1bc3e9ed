"""`despina serve`: its flags."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from despina.errors import StartupError

if TYPE_CHECKING:
    from despina.cli.targets import Target


def _network(description: str, **details: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Network", **details)


def _engine(description: str, **details: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Engine", **details)


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model repository, a checkpoint's folder, or a hub name such as "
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
    host: Annotated[str, _network("0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: Annotated[int, _network("OpenAI and KServe over HTTP. 0 picks a free port.")] = 8000,
    grpc_port: Annotated[int, _network("KServe over gRPC.")] = 8001,
    metrics_port: Annotated[int, _network("Prometheus metrics.")] = 8002,
    device: Annotated[str, _engine("auto (a GPU if there is one), cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _engine("auto, bfloat16, float16 or float32.")] = "auto",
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
    load_format: Annotated[
        str, _engine("auto, safetensors, or dummy for random weights.")
    ] = "auto",
    allow_client_shm: Annotated[
        bool,
        typer.Option(
            "--allow-client-shm",
            help="Let KServe clients pass tensors in this machine's shared memory.",
            rich_help_panel="Network",
        ),
    ] = False,
) -> None:
    """Serve a Hugging Face checkpoint or a Triton model repository to OpenAI and Triton clients."""
    from despina.api.ports import Endpoint, Endpoints
    from despina.cli.lifecycle import ServerSettings, run

    engine = {
        "device": device,
        "dtype": dtype,
        "max_seq_len": max_seq_len,
        "max_batch_size": max_batch_size,
        "max_num_tokens": max_num_tokens,
        "kv_cache_tokens": kv_cache_tokens,
        "load_format": load_format,
    }
    ports = {"--port": port, "--grpc-port": grpc_port, "--metrics-port": metrics_port}
    run(
        lambda: ServerSettings(
            target=_target(model, served_model_name, engine),
            endpoints=Endpoints(*(Endpoint(host, n, "--host", flag) for flag, n in ports.items())),
            allow_client_shm=allow_client_shm,
        )
    )


def _target(model: str, name: str | None, engine: dict[str, Any]) -> "Target":
    from despina.cli.targets import Checkpoint, ModelRepository, engine_settings
    from despina.repository.folders import is_repository

    settings, path = engine_settings(engine, {}), Path(model).expanduser()
    if not is_repository(path):
        return Checkpoint(model, settings, name)
    if name is not None:
        raise StartupError(
            "--served-model-name is for a checkpoint. A repository's folders name its models."
        )
    from despina.repository.managed import RepositorySettings

    overrides = {field: value for field, value in engine.items() if value not in (None, "auto")}
    return ModelRepository(RepositorySettings(roots=[path], engine=overrides))
