"""What the server says to the person who started it."""

import json
import logging
import shlex
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from rich.console import Console

from despina.system.logs import current_logging

if TYPE_CHECKING:
    from despina.api.ports import Ports
    from despina.api.settings import ApiSettings
    from despina.cluster.config.plan import WorkerPlan
    from despina.repository.registry import Repository
    from despina.text.generator import TextGenerator


class Banner(NamedTuple):
    heading: str
    route: str  # Of a request to try.
    body: dict[str, object] | None  # Or else it uploads a file.


def say(message: str, style: str | None = None) -> None:
    if current_logging().as_json:
        level = {"red": logging.ERROR, "yellow": logging.WARNING}.get(style or "", logging.INFO)
        logging.getLogger(__name__).log(level, "%s", message)
    else:
        Console(stderr=True).out(message, style=style, highlight=False)


def fail(message: str, status: int = 1) -> NoReturn:
    say(f"Error: {message}", "red")
    raise SystemExit(status)


def of_checkpoint(
    name: str, llm: "TextGenerator", workers: list["WorkerPlan"], elapsed_s: float
) -> Banner:
    info = llm.tokens.info
    for warning in info.warnings:
        say(f"Warning: {warning}", "yellow")
    precision = info.quantization or info.dtype
    heading = (
        f"Serving {name} ({info.architecture}, {precision}) on {info.device}, ready in "
        f"{elapsed_s:.1f} s.\nUp to {info.max_seq_len:,} tokens a sequence and "
        f"{info.max_batch_size:,} sequences at once"
    )
    heading += (
        "." if info.is_bidirectional else f", in a KV cache of {info.kv_cache_tokens:,} tokens."
    )
    if len(workers) > 1 or workers[0].url:
        heading += "\n"
        for each in workers:
            ranks, url = each.settings.num_ranks, f", also at {each.url}" * bool(each.url)
            heading += f"\n  {each.name:13} {ranks} rank{'s' * (ranks > 1)}{url}"
    return Banner(heading, *_openai_request(name, llm))


def of_repository(repository: "Repository", elapsed_s: float) -> Banner:
    rows = []
    for each in repository.index():
        detail = each.reason.partition("\n")[0] or "not loaded"
        if each.state == "READY":
            model = repository.find(each.name, each.version).model
            notes = [model.config.backend or model.config.platform]
            notes += ["decoupled"] * model.needs_stream
            if model.engine:
                info = model.engine.info
                size = (
                    "an encoder" if info.is_bidirectional else f"{info.kv_cache_tokens:,} KV tokens"
                )
                notes.append(f"{size} on {info.device}")
            detail = ", ".join(notes)
        rows.append((each.name, each.version, detail))
    width = max((len(name) for name, _, _ in rows), default=0)
    table = [f"  {name:{width}}  {version:2} {detail}" for name, version, detail in rows]
    heading = "\n".join([f"Serving the repository, ready in {elapsed_s:.1f} s.\n", *table])
    if repository.llms:
        return Banner(heading, *_openai_request(*next(iter(repository.llms.items()))))
    return Banner(heading, "v2/repository/index", {})


def _openai_request(name: str, llm: "TextGenerator") -> tuple[str, dict[str, object] | None]:
    if (pooling := llm.tokens.info.pooling) and pooling.scoring:
        return "rerank", {"model": name, "query": "A pet", "documents": ["A car", "A cat"]}
    if llm.speech:
        return "v1/audio/transcriptions", None
    if pooling:
        return "v1/embeddings", {"model": name, "input": "Hello!"}
    if llm.tokenizer.chat_template:
        messages = [{"role": "user", "content": "Hello!"}]
        return "v1/chat/completions", {"model": name, "messages": messages, "max_tokens": 64}
    return "v1/completions", {"model": name, "prompt": "Once upon a time", "max_tokens": 64}


def show(banner: Banner, ports: "Ports", api_settings: "ApiSettings") -> None:
    lines, scheme = ["", banner.heading, ""], "https" if api_settings.http_tls else "http"
    for label, port, form in (
        ("Status page", ports.http, f"{scheme}://{{}}/"),
        ("OpenAI", ports.http, f"{scheme}://{{}}/v1"),
        ("KServe HTTP", ports.http, f"{scheme}://{{}}/v2"),
        ("KServe gRPC", ports.grpc, "{} (TLS)" if api_settings.grpc_tls else "{}"),
        ("Metrics", ports.metrics, f"{scheme}://{{}}/metrics"),
    ):
        if port:
            moved = f"  (a worker's url has port {port.moved_from})" * bool(port.moved_from)
            lines.append(f"  {label:13}{form.format(port.address)}{moved}")
    if current_logging().as_json:
        return say("\n".join(lines).strip())
    if ports.http:
        address = ports.http.address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        url = shlex.quote(f"{scheme}://{address}/{banner.route}")
        header = " -H 'Content-Type: application/json'" * (banner.body is not None)
        lines += ["", "Try it:", "", f"  curl {url}{header} \\"]
        lines += ['    -H "Authorization: Bearer $DESPINA_API_KEY" \\'] * bool(api_settings.api_key)
        data = f"-d {shlex.quote(json.dumps(banner.body))}" if header else "-F file=@speech.wav"
        lines.append(f"    {data}")
    print(
        *lines[: None if any(ports) else -1], "", "Ctrl-C stops the server.", sep="\n", flush=True
    )
