"""Registering with Dynamo's runtime, and serving until it shuts the worker down."""

import argparse
import asyncio
import signal
from collections.abc import Sequence
from pathlib import Path

from dynamo.common.backend import Worker, WorkerConfig
from dynamo.common.configuration.groups.runtime_args import (
    DynamoRuntimeArgGroup,
    DynamoRuntimeConfig,
)
from dynamo.common.constants import DisaggregationMode
from dynamo.common.utils.runtime import parse_endpoint
from dynamo.llm.exceptions import DynamoException

from despina.api.dynamo.engine import Engine
from despina.errors import StartupError
from despina.repository.registry import Repository


def read_config(flags: Sequence[str], mode: str) -> WorkerConfig:
    """Dynamo's own parser reads the flags, so that its DYN_ variables supply the rest."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    DynamoRuntimeArgGroup().add_arguments(parser)
    try:
        runtime = DynamoRuntimeConfig.from_cli_args(parser.parse_args(flags))
        runtime.validate()
        component = "prefill" if mode == "prefill" else "backend"
        names = parse_endpoint(runtime.endpoint or f"{runtime.namespace}.{component}.generate")
    except (argparse.ArgumentError, ValueError) as error:
        raise StartupError(f"Dynamo cannot use these flags: {error}") from None
    return WorkerConfig.from_runtime_config(
        runtime,
        model_name="",
        disaggregation_mode=DisaggregationMode(mode),
        structural_tag=None,  # They are in XGrammar's language. Tool calls then get JSON schemas.
        **dict(zip(("namespace", "component", "endpoint"), names, strict=True)),
    )


async def serve(
    repository: Repository, config: WorkerConfig, checkpoint: Path, kv_events: str, drain_s: float
) -> None:
    """Until SIGINT or SIGTERM. The front end takes its tokenizer from the checkpoint."""
    prefills = config.disaggregation_mode == DisaggregationMode.PREFILL
    engine = Engine(repository, prefills=prefills, kv_events=kv_events, drain_s=drain_s)
    for number in (signal.SIGINT, signal.SIGTERM):  # The runtime handles them from here on.
        asyncio.get_running_loop().add_signal_handler(number, lambda: None)
    config.model_name = str(checkpoint)
    publishing = asyncio.create_task(engine.publish_load())
    try:
        await Worker(engine, config).run()
    except DynamoException as error:
        raise StartupError(f"Dynamo's runtime failed: {error}") from None
    finally:
        publishing.cancel()
