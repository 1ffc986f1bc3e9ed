"""The cluster file: `trtllm-serve`'s disaggregated YAML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from despina.cluster.config.options import read_engine_options, take_number, take_setting, take_text
from despina.cluster.config.plan import Plan, Role, RouterKind, WorkerPlan
from despina.cluster.config.tables import Table, read_table
from despina.protocol.messages import Address
from despina.protocol.settings import MAX_RANKS, EngineSettings
from despina.system.diagnostics import Diagnostic
from despina.system.spelling import did_you_mean, quoted

_URL = re.compile(r"(?:http://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+)):(\d{1,5})/?", re.I | re.A)
_ROUTERS: dict[str, RouterKind] = {
    "round_robin": "round_robin",
    "load_balancing": "least_requests",
    "requests_load_balancing": "least_requests",
    "tokens_load_balancing": "least_tokens",
    "kv_cache_aware": "prefix",
}
_LACKING = """perf_metrics_max_requests return_perf_metrics perf_metrics_output_dir otlp_config
    node_id schedule_style num_workers disagg_coordinator_url server_keep_alive_timeout
    allow_request_chat_template gen_strip_message_history gen_tokids_ctxbytes"""
_LIMIT = range(2**31)


@dataclass(frozen=True)
class ClusterFile:
    plan: Plan
    diagnostics: list[Diagnostic]
    hostname: str | None = None  # Of the proxy.
    port: int | None = None
    secret: str | None = None
    gpus_per_node: int = 8


def is_cluster_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def read_cluster_file(
    path: Path, overrides: Mapping[str, Any], *, proxy_only: bool = False
) -> ClusterFile:
    """`overrides` are fields of `EngineSettings`. Faults are recorded, not raised."""
    table = read_table(path)
    if table.diagnostics:
        return ClusterFile(Plan(workers=[]), table.diagnostics)
    sections = {role: table.take_section(f"{role}_servers") for role in get_args(Role)}
    for role in sections:
        key = f"{role}_servers"
        if key not in table.entries or table.take(key) is not None:
            table.fault(key, f"{key} must be a section. Write `{key}: {{num_instances: 1}}`.")
    front = ClusterFile(
        Plan(
            workers=[],
            routers={role: _router(section) for role, section in sections.items()},
            max_local_prefill=take_number(
                table, "conditional_disagg_config.max_local_prefill_length", 0, _LIMIT
            ),
            max_retries=take_number(table, "max_retries", 1, _LIMIT),
        ),
        table.diagnostics,
        take_text(table, "hostname"),
        take_number(table, "port", 8000, range(2**16)) if "port" in table.entries else None,
        take_text(table, "internal_request_auth_key"),
        take_number(table, "gpus_per_node", 8, range(1, 1025)),
    )
    _report_lacking(table)
    workers = front.plan.workers
    for role, section in sections.items():
        for worker in _workers(role, section, table, overrides, proxy_only):
            _add(worker, workers, section)
    if front.plan.num_ranks > MAX_RANKS:
        table.fault("", f"It asks for {front.plan.num_ranks} ranks; the limit is {MAX_RANKS}.")
    return replace(
        front, diagnostics=sorted(set(table.diagnostics), key=lambda f: (f.line or 0, str(f)))
    )


def _report_lacking(table: Table) -> None:
    for key in table.unread():
        name = key.partition(".")[0]
        if name == "disagg_cluster":
            table.fault(name, "disagg_cluster is not supported. List the workers in urls.")
        elif name in _LACKING.split():
            table.ignore(name, f"{name} is ignored: despina lacks that feature.")
        else:
            continue
        table.take(key)


def _router(section: Table) -> RouterKind:
    keys = ["router.type", "router_type", "router"]
    given = {key: name for key in keys if (name := take_text(section, key))}
    key, name = next(iter(given.items()), ("", "round_robin"))
    if (kind := _ROUTERS.get(name.lower())) is None:
        advice = did_you_mean(name, _ROUTERS) or f" Use one of {', '.join(_ROUTERS)}."
        section.fault(key, f"The router {quoted(name)} is not supported.{advice}")
    if kind == "least_requests" and take_setting(section, "router.use_tokens") is True:
        kind = "least_tokens"
    for key in section.unread():
        if key.startswith("router."):
            section.ignore(key, f"{quoted(key)} is ignored: the router needs no tuning.")
            section.take(key)
    return kind or "round_robin"


def _workers(
    role: Role, section: Table, top: Table, overrides: Mapping[str, Any], proxy_only: bool
) -> list[WorkerPlan]:
    urls = _urls(section)
    count = take_number(section, "num_instances", len(urls) or 1, range(1, MAX_RANKS + 1))
    if urls and len(urls) != count:
        section.fault("urls", f"num_instances is {count}, but urls lists {len(urls)}. Match them.")
    elif proxy_only and not urls:
        top.fault(f"{role}_servers", f"{role}_servers needs urls, for the proxy to find them by.")
    for key in top.unread():
        inherited = top.entries[key]
        own = section.entries.get(key, inherited)
        if own.value is not None and quoted(own.value) != quoted(inherited.value):
            section.fault(key, f"{key} differs from the one on line {inherited.line}. Keep one.")
        section.entries[key] = inherited
    options = read_engine_options(section)
    if not (options.model or proxy_only):
        top.fault("model", "model is not set. Give a Hugging Face checkpoint, by folder or name.")
    return [
        WorkerPlan(
            name=f"{role}-{index}",
            model=options.model,
            settings=EngineSettings(**options.engine | dict(overrides)),
            roles=(role,),
            tokenizer=options.tokenizer,
            url=url,
        )
        for index, url in enumerate(urls or [None] * count)
    ]


def _urls(section: Table) -> list[Address]:
    given, urls = section.take("urls", []), []
    for url in given[: MAX_RANKS + 1] if isinstance(given, list) else [given]:
        found = _URL.fullmatch(url.strip()) if isinstance(url, str) else None
        if found and 0 < int(found[3]) < 2**16:
            urls.append(Address((found[1] or found[2]).lower(), int(found[3])))
        else:
            section.fault("urls", f"urls holds {quoted(url)}. Write each as HOST:PORT.")
            urls.append(Address("", len(urls)))
    return urls


def _add(worker: WorkerPlan, workers: list[WorkerPlan], section: Table) -> None:
    """A url in both sections is one worker with both roles."""
    twin = next((each for each in workers if worker.url and each.url == worker.url), None)
    if twin is None or not (worker.url and worker.url.host):
        workers.append(worker)
    elif worker.roles[0] in twin.roles:
        section.fault("urls", f"urls lists {worker.url} twice. Give each instance its own port.")
    elif replace(worker, name=twin.name, roles=twin.roles) != twin:
        section.fault("urls", f"{worker.url} is in both sections, so their options must be equal.")
    else:
        workers[workers.index(twin)] = replace(twin, roles=(*twin.roles, *worker.roles))
