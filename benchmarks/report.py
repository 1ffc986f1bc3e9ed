#!/usr/bin/env python3
"""From races.jsonl to the GPU tables and the plot of docs/performance.md. It needs matplotlib."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
from race import WORKLOADS
from shapes import SHAPES

HERE = Path(__file__).parent
CARD = "H200"
BANDWIDTH = 4.59e12  # In bytes a second.
# By title: the shapes, --quantization, the bytes of a weight, and the GPU's FLOP/s.
MODELS = {
    "Qwen2.5 0.5B": ("qwen2.5-0.5b", None, 2, 800e12),
    "Llama 3.1 8B": ("llama-3.1-8b", None, 2, 800e12),
    "Llama 3.1 8B, fp8": ("llama-3.1-8b", "fp8", 1, 1480e12),
    "Qwen2.5 14B": ("qwen2.5-14b", None, 2, 800e12),
    "Llama 2 13B, int4": ("llama-2-13b-int4", None, 4.25 / 8, 800e12),
}
THROUGHPUTS = "team", "chat", "flood", "documents"
# By each column's heading: the workload and its figure, and the number's format.
TABLES = [
    {
        "Time per output token (ms)": (("single", "token_ms"), ".2f"),
        "Time to first token (ms)": (("single", "first_ms"), ".0f"),
    },
    {
        f"`{name}`, {WORKLOADS[name][0].count} users (tokens/s)": ((name, "out_tok_s"), ",.0f")
        for name in THROUGHPUTS
    },
    {
        "Streams' p99 inter-token latency (ms)": (("mixed", "gap_p99_ms"), ".1f"),
        "Long prompts' time to first token (ms)": (("mixed", "first_ms"), ".0f"),
        "Throughput (tokens/s)": (("mixed", "out_tok_s"), ",.0f"),
    },
]
COLOURS = {"vLLM": "#9aa3b2", "despina": "#2160c4"}


def roofline(shapes, weight_bytes, operations):
    """The longer of the time to read the weights and the KV, and the time for the arithmetic."""
    _, layers, hidden, inner, heads, kv_heads, vocabulary, *_ = SHAPES[shapes]
    kv_width, head = hidden // heads * kv_heads, hidden * vocabulary
    weights = layers * hidden * (2 * hidden + 2 * kv_width + 3 * inner)
    step_bytes = weights * weight_bytes + 2 * head
    found = {("single", "token_ms"): 1000 * step_bytes / BANDWIDTH}
    for name in THROUGHPUTS:
        (users,) = WORKLOADS[name]
        length, kv_read = users.prompt + users.output, users.prompt + users.output / 2
        read = users.output * (step_bytes + users.count * kv_read * layers * 4 * kv_width)
        work = 2 * (weights * length + head * users.output + layers * hidden * length**2)
        seconds = max(read / BANDWIDTH, users.count * work / operations)
        found[name, "out_tok_s"] = users.count * users.output / seconds
    return found


def best_figures(races, server, shapes, quantization):
    """vLLM's speed varies with the machine, so it gets the best of its races in each figure."""
    full = [
        each
        for each in races
        if CARD in each["card"]
        and each.keys() >= WORKLOADS.keys()
        and f"-m {server.lower()}" in each["command"]
        and f"/{shapes} " in each["command"]
        and re.findall(r"--quantization (\w+)", each["command"])
        == [quantization] * bool(quantization)
    ]
    counted = full if server == "vLLM" else full[-1:]
    return {
        (name, key): (min if key.endswith("_ms") else max)(each[name][key] for each in counted)
        for name in WORKLOADS
        for key in ("token_ms", "first_ms", "gap_p99_ms", "out_tok_s")
    }


def print_table(results, columns):
    print("| Model | Server |", " | ".join(columns), "|\n" + "|-" * (2 + len(columns)) + "|")
    for title, servers in results.items():
        for server, figures in servers.items():
            cells = [
                format(figures[key], spec) if key in figures else ""
                for key, spec in columns.values()
            ]
            if any(cells):
                print(f"| {title * (server == 'despina')} | {server} | {' | '.join(cells)} |")
    print()


def plot(results):
    figure, plots = plt.subplots(1, len(MODELS), figsize=(13, 3.1), sharex=True, sharey=True)
    for (title, servers), axes in zip(results.items(), plots, strict=True):
        bounds = servers["Roofline"]
        for offset, server in (-0.19, "despina"), (0.19, "vLLM"):
            shares = [
                100 * (servers[server][key] / bound) ** (-1 if key[1] == "token_ms" else 1)
                for key, bound in bounds.items()
            ]
            places = [each + offset for each in range(len(bounds))]
            bars = axes.barh(places, shares, 0.38, color=COLOURS[server], label=server)
            axes.bar_label(bars, fmt=" %.0f", size=8)
        axes.axvline(100, color="black", linestyle="--", linewidth=1, label="roofline")
        names = [name for name, _ in bounds]
        axes.set(yticks=range(len(names)), yticklabels=names, xlim=(0, 104), ylim=(4.6, -0.6))
        axes.set_title(title, size=10)
        axes.spines[["top", "right"]].set_visible(False)
    plots[2].set_xlabel(f"Speed, as a percentage of an {CARD}'s roofline")
    plots[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(
        HERE.parent / "docs/speed.png", dpi=110, bbox_inches="tight", metadata={"Software": None}
    )


def main():
    races = list(map(json.loads, (HERE / "races.jsonl").read_text().splitlines()))
    results = {
        title: {
            **{name: best_figures(races, name, shapes, kind) for name in ("despina", "vLLM")},
            "Roofline": roofline(shapes, *rates),
        }
        for title, (shapes, kind, *rates) in MODELS.items()
    }
    for columns in TABLES:
        print_table(results, columns)
    plot(results)


if __name__ == "__main__":
    main()
