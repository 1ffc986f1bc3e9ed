#!/usr/bin/env python3
"""From the first table of docs/performance.md to its plot and the README's table.

It needs matplotlib.
"""

import math
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = "1 user", "16 users", "64 users", "256 users", "Long prompts"


def read_table() -> list[list[str]]:
    """Its rows are despina's and vLLM's by turns."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.M)[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def speeds(row: list[str]) -> list[float]:
    """In each workload. NaN where a figure is missing."""
    token_ms, _, *throughputs = (float(cell.replace(",", "") or "nan") for cell in row[2:])
    return [1 / token_ms, *throughputs]


def plot(ratios: dict[str, list[float]]) -> None:
    figure, plots = plt.subplots(1, len(COLUMNS), figsize=(12, 3.2), sharex=True, sharey=True)
    for title, axes, values in zip(COLUMNS, plots, zip(*ratios.values(), strict=True), strict=True):
        axes.bar_label(axes.barh([*ratios], values, 0.7, color="#2160c4"), fmt=" %.2f", size=8)
        axes.axvline(1, color="#9aa3b2", linewidth=1.2)
        axes.set_title(title, size=10)
        axes.spines[["top", "right"]].set_visible(False)
    plots[0].invert_yaxis()
    plots[2].set_xlabel("despina's speed as a multiple of vLLM's, on an H200")
    figure.savefig(DOCS / "speed.png", dpi=110, bbox_inches="tight", metadata={"Software": None})


def main() -> None:
    rows, ratios = read_table(), {}
    print("| Model |", " | ".join(COLUMNS), "| 1 user's ms per token (the bandwidth's limit) |")
    print("|-" * (2 + len(COLUMNS)) + "|")
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        model, _, token_ms, limit_ms, *_ = ours
        ratios[model] = [a / b for a, b in zip(speeds(ours), speeds(theirs), strict=True)]
        cells = ("|" if math.isnan(x) else f"{x:.2f} |" for x in ratios[model])
        print(f"| {model} |", *cells, f"{token_ms} ({limit_ms}) |")
    plot(ratios)


if __name__ == "__main__":
    main()
