"""The parameters of a `tensorrtllm` model's config."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from despina.cluster.config.plan import Plan, replicated
from despina.errors import StartupError
from despina.models.weights.checkpoint import config_of, is_hub_name
from despina.protocol.options import boolean
from despina.protocol.settings import SETTINGS, EngineSettings
from despina.repository.config import parameters_of
from despina.repository.files.sources import Source
from despina.system.cuda_driver import count_gpus
from despina.system.spelling import did_you_mean


@dataclass(frozen=True)
class LlmOptions:
    checkpoint: str = ""
    tokenizer: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)  # Fields of `EngineSettings`.
    replicas: int = 1
    gpus: list[list[int]] = field(default_factory=list)  # For each replica in turn.
    participants: list[list[int]] = field(default_factory=list)  # Likewise: its MPI ranks.
    exclude_input: bool = False
    fold_token_ids: bool = False

    def plan(self, name: str, overrides: Mapping[str, Any]) -> Plan:
        """`overrides` are fields of `EngineSettings`, and "replicas"."""
        fields: dict[str, Any] = {"replicas": self.replicas} | self.engine | dict(overrides)
        replicas, count = fields.pop("replicas"), max(count_gpus(), 1)
        plan = replicated(self.checkpoint, EngineSettings(**fields), replicas, self.tokenizer)
        gpus = self.gpus or [[rank % count for rank in each] for each in self.participants]
        for index, worker in enumerate(plan.workers):
            own = gpus[index % len(gpus)] if gpus else []
            fits = len(own) == worker.settings.num_ranks
            plan.workers[index] = replace(worker, name=f"{name}-{index}", gpus=tuple(own) * fits)
        return plan


def _id_lists(text: str) -> list[list[int]]:
    lists = [[int(each) for each in part.split(",")] for part in text.split(";") if part.strip()]
    if any(each < 0 for ids in lists for each in ids):
        raise ValueError
    return lists


_ENGINE = {name: each for each in SETTINGS.values() for name in each.names(each.pbtxt)}
_RANK_LISTS = "gpu_device_ids", "participant_ids"
_READ_HERE = """gpt_model_path tokenizer_dir exclude_input_in_output fold_token_ids gpu_device_ids
    participant_ids"""
_LACKING = """max_attention_window_size sink_token_length normalize_log_probs cuda_graph_mode
    encoder_model_path decoding_mode
    lora_prefetch_dir lora_cache_optimal_adapter_size lora_cache_max_adapter_size
    lora_cache_gpu_memory_fraction lora_cache_host_memory_bytes"""
_OF_NO_EFFECT = """enable_chunked_context gpt_model_type num_nodes eagle_choices
    executor_worker_path FORCE_CPU_ONLY_INPUT_TENSORS cross_kv_cache_fraction medusa_choices
    kv_cache_onboard_blocks cancellation_check_period_ms stats_check_period_ms recv_poll_period_ms
    iter_stats_max_iterations request_stats_max_iterations lookahead_window_size multi_block_mode
    lookahead_ngram_size lookahead_verification_set_size gpu_weights_percent cuda_graph_cache_size
    enable_context_fmha_fp32_acc speculative_decoding_fast_logits xgrammar_tokenizer_info_path
    enable_trt_overlap max_beam_width guided_decoding_backend"""


def read_parameters(source: Source) -> LlmOptions:
    """Adds to the source's diagnostics."""
    given = parameters_of(source.config)

    def read(name: str, convert: Callable[[str], Any]) -> Any:
        try:
            return convert(given[name]) if name in given else None
        except ValueError:
            source.ignore(f"{name} is ignored: {given[name]!r} is not a valid value.", name)
            return None

    engine: dict[str, Any] = {"may_preempt": False}
    for name, setting in _ENGINE.items():
        if (value := read(name, setting.parse)) is not None:
            if fault := setting.fault(value, name):
                source.fault(fault, name)
            else:
                engine[setting.name] = value
    queue_size = source.config.dynamic_batching.default_queue_policy.max_queue_size
    engine.setdefault("max_queue_size", max(queue_size, SETTINGS["max_queue_size"].default))
    gpus, participants = (read(name, _id_lists) or [] for name in _RANK_LISTS)
    stages = engine.get("pp_size", 1)
    for name, lists in zip(_RANK_LISTS, (gpus, participants), strict=True):
        for ids in lists:
            if len(ids) != (size := stages * engine.setdefault("tp_size", len(ids) // stages or 1)):
                problem = f"{name} lists {len(ids)} for an instance of {size} ranks. Match them."
                source.fault(problem, name)
    _report_unread(source, given)
    return LlmOptions(
        _checkpoint(source, given.get("gpt_model_path"), engine),
        given.get("tokenizer_dir"),
        engine,
        max(sum(group.count for group in source.config.instance_group), 1),
        gpus,
        participants,
        bool(read("exclude_input_in_output", boolean)),
        bool(read("fold_token_ids", boolean)),
    )


def _report_unread(source: Source, given: dict[str, str]) -> None:
    read = [*_ENGINE, *_READ_HERE.split()]
    for name in given:
        if name in _OF_NO_EFFECT.split():
            source.ignore(f"{name} has no effect here.", name, quiet=True)
        elif name in _LACKING.split():
            source.ignore(f"{name} is ignored: despina lacks that feature.", name)
        elif name not in read:
            source.ignore(f"{name} is not known.{did_you_mean(name, read)}", name)


def _checkpoint(source: Source, path: str | None, engine: Mapping[str, Any]) -> str:
    if path is None:
        source.fault(
            "gpt_model_path is not set. Give a Hugging Face checkpoint, by folder or hub name.",
            "gpt_model_path",
        )
        return ""
    path = re.sub(r"^\$\$TRITON_MODEL_DIRECTORY", lambda _: str(source.folder), path)
    if fault := checkpoint_fault(path, engine):
        source.fault(f"gpt_model_path: {fault}", "gpt_model_path")
    return path


def checkpoint_fault(path: str, engine: Mapping[str, Any]) -> str | None:
    """One on the hub is not looked at."""
    if Path(path).expanduser().exists() or not is_hub_name(path):
        try:
            config_of(path, EngineSettings(**engine))
        except StartupError as error:
            return str(error)
    return None
