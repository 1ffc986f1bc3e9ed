"""An engine's options in `trtllm-serve`'s YAML, old spellings and new."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from despina.cluster.config.tables import Table
from despina.protocol.settings import NO_SUCH_PARSER, SETTINGS, is_unknown_parser
from despina.system.spelling import did_you_mean, quoted

_KEYS = {key: each for each in SETTINGS.values() for key in each.names(each.yaml)}
_ONLY_ONE = "context_parallel_size"
_OF_NO_EFFECT = """backend gpus_per_node print_iter_log enable_attention_dp moe_config
    enable_overlap_scheduler disable_overlap_scheduler use_cuda_graph
    cuda_graph_config pytorch_backend_config cache_transceiver_config
    max_beam_width guided_decoding_backend"""
_LACKING = """lora_config scheduler_config
    return_perf_metrics kv_cache_config.tokens_per_block"""


@dataclass(frozen=True)
class EngineOptions:
    model: str | None = None
    tokenizer: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)  # Fields of `EngineSettings`.


def read_engine_options(table: Table) -> EngineOptions:
    """Takes all that is left in the table, and adds to its diagnostics."""
    engine: dict[str, Any] = {}
    for key, setting in _KEYS.items():
        if (value := table.take(key)) is not None:
            value = setting.read(value)
            if is_unknown_parser(setting, value):
                table.ignore(key, f"{key} is ignored: {NO_SUCH_PARSER}")
            elif fault := setting.fault(value, key):
                table.fault(key, fault)
            else:
                engine[setting.name] = value
    if take_setting(table, _ONLY_ONE) not in (None, 1):
        table.fault(_ONLY_ONE, f"{_ONLY_ONE} must be 1: no other value is supported.")
    if take_setting(table, "enable_chunked_prefill") is False:
        table.ignore(
            "enable_chunked_prefill", "enable_chunked_prefill is ignored: it is always on."
        )
    options = EngineOptions(take_text(table, "model"), take_text(table, "tokenizer"), engine)
    for key in table.unread():
        _report_unread(table, key)
    return options


def take_setting(table: Table, key: str) -> Any:
    """A number or a truth value may be in quotes, and a word in any case."""
    if not isinstance(value := table.take(key), str):
        return value
    try:
        return msgspec.json.decode(word := value.strip().lower(), type=int | float | bool)
    except (msgspec.DecodeError, UnicodeError):
        return word


def take_text(table: Table, key: str) -> str | None:
    value = table.take(key)
    if value is None or (isinstance(value, str) and value.strip() and "\0" not in value):
        return value
    table.fault(key, f"{key} must be text, not {quoted(value)}. Put it in quotes.")
    return None


def take_number(table: Table, key: str, default: int, allowed: range) -> int:
    if (value := take_setting(table, key)) is None:
        return default
    if type(value) is int and value in allowed:
        return value
    expected = f"a whole number from {allowed.start} to {allowed[-1]}"
    table.fault(key, f"{key} must be {expected}, not {quoted(value)}.")
    return default


def _report_unread(table: Table, key: str) -> None:
    names = {key, key.partition(".")[0]}
    if names & set(_OF_NO_EFFECT.split()):
        table.ignore(key, f"{key} has no effect here.", quiet=True)
    elif key == "trust_remote_code":
        table.ignore(key, "trust_remote_code is ignored in a file. Use --trust-remote-code.")
    elif names & set(_LACKING.split()):
        table.ignore(key, f"{key} is ignored: despina lacks that feature.")
    else:
        known = [*_KEYS, _ONLY_ONE, "model", "tokenizer", "num_instances", "urls", "router"]
        table.ignore(key, f"{quoted(key)} is not known.{did_you_mean(key, known)}")
