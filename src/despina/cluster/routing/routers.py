"""Choosing a worker for a request."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from despina.cluster.config.plan import RouterKind
from despina.cluster.routing.worker import Worker
from despina.protocol.generation import GenerateRequest

_CHUNK = 32  # Prompts are remembered in chunks of this many tokens.
_LOAD_TO_OUTWEIGH_A_MATCH = 16  # A full prefix match is worth this many open sequences.


class Router:
    """Round robin. Subclasses add a cost, and use round robin to break ties."""

    def __init__(self) -> None:
        self._turns: dict[Worker, int] = {}
        self._turn = 0

    def choose(self, workers: Sequence[Worker], request: GenerateRequest) -> Worker:
        return min(workers, key=lambda w: (self._cost(w, request), self._turns.get(w, 0)))

    def record(self, worker: Worker, request: GenerateRequest) -> None:
        """Record that the prompt was sent to the worker."""
        self._turns[worker] = self._turn = self._turn + 1

    def cached_tokens(self, worker: Worker, request: GenerateRequest) -> int:
        return 0

    def _cost(self, worker: Worker, request: GenerateRequest) -> float:
        return 0


class LeastRequests(Router):
    def _cost(self, worker: Worker, request: GenerateRequest) -> float:
        return worker.client.open_sequences


class LeastTokens(Router):
    def _cost(self, worker: Worker, request: GenerateRequest) -> float:
        return worker.client.open_prompt_tokens


class PrefixAware(Router):
    """KV-cache-aware routing. Assumes that a worker caches its latest prompts, as many as fit."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Worker, tuple[int, OrderedDict[int, None]]] = {}  # With its restarts.
        self._latest: tuple[GenerateRequest | None, list[int]] = None, []

    def record(self, worker: Worker, request: GenerateRequest) -> None:
        super().record(worker, request)
        seen, info = self._memory(worker), worker.client.info
        for key in reversed(self._keys(request)):  # A chunk is of no use without those before it.
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) * _CHUNK > info.kv_cache_tokens:
            seen.popitem(last=False)

    def cached_tokens(self, worker: Worker, request: GenerateRequest) -> int:
        return _CHUNK * len([*takewhile(self._memory(worker).__contains__, self._keys(request))])

    def _cost(self, worker: Worker, request: GenerateRequest) -> float:
        load = worker.client.open_sequences / _LOAD_TO_OUTWEIGH_A_MATCH
        return load - self.cached_tokens(worker, request) / len(request.prompt)

    def _memory(self, worker: Worker) -> OrderedDict[int, None]:
        if worker not in self._seen or self._seen[worker][0] != worker.restarts:
            self._seen[worker] = worker.restarts, OrderedDict()
        return self._seen[worker][1]

    def _keys(self, request: GenerateRequest) -> list[int]:
        if request is not self._latest[0]:
            self._latest = request, list(_chained_keys(request))
        return self._latest[1]


def _chained_keys(request: GenerateRequest) -> Iterator[int]:
    key, prompt = hash(request.cache_key), request.prompt
    for end in range(_CHUNK, len(prompt) + 1, _CHUNK):
        yield (key := hash((key, *prompt[end - _CHUNK : end])))


ROUTERS: dict[RouterKind, type[Router]] = {
    "round_robin": Router,
    "least_requests": LeastRequests,
    "least_tokens": LeastTokens,
    "prefix": PrefixAware,
}
