"""The settings of an LLM in a repository: vLLM's model.json, or the LLM API's model.yaml."""

import json
from pathlib import Path
from typing import Any

from despina.cluster.config.options import read_engine_options, take_number, take_setting, take_text
from despina.cluster.config.tables import Table, read_table
from despina.errors import StartupError
from despina.models.files import read_json
from despina.protocol import vllm_flags
from despina.protocol.settings import NO_SUCH_PARSER, SETTINGS, is_unknown_parser
from despina.repository.config import parameters_of
from despina.repository.files.backends import ENGINE_FILES
from despina.repository.files.sources import Source
from despina.repository.llm import signatures
from despina.repository.llm.parameters import LlmOptions, checkpoint_fault, read_parameters
from despina.system.spelling import did_you_mean, quoted

_BY_FLAG = {flag: each for each in SETTINGS.values() for flag in (each.flag, *each.vllm.split())}
# What holds for the whole server, with the way to set it there.
_OF_THE_SERVER = {
    "trust_remote_code": "Use --trust-remote-code.",
    "download_dir": "Set HF_HUB_CACHE.",
    "hf_token": "Set HF_TOKEN.",
    "served_model_name": "A model has its folder's name.",
}


def read_llm_options(source: Source) -> LlmOptions:
    """Adds to the source's diagnostics, and completes its config."""
    if source.kind not in ENGINE_FILES:
        return read_parameters(source)
    if len(versions := source.versions or [1]) > 1:
        source.fault("An LLM serves one version at a time. Choose one.", "version_policy")
    table = read_table(source.folder / str(versions[-1]) / ENGINE_FILES[source.kind])
    is_readable = not table.diagnostics
    options = (_read_llmapi if source.kind == "llmapi" else _read_vllm)(source, table)
    if not options.checkpoint and is_readable:
        table.fault("", "model is not set. Give a Hugging Face checkpoint, by folder or hub name.")
    elif options.checkpoint and (fault := checkpoint_fault(options.checkpoint, options.engine)):
        table.fault("model", f"model: {fault}")
    source.diagnostics += table.diagnostics
    return options


def _read_vllm(source: Source, table: Table) -> LlmOptions:
    engine: dict[str, Any] = {}
    if source.kind == "pooling":
        signatures.declare_pooling(source.config)
        engine["runner"] = "pooling"
    else:
        _complete(source, signatures.VLLM_INPUTS, signatures.VLLM_OUTPUTS, decoupled=True)
    model, tokenizer = take_text(table, "model"), take_text(table, "tokenizer")
    replicas = _count(source) * take_number(table, "data_parallel_size", 1, range(1, 1025))
    if take_setting(table, "enable_lora") and (adapters := _adapters(table)):
        engine["lora_modules"] = adapters
    for key in table.unread():
        _read_vllm_key(table, key, engine)
    listed = parameters_of(source.config).get("GPU_DEVICE_IDS", "")
    ids = [each.strip() for each in listed.split(",") if listed]
    num_ranks = engine.get("tp_size", 1) * engine.get("pp_size", 1)
    if ids and not (all(map(str.isdecimal, ids)) and len(ids) == num_ranks):
        source.fault("GPU_DEVICE_IDS must list one GPU for each rank.", "GPU_DEVICE_IDS")
        ids = []
    groups = source.config.instance_group
    gpus = [[gpu] for group in groups for gpu in group.gpus for _ in range(group.count or 1)]
    return LlmOptions(model or "", tokenizer, engine, replicas, [[*map(int, ids)]] if ids else gpus)


def _read_vllm_key(table: Table, key: str, engine: dict[str, Any]) -> None:
    """A key is one of the flags of `vllm serve`."""
    name, value = key.partition(".")[0], table.take(key)
    flag = f"--{name.replace('_', '-')}"
    if setting := _BY_FLAG.get(flag):
        value = setting.read(str(value) if type(value) is int else value)
        if is_unknown_parser(setting, value):
            table.ignore(key, f"{key} is ignored: {NO_SUCH_PARSER}")
        elif fault := setting.fault(value, key):
            table.fault(key, fault)
        else:
            engine[setting.name] = value
    elif name in _OF_THE_SERVER:
        table.ignore(key, f"{key} is ignored in a file. {_OF_THE_SERVER[name]}")
    elif reason := vllm_flags.why_refused(flag, [json.dumps(value, default=str).strip('"')]):
        if value is not False:
            table.fault(key, f"{key} is not supported: {reason}")
    elif vllm_flags.is_harmless(flag):
        table.ignore(key, f"{key} has no effect here.", quiet=True)
    else:
        known = [each[2:].replace("-", "_") for each in _BY_FLAG]
        table.fault(key, f"{quoted(key)} is not known.{did_you_mean(key, known) or ' Remove it.'}")


def _adapters(table: Table) -> tuple[str, ...]:
    try:
        paths = read_json(table.path.with_name("multi_lora.json"))
    except StartupError as error:
        table.fault("enable_lora", f"enable_lora needs the adapters' paths, by name: {error}")
        return ()
    adapters = tuple(f"{name}={path}" for name, path in paths.items())
    if fault := SETTINGS["lora_modules"].fault(adapters, "multi_lora.json"):
        table.fault("enable_lora", fault)
    return () if fault else adapters


def _read_llmapi(source: Source, table: Table) -> LlmOptions:
    decoupled = take_setting(table.take_section("triton_config"), "decoupled")
    decoupled = bool(decoupled or source.config.model_transaction_policy.decoupled)
    _complete(source, signatures.LLMAPI_INPUTS, signatures.LLMAPI_OUTPUTS, decoupled=decoupled)
    for file in filter(Path.exists, [table.path.with_name("model.py")]):
        source.ignore(f"{file.name} is not run: despina's engine serves model.yaml in its place.")
    options = read_engine_options(table)
    return LlmOptions(options.model or "", options.tokenizer, options.engine, _count(source))


def _count(source: Source) -> int:
    groups = source.config.instance_group
    return max(sum((each.count or 1) * (len(each.gpus) or 1) for each in groups), 1)


def _complete(
    source: Source, inputs: dict[str, str], outputs: dict[str, str], *, decoupled: bool
) -> None:
    """Declares the tensors that the config lacks. One that it has must hold the same type."""
    config = source.config
    if config.max_batch_size:
        source.fault("max_batch_size must be 0: the engine does the batching.", "max_batch_size")
    config.model_transaction_policy.decoupled = decoupled
    for kind, forms in ("input", inputs), ("output", outputs):
        declared = {each.name: each for each in getattr(config, kind)}
        for name, form in forms.items():
            tensor = signatures.declaration(name, form)
            if name not in declared:
                optional = {"optional": name != "text_input"} if kind == "input" else {}
                getattr(config, kind).add(**tensor, **optional)
            elif declared[name].data_type != tensor["data_type"]:
                problem = f"The {kind} {name} has the wrong data_type. Remove its declaration."
                source.fault(problem, kind, name)
