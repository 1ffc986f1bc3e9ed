"""A row's inputs for beams, grammars, adapters, embeddings and drafts."""

import asyncio
from collections import OrderedDict
from typing import Any

from despina.errors import InvalidRequest, Unsupported
from despina.models.lora import reading
from despina.models.prompt_embeddings import read_embeddings
from despina.protocol.attachments import Adapter, Beams
from despina.protocol.generation import TokenGenerator
from despina.repository.llm.rows import Row, warn_once
from despina.system.spelling import quoted
from despina.text import grammars
from despina.text.tokenizer import Tokenizer

MAX_CACHED_ADAPTER_BYTES = 2**31

_GUIDES: dict[str, grammars.Kind] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf_grammar": "grammar",
}


class Features:
    """For all the models of one engine, so that they know the same adapters."""

    def __init__(self, engine: TokenGenerator, tokenizer: Tokenizer | None) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._adapters: OrderedDict[int, Adapter] = OrderedDict()  # By task, least recent first.

    async def read(self, row: Row) -> dict[str, Any]:
        """As fields of a `GenerateRequest`."""
        fields: dict[str, Any] = {"beams": _beams(row), "adapter": await self._adapter(row)}
        if kind := "".join(row.texts("guided_decoding_guide_type")):
            if not self._tokenizer:
                raise Unsupported("A grammar needs a tokenizer. Set tokenizer_dir in the config.")
            fields["grammar"] = await grammars.compiled(_constraint(kind, row))
            fields["tokenizer_spec"] = self._tokenizer.spec
        if (table := row.array("prompt_embedding_table")).size:
            table = table[: max(row.value("prompt_vocab_size", 0), 0) or None]
            fields["embeddings"] = await asyncio.to_thread(
                read_embeddings, table, self._engine.info
            )
        if row.has("draft_input_ids"):
            fields["draft"] = row.array("draft_input_ids").tolist()
        for name in ("draft_logits", "draft_acceptance_threshold"):
            if row.has(name):
                warn_once(f"{name} is ignored: a draft token is kept if it is the one sampled.")
        return fields

    async def _adapter(self, row: Row) -> Adapter | None:
        task, weights, known = row.value("lora_task_id"), row.array("lora_weights"), self._adapters
        if weights.size or row.array("lora_config").size:
            arguments = weights, row.array("lora_config"), self._engine.info
            adapter = await asyncio.to_thread(reading.from_tensors, *arguments)
        elif task is None:
            return None
        elif task in known:
            adapter = known[task]
        else:
            raise InvalidRequest(
                f"is {task}, which is not cached. Send lora_weights and lora_config with it.",
                param="lora_task_id",
            )
        if task is not None:
            known[task] = adapter
            known.move_to_end(task)
        while weights.size and sum(x.num_bytes for x in known.values()) > MAX_CACHED_ADAPTER_BYTES:
            known.popitem(last=False)
        return adapter


def _beams(row: Row) -> Beams | None:
    if (width := row.value("beam_width", 1)) == 1:
        return None
    if row.value("beam_search_diversity_rate"):
        raise Unsupported("beam_search_diversity_rate is not supported. Leave it out, or send 0.")
    if row.value("temperature", 1) not in (0, 1):
        warn_once("temperature is ignored in beam search.")
    penalty = row.value("len_penalty", row.value("length_penalty", 0.0))
    return Beams(width, penalty, bool(row.value("early_stopping", True)))


def _constraint(kind: str, row: Row) -> grammars.Constraint:
    param = "guided_decoding_guide"
    if kind == "json":
        return grammars.any_json_object(param)
    if kind not in _GUIDES:
        raise InvalidRequest(
            f"must be json, {', '.join(_GUIDES)}; not {quoted(kind)}.", param=f"{param}_type"
        )
    if not (guide := "".join(row.texts(param))):
        raise InvalidRequest(f"is required with the type {kind}.", param=param)
    return grammars.constraint(_GUIDES[kind], guide, param)
