"""What the server says to the person who started it."""

import json
import shlex
from typing import TYPE_CHECKING, NoReturn

from rich.console import Console

if TYPE_CHECKING:
    from despina.api.ports import Ports
    from despina.cluster.plan import WorkerPlan
    from despina.repository.registry import Repository
    from despina.text.generator import TextGenerator


def say(message: str, style: str | None = None) -> None:
    Console(stderr=True).out(message, style=style, highlight=False)


def fail(message: str) -> NoReturn:
    say(f"Error: {message}", "red")
    raise SystemExit(1)


def of_checkpoint(
    name: str, llm: "TextGenerator", workers: list["WorkerPlan"], ports: "Ports", elapsed_s: float
) -> None:
    info = llm.tokens.info
    for warning in info.warnings:
        say(f"Warning: {warning}", "yellow")
    precision = info.quantization or info.dtype
    heading = (
        f"Serving {name} ({info.architecture}, {precision}) on {info.device}, ready in "
        f"{elapsed_s:.1f} s.\nUp to {info.max_seq_len:,} tokens a sequence and "
        f"{info.max_batch_size:,} sequences at once, in a KV cache of "
        f"{info.num_blocks * info.block_size:,} tokens."
    )
    if len(workers) > 1 or workers[0].url:
        heading += "\n"
        for each in workers:
            ranks, url = each.settings.tp_size, f", also at http://{each.url}" * bool(each.url)
            heading += f"\n  {each.name:13} {ranks} rank{'s' * (ranks > 1)}{url}"
    _print(heading, ports, *_openai_request(name, llm))


def of_repository(repository: "Repository", ports: "Ports", elapsed_s: float) -> None:
    rows = []
    for each in repository.index():
        detail = each.reason.partition("\n")[0] or "not loaded"
        if each.state == "READY":
            model = repository.find(each.name, each.version).model
            notes = [model.config.backend or model.config.platform]
            notes += ["decoupled"] * model.needs_stream
            if model.engine:
                info = model.engine.info
                notes.append(f"{info.num_blocks * info.block_size:,} KV tokens on {info.device}")
            detail = ", ".join(notes)
        rows.append((each.name, each.version, detail))
    width = max((len(name) for name, _, _ in rows), default=0)
    table = [f"  {name:{width}}  {version:2} {detail}" for name, version, detail in rows]
    heading = "\n".join([f"Serving the repository, ready in {elapsed_s:.1f} s.\n", *table])
    if repository.llms:
        _print(heading, ports, *_openai_request(*next(iter(repository.llms.items()))))
    else:
        _print(heading, ports, "v2/repository/index", {})


def _openai_request(name: str, llm: "TextGenerator") -> tuple[str, dict[str, object]]:
    if llm.tokenizer.chat_template:
        messages = [{"role": "user", "content": "Hello!"}]
        return "v1/chat/completions", {"model": name, "messages": messages, "max_tokens": 64}
    return "v1/completions", {"model": name, "prompt": "Once upon a time", "max_tokens": 64}


def _print(heading: str, ports: "Ports", route: str, body: dict[str, object]) -> None:
    lines = ["", heading, ""]
    for label, port, form in (
        ("OpenAI", ports.http, "http://{}/v1"),
        ("KServe HTTP", ports.http, "http://{}/v2"),
        ("KServe gRPC", ports.grpc, "{}"),
        ("Metrics", ports.metrics, "http://{}/metrics"),
    ):
        if port:
            moved = f"  (a worker's url has port {port.moved_from})" * bool(port.moved_from)
            lines.append(f"  {label:13}{form.format(port.address)}{moved}")
    if ports.http:
        address = ports.http.address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        url, data = shlex.quote(f"http://{address}/{route}"), shlex.quote(json.dumps(body))
        lines += ["", "Try it:", "", f"  curl {url} -H 'Content-Type: application/json' \\"]
        lines.append(f"    -d {data}")
    print(
        *lines[: None if any(ports) else -1], "", "Ctrl-C stops the server.", sep="\n", flush=True
    )
