"""The declared options, for type checkers. docs/tables.py writes this file."""

# ruff: noqa
# fmt: off
from typing import *


class SettingKeywords(TypedDict, total=False):
    device: str
    runner: Literal['auto', 'generate', 'pooling']
    dtype: Literal['auto', 'bfloat16', 'float16', 'float32']
    quantization: Optional[Literal['int4', 'int8', 'fp8', 'stored']]
    load_format: Literal['auto', 'safetensors', 'dummy']
    revision: str | None
    tokenizer_revision: str | None
    hf_overrides: dict[str, Any] | None
    generation_config: str
    override_generation_config: dict[str, Any] | None
    chat_template: str | None
    default_chat_template_kwargs: dict[str, Any] | None
    tool_call_parser: Optional[Literal['hermes', 'qwen3_coder', 'qwen3_xml', 'llama3_json', 'llama4_json', 'mistral', 'gemma4', 'openai', 'glm45', 'glm47', 'deepseek_v3', 'deepseek_v31', 'deepseek_v32', 'deepseek_v4']]
    reasoning_parser: Optional[Literal['qwen3', 'deepseek_r1', 'deepseek_v3', 'glm45', 'mistral', 'gemma4', 'openai_gptoss', 'none']]
    language_model_only: bool
    limit_mm_per_prompt: dict[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None
    allowed_media_domains: tuple[str, ...]
    allowed_local_media_path: str | None
    max_seq_len: int | None
    max_batch_size: int | None
    max_num_tokens: int | None
    max_queue_size: int
    speculate: bool
    speculative_config: dict[str, Any] | None
    deterministic: bool
    kv_cache_dtype: Literal['auto', 'fp8']
    kv_cache_tokens: int | None
    kv_cache_memory_bytes: int | None
    gpu_memory_utilization: float | None
    kv_offloading_size: float | None
    kv_events_config: dict[str, Any] | None
    tp_size: int
    pp_size: int
    enable_expert_parallel: bool
    moe_expert_parallel_size: int | None
    enable_sleep_mode: bool
    watchdog_seconds: float


class SamplingKeywords(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: int | None
