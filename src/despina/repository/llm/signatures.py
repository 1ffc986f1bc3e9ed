"""The tensors of the LLM backends. Each is "DATATYPE dims...", and its dims default to [1]."""

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.protocol.generation import Measures, Sampling
from despina.protocol.options import Option, public_options
from despina.repository.config import CONFIG_TYPES

MAX_ROWS = 1024

_DATATYPES = {bool: "BOOL", int: "INT32", float: "FP32"}
_SCALARS = [each for each in public_options(Sampling) if each.kind in _DATATYPES]

# By input, the sampling option that it gives. Of two for one option, the later wins.
TEXT_SAMPLING = {name: each for each in _SCALARS for name in each.names(each.tensor)}
TOKEN_SAMPLING = {each.token_tensor or name: each for name, each in TEXT_SAMPLING.items()}


def _forms(sampling: dict[str, Option]) -> dict[str, str]:
    return {name: each.datatype or _DATATYPES[each.kind] for name, each in sampling.items()}


_COMMON = {
    **dict.fromkeys(["end_id", "pad_id"], "INT32"),
    **dict.fromkeys(["exclude_input_in_output", "return_log_probs"], "BOOL"),
    "num_return_sequences": "INT32",
    "beam_width": "INT32",
    **dict.fromkeys(["len_penalty", "length_penalty", "beam_search_diversity_rate"], "FP32"),
    "early_stopping": "BOOL",
    **{
        f"return_{what}": "BOOL" for what in ("context_logits", "generation_logits", "perf_metrics")
    },
    **{f"return_num_{what}_tokens": "BOOL" for what in ("input", "output")},
    "lora_task_id": "UINT64",
    "lora_weights": "FP16 -1 -1",
    "lora_config": "INT32 -1 3",
    **dict.fromkeys(["guided_decoding_guide_type", "guided_decoding_guide"], "BYTES"),
}
TOKEN_INPUTS = {
    "input_ids": "INT32 -1",
    **_forms(TOKEN_SAMPLING),
    "input_lengths": "INT32",
    "streaming": "BOOL",
    "stop": "BOOL",
    "stop_words_list": "INT32 2 -1",
    "bad_words_list": "INT32 2 -1",
    "embedding_bias": "FP32 -1",
    "context_phase_params": "UINT8 -1",
    "prompt_embedding_table": "FP16 -1 -1",
    "prompt_vocab_size": "INT32",
    "prompt_table_extra_ids": "UINT64 -1",  # Not needed: a table is known by its contents.
    "draft_input_ids": "INT32 -1",
    "draft_logits": "FP32 -1 -1",
    "draft_acceptance_threshold": "FP32",
    **_COMMON,
}
TEXT_INPUTS = {
    "text_input": "BYTES",
    **_forms(TEXT_SAMPLING),
    "stream": "BOOL",
    "stop_words": "BYTES -1",
    "bad_words": "BYTES -1",
    "embedding_bias_words": "BYTES -1",
    "embedding_bias_weights": "FP32 -1",
    "image": "BYTES -1",
    **_COMMON,
}
_REQUIRED = {"input_ids", "request_output_len", "text_input"}

# Inputs that mean nothing to a decoder, or that are only hints.
IGNORED = {
    "decoder_input_ids": "INT32 -1",
    "decoder_input_lengths": "INT32",
    "decoder_text_input": "BYTES",
    **{
        f"retention_token_range_{part}": "INT32 -1"
        for part in ("starts", "ends", "priorities", "durations_ms")
    },
    **dict.fromkeys(["retention_decode_priority", "retention_decode_duration_ms"], "INT32"),
    **{f"lookahead_{part}_size": "INT32" for part in ("window", "ngram", "verification_set")},
}
# Features that despina lacks, each with the value that does not ask for it, if there is one.
UNSUPPORTED: dict[str, tuple[str, object]] = {
    "runtime_top_p_min": ("FP32", None),
    "runtime_top_p_decay": ("FP32", 1),
    "runtime_top_p_reset_ids": ("INT32", -1),
    "prompt_embedding_table": ("FP16 -1 -1", None),  # With text, which has no ids for its rows.
    "prompt_vocab_size": ("INT32", 0),
    "num_draft_tokens": ("INT32", 0),
    "use_draft_logits": ("BOOL", False),
}

