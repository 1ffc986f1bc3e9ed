"""`despina bench`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from despina.cli.flags import given_flags, with_flags
from despina.errors import StartupError
from despina.protocol.options import Option, between

_STANDARD_OUTPUT = Path("-")


class BenchOptions(msgspec.Struct, frozen=True, kw_only=True):
    # fmt: off
    model: Annotated[str | None, Option("The model to send to.", unset="ask the server")] = None
    json: Annotated[Path | None, Option("Also write JSON. - is standard output.")] = None

    concurrency: Annotated[int, Option("Keep this many requests in flight.", group="Load")] = 8
    rate: Annotated[float | None, Option(
        "Or start this many requests a second, at Poisson times.", group="Load",
    )] = None
    requests: Annotated[int | None, Option(
        "Requests to send.", unset="4 x concurrency or 10 x rate, at least 32", group="Load",
    )] = None
    prompt_tokens: Annotated[int, Option("Length of each random prompt.", group="Load")] = 128
    output_tokens: Annotated[int, Option("Length of each reply.", group="Load")] = 128
    spread: Annotated[float, Option(
        "Vary both lengths evenly, by up to this share of them.", between(0, 1), group="Load",
    )] = 0.0
    shared_prefix_tokens: Annotated[int, Option(
        "Length of a prefix that comes before every random prompt.", between(0, 2**22),
        group="Load",
    )] = 0
    prompts: Annotated[Path | None, Option(
        "Send the prompts of this JSONL file.", unset="random ones", group="Load",
    )] = None
    extra_body: Annotated[dict[str, Any] | None, Option(
        "More fields for each OpenAI request, such as tools.", group="Load", metavar="JSON",
    )] = None
    seed: Annotated[int, Option("Seed of the arrival times and the prompts.", group="Load")] = 0
    timeout: Annotated[float, Option(
        "Seconds until a request counts as failed.", group="Load",
    )] = 600

    sweep: Annotated[bool, Option(
        "Try rising rates, and name the highest that works.", group="Sweep",
    )] = False
    max_first_token_ms: Annotated[float | None, Option(
        "A limit on the time to first token, at p99.", group="Sweep",
    )] = None
    max_token_ms: Annotated[float | None, Option(
        "A limit on the time per output token, at p99.", group="Sweep",
    )] = None
    sweep_seconds: Annotated[float, Option("Seconds of arrivals at each rate.", group="Sweep")] = 10
    # fmt: on


@with_flags(BenchOptions)
def bench(
    context: typer.Context,
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL",
            help="http://HOST:PORT for OpenAI completions, the same with /v1/chat/completions "
            "for chat, or grpc://HOST:PORT for KServe. https and grpcs use TLS.",
        ),
    ],
    api_key: Annotated[
        str | None,
        typer.Option(envvar="DESPINA_API_KEY", metavar="KEY", help="Sent as a bearer token."),
    ] = None,
    **values: Any,
) -> None:
    """Measure the throughput and latency of any OpenAI or KServe gRPC server."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log what the report already says.

    import uvloop
    from rich.console import Console

    from despina.bench.curve import print_sweep
    from despina.bench.display import plain, print_report, progress_bar
    from despina.bench.plan import BenchError, Load, parse_url, plan_load
    from despina.bench.report import Report
    from despina.bench.run import run
    from despina.bench.sweep import Limits, Sweep, sweep

    async def measure(load: Load) -> Report:
        with progress_bar(stderr, load.requests) as on_tick:
            return await run(
                address,
                load,
                model=flags.model,
                api_key=api_key,
                extra_body=flags.extra_body,
                on_tick=on_tick,
            )

    stderr = Console(stderr=True)
    try:
        given = given_flags(context, values, BenchOptions)
        flags, address = BenchOptions(**given), parse_url(url)
        json_path = flags.json
        load = plan_load(
            concurrency=given.get("concurrency"),
            rate=flags.rate,
            requests=flags.requests,
            prompt_tokens=flags.prompt_tokens,
            output_tokens=flags.output_tokens,
            timeout_s=flags.timeout,
            seed=flags.seed,
            spread=flags.spread,
            shared_prefix_tokens=flags.shared_prefix_tokens,
            prompts=flags.prompts,
        )
        if flags.prompts and given.keys() & {"prompt_tokens", "shared_prefix_tokens"}:
            raise BenchError("--prompts takes no --prompt-tokens or --shared-prefix-tokens.")
        if json_path not in (None, _STANDARD_OUTPUT) and not _can_write(json_path):
            raise BenchError(f"--json cannot write {json_path}. Name a file in a writable folder.")
        console = stderr if json_path == _STANDARD_OUTPUT else Console()
        report: Report | Sweep
        if given.keys() & {"sweep", "max_first_token_ms", "max_token_ms", "sweep_seconds"}:
            if given.keys() & {"concurrency", "rate", "requests"}:
                raise BenchError("A sweep sets --concurrency, --rate and --requests by itself.")
            limits = Limits(flags.max_first_token_ms, flags.max_token_ms, flags.sweep_seconds)
            report = swept = uvloop.run(sweep(measure, load, limits))
            print_sweep(console, swept)
            failed = swept.highest_rate is None
        else:
            report = single = uvloop.run(measure(load))
            print_report(console, single)
            failed = single.failed > 0
        document = msgspec.json.format(msgspec.json.encode(report)) + b"\n"
        if json_path == _STANDARD_OUTPUT:
            sys.stdout.buffer.write(document)
        elif json_path is not None:
            try:
                json_path.write_bytes(document)
            except OSError as error:
                raise BenchError(f"--json cannot write {json_path}: {error.strerror}.") from None
    except (BenchError, StartupError) as error:
        stderr.print(plain(f"Error: {error}", "red"), soft_wrap=True)
        raise typer.Exit(1) from None
    raise typer.Exit(130 if report.interrupted else int(failed))


def _can_write(path: Path) -> bool:
    """Known before the run, without touching an earlier run's file."""
    if os.access(path, os.F_OK):
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.access(path.parent, os.W_OK) and path.parent.is_dir()
