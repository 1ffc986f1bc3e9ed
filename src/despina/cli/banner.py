"""What the server says to the person who started it."""

import json
import shlex
from typing import TYPE_CHECKING

from rich.console import Console

from despina.text.generator import TextGenerator

if TYPE_CHECKING:
    from despina.api.server import Addresses


def say(message: str, style: str | None = None) -> None:
    Console(stderr=True).out(message, style=style, highlight=False)


def print_banner(name: str, llm: TextGenerator, addresses: "Addresses", elapsed_s: float) -> None:
    info = llm.tokens.info
    print(
        f"""
Serving {name} ({info.architecture}, {info.dtype}) on {info.device}, ready in {elapsed_s:.1f} s.
Up to {info.max_seq_len:,} tokens a sequence and {info.max_batch_size:,} sequences at once, \
in a KV cache of {info.num_blocks * info.block_size:,} tokens.

  OpenAI       http://{addresses.http}/v1
  KServe HTTP  http://{addresses.http}/v2
  KServe gRPC  {addresses.grpc}
  Metrics      http://{addresses.metrics}/metrics

Try it:

  {_sample_request(name, llm, addresses.http)}

Ctrl-C stops the server.""",
        flush=True,
    )


def _sample_request(name: str, llm: TextGenerator, address: str) -> str:
    body: dict[str, object] = {"model": name}
    if llm.tokenizer.can_chat:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hello!"}]
    else:
        route, body["prompt"] = "completions", "Once upon a time"
    body["max_tokens"] = 64
    address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    url = shlex.quote(f"http://{address}/v1/{route}")
    return (
        f"curl {url} -H 'Content-Type: application/json' \\\n    -d {shlex.quote(json.dumps(body))}"
    )
