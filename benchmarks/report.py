#!/usr/bin/env python3
"""From races.jsonl to the table and the plot of docs/performance.md. It needs matplotlib."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
from race import WORKLOADS
from shapes import SHAPES

HERE = Path(__file__).parent
CARD = "H200"
BANDWIDTH = 4.59e12  # The card's, in bytes a second.
# By title: the shapes, --quantization, the bytes of a weight, and the card's operations a second.
MODELS = {
    "Qwen2.5 0.5B": ("qwen2.5-0.5b", None, 2, 800e12),
    "Llama 3.1 8B": ("llama-3.1-8b", None, 2, 800e12),
    "Llama 3.1 8B, fp8": ("llama-3.1-8b", "fp8", 1, 1480e12),
    "Qwen2.5 14B": ("qwen2.5-14b", None, 2, 800e12),
    "Llama 2 13B, int4": ("llama-2-13b-int4", None, 4.25 / 8, 800e12),
}
THROUGHPUTS = "team", "chat", "flood", "documents"
COLOURS = {"vLLM": "#9aa3b2", "despina": "#2160c4"}


def limits(shapes, weight_bytes, operations):
    """The longer of the time to read the weights and the KV, and the time for the arithmetic."""
    _, layers, hidden, inner, heads, kv_heads, vocabulary, *_ = SHAPES[shapes]
    kv_width, head = hidden // heads * kv_heads, hidden * vocabulary
    weights = layers * hidden * (2 * hidden + 2 * kv_width + 3 * inner)
    step_bytes = weights * weight_bytes + 2 * head
    found = {"single": 1000 * step_bytes / BANDWIDTH}
    for name in THROUGHPUTS:
        (users,) = WORKLOADS[name]
        length, kv_read = users.prompt + users.output, users.prompt + users.output / 2
        read = users.output * (step_bytes + users.count * kv_read * layers * 4 * kv_width)
        work = 2 * (weights * length + head * users.output + layers * hidden * length**2)
        seconds = max(read / BANDWIDTH, users.count * work / operations)
        found[name] = users.count * users.output / seconds
    return found


def raced(races, server, shapes, quantization):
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

    def best(workload, key):
        return (min if key.endswith("_ms") else max)(each[workload][key] for each in counted)

    figures = {name: best(name, "out_tok_s") for name in THROUGHPUTS}
    mixed = "{:.1f}; {:.0f}; {:,.0f}".format(
        *(best("mixed", key) for key in ("gap_p99_ms", "first_ms", "out_tok_s"))
    )
    return {"single": best("single", "token_ms"), **figures}, best("single", "first_ms"), mixed


def main():
    races = list(map(json.loads, (HERE / "races.jsonl").read_text().splitlines()))
    print("| | | single | team | chat | flood | documents | first | mixed |\n" + "|-" * 9 + "|")
    figure, axes = plt.subplots(1, len(MODELS), figsize=(13, 3.1), sharex=True, sharey=True)
    for (title, model), plot in zip(MODELS.items(), axes, strict=True):
        rows = {name: raced(races, name, *model[:2]) for name in ("despina", "vLLM")}
        best = limits(model[0], *model[2:])
        for name, (figures, first, mixed) in (*rows.items(), ("limit", (best, 0, ""))):
            cells = [f"{figures['single']:.2f}", *(f"{figures[x]:,.0f}" for x in THROUGHPUTS)]
            cells += [f"{first:.0f}" if first else "", mixed]
            print(f"| {title * (name == 'despina')} | {name} | {' | '.join(cells)} |")
        for offset, name in (-0.19, "despina"), (0.19, "vLLM"):
            shares = [
                100 * (x / best[key]) ** (-1 if key == "single" else 1)
                for key, x in rows[name][0].items()
            ]
            places = [each + offset for each in range(len(best))]
            plot.bar_label(
                plot.barh(places, shares, 0.38, color=COLOURS[name], label=name),
                fmt=" %.0f",
                size=8,
            )
        plot.axvline(100, color="black", linestyle="--", linewidth=1, label="limit")
        plot.set(yticks=range(len(best)), yticklabels=list(best), xlim=(0, 104), ylim=(4.6, -0.6))
        plot.set_title(title, size=10)
        plot.spines[["top", "right"]].set_visible(False)
    axes[2].set_xlabel(f"Speed, as a percentage of an {CARD}'s limit")
    axes[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(
        HERE.parent / "docs/speed.png", dpi=110, bbox_inches="tight", metadata={"Software": None}
    )


if __name__ == "__main__":
    main()
