"""A sweep, as a table and a plot for the terminal."""

from string import ascii_lowercase

from rich import box
from rich.console import Console
from rich.table import Table

from despina.bench.display import plain
from despina.bench.sweep import Sweep

_WIDTH, _HEIGHT = 56, 12


def print_sweep(console: Console, sweep: Sweep) -> None:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, caption="Latencies: p99, in ms")
    for heading in ("Requests/s", "Tokens/s", "First token", "Per token", "Request", "Miss"):
        table.add_column(heading, justify="right")
    marks = {}
    for letter, point in zip(ascii_lowercase, sweep.points, strict=False):
        throughput, latency = point.report.output_tokens_per_s, point.report.latency_ms
        spreads = latency.first_token, latency.per_output_token, latency.request
        figures = [f"{each.p99:,.1f}" if each else "" for each in spreads]
        table.add_row(letter, f"{point.rate:g}", f"{throughput:,.0f}", *figures, point.miss or "")
        if latency.request:
            marks[letter] = throughput, latency.request.p99
    console.print(table)
    if marks:
        console.print(_scatter(marks), markup=False, highlight=False)
    for warning in dict.fromkeys(x for each in sweep.points for x in each.report.warnings):
        console.print(plain(f"Warning: {warning}", "yellow"), soft_wrap=True)
    verdict = "No rate that was tried met the limits."
    if sweep.highest_rate:
        verdict = f"The highest rate that met the limits: {sweep.highest_rate:g} requests/s."
    console.print(plain(verdict + " The sweep was cut short." * sweep.interrupted, "bold"))


def _scatter(marks: dict[str, tuple[float, float]]) -> str:
    right, top = (max(values) or 1 for values in zip(*marks.values(), strict=True))
    grid = [[" "] * (_WIDTH + 1) for _ in range(_HEIGHT + 1)]
    for letter, (x, y) in marks.items():
        grid[_HEIGHT - round(y / top * _HEIGHT)][round(x / right * _WIDTH)] = letter
    lines = ["", "Whole request, p99 ms"]
    for row, cells in enumerate(grid):
        label = f"{top * (1 - row / _HEIGHT):,.0f}" * (row % 4 == 0)
        lines.append(f"{label:>9} |{''.join(cells).rstrip()}")
    axis = f"0{'output tokens/s':^{_WIDTH - 8}}{right:>8,.0f}"
    return "\n".join([*lines, f"{'':9} +{'-' * (_WIDTH + 1)}", f"{'':11}{axis}", ""])
