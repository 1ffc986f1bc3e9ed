"""What a person sees: a progress bar during the run, and a table after it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from despina.bench.load import Record
from despina.bench.report import Report
from despina.bench.target import CountedBy, Route

_MAX_CAUSES = 5
_ROUTES: dict[Route, str] = {
    "completions": "OpenAI completions",
    "chat": "OpenAI chat",
    "grpc": "KServe gRPC",
}
_COUNTED_BY: dict[CountedBy, str] = {
    "usage": "from the server's usage",
    "ids": "from the ids returned",
    "forced_length": "by forcing each reply's length",
}


@contextmanager
def progress_bar(console: Console, num_requests: int) -> Iterator[Callable[[Record], None]]:
    """Yields a function that redraws the bar. A refresh thread would disturb the timings."""
    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[state]}"),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = progress.add_task("Warming up", total=num_requests, state="")

    def redraw(record: Record) -> None:
        failed = record.failures.total()
        progress.update(
            task,
            description="Requests",
            completed=len(record.successes) + failed,
            state=f"{record.in_flight} in flight" + (f", [red]{failed} failed" if failed else ""),
            refresh=True,
        )

    with progress:
        yield redraw


def print_report(console: Console, report: Report) -> None:
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    for label, value in _summary(report):
        summary.add_row(label, plain(value))
    console.print(summary)
    if report.succeeded:
        console.print(_latency_table(report))
    for failure in report.failures[:_MAX_CAUSES]:
        console.print(plain(f"{failure.count} failed: {failure.cause}", "red"), soft_wrap=True)
    if others := sum(failure.count for failure in report.failures[_MAX_CAUSES:]):
        console.print(plain(f"{others} failed in other ways, which --json lists.", "red"))
    for warning in report.warnings:
        console.print(plain(f"Warning: {warning}", "yellow"), soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Make a server's text safe to print: no markup, and no terminal escapes."""
    return Text("".join(char if char.isprintable() else " " for char in text), style)


def _summary(report: Report) -> Iterator[tuple[str, str]]:
    load = report.load
    route = _ROUTES[report.route] + ("" if report.streaming else ", not streaming")
    yield "Model", f"{report.model} at {report.url} ({route})"
    if load.rate is None:
        yield "Load", f"{load.concurrency} at a time"
    else:
        yield "Load", f"{load.rate:g} arrivals/s, at most {report.peak_in_flight} in flight"
    outcome = f"{report.succeeded:,} succeeded, {report.failed:,} failed"
    outcome += f" in {report.duration_s:.2f} s"
    if report.interrupted:
        outcome += f"; interrupted with {report.unfinished:,} in flight, which do not count"
    yield "Requests", outcome
    if not report.succeeded:
        return
    lengths = f"{report.output_tokens / report.succeeded:,.1f} out"
    if report.prompt_tokens is not None:
        lengths = f"{report.prompt_tokens / report.succeeded:,.1f} in and {lengths}"
    yield "Tokens", f"{lengths} per request, counted {_COUNTED_BY[report.counted_by]}"
    if report.tokens_per_chunk is not None:
        yield "Chunks", f"{report.tokens_per_chunk:,.2f} tokens each"
    yield (
        "Throughput",
        f"{report.output_tokens_per_s:,.1f} output tokens/s, "
        f"{report.requests_per_s:,.2f} requests/s",
    )


def _latency_table(report: Report) -> Table:
    table = Table("Latency (ms)", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("mean", "p50", "p90", "p99", "max"):
        table.add_column(heading, justify="right")
    for label, spread in (
        ("First token", report.latency_ms.first_token),
        ("Between chunks", report.latency_ms.between_chunks),
        ("Per output token", report.latency_ms.per_output_token),
        ("Whole request", report.latency_ms.request),
    ):
        if spread is not None:
            table.add_row(label, *(f"{ms:,.2f}" for ms in msgspec.structs.astuple(spread)))
    return table
