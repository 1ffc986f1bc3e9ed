"""`despina bench`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

_STANDARD_OUTPUT = Path("-")


def bench(
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL",
            help="http://HOST:PORT for OpenAI completions, the same with /v1/chat/completions "
            "for chat, or grpc://HOST:PORT for KServe. https and grpcs use TLS.",
        ),
    ],
    model: Annotated[
        str | None, typer.Option(help="The model to load.", show_default="ask the server")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(help="Keep this many requests in flight.", show_default="8")
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(help="Or start this many requests a second, at random (Poisson) times."),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            help="Requests to send.",
            show_default="4 x concurrency or 10 x rate, and at least 32",
        ),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(help="Length of each random prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(help="Length of each reply.")] = 128,
    seed: Annotated[int, typer.Option(help="Seed of the arrival times and random prompts.")] = 0,
    timeout: Annotated[
        float, typer.Option(help="Seconds after which a request counts as failed.")
    ] = 600,
    sweeps: Annotated[
        bool, typer.Option("--sweep", help="Try rising rates, and name the highest that works.")
    ] = False,
    max_first_token_ms: Annotated[
        float | None, typer.Option(help="A limit for the sweep, on the 99th percentile.")
    ] = None,
    max_token_ms: Annotated[
        float | None, typer.Option(help="Likewise, for the time per output token.")
    ] = None,
    sweep_seconds: Annotated[
        float | None, typer.Option(help="Seconds of arrivals at each rate.", show_default="10")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="DESPINA_API_KEY", help="Sent as a bearer token.")
    ] = None,
    json_path: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Also write JSON; - is standard output."),
    ] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI or KServe gRPC server."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log what the report already says.

    import msgspec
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
            return await run(address, load, model=model, api_key=api_key, on_tick=on_tick)

    stderr = Console(stderr=True)
    try:
        address = parse_url(url)
        load = plan_load(
            concurrency=concurrency,
            rate=rate,
            requests=requests,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            timeout_s=timeout,
            seed=seed,
        )
        if json_path not in (None, _STANDARD_OUTPUT) and not _can_write(json_path):
            raise BenchError(f"--json cannot write {json_path}. Name a file in a writable folder.")
        console = stderr if json_path == _STANDARD_OUTPUT else Console()
        report: Report | Sweep
        if sweeps or (max_first_token_ms, max_token_ms, sweep_seconds) != (None,) * 3:
            if (concurrency, rate, requests) != (None,) * 3:
                raise BenchError("A sweep sets --concurrency, --rate and --requests by itself.")
            limits = Limits(
                max_first_token_ms, max_token_ms, 10 if sweep_seconds is None else sweep_seconds
            )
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
    except BenchError as error:
        stderr.print(plain(f"Error: {error}", "red"), soft_wrap=True)
        raise typer.Exit(1) from None
    raise typer.Exit(130 if report.interrupted else int(failed))


def _can_write(path: Path) -> bool:
    """Known before the run, without touching an earlier run's file."""
    if os.access(path, os.F_OK):
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.access(path.parent, os.W_OK) and path.parent.is_dir()
