"""`despina dynamo`: a server whose requests come from Dynamo's runtime."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer

from despina.api.ports import Endpoints
from despina.cli.banner import say
from despina.cli.flags import given_flags, with_flags
from despina.cli.serve import ServeOptions, checkpoint_server
from despina.cli.server_options import ServerOptions
from despina.errors import StartupError
from despina.protocol.options import Option, options_of
from despina.protocol.settings import SETTINGS, EngineSettings

if TYPE_CHECKING:
    from despina.api.ports import Ports
    from despina.cli.lifecycle import ServerSettings
    from despina.repository.registry import Repository

_SHARED = options_of(ServeOptions) | options_of(ServerOptions)
_REFUSED = {
    "chat_template": "the front end renders chats. Use --custom-jinja-template.",
    "default_chat_template_kwargs": "the front end renders chats. Send them in the requests.",
    "tool_call_parser": "the front end parses replies. Use --dyn-tool-call-parser.",
    "reasoning_parser": "the front end parses replies. Use --dyn-reasoning-parser.",
    "tokenizer_revision": "the front end takes the checkpoint's tokenizer. Use --revision.",
    "lora_modules": "the worker registers only the base model. Serve a merged checkpoint.",
}


class WorkerOptions(msgspec.Struct, frozen=True, kw_only=True):
    # fmt: off
    disaggregation_mode: Annotated[Literal["agg", "prefill", "decode"], Option(
        "The worker's role. agg does both jobs.", group="Dynamo",
    )] = "agg"
    host: Annotated[str, Option(
        "Where hand-offs and metrics are served. 0.0.0.0 admits other machines.", group="Network",
        metavar="HOST",
    )] = "127.0.0.1"
    metrics_port: Annotated[int | None, Option(
        "Serve despina's own metrics here.", unset="none", group="Network",
    )] = None
    served_model_name: Annotated[tuple[str, ...], _SHARED["served_model_name"]] = ()
    trust_remote_code: Annotated[bool, _SHARED["trust_remote_code"]] = False
    drain_seconds: Annotated[float, _SHARED["drain_seconds"]] = 30
    # fmt: on


class RuntimeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Flags that all of Dynamo's workers have. Each also has a DYN_ variable."""

    # fmt: off
    discovery_backend: Annotated[str | None, Option(
        "etcd, kubernetes or file.", unset="etcd", group="Dynamo",
    )] = None
    namespace: Annotated[str | None, Option(
        "The deployment that the worker joins.", unset="dynamo", group="Dynamo",
    )] = None
    endpoint: Annotated[str | None, Option(
        "Its place there, as dyn://NAMESPACE.COMPONENT.ENDPOINT.", unset="by its role",
        group="Dynamo",
    )] = None
    request_plane: Annotated[str | None, Option(
        "tcp or nats.", unset="tcp", group="Dynamo",
    )] = None
    event_plane: Annotated[str | None, Option("zmq or nats.", unset="zmq", group="Dynamo")] = None
    endpoint_types: Annotated[str | None, Option(
        "completions, for a model with no chat template.", unset="chat,completions",
        group="Dynamo",
    )] = None
    custom_jinja_template: Annotated[Path | None, Option(
        "The front end's chat template.", unset="the checkpoint's", group="Dynamo",
    )] = None
    dyn_tool_call_parser: Annotated[str | None, Option(
        "The front end's parser of tool calls.", unset="none", group="Dynamo",
    )] = None
    dyn_reasoning_parser: Annotated[str | None, Option(
        "The front end's parser of reasoning.", unset="none", group="Dynamo",
    )] = None
    # fmt: on


HOLDERS = WorkerOptions, RuntimeOptions, EngineSettings


@with_flags(*HOLDERS)
def dynamo(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint's folder or hub name.")
    ],
    **flags: Any,
) -> None:
    """Serve a checkpoint as a worker of NVIDIA Dynamo."""
    from despina.cli.lifecycle import run

    run(lambda: _settings(model, *(given_flags(context, flags, each) for each in HOLDERS)))


def _settings(model: str, *given: dict[str, Any]) -> "ServerSettings":
    from despina.models.weights.checkpoint import locate

    (own, runtime, engine), began = given, time.monotonic()
    flags, declared = WorkerOptions(**own), options_of(RuntimeOptions)
    for name in _REFUSED.keys() & engine.keys():
        raise StartupError(f"{SETTINGS[name].flag} is not supported here: {_REFUSED[name]}")
    if "kv_events_config" in engine:
        say("Warning: --kv-events-config has no effect. Dynamo always gets the events.", "yellow")
    try:
        from despina.api.dynamo import worker
    except ModuleNotFoundError as error:
        raise StartupError(f"{error}. Install despina's extra dynamo.") from None
    words = [f"{declared[name].flag}={value}" for name, value in runtime.items()]
    config = worker.read_config(words, flags.disaggregation_mode)
    options = ServerOptions(trust_remote_code=flags.trust_remote_code)
    private = TemporaryDirectory(prefix="despina-")  # The events hold the prompts.
    kv_events = f"ipc://{private.name}/kv-events"
    engine["kv_events_config"] = {"enable_kv_cache_events": True, "endpoint": kv_events}
    shared = {name: own[name] for name in own.keys() & options_of(ServeOptions).keys()}
    settings = checkpoint_server(model, {"served_model_name": (model,)} | shared, engine)

    async def serve(repository: "Repository", ports: "Ports") -> None:
        say(settings.servable.describe(time.monotonic() - began).heading)
        if ports.metrics:
            say(f"Metrics are at http://{ports.metrics.address}/metrics")
        checkpoint = await asyncio.to_thread(
            locate, model, EngineSettings(**engine), with_weights=False, on_progress=lambda _: None
        )
        with private:
            await worker.serve(
                repository, config, checkpoint.absolute(), kv_events, flags.drain_seconds
            )

    metrics = settings.endpoints.metrics if "metrics_port" in own else None
    return replace(settings, endpoints=Endpoints(metrics=metrics), options=options, job=serve)
