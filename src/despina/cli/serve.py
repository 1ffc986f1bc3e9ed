"""`despina serve`: its flags."""

from typing import Annotated, Any

import typer


def _network(description: str, **details: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Network", **details)


def _engine(description: str, **details: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Engine", **details)


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A checkpoint's folder, or a hub name such as "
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
) -> None:
    """Serve a Hugging Face checkpoint to OpenAI and Triton (KServe) clients."""
    from despina.cli.lifecycle import ServerSettings, run

    run(
        ServerSettings(
            model=model,
            served_model_name=served_model_name,
            host=host,
            http_port=port,
            grpc_port=grpc_port,
            metrics_port=metrics_port,
            engine={
                "device": device,
                "dtype": dtype,
                "max_seq_len": max_seq_len,
                "max_batch_size": max_batch_size,
                "max_num_tokens": max_num_tokens,
                "kv_cache_tokens": kv_cache_tokens,
                "load_format": load_format,
            },
        )
    )
