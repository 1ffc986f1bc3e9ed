"""Reading the rows of a request's tensors as prompts and settings."""

import logging
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from despina.cluster.routing.tickets import WHOLE
from despina.errors import InvalidRequest, Unsupported
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.options import Option
from despina.protocol.tensors import Array
from despina.protocol.validation import check_listed_tokens
from despina.repository.llm.signatures import IGNORED, TOKEN_SAMPLING, UNSUPPORTED
from despina.repository.model import InferRequest
from despina.system.spelling import did_you_mean, quoted

logger = logging.getLogger(__name__)

MAX_SEQUENCES = 4096  # Rows times samples, in one request.

# For each kind of model, its tensors' names for the fields of a `GenerateRequest`.
_NAMES = {"num_samples": "num_return_sequences", "end_token_ids": "end_id"}
_NAMES |= {"grammar": "guided_decoding_guide_type", "adapter": "lora_weights"}
_NAMES |= {"logits": "return_generation_logits", "prompt_logits": "return_context_logits"}
TOKEN_NAMES = _NAMES | {
    "prompt": "input_ids",
    "draft": "draft_input_ids",
    "length_penalty": "len_penalty",
    **{each.name: each.token_tensor for each in TOKEN_SAMPLING.values() if each.token_tensor},
    "logit_bias": "embedding_bias",
    "stop_sequences": "stop_words_list",
    "bad_sequences": "bad_words_list",
}
TEXT_NAMES = _NAMES | {
    "prompt": "text_input",
    "logit_bias": "embedding_bias_weights",
    "stop": "stop_words",
    "bad_sequences": "bad_words",
}
# Parameters that belong to the protocol, or that stock clients send and no backend reads.
_EXPECTED_PARAMETERS = (
    "triton_",
    "binary_data_output",
    "request_type",
    "Streaming",
    "headers",
    "sequence_",
)
_WARNINGS_PER_REQUEST = 8
# The inputs that become lists, and how to count their entries.
_LISTS: dict[str, Callable[[Array], Any]] = {
    "embedding_bias": np.count_nonzero,
    **dict.fromkeys(["stop_words_list", "bad_words_list"], lambda pairs: pairs.size // 2),
    "draft_input_ids": np.size,
}


class Row:
    def __init__(self, inputs: Mapping[str, Array], index: int) -> None:
        self._inputs, self._index = inputs, index

    def has(self, name: str) -> bool:
        return name in self._inputs

    def value(self, name: str, default: Any = None) -> Any:
        tensor = self._inputs.get(name)
        return default if tensor is None else tensor.item(self._index)

    def array(self, name: str) -> Array:
        """Empty if the input is absent."""
        tensor = self._inputs.get(name)
        return np.zeros(0) if tensor is None else tensor[self._index]

    def texts(self, name: str) -> list[str]:
        try:
            return [each.decode() for each in self.array(name).tolist()]
        except UnicodeDecodeError:
            raise InvalidRequest("is not UTF-8 text.", param=name) from None

    def words(self, name: str) -> list[list[int]]:
        """From [(all words' ids, where each word ends), -1], padded with -1."""
        if not self.array(name).size:
            return []
        token_ids, ends = self.array(name).tolist()
        bounds = [0, *(end for end in ends if end >= 0)]
        if bounds != sorted(bounds) or bounds[-1] > len(token_ids):
            raise InvalidRequest(
                f"must have, in its second row, rising offsets up to {len(token_ids)}.", param=name
            )
        return [token_ids[start:end] for start, end in pairwise(bounds) if end > start]

    def request(
        self,
        prompt: list[int],
        options: Mapping[str, Option],
        eos_token_ids: list[int],
        features: Mapping[str, Any],
        **more: Any,
    ) -> GenerateRequest:
        """`options` are by input. `eos_token_ids` end the output unless the row has an end_id."""
        given = {each.name: self.value(name) for name, each in options.items() if self.has(name)}
        _apply_triton_defaults(given, has_draft="draft" in features)
        end_id = self.value("end_id")
        logits, prompt_logits = (
            bool(self.value(f"return_{part}_logits")) for part in ("generation", "context")
        )
        sampling = Sampling(
            **given,
            end_token_ids=eos_token_ids if end_id is None else [] if end_id == -1 else [end_id],
            logprobs=0 if self.value("return_log_probs") or logits or prompt_logits else None,
            prompt_logprobs=0 if prompt_logits else None,
            logits=logits,
            prompt_logits=prompt_logits,
            measure=bool(self.value("return_perf_metrics")),
            **more,
        )
        return GenerateRequest(prompt, sampling, self.num_sequences, **features)

    @property
    def num_sequences(self) -> int:
        return int(self.value("num_return_sequences", max(self.value("beam_width", 1), 1)))


def _apply_triton_defaults(given: dict[str, Any], *, has_draft: bool) -> None:
    """Decoding is greedy unless top-k or top-p is set, and a top-p of 0 is not set."""
    top_k, top_p = given.get("top_k", 0), given.get("top_p", 0)
    if given.get("temperature", 1) > 0 and (top_k == 1 or (top_k == 0 and top_p <= 0)):
        given["temperature"] = 0.0
    given["top_p"] = 1.0 if top_p <= 0 else top_p
    # A request with a draft continues an output, which may end at once.
    least = max(given.get("min_tokens", int(not has_draft)), 0)
    given["min_tokens"] = min(least, given.get("max_tokens") or least)


def rows_of(request: InferRequest, known: Mapping[str, str]) -> list[Row]:
    """Refuses a request that asks for a feature that despina lacks."""
    inputs = request.inputs
    for name in sorted(inputs.keys() - known.keys() - IGNORED.keys()):
        _, neutral = UNSUPPORTED.get(name, ("", None))
        if inputs[name].size and (neutral is None or not np.all(inputs[name] == neutral)):
            other = "" if neutral in (None, b"") else f", or send {str(neutral).lower()}"
            raise Unsupported(f"{name} is not supported. Leave it out{other}.")
    if (
        request.parameters.get("request_type", WHOLE) != WHOLE
        and "context_phase_params" not in known
    ):
        raise Unsupported(f"request_type must be {WHOLE} here. Use the model tensorrt_llm.")
    unread = [name for name in request.parameters if not name.startswith(_EXPECTED_PARAMETERS)]
    for name in unread[:_WARNINGS_PER_REQUEST]:
        warn_once(f"Request parameter {quoted(name)} is ignored.{did_you_mean(name, known)}")
    check_listed_tokens(
        {name: count(inputs[name]) for name, count in _LISTS.items() if name in inputs}
    )
    rows = [Row(inputs, index) for index in range(len(next(iter(inputs.values()))))]
    sequences = sum(row.num_sequences for row in rows)
    if len(rows) > 1 and sequences > MAX_SEQUENCES:
        raise InvalidRequest(
            f"adds up to {sequences} sequences; the limit is {MAX_SEQUENCES}. Split the batch.",
            param="num_return_sequences",
        )
    return rows


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
