"""What a user may decide about an engine. `None` leaves the choice to the engine."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from despina.errors import StartupError
from despina.protocol.options import FRACTION, Limit, Option, at_least, between, options_of

DType = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
Runner = Literal["auto", "generate", "pooling"]
Quantization = Literal["int4", "int8", "fp8"]
WeightKind = Literal[Quantization, "fp4"]  # A checkpoint may also be stored so.
KvCacheDType = Literal["auto", "fp8"]
KvTransport = Literal["auto", "direct", "nixl", "tcp"]
# fmt: off
ToolCallParser = Literal[
    "hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "llama4_json", "mistral", "gemma4",
    "openai", "glm45", "glm47", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4",
]
ReasoningParser = Literal[
    "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "mistral", "gemma4", "openai_gptoss", "none",
]
# fmt: on

MAX_RANKS = 4096
NO_SUCH_PARSER = "despina has no such parser, so the chat template settles the format."

_MAX_IMAGES = 256
_STORED_FORMATS = """awq auto_awq awq_marlin gptq auto_gptq gptq_marlin compressed-tensors moe_wna16
    mxfp4 modelopt modelopt_fp4 modelopt_mixed"""
_SAFETENSORS_READERS = "fastsafetensors", "instanttensor", "runai_streamer"


def _max_images(limits: Mapping[str, Any] | None) -> int | None:
    """vLLM takes a number, or an object with a count. None if it is neither."""
    given = (limits or {}).get("image", _MAX_IMAGES)
    count = given.get("count", _MAX_IMAGES) if isinstance(given, dict) else given
    return count if type(count) is int and count >= 0 else None


def _adapters(modules: Sequence[str]) -> dict[str, str]:
    pairs = (map(str.strip, each.partition("=")[::2]) for each in modules)
    return {name: path for name, path in pairs if name and path}


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    # fmt: off
    device: Annotated[str, Option(
        "cpu, cuda or cuda:N. auto takes the first GPU, if there is one.",
        Limit("auto, cpu, cuda or cuda:N", re.compile(r"auto|cpu|cuda(:\d+)?").fullmatch),
        group="Model",
    )] = "auto"
    runner: Annotated[Runner, Option(
        "pooling serves embeddings or scores. auto goes by the checkpoint's files.", group="Model",
        vllm="--task", synonyms=dict.fromkeys(["embed", "embedding", "score"], "pooling"),
    )] = "auto"
    dtype: Annotated[DType, Option(
        "The weights' precision. auto is the checkpoint's.", group="Model",
        synonyms={"half": "float16", "float": "float32"},
    )] = "auto"
    quantization: Annotated[Literal[Quantization, "stored"] | None, Option(
        "Quantise the weights as they load. stored, or a format's name such as awq, only checks "
        "that they are quantised already.", group="Model", vllm="-q",
        synonyms=dict.fromkeys(_STORED_FORMATS.split(), "stored") | {"fbgemm_fp8": "fp8"},
    )] = None
    load_format: Annotated[LoadFormat, Option(
        "dummy makes random weights on the device.", group="Model",
        synonyms=dict.fromkeys(_SAFETENSORS_READERS, "safetensors") | {"hf": "auto"},
    )] = "auto"
    revision: Annotated[str | None, Option(
        "A branch, tag or commit on the hub.", unset="main", group="Model",
        trtllm_serve="--revision",
    )] = None
    tokenizer_revision: Annotated[str | None, Option(
        "The same for the tokenizer.", unset="the model's", group="Model",
    )] = None
    hf_overrides: Annotated[dict[str, Any] | None, Option(
        "Values that replace those in config.json.", group="Model",
    )] = None
    generation_config: Annotated[str, Option(
        "auto takes the sampling defaults from the checkpoint's generation_config.json, and a "
        "folder from its own.", group="Model", metavar="DIR", synonyms={"vllm": "none"},
    )] = "none"
    override_generation_config: Annotated[dict[str, Any] | None, Option(
        'Sampling defaults that take precedence, such as {"temperature": 0.6}.', group="Model",
    )] = None
    lora_modules: Annotated[tuple[str, ...], Option(
        "A PEFT adapter, which clients choose as their model. Repeat it for more.",
        Limit("NAME=PATH for each adapter, each name once", lambda x: len(_adapters(x)) == len(x)),
        group="Model", metavar="NAME=PATH",
    )] = ()

    # The server process applies these four.
    chat_template: Annotated[str | None, Option(
        "A file that holds a Jinja chat template, or the template itself.",
        unset="the checkpoint's", group="Chat", metavar="FILE", trtllm_serve="--chat_template",
    )] = None
    default_chat_template_kwargs: Annotated[dict[str, Any] | None, Option(
        "The template's variables. A request's own take precedence.", group="Chat", metavar="JSON",
    )] = None
    tool_call_parser: Annotated[ToolCallParser | None, Option(
        "How the model writes a tool call.", unset="by its template", group="Chat",
        trtllm_serve="--tool_parser", yaml="tool_parser",
        synonyms={"qwen3": "hermes", "glm4": "glm45", "auto": None},
    )] = None
    reasoning_parser: Annotated[ReasoningParser | None, Option(
        "How the model marks its reasoning.", unset="by its template", group="Chat",
        trtllm_serve="--reasoning_parser", synonyms={"deepseek-r1": "deepseek_r1", "auto": None},
    )] = None

    language_model_only: Annotated[bool, Option(
        "Take no images, and do not load the vision tower.", group="Images",
    )] = False
    # The server process applies these four too.
    limit_mm_per_prompt: Annotated[dict[str, Any] | None, Option(
        'Most images in a prompt, as {"image": 4}.',
        Limit('such as {"image": 4}', lambda given: _max_images(given) is not None),
        unset=f"{_MAX_IMAGES} images", group="Images", metavar="JSON",
    )] = None
    mm_processor_kwargs: Annotated[dict[str, Any] | None, Option(
        "Settings that replace those of the checkpoint's image processor.", group="Images",
        metavar="JSON",
    )] = None
    allowed_media_domains: Annotated[tuple[str, ...], Option(
        "Fetch images from this host. * matches any characters. Repeat it for more.", unset="none",
        group="Images", metavar="HOST",
    )] = ()
    allowed_local_media_path: Annotated[str | None, Option(
        "Read file: URLs under this folder.", unset="none", group="Images", metavar="DIR",
    )] = None

    max_seq_len: Annotated[int | None, Option(
        "Most tokens in a prompt and its output together.", at_least(2), unset="the model's",
        group="Scheduling", trtllm_serve="--max_seq_len", vllm="--max-model-len",
        synonyms={"auto": None, "-1": None},
    )] = None
    max_batch_size: Annotated[int | None, Option(
        "Most sequences that run at once. The rest wait.", at_least(1),
        unset="512, 128 or 64, by device", group="Scheduling", trtllm_serve="--max_batch_size",
        pbtxt="max_concurrent_sequences", vllm="--max-num-seqs",
    )] = None
    max_num_tokens: Annotated[int | None, Option(
        "Most tokens in one step. Longer prompts take several.", at_least(1),
        unset="8192, 2048 or 512, by device", group="Scheduling", trtllm_serve="--max_num_tokens",
        vllm="--max-num-batched-tokens",
    )] = None
    max_queue_size: Annotated[int, Option(
        "Most sequences that wait. More are refused.", at_least(0), group="Scheduling",
    )] = 8192
    may_preempt: Annotated[bool, Option(
        "Start a sequence before all the blocks that it may need are free.", public=False,
        pbtxt="batch_scheduler_policy",
        synonyms={"max_utilization": True, "guaranteed_no_evict": False},
    )] = True
    speculate: Annotated[bool, Option(
        "Draft tokens by n-gram lookup in the prompt and the output.",
        group="Scheduling",
    )] = False
    speculative_config: Annotated[dict[str, Any] | None, Option(
        'Draft tokens by ngram, mtp, eagle3 or draft_model, as in {"method": "mtp"}.',
        group="Scheduling", metavar="JSON", vllm="-sc",
    )] = None
    deterministic: Annotated[bool, Option(
        "Give the same bits whatever else is in a batch. On a GPU that is slower.",
        group="Scheduling",
    )] = False

    kv_cache_dtype: Annotated[KvCacheDType, Option(
        "fp8 holds twice the tokens.", group="KV cache", yaml="kv_cache_config.dtype",
        synonyms={"fp8_e4m3": "fp8", "float16": "auto", "bfloat16": "auto"},
    )] = "auto"
    kv_cache_tokens: Annotated[int | None, Option(
        "The cache's size in tokens.", at_least(2), unset="by free memory", group="KV cache",
    )] = None
    kv_cache_memory_bytes: Annotated[int | None, Option(
        "Its size in bytes on each rank, unless kv_cache_tokens is given.", at_least(1),
        group="KV cache", vllm="--kv-cache-memory",
    )] = None
    gpu_memory_utilization: Annotated[float | None, Option(
        "The share of a GPU's whole memory that a rank may take, weights included, unless the "
        "cache's size is given.", FRACTION, group="KV cache", vllm="--device-memory-utilization",
    )] = None
    max_kv_cache_tokens: Annotated[int | None, Option(
        "A ceiling on the cache's size, unless kv_cache_tokens is given.", at_least(2),
        public=False, unset="none", yaml="kv_cache_config.max_tokens",
        pbtxt="max_tokens_in_paged_kv_cache",
    )] = None
    gpu_memory_fraction: Annotated[float, Option(
        "The cache's share of a GPU's free memory, unless kv_cache_tokens is given.", FRACTION,
        group="KV cache", public=False,
        trtllm_serve="--kv_cache_free_gpu_memory_fraction --free_gpu_memory_fraction",
        yaml="free_gpu_memory_fraction kv_cache_config.free_gpu_memory_fraction",
        pbtxt="kv_cache_free_gpu_mem_fraction",
    )] = 0.9
    reuse_prefixes: Annotated[bool, Option(
        "Keep free blocks as a prefix cache.", public=False, group="KV cache",
        vllm="--enable-prefix-caching",
        yaml="kv_cache_config.enable_block_reuse", pbtxt="enable_kv_cache_reuse",
    )] = True
    kv_offloading_size: Annotated[float | None, Option(
        "GiB of host memory for a second prefix cache, over all of a worker's ranks.",
        between(0, 10**6), unset="none", group="KV cache",
    )] = None
    host_cache_bytes: Annotated[int | None, Option(
        "The same in bytes.", at_least(0), public=False, unset="none",
        yaml="kv_cache_config.host_cache_size", pbtxt="kv_cache_host_memory_bytes",
    )] = None
    kv_events_config: Annotated[dict[str, Any] | None, Option(
        "Publish the prefix cache's changes to routers over ZeroMQ, as vLLM does.",
        group="KV cache", metavar="JSON",
    )] = None
    kv_transport: Annotated[KvTransport, Option("How hand-offs travel.", public=False)] = "auto"

    tp_size: Annotated[int, Option(
        "Ranks that share each step, with a GPU for each.", between(1, MAX_RANKS), group="Workers",
        trtllm_serve="--tp_size --tensor_parallel_size", yaml="tensor_parallel_size",
        pbtxt="tensor_parallel_size", vllm="--tensor-parallel-size -tp",
    )] = 1
    pp_size: Annotated[int, Option(
        "Stages among which the layers are divided. Each has tp_size ranks.", between(1, MAX_RANKS),
        group="Workers", trtllm_serve="--pp_size --pipeline_parallel_size",
        yaml="pipeline_parallel_size", pbtxt="pipeline_parallel_size",
        vllm="--pipeline-parallel-size -pp",
    )] = 1
    enable_expert_parallel: Annotated[bool, Option(
        "Give each rank some of a mixture's experts, and not a part of every expert.",
        group="Workers", vllm="-ep",
    )] = False
    moe_expert_parallel_size: Annotated[int | None, Option(
        "Divide a mixture's experts among so many sets of ranks.", between(1, MAX_RANKS),
        unset="1, or tp_size with enable_expert_parallel", group="Workers",
        trtllm_serve="--ep_size --moe_expert_parallel_size",
    )] = None
    enable_sleep_mode: Annotated[bool, Option(
        "Allocate a GPU's memory so that sleep can give it back.", group="Workers",
    )] = False
    watchdog_seconds: Annotated[float, Option(
        "Restart an engine that is silent for this long. 0 is no limit.", between(0, 10**6),
        group="Workers",
    )] = 120
    # fmt: on

    # Each rank's place, which is worked out before any starts:
    gpu: int = 0  # Unless `device` names one.
    gpu_bytes: int | None = None  # Its share of a GPU that it does not have to itself.
    cpu_sharers: int = 1  # Ranks among which the cores are divided.

    @property
    def num_ranks(self) -> int:
        """Those of the first stage come first."""
        return self.tp_size * self.pp_size

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else _max_images(self.limit_mm_per_prompt) or 0

    @property
    def adapters(self) -> dict[str, str]:
        return _adapters(self.lora_modules)

    def __post_init__(self) -> None:
        check_settings({name: getattr(self, name) for name in SETTINGS})


SETTINGS = options_of(EngineSettings)


def is_unknown_parser(option: Option, value: Any) -> bool:
    """Other servers have many more parsers. Their names are warned about, and not refused."""
    return option.name.endswith("_parser") and bool(option.fault(option.read(value), ""))


def check_settings(values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> None:
    """Raises `StartupError`, which calls a setting what `names` calls it."""
    for name, value in values.items():
        if fault := SETTINGS[name].fault(value, (names or {}).get(name, name)):
            raise StartupError(fault)