TOKEN_OUTPUTS = {
    "output_ids": "INT32 -1 -1",
    "sequence_length": "INT32 -1",
    "context_phase_params": "UINT8 -1",
}
TEXT_OUTPUTS = {"text_output": "BYTES -1"}
_OTHER_OUTPUTS = {
    "cum_log_probs": "FP32 -1",
    "output_log_probs": "FP32 -1 -1",
    "batch_index": "INT32",
    "sequence_index": "INT32",
    "context_logits": "FP32 -1 -1",
    "generation_logits": "FP32 -1 -1 -1",
    **{f"num_{what}_tokens": "INT32" for what in ("input", "output")},
    **{name: "INT64" if name.endswith("_ns") else "INT32" for name in Measures.__struct_fields__},
    "kv_cache_alloc_new_blocks": "INT32",
    "acceptance_rate": "FP32",
}

VLLM_LACKING = {"embedding_request": "BYTES"}
VLLM_OUTPUTS = {
    **dict.fromkeys(["text_output", "finish_reason", "logprobs"], "BYTES -1"),
    "cumulative_logprob": "FP32 -1",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32 -1",
}
VLLM_INPUTS = {
    **dict.fromkeys(["text_input", "sampling_parameters"], "BYTES"),
    **dict.fromkeys(["stream", "exclude_input_in_output"], "BOOL"),
    **{f"return_{name}": "BOOL" for name in VLLM_OUTPUTS if name != "text_output"},
    "image": "BYTES -1",
    **VLLM_LACKING,
}

LLMAPI_SAMPLING = {
    **dict.fromkeys(["best_of", "top_k", "max_tokens"], "INT32"),
    **dict.fromkeys(["temperature", "top_p", "frequency_penalty", "presence_penalty"], "FP32"),
    "seed": "UINT64",
}
LLMAPI_OUTPUTS = {
    **dict.fromkeys(["text_output", "finish_reason", "stop_reason"], "BYTES -1"),
    "cumulative_logprob": "FP32 -1",
}
LLMAPI_INPUTS = {
    **dict.fromkeys(["text_input", "sampling_param_stop"], "BYTES -1"),
    **dict.fromkeys(["streaming", "stop"], "BOOL"),
    **{f"sampling_param_{name}": form for name, form in LLMAPI_SAMPLING.items()},
    "sampling_param_exclude_input_from_output": "BOOL",
    "sampling_param_return_perf_metrics": "BOOL",
    **{f"return_{name}": "BOOL" for name in LLMAPI_OUTPUTS if name != "text_output"},
}


def model_config(name: str, inputs: dict[str, str], outputs: dict[str, str]) -> ModelConfig:
    inputs = inputs | IGNORED | {key: form for key, (form, _) in UNSUPPORTED.items()}
    return ModelConfig(
        name=name,
        backend="tensorrtllm",
        max_batch_size=MAX_ROWS,
        model_transaction_policy={"decoupled": True},
        input=[
            declaration(*each) | {"optional": each[0] not in _REQUIRED} for each in inputs.items()
        ],
        output=[declaration(*each) for each in (outputs | _OTHER_OUTPUTS).items()],
    )


def declare_pooling(config: ModelConfig) -> ModelConfig:
    """Its tensors are fixed, whatever the config says."""
    optional = {"query": "BYTES", "truncate": "BOOL"}
    inputs = [declaration(*each) | {"optional": True} for each in optional.items()]
    outputs = [declaration("embedding", "FP32 -1 -1"), declaration("score", "FP32 -1")]
    for field in ("input", "output", "max_batch_size", "model_transaction_policy"):
        config.ClearField(field)
    inputs.insert(0, declaration("text_input", "BYTES -1"))
    config.MergeFrom(ModelConfig(input=inputs, output=outputs))
    return config


def declaration(name: str, form: str) -> dict[str, object]:
    datatype, *dims = form.split()
    return {"name": name, "data_type": CONFIG_TYPES[datatype], "dims": [*map(int, dims or ["1"])]}
