"""The real server over an engine that says what a test tells it to."""

import socket
import threading
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress

from chats import END, byte_tokenizer

from despina.api.ports import Endpoint, Endpoints, claim_ports
from despina.api.server import serve
from despina.api.settings import ApiSettings
from despina.cluster.config.plan import replicated
from despina.cluster.portal import Portal
from despina.cluster.routing.client import EngineClient
from despina.cluster.routing.pool import WorkerPool
from despina.cluster.routing.worker import Worker
from despina.protocol import messages
from despina.protocol.generation import EngineInfo, EngineStats, Logprob
from despina.protocol.latency import Latencies
from despina.protocol.settings import EngineSettings
from despina.repository.builtin import checkpoint_repository
from despina.text.generator import TextGenerator

# It shows all that it is given, and its model writes calls as Hermes does.
TEMPLATE = """{{ tools | tojson }} {{ reasoning_effort }} {{ enable_thinking }}
{% for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}[end]
{% endfor %}{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"""
MAX_SEQ_LEN = 4096
INFO = EngineInfo(
    architecture="scripted",
    device="none",
    kernels="reference",
    dtype="none",
    vocab_size=300,
    block_size=16,
    max_lora_rank=32,
    **dict.fromkeys(["max_seq_len", "max_batch_size", "max_num_tokens", "num_blocks"], MAX_SEQ_LEN),
)


class ScriptedServer:
    """Each request gets the next of `replies`, a byte or a marker for each token."""

    def __init__(self):
        self.tokenizer, self.replies, self.requests = byte_tokenizer(TEMPLATE), deque(), []
        self.cached_tokens, self.reads = 0, threading.Event()
        self.reads.set()

    @property
    def prompt(self):
        """That of the latest request."""
        return self.tokenizer.decode(self.requests[-1].prompt, skip_special_tokens=False)

    def reply_to(self, request):
        return self.replies.popleft() if self.replies else "Hello."

    def run_engine(self, connection):
        reader = messages.MessageReader(messages.ToEngine)
        with connection, suppress(OSError):
            connection.sendall(messages.encode(messages.Ready(INFO)))
            while self.reads.wait() and (data := connection.recv(2**16)):
                for message in reader.feed(data):
                    if isinstance(message, messages.Submit):
                        self.requests.append(message.request)
                        for step in self._steps(message.first_id, message.request):
                            connection.sendall(messages.encode(step))

    def _steps(self, first_id, request):
        """A reply that is an exception fails the request, after one token."""
        reply, sampling = self.reply_to(request), request.sampling
        text = "a" if isinstance(reply, Exception) else reply + END
        token_ids = self.tokenizer._encode(text, False)[: sampling.max_tokens]
        ids, top = range(first_id, first_id + request.num_samples), [(9, -1.0), (10, -2.0)]
        for place, token_id in enumerate(token_ids, 1):
            step = messages.StepOutput(EngineStats(), [*ids], [token_id] * len(ids))
            if sampling.logprobs is not None:
                step.logprobs = {x: [Logprob(-0.5, top[: sampling.logprobs])] for x in ids}
            if place == 1:
                step.cached_tokens = {first_id: self.cached_tokens}
            if place == 1 and sampling.prompt_logprobs is not None:
                scores = [Logprob(-3.0, top[: sampling.prompt_logprobs])] * len(request.prompt)
                step.prompt_logprobs = {first_id: scores[1:]}
            if place == len(token_ids) and isinstance(reply, str):
                step.finished = dict.fromkeys(ids, "end" if token_id == 2 else "length")
            yield step
        if isinstance(reply, Exception):
            yield messages.StepOutput(EngineStats(), failed=dict.fromkeys(ids, str(reply)))

    @asynccontextmanager
    async def serving(self, settings):
        ours, theirs = socket.socketpair()
        threading.Thread(target=self.run_engine, args=(theirs,), daemon=True).start()
        self.client, latencies = EngineClient(messages.Address("", 0), 0), Latencies()
        await self.client.connect(ours)
        plan = replicated("scripted", EngineSettings())
        worker = Worker(plan.workers[0], lambda: nullcontext(self.client), latencies)
        async with AsyncExitStack() as stack:
            stack.callback(self.client.close)
            ports = stack.enter_context(claim_ports(Endpoints(Endpoint("127.0.0.1", 0))))
            await stack.enter_async_context(worker.running())
            llm = self.llm = TextGenerator(self.tokenizer, WorkerPool(plan, [worker], latencies))
            repository = checkpoint_repository(["scripted"], llm)
            await stack.enter_async_context(serve(repository, ports, settings))
            self.url = f"http://{ports.http.address}"
            yield self


@contextmanager
def scripted_server(kind=ScriptedServer, **settings):
    portal = Portal("The server has stopped.")
    try:
        yield portal.hold(kind().serving(ApiSettings(**settings)))
    finally:
        portal.close()
