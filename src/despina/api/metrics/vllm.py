"""vLLM's metrics, which routers, autoscalers and dashboards read.

A server's workers count as one engine, since llm-d and the Gateway API read only the first series.
"""

import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric

from despina.api.metrics.families import histogram, labelled, merged, single
from despina.text.generator import TextGenerator


def collect(llms: Mapping[str, TextGenerator]) -> Iterable[Metric]:
    return merged(({"model_name": name, "engine": "0"}, _of_llm(llm)) for name, llm in llms.items())


def _of_llm(llm: TextGenerator) -> Iterator[Metric]:
    info, stats, timed = llm.tokens.info, llm.tokens.stats, llm.tokens.latencies
    on_device = stats.cached_tokens - stats.loaded_tokens
    looked_up_in_host = stats.admitted_tokens - on_device if info.num_host_blocks else 0
    for name, meaning, value in (
        ("num_requests_running", "Sequences in the batch", stats.running),
        ("num_requests_waiting", "Sequences that wait for a place, or for KV", stats.waiting),
        ("kv_cache_usage_perc", "KV blocks held, from 0 to 1", stats.used_blocks / info.num_blocks),
    ):
        yield single(f"vllm:{name}", meaning, "gauge", value)
    for name, meaning, value in (
        ("prompt_tokens", "Prompt tokens, cached or not", stats.admitted_tokens),
        ("generation_tokens", "Tokens generated", stats.generated_tokens),
        ("prefix_cache_queries", "Prompt tokens looked up in the cache", stats.admitted_tokens),
        ("prefix_cache_hits", "Prompt tokens found there", on_device),
        ("external_prefix_cache_queries", "The rest, with KV offloading", looked_up_in_host),
        ("external_prefix_cache_hits", "Those found in host memory", stats.loaded_tokens),
        ("num_preemptions", "Sequences paused for lack of KV blocks", stats.preemptions),
        ("spec_decode_num_draft_tokens", "Draft tokens", stats.draft_tokens),
        ("spec_decode_num_accepted_tokens", "Those accepted", stats.accepted_draft_tokens),
    ):
        yield single(f"vllm:{name}", meaning, "counter", value)
    yield labelled(
        "vllm:request_success", "Sequences that ended", "counter", "finished_reason", timed.endings
    )
    for name, meaning, counted in (
        ("time_to_first_token_seconds", "From tokenised to first token", timed.first_token),
        ("inter_token_latency_seconds", "From one token to the next", timed.between_tokens),
        ("e2e_request_latency_seconds", "From tokenised to last token", timed.last_token),
        ("request_prompt_tokens", "A finished sequence's prompt", timed.prompt_tokens),
        ("request_generation_tokens", "A finished sequence's output", timed.output_tokens),
    ):
        yield histogram(f"vllm:{name}", meaning, counted)
    cache = {
        "block_size": str(info.block_size),
        "num_gpu_blocks": str(info.kv_cache_tokens // info.block_size),
    }
    yield single("vllm:cache_config_info", "The KV cache's size", "gauge", 1, cache)
    if llm.adapters:
        yield _of_adapters(llm)


def _of_adapters(llm: TextGenerator) -> Metric:
    """Its value is the time, since its readers take the latest series."""
    in_use = llm.tokens.adapters_in_use
    running = sorted({name for name, has_begun in in_use if has_begun})
    waiting = sorted({name for name, has_begun in in_use if not has_begun})
    always_fit = llm.tokens.info.max_lora_rank // max(x.rank for x in llm.adapters.values())
    labels = {
        "running_lora_adapters": ",".join(running),
        "waiting_lora_adapters": ",".join(waiting),
        "max_lora": str(always_fit),
    }
    return single("vllm:lora_requests_info", "Adapters in use", "gauge", time.time(), labels)
