"""The tensors of a response."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from despina.protocol.generation import Measures
from despina.protocol.tensors import Array, from_floats
from despina.repository.llm.answers import Answer, Beam, Render
from despina.repository.llm.rows import Row

_OPTIONAL = [
    "log_probs",
    "generation_logits",
    "perf_metrics",
    "num_input_tokens",
    "num_output_tokens",
]


def token_tensors(answers: Sequence[Answer]) -> dict[str, Array]:
    if len(answers) == 1 and len(beams := answers[0].beams) == 1:  # For each token of a stream.
        output_ids = np.array([[beams[0].unsent]], np.int32)
        return {
            "output_ids": output_ids,
            "sequence_length": np.array([[output_ids.size]], np.int32),
        }
    return {
        "output_ids": _padded(answers, lambda beam: beam.unsent, np.int32),
        "sequence_length": _by_beam(answers, lambda beam: len(beam.unsent), np.int32),
    }


def text_tensors(answers: Sequence[Answer]) -> dict[str, Array]:
    texts = ["".join(beam.unsent).encode() for each in answers for beam in each.beams]
    return {"text_output": np.array(texts, object)}


def renderer(
    main: Render, rows: Sequence[Row], vocab_size: int, datatypes: Mapping[str, str]
) -> Render:
    """`main`, and what any of the rows asks for. `datatypes` are the config's, by output."""
    asked = {name for name in _OPTIONAL if any(row.value(f"return_{name}") for row in rows)}

    def logits(name: str, lists: list[list[bytes]]) -> Array:
        table = np.zeros((len(lists), max(map(len, lists)), vocab_size), np.float32)
        for row, positions in zip(table, lists, strict=True):
            for place, position in zip(row, positions, strict=False):
                place[:] = np.frombuffer(position, np.float32)[:vocab_size]
        return from_floats(table, datatypes.get(name, "FP32"))

    def render(answers: Sequence[Answer]) -> dict[str, Array]:
        outputs = main(answers)
        if asked:
            outputs |= _counts(answers, asked)
        if "generation_logits" in asked:
            width = max(len(each.beams) for each in answers)
            lists = [beam.unsent_logits for each in answers for beam in _widened(each, width)]
            table = logits("generation_logits", lists)
            outputs["generation_logits"] = table.reshape(len(answers), width, *table.shape[1:])
        if any(contexts := [each.unsent_context_logits for each in answers]):
            outputs["context_logits"] = logits("context_logits", contexts)
        if longest := max([len(each.ticket) for each in answers]):
            sealed = [list(each.ticket.ljust(longest, b"\0")) for each in answers]
            outputs["context_phase_params"] = np.array(sealed, np.uint8)
        for name in answers[0].labels:
            outputs[name] = np.array([[each.labels[name]] for each in answers], np.int32)
        return outputs

    return render


def _counts(answers: Sequence[Answer], asked: set[str]) -> dict[str, Array]:
    outputs = {}
    if "log_probs" in asked:
        outputs["cum_log_probs"] = _by_beam(answers, lambda beam: sum(beam.logprobs), np.float32)
        outputs["output_log_probs"] = _padded(answers, lambda beam: beam.logprobs, np.float32)
    if "num_input_tokens" in asked:
        outputs["num_input_tokens"] = np.array([[len(x.request.prompt)] for x in answers], np.int32)
    if "num_output_tokens" in asked:
        totals = [[sum(beam.num_tokens for beam in each.beams)] for each in answers]
        outputs["num_output_tokens"] = np.array(totals, np.int32)
    if "perf_metrics" in asked:
        measured = [msgspec.structs.asdict(each.measures or Measures(0)) for each in answers]
        for name in Measures.__struct_fields__:
            dtype = np.int64 if name.endswith("_ns") else np.int32
            outputs[name] = np.array([[each[name]] for each in measured], dtype)
        total, reused = (outputs[f"kv_cache_{x}_blocks"] for x in ("alloc_total", "reused"))
        outputs["kv_cache_alloc_new_blocks"] = total - reused
        rate = outputs["total_accepted_draft_tokens"] / outputs["total_draft_tokens"].clip(1)
        outputs["acceptance_rate"] = rate.astype(np.float32)
    return outputs


def _widened(answer: Answer, width: int) -> list[Beam]:
    return answer.beams + [Beam([])] * (width - len(answer.beams))


def _by_beam(answers: Sequence[Answer], read: Callable[[Beam], Any], dtype: type) -> Array:
    width = max(len(each.beams) for each in answers)
    return np.array([[read(beam) for beam in _widened(each, width)] for each in answers], dtype)


def _padded(answers: Sequence[Answer], read: Callable[[Beam], list[Any]], dtype: type) -> Array:
    """[answer, beam, longest], padded with -1."""
    longest = max(len(read(beam)) for each in answers for beam in each.beams)
    return _by_beam(answers, lambda beam: read(beam) + [-1] * (longest - len(read(beam))), dtype)
