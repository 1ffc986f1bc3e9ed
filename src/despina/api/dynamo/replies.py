"""Deltas, as the chunks that Dynamo's front end reads."""

import base64
from typing import Any

import msgspec

from despina.api.dynamo.requests import TICKET
from despina.api.openai.logprobs import finite, prompt_logprobs
from despina.cluster.routing.tickets import seal
from despina.protocol.generation import GenerateRequest, Logprob
from despina.text.completion import outcome
from despina.text.detokenizer import Vocabulary
from despina.text.generator import TextDelta


class Chunks:
    """Of one request."""

    def __init__(self, request: GenerateRequest, vocabulary: Vocabulary) -> None:
        self._request, self._vocabulary = request, vocabulary
        self._num_tokens = 0  # Of all samples.
        self._prompt_logprobs: list[Logprob] | None = None

    def of(self, delta: TextDelta) -> dict[str, Any]:
        chunk: dict[str, Any] = {"index": delta.sample, "token_ids": delta.token_ids}
        self._num_tokens += len(delta.token_ids)
        self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs
        if delta.logprobs:
            chunk["log_probs"] = [finite(each.value) for each in delta.logprobs]
            chunk["top_logprobs"] = [*map(self._alternatives, delta.logprobs)]
        return chunk | self._ending(delta) if delta.finish_reason else chunk

    def _alternatives(self, logprob: Logprob) -> list[dict[str, Any]]:
        return [
            {
                "rank": rank,
                "token_id": token_id,
                "token": self._vocabulary.label(token_id),
                "bytes": list(self._vocabulary.all_bytes[token_id]),
                "logprob": finite(value),
            }
            for rank, (token_id, value) in enumerate(logprob.top, 1)
        ]

    def _ending(self, delta: TextDelta) -> dict[str, Any]:
        request = self._request
        ending: dict[str, Any] = {
            "finish_reason": outcome(delta),
            "completion_usage": {
                "prompt_tokens": len(request.prompt),
                "completion_tokens": self._num_tokens,
                "total_tokens": len(request.prompt) + self._num_tokens,
                "prompt_tokens_details": {"cached_tokens": delta.cached_tokens},
            },
        }
        if delta.ticket:
            sealed = base64.b64encode(seal(delta.ticket, request)).decode()
            ending["disaggregated_params"] = {TICKET: sealed}
        if self._prompt_logprobs:
            most = request.sampling.prompt_logprobs or 0
            encoded = prompt_logprobs(self._vocabulary, request.prompt, self._prompt_logprobs, most)
            ending["engine_data"] = {
                "prompt_logprobs": [each and msgspec.json.decode(each) for each in encoded]
            }
        return ending
